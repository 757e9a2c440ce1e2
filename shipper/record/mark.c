#include "record/mark.h"

char *mark_unpublished_sql(const Table *table)
{
    g_autofree char *column = table_column_sql(table, ROLE_PUBLISHED_AT);
    return column ? g_strconcat(column, " IS NULL", NULL) : NULL;
}

bool mark_all_published(Db *db, const Table *table, GError **error)
{
    g_autofree char *column = table_column_sql(table, ROLE_PUBLISHED_AT);
    g_autofree char *sql = g_strdup_printf("UPDATE %s SET %s = now() WHERE %s IS NULL", table->name, column, column);
    return db_run(db, sql, NO_PARAMS, error);
}
