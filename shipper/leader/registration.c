#include "leader/registration.h"

// The plugin and the poll go by name, so they follow a table that is replaced by renaming. A publication does not.
static const char read_sql[] =
    "SELECT s.slot IS NOT NULL, s.source,"
    "       CASE WHEN s.outbox_table <> $3::regclass AND (s.table_name <> $3 OR s.source = 'pgoutput')"
    "            THEN coalesce((SELECT oid::regclass::text FROM pg_class WHERE oid = s.outbox_table), s.table_name) END,"
    "       c.problem,"
    "       s.coverage IS DISTINCT FROM c.fingerprint AND s.outbox_table = $3::regclass AND $2 <> 'poll',"
    "       outbox.slot_loss($1), s.recovering, s.position, r.plugin,"
    "       CASE WHEN r.slot_type = 'physical' THEN 'a standby'"
    "            WHEN r.database <> current_database() THEN 'database ' || r.database END,"
    "       r.active"
    " FROM outbox.coverage($3::text, $2::text, $1::text) c"
    " LEFT JOIN outbox.slots s ON s.slot = $1"
    " LEFT JOIN pg_replication_slots r ON r.slot_name = $1::name AND (s.source <> 'poll' OR $2 <> 'poll')";

Registration *registration_read(Db *db, const Settings *settings, const Table *table, GError **error)
{
    PGresult *result =
        db_query(db, read_sql, PARAMS(settings->slot, source_name(settings->source), table->name), error);
    if (!result)
        return NULL;
    Registration registration = {
        .exists = db_bool(result, 0, 0),
        .source = db_text(result, 0, 1),
        .other_table = db_text(result, 0, 2),
        .coverage_gap = db_text(result, 0, 3),
        .coverage_lapsed = db_bool(result, 0, 4),
        .loss = db_text(result, 0, 5),
        .recovering = db_bool(result, 0, 6),
        .position = db_lsn(result, 0, 7),
        .slot_plugin = db_text(result, 0, 8),
        .slot_elsewhere = db_text(result, 0, 9),
        .slot_active = db_bool(result, 0, 10),
        .result = result,
    };
    return g_memdup2(&registration, sizeof registration);
}

void registration_free(Registration *registration)
{
    PQclear(registration->result);
    g_free(registration);
}

bool registration_is_ours(const Registration *registration, const Settings *settings, GError **error)
{
    if (registration->slot_elsewhere)
        return FAIL(error, ERROR_SETTINGS, "replication slot \"%s\" belongs to %s; choose another name with --slot",
                    settings->slot, registration->slot_elsewhere);
    if (registration->other_table)
        return FAIL(error, ERROR_SETTINGS,
                    "slot \"%s\" ships table %s, not %s; check --table. To move it, ship what is left of that table, "
                    "run outbox-shipper drop, then init --ship-existing",
                    settings->slot, registration->other_table, settings->table);
    return true;
}

bool registration_is_usable(const Registration *registration, const Settings *settings, GError **error)
{
    const char *source = source_name(settings->source);
    if (!registration->exists)
        return FAIL(error, ERROR_SETTINGS, SLOT_NOT_SET_UP, settings->slot);
    if (!g_str_equal(registration->source, source))
        return FAIL(
            error, ERROR_SETTINGS,
            "slot \"%s\" was set up for --source %s; use that, or change it with outbox-shipper init --source %s",
            settings->slot, registration->source, source);
    if (!registration_is_ours(registration, settings, error))
        return false;
    return !registration->coverage_gap || FAIL(error, ERROR_SETTINGS, "%s", registration->coverage_gap);
}
