#include "leader/registration.h"

// $1 is the slot, $2 the source and $3 the table. The slot follows a table that is renamed, and a name that passes to
// another table; so `s` is the reviewed row, under the name that the table has now.
static const char read_sql[] =
    "SELECT stored.slot IS NOT NULL AS exists, s.source, s.recovering, s.position, s.allows_unordered_recovery,"
    "       s.shipped_existing, coalesce(s.kafka_cluster, '') AS kafka_cluster, c.problem,"
    "       CASE WHEN stored.outbox_table <> $3::regclass AND stored.table_name <> $3"
    "            THEN coalesce((SELECT oid::regclass::text FROM pg_class WHERE oid = s.outbox_table), stored.table_name)"
    "            END AS other_table,"
    "       stored.outbox_table <> $3::regclass AND stored.table_name = $3 AS table_replaced,"
    "       CASE WHEN s.position <> '0/0' THEN outbox.need_for_recovery(s) END AS loss,"
    "       s.home <> outbox.home() AS is_copy, outbox.question(s) AS question,"
    "       CASE WHEN s.decoding_error_position = s.position THEN s.decoding_errors END AS decoding_errors,"
    "       outbox.is_undecodable(s) AND outbox.slot_loss($1) IS NULL AND s.coverage = c.fingerprint"
    "           AND s.decoding_error_at < now() - interval '1 minute' AS may_decode_again,"
    "       r.plugin, r.active,"
    "       CASE WHEN r.slot_type = 'physical' THEN 'a standby'"
    "            WHEN r.database <> current_database() THEN 'database ' || r.database END AS elsewhere"
    " FROM outbox.coverage($3::text, $2::text, $1::text) c"
    " LEFT JOIN outbox.slots stored ON stored.slot = $1"
    " LEFT JOIN outbox.reviewed(jsonb_populate_record(stored, jsonb_build_object('table_name', $3))) s"
    "        ON stored.slot IS NOT NULL"
    " LEFT JOIN pg_replication_slots r ON r.slot_name = $1::name AND (s.source <> 'poll' OR $2 <> 'poll')";

Registration *registration_read(Db *db, const Settings *settings, const Table *table, GError **error)
{
    PGresult *row = db_query(db, read_sql, PARAMS(settings->slot, source_name(settings->source), table->name), error);
    if (!row)
        return NULL;
    Registration registration = {
        .exists = db_bool(row, 0, db_column(row, "exists")),
        .source = db_text(row, 0, db_column(row, "source")),
        .other_table = db_text(row, 0, db_column(row, "other_table")),
        .table_replaced = db_bool(row, 0, db_column(row, "table_replaced")),
        .coverage_gap = db_text(row, 0, db_column(row, "problem")),
        .loss = db_text(row, 0, db_column(row, "loss")),
        .recovering = db_bool(row, 0, db_column(row, "recovering")),
        .is_copy = db_bool(row, 0, db_column(row, "is_copy")),
        .question = db_text(row, 0, db_column(row, "question")),
        .allows_unordered_recovery = db_bool(row, 0, db_column(row, "allows_unordered_recovery")),
        .shipped_existing = db_bool(row, 0, db_column(row, "shipped_existing")),
        .position = db_lsn(row, 0, db_column(row, "position")),
        .kafka_cluster = db_text(row, 0, db_column(row, "kafka_cluster")),
        .decoding_errors = (int)db_integer(row, 0, db_column(row, "decoding_errors")),
        .may_decode_again = db_bool(row, 0, db_column(row, "may_decode_again")),
        .slot_plugin = db_text(row, 0, db_column(row, "plugin")),
        .slot_elsewhere = db_text(row, 0, db_column(row, "elsewhere")),
        .slot_active = db_bool(row, 0, db_column(row, "active")),
        .result = row,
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
                    "run outbox-shipper drop with it, then outbox-shipper init --ship-existing with the new one",
                    settings->slot, registration->other_table, settings->table);
    return true;
}

bool registration_matches(const Registration *registration, const Settings *settings, GError **error)
{
    const char *source = source_name(settings->source);
    if (!registration->exists)
        return FAIL(error, ERROR_SETTINGS, SLOT_NOT_SET_UP, settings->slot);
    if (!g_str_equal(registration->source, source))
        return FAIL(
            error, ERROR_SETTINGS,
            "slot \"%s\" was set up for --source %s; use that, or change it with outbox-shipper init --source %s",
            settings->slot, registration->source, source);
    return registration_is_ours(registration, settings, error);
}

bool registration_is_usable(const Registration *registration, const Settings *settings, GError **error)
{
    if (!registration_matches(registration, settings, error))
        return false;
    if (registration->coverage_gap)
        return FAIL(error, ERROR_SETTINGS, "%s", registration->coverage_gap);
    return true;
}
