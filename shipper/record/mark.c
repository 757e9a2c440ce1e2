#include "record/mark.h"

// The first thing that stands in the way of polling table $1 by its column $2, which is a flag if $3. Each table of the
// tree can have a default of its own.
static const char verdict_sql[] = WITH_TABLE_TREE
    ", marks AS ("
    "   SELECT c.oid::regclass AS relation, c.relkind, a.attname, a.attnotnull, t.typnotnull,"
    "          a.attgenerated <> '' OR a.attidentity <> '' AS is_generated,"
    "          CASE WHEN a.attgenerated = '' THEN pg_get_expr(coalesce(d.adbin, t.typdefaultbin), 0) END AS default_sql,"
    "          (SELECT min(rulename::text) FROM pg_rewrite"
    "           WHERE ev_class = member AND ev_type = '2' AND is_instead AND ev_enabled IN ('O', 'A')) AS rule"
    "   FROM tree JOIN pg_class c ON c.oid = member"
    "   JOIN pg_attribute a ON a.attrelid = member AND a.attname = $2 JOIN pg_type t ON t.oid = a.atttypid"
    "   LEFT JOIN pg_attrdef d ON d.adrelid = member AND d.adnum = a.attnum)"
    " SELECT problem FROM marks, LATERAL (VALUES"
    "   (1, relkind = 'f',"
    "    format('%s is a foreign table, whose rows cannot be marked; detach it from the outbox', relation)),"
    "   (2, is_generated OR (typnotnull AND NOT $3),"
    "    format('column \"%s\" of %s is generated or cannot be NULL, so it cannot mark rows as published; name another"
    " with --column published_at=NAME', attname, relation)),"
    "   (3, attnotnull AND NOT $3,"
    "    format('column \"%1$s\" of %2$s must be NULL until a row is published; name another with --column"
    " published_at=NAME, or run: ALTER TABLE %2$s ALTER %1$I DROP NOT NULL', attname, relation)),"
    "   (4, default_sql !~ CASE WHEN $3 THEN '^[('']*(NULL|false|0)[)'']*(::|$)' ELSE '^[(]*NULL[)]*(::|$)' END,"
    "    format('column \"%1$s\" of %2$s defaults to %3$s, so new rows would count as published; name another with"
    " --column published_at=NAME, or run: ALTER TABLE %2$s ALTER %1$I SET DEFAULT %4$s', attname, relation, default_sql,"
    "           CASE WHEN $3 THEN '''0''' ELSE 'NULL' END)),"
    "   (5, relation = $1::oid AND rule IS NOT NULL,"
    "    format('rule \"%1$s\" replaces updates of %2$s, so its rows cannot be marked as published; run:"
    " DROP RULE %3$s ON %2$s', rule, relation, quote_ident(rule)))"
    " ) checks (rank, failed, problem) WHERE failed ORDER BY rank, relation <> $1::oid LIMIT 1";

static bool is_flag(const Column *column)
{
    return column->type == TYPE_BOOL || type_is_integer(column->type);
}

bool mark_request_verdict(Db *db, const Table *table, GError **error)
{
    const Column *mark = table_column(table, ROLE_PUBLISHED_AT);
    return db_send(db, verdict_sql, PARAMS(integer_digits(table->oid).text, mark->name, db_flag(is_flag(mark))), error);
}

bool mark_read_verdict(Db *db, GError **error)
{
    g_autoptr(PGresult) verdict = db_finish(db, error);
    if (verdict && PQntuples(verdict) > 0)
        return FAIL(error, ERROR_SETTINGS, "%s", db_text(verdict, 0, 0));
    return verdict != NULL;
}

bool mark_verify(Db *db, const Table *table, GError **error)
{
    const Column *mark = table_column(table, ROLE_PUBLISHED_AT);
    if (!is_flag(mark) && !type_is_time(mark->type))
        return FAIL(error, ERROR_SETTINGS,
                    "column \"%s\" of %s is not a time, a boolean or an integer, so it cannot mark rows as published; "
                    "name another with --column published_at=NAME",
                    mark->name, table->name);
    for (Role role = 0; role < ROLE_PUBLISHED_AT; role++) {
        if (table_column(table, role) == mark)
            return FAIL(error, ERROR_SETTINGS,
                        "column \"%s\" of %s is part of the event, so it cannot mark rows as published; name another "
                        "with --column published_at=NAME",
                        mark->name, table->name);
    }
    return mark_request_verdict(db, table, error) && mark_read_verdict(db, error);
}

// The plain forms are the ones that a partial index is likely to have. A flag that is NULL has not been set.
char *mark_unpublished_by_sql(const Table *table, const Column *mark)
{
    g_autofree char *name = quote_identifier(mark->name);
    bool not_null = table_facts(table, mark)->not_null;
    if (!is_flag(mark))
        return g_strdup_printf("%s IS NULL", name);
    if (mark->type == TYPE_BOOL)
        return not_null ? g_strdup_printf("NOT %s", name) : g_strdup_printf("%s IS NOT TRUE", name);
    if (not_null)
        return g_strdup_printf("%s OPERATOR(pg_catalog.=) 0", name);
    return g_strdup_printf("(%s OPERATOR(pg_catalog.=) 0 OR %s IS NULL)", name, name);
}

char *mark_unpublished_sql(const Table *table)
{
    const Column *mark = table_column(table, ROLE_PUBLISHED_AT);
    return mark ? mark_unpublished_by_sql(table, mark) : NULL;
}

char *mark_assignment_sql(const Table *table)
{
    g_autofree char *name = table_column_sql(table, ROLE_PUBLISHED_AT);
    return g_strdup_printf("%s = %s", name,
                           is_flag(table_column(table, ROLE_PUBLISHED_AT)) ? "'1'" : "pg_catalog.now()");
}

const Column *mark_age_column(const Table *table, GError **error)
{
    const Column *mark = table_column(table, ROLE_PUBLISHED_AT);
    const Column *column = is_flag(mark) ? table_column(table, ROLE_CREATED_AT) : mark;
    if (column && type_is_time(column->type))
        return column;
    return FAIL_NULL(error, ERROR_SETTINGS,
                     "the published rows of %s cannot be pruned, as its flag does not tell their age; name a time with "
                     "--column created_at=NAME",
                     table->name);
}

char *role_path_sql(const Db *db)
{
    g_autoptr(GString) path = g_string_new(db->search_path);
    g_string_replace(path, "'", "''", 0);
    return g_strdup_printf("SELECT pg_catalog.set_config('search_path', '%s', true)", path->str);
}

bool mark_all_published(Db *db, const Table *table, GError **error)
{
    g_autofree char *role_path = role_path_sql(db);
    g_autofree char *assignment = mark_assignment_sql(table);
    g_autofree char *unpublished = mark_unpublished_sql(table);
    // Rows that a trigger keeps unpublished would be sent after all. Those that come in meanwhile are meant to be.
    g_autofree char *sql = g_strdup_printf(
        "SELECT set_config('outbox.marked_from', pg_snapshot_xmin(pg_current_snapshot())::text, true);"
        " %s; UPDATE %s SET %s WHERE %s; SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL search_path = pg_catalog, pg_temp;"
        " SELECT EXISTS (SELECT FROM %s WHERE %s AND (xmin = pg_current_xact_id()::xid"
        "   OR age(xmin) > age(current_setting('outbox.marked_from')::xid8::xid)))",
        role_path, table->name, assignment, unpublished, table->name, unpublished);
    bool some_are_left = false;
    if (!db_ask(db, sql, NO_PARAMS, &some_are_left, error))
        return false;
    if (some_are_left)
        return FAIL(error, ERROR_SETTINGS, MARK_DOES_NOT_STICK, table->name);
    return true;
}
