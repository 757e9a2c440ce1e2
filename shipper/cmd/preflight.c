#include "cmd/preflight.h"

#include "leader/lease.h"

// $1 is the slot, $2 whether unlimited WAL is allowed, $3 whether the plugin is needed. A role that may not read
// output_plugin_libraries finds no such row, and learns of the setting when the slot is refused.
static const char server_sql[] =
    "WITH plugins AS (SELECT setting FROM pg_settings WHERE name = 'output_plugin_libraries'),"
    " slots AS (SELECT count(*) FILTER (WHERE slot_name <> $1) AS others,"
    "                  count(*) FILTER (WHERE slot_name = $1 AND active) AS ours"
    "           FROM pg_replication_slots)"
    " SELECT finding FROM slots, LATERAL (VALUES"
    "   (current_setting('wal_level') <> 'logical',"
    "    format('wal_level is %s; use --source poll, or run: ALTER SYSTEM SET wal_level = logical; then restart',"
    "           current_setting('wal_level'))),"
    "   (others >= current_setting('max_replication_slots')::int,"
    "    format('no replication slot is free; run: ALTER SYSTEM SET max_replication_slots = %s; then restart',"
    "           others + 4)),"
    "   ((SELECT count(*) FROM pg_stat_replication) - ours >= current_setting('max_wal_senders')::int,"
    "    format('no WAL sender is free; run: ALTER SYSTEM SET max_wal_senders = %s; then restart',"
    "           current_setting('max_wal_senders')::int + 4)),"
    "   (current_setting('max_slot_wal_keep_size') = '-1' AND NOT $2,"
    "    'max_slot_wal_keep_size is unlimited, so a long outage would fill the disk; pass --allow-unlimited-wal,"
    " or run: ALTER SYSTEM SET max_slot_wal_keep_size = ''20GB''; SELECT pg_reload_conf()'),"
    "   ($3 AND (SELECT setting !~ '\\moutbox_decoder\\M' FROM plugins),"
    "    (SELECT format('output_plugin_libraries does not list outbox_decoder; run: ALTER SYSTEM SET"
    " output_plugin_libraries = %s; SELECT pg_reload_conf()', concat_ws(', ', nullif(setting, ''), 'outbox_decoder'))"
    "     FROM plugins))"
    " ) checks (failed, finding) WHERE failed";

// $1 is the table, $2 whether it is polled, $3 whether the shipper does upkeep.
static const char rights_sql[] =
    "SELECT format('role %1$I lacks %2$s on %3$s; run: GRANT %2$s ON %3$s TO %1$I', current_user, privilege, name)"
    " FROM (VALUES ($1::text, 'SELECT', true), ($1, 'UPDATE', $2), ('public.outbox_dlq', 'SELECT', true),"
    "              ('public.outbox_dlq', 'INSERT', true), ('public.outbox_dlq', 'UPDATE', true),"
    "              ('outbox.slots', 'SELECT', true), ('outbox.slots', 'UPDATE', true), ('outbox.retiring', 'SELECT', true),"
    "              ($1, 'DELETE', $2 AND $3), ('public.outbox_dlq', 'DELETE', $3), ('outbox.retiring', 'INSERT', $3),"
    "              ('outbox.retiring', 'DELETE', $3)) needs (name, privilege, needed)"
    " WHERE needed AND NOT has_table_privilege(name, privilege)"
    " UNION ALL"
    " SELECT format('upkeep needs role %1$I to own %2$s and to create tables beside it; run: GRANT %3$s TO %1$I; GRANT CREATE"
    " ON SCHEMA %4$s TO %3$s. Or use --no-upkeep, and run maintain as the owner',"
    "               current_user, $1, relowner::regrole, relnamespace::regnamespace)"
    " FROM pg_class WHERE $3 AND oid = $1::regclass AND oid IN (SELECT outbox_table FROM outbox.managed_tables)"
    "   AND NOT (pg_has_role(relowner, 'USAGE') AND has_schema_privilege(relowner, relnamespace, 'CREATE'))"
    " UNION ALL"
    " SELECT format('row security would hide rows of %s from a scan; run: ALTER ROLE %I BYPASSRLS', $1, current_user)"
    " WHERE row_security_active($1)";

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

static bool collect(Db *db, const char *sql, Params params, GPtrArray *findings, GError **error)
{
    g_autoptr(PGresult) rows = db_query(db, sql, params, error);
    for (int row = 0; rows && row < PQntuples(rows); row++)
        g_ptr_array_add(findings, g_strdup(db_text(rows, row, 0)));
    return rows != NULL;
}

bool preflight_server(Db *db, const Settings *settings, GPtrArray *findings, GError **error)
{
    if (settings->source == SOURCE_POLL)
        return true;
    g_autoptr(PGresult) standbys = db_query(db, "SHOW synchronous_standby_names", NO_PARAMS, error);
    g_autoptr(GError) refusal = NULL;
    if (standbys && !refuse_synchronous_role(db_text(standbys, 0, 0), &refusal))
        g_ptr_array_add(findings, g_strdup(refusal->message));
    return standbys && collect(db, server_sql,
                               PARAMS(settings->slot, db_flag(settings->allow_unlimited_wal),
                                      db_flag(settings->source == SOURCE_DECODER)),
                               findings, error);
}

bool preflight_rights(Db *db, const Settings *settings, const Table *table, GPtrArray *findings, GError **error)
{
    return collect(db, rights_sql,
                   PARAMS(table->name, db_flag(settings->source == SOURCE_POLL), db_flag(!settings->no_upkeep)),
                   findings, error);
}

bool preflight_advice(Db *db, const Table *table, GPtrArray *findings, GError **error)
{
    g_autofree char *order = table_order_column_sql(table);
    g_autofree char *published_at = table_column_sql(table, ROLE_PUBLISHED_AT);
    return collect(db, advice_sql,
                   PARAMS(table->name, order, published_at, db_flag(table_orders_by_transaction_start(table))),
                   findings, error);
}
