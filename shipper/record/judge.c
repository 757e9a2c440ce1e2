#include "record/judge.h"

// $1 is the table, $2 its order column, $3 its published_at column if it is polled, $4 whether $2 defaults to now().
static const char advice_sql[] =
    "SELECT format('polling reads the whole table unless it has an index; run: CREATE INDEX CONCURRENTLY ON %s (%s)"
    " WHERE %s IS NULL', $1::text, coalesce($2, $3), $3::text)"
    " WHERE $3 IS NOT NULL AND NOT EXISTS ("
    "   SELECT FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[0]"
    "   WHERE indrelid = $1::regclass AND indpred IS NOT NULL AND attname = coalesce((parse_ident($2))[1], attname))"
    " UNION ALL"
    " SELECT format('%2$s defaults to the start of the transaction, so events read from the table can go out of order;"
    " run: ALTER TABLE %1$s ALTER %2$s SET DEFAULT clock_timestamp()', $1, $2) WHERE $4"
    " UNION ALL"
    " SELECT format('%s has no created_at or integer id, so events read from the table go in the order in which their"
    " transactions began; add such a column, or name one with --column created_at=NAME', $1) WHERE $2::text IS NULL";

bool judge_order(const Table *table, bool allow_unordered, GError **error)
{
    g_autofree char *column = table_order_column_sql(table);
    if (allow_unordered || (column && !table_orders_by_transaction_start(table)))
        return true;
    return FAIL(error, ERROR_SETTINGS, "%s cannot give the order of its rows; pass --allow-unordered-recovery to init",
                table->name);
}

bool judge_advise(Db *db, const Table *table, GPtrArray *notes, GError **error)
{
    g_autofree char *order = table_order_column_sql(table);
    g_autofree char *published_at = table_column_sql(table, ROLE_PUBLISHED_AT);
    g_autoptr(PGresult) rows = db_query(
        db, advice_sql, PARAMS(table->name, order, published_at, db_flag(table_orders_by_transaction_start(table))), error);
    for (int row = 0; rows && row < PQntuples(rows); row++)
        g_ptr_array_add(notes, g_strdup(db_text(rows, row, 0)));
    return rows != NULL;
}
