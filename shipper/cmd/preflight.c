#include "cmd/preflight.h"

#include "leader/lease.h"
#include "record/shape.h"
#include "source/slot.h"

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
    " output_plugin_libraries = %s; SELECT pg_reload_conf(). On a managed server, " USE_PGOUTPUT "',"
    "                   concat_ws(', ', nullif(setting, ''), 'outbox_decoder'))"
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

// $1 is the slot, $2 the table. Upkeep's own pruning cannot be told from other deletions on a polled table.
static const char removals_sql[] =
    "SELECT CASE WHEN s.source = 'poll'"
    "   THEN format('rows are deleted from %s; one that is deleted before it has been polled is never sent', $2::text)"
    "   ELSE format('something other than upkeep removes rows from %s, so it cannot be recovered in full: if the slot is"
    " lost, so are the undelivered events whose rows are gone', $2) END"
    " FROM outbox.slots s WHERE s.slot = $1 AND CASE WHEN s.source <> 'poll' THEN outbox.removes_rows(outbox.reviewed(s))"
    "   ELSE NOT s.prunes_published AND EXISTS (SELECT FROM outbox.members($2::text::regclass)"
    "                                           WHERE pg_stat_get_tuples_deleted(member) > 0) END";

// $1 is the slot, $2 the table, $3 whether the key is a bytea. It uses nothing that a later migration than 4 makes.
static const char upgrade_sql[] =
    "SELECT finding FROM outbox.slots s, LATERAL ("
    "   SELECT 'the key is a bytea, which will be sent as its bytes and no longer as hex, so records change partition;"
    " after the upgrade, run outbox-shipper init --accept-changes' WHERE $3"
    "   UNION ALL"
    "   SELECT 'this database was restored from a dump or upgraded; give init --ship-existing or --skip-existing'"
    "   WHERE s.system_id <> outbox.system_id() OR (NOT s.xmin = s.written_by::xid AND NOT EXISTS ("
    "     SELECT FROM pg_replication_slots WHERE slot_name = s.slot::name AND database = current_database()))"
    "   UNION ALL"
    "   SELECT format('%s is a foreign table, so its inserts never reach WAL; detach it from %s', member, $2::text)"
    "   FROM outbox.members($2::text::regclass) JOIN pg_class c ON c.oid = member WHERE c.relkind = 'f' AND s.source <> 'poll'"
    "   UNION ALL"
    "   SELECT problem FROM outbox.coverage($2, s.source, s.slot) WHERE problem IS NOT NULL"
    " ) findings (finding) WHERE s.slot = $1::text";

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
    g_autoptr(GError) too_old = NULL;
    if (!slot_verify_server(db, settings, &too_old))
        g_ptr_array_add(findings, g_strdup(too_old->message));
    g_autoptr(PGresult) standbys = db_query(db, "SHOW synchronous_standby_names", NO_PARAMS, error);
    if (!standbys)
        return false;
    g_autoptr(GError) refusal = NULL;
    if (!refuse_synchronous_role(db_text(standbys, 0, 0), &refusal))
        g_ptr_array_add(findings, g_strdup(refusal->message));
    return collect(
        db, server_sql,
        PARAMS(settings->slot, db_flag(settings->allow_unlimited_wal), db_flag(settings->source == SOURCE_DECODER)),
        findings, error);
}

bool preflight_rights(Db *db, const Settings *settings, const Table *table, GPtrArray *findings, GError **error)
{
    return collect(db, rights_sql,
                   PARAMS(table->name, db_flag(settings->source == SOURCE_POLL), db_flag(!settings->no_upkeep)),
                   findings, error);
}

bool preflight_removals(Db *db, const Settings *settings, const Table *table, GPtrArray *notes, GError **error)
{
    return collect(db, removals_sql, PARAMS(settings->slot, table->name), notes, error);
}

bool preflight_upgrade(Db *db, const Settings *settings, const Table *table, GPtrArray *findings, GError **error)
{
    return collect(db, upgrade_sql, PARAMS(settings->slot, table->name, db_flag(shape_key_is_bytea(table))), findings,
                   error);
}
