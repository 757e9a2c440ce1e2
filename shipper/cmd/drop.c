// `drop`: removes the slot, its row and its publication. The outbox and the dead letters stay.
#include "cmd/commands.h"
#include "leader/registration.h"
#include "record/mark.h"
#include "source/slot.h"

// The watermark follows a running shipper by a few seconds.
#define WATERMARK_PATIENCE (5 * SECOND)

// Exact, but needs the slot to itself. The stored position is confirmed first, as a restart can set the slot back.
static bool slot_has_events(Db *db, const Settings *settings, const Table *table, const Registration *registration,
                            bool *any, GError **error)
{
    g_autoptr(GPtrArray) options = slot_options(settings, table, settings->no_prefilter);
    g_autofree char *array = array_literal(options);
    return db_run(db, "SELECT pg_replication_slot_advance($1, $2)",
                  PARAMS(settings->slot, lsn_digits(registration->position).text), error) &&
           db_ask(db,
                  "SELECT EXISTS (SELECT FROM pg_logical_slot_peek_binary_changes($1, NULL, 1, VARIADIC $2::text[]))",
                  PARAMS(settings->slot, array), any, error);
}

static bool table_has_events(Db *db, const Settings *settings, const Table *table, bool running, bool *any,
                             GError **error)
{
    g_autofree char *unpublished = mark_unpublished_sql(table);
    g_autofree char *sql =
        g_strdup_printf("SELECT EXISTS (SELECT FROM %s, outbox.watermark($1) \"outbox watermark\" WHERE %s)",
                        table->name, unpublished ? unpublished : "outbox.may_be_unsettled(xmin, \"outbox watermark\")");
    Micros deadline = g_get_monotonic_time() + (running ? WATERMARK_PATIENCE : 0);
    while (db_ask(db, sql, PARAMS(settings->slot), any, error)) {
        if (!*any || g_get_monotonic_time() >= deadline)
            return true;
        g_usleep(SECOND / 2);
    }
    return false;
}

static bool refuse_if_undelivered(Db *db, const Settings *settings, GError **error)
{
    g_autoptr(Table) table = table_describe(db, settings, error);
    g_autoptr(Registration) registration = table ? registration_read(db, settings, table, error) : NULL;
    if (!registration || !registration_is_usable(registration, settings, error))
        return false;
    bool readable =
        registration->slot_plugin && !registration->slot_active && !registration->loss && !registration->recovering;
    if (registration->question)
        return FAIL(error, ERROR_FAILED, "%s", registration->question);
    bool events = false;
    bool dead_letters = false;
    if (!(readable ? slot_has_events(db, settings, table, registration, &events, error)
                   : table_has_events(db, settings, table, registration->slot_active, &events, error)) ||
        !db_ask(db, "SELECT EXISTS (SELECT FROM outbox.dlq_queue($1))", PARAMS(settings->slot), &dead_letters, error))
        return false;
    if (events || dead_letters)
        return FAIL(error, ERROR_FAILED, "slot \"%s\" has undelivered %s", settings->slot,
                    events ? "events; let outbox-shipper run deliver them" : "dead letters; retry or discard them");
    return true;
}

// With its row gone a shipper lets go of the slot at its next heartbeat; ending its walsender only saves that wait.
static bool remove_slot(Db *db, const char *slot, GError **error)
{
    for (int tries = 1;; tries++) {
        g_autoptr(GError) cause = NULL;
        if (slot_drop(db, slot, &cause))
            return true;
        if (!db_error_is(cause, "55006") || tries == 75)
            return FAIL(error, ERROR_FAILED, "%s; the slot still holds WAL, so run drop again", cause->message);
        db_run(db, "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = $1",
               PARAMS(slot), NULL);
        g_usleep(200 * MILLISECOND);
    }
}

// `source` is NULL for a slot that init did not register. A slot's name needs no escaping.
static bool remove_all(Db *db, const char *slot, const char *source, GError **error)
{
    if (!db_run(db, "DELETE FROM outbox.slots WHERE slot = $1", PARAMS(slot), error))
        return false;
    if (g_strcmp0(source, source_name(SOURCE_POLL)) == 0)
        return true;
    if (!remove_slot(db, slot, error))
        return false;
    if (g_strcmp0(source, source_name(SOURCE_PGOUTPUT)) != 0)
        return true;
    g_autofree char *unpublish = g_strdup_printf("DROP PUBLICATION IF EXISTS \"%s\"", slot);
    return db_run(db, unpublish, NO_PARAMS, error);
}

bool command_drop(const Settings *settings, GError **error)
{
    const char *slot = settings->slot;
    g_autoptr(Db) db = command_connect(settings, COMMAND_TIMEOUT, error);
    g_autoptr(PGresult) found =
        db ? db_query(
                 db,
                 "SELECT s.source, r.plugin, outbox.partitions_end(to_regclass(s.table_name))::date AS partitions_end, s.table_name"
                 " FROM (SELECT * FROM outbox.slots WHERE slot = $1::text) s"
                 " FULL JOIN (SELECT * FROM pg_replication_slots WHERE slot_name = $1::name AND database = current_database()) r ON true",
                 PARAMS(slot), error)
           : NULL;
    if (!found)
        return false;
    if (PQntuples(found) == 0) {
        say("There is no slot \"%s\".", slot);
        return true;
    }
    const char *source = db_text(found, 0, db_column(found, "source"));
    if (!source && !settings->force)
        return FAIL(error, ERROR_FAILED, "slot \"%s\" (plugin %s) is not registered by init; pass --force to drop it",
                    slot, db_text(found, 0, db_column(found, "plugin")));
    if (!settings->force && !refuse_if_undelivered(db, settings, error)) {
        g_prefix_error(error, "not dropped without --force: ");
        return false;
    }
    if (!remove_all(db, slot, source, error))
        return false;
    say("Dropped slot \"%s\".", slot);
    const char *partitions_end = db_text(found, 0, db_column(found, "partitions_end"));
    if (partitions_end)
        say("The partitions of %s run out on %s (UTC). From then on inserts fail, unless outbox-shipper maintain runs.",
            db_text(found, 0, db_column(found, "table_name")), partitions_end);
    return true;
}
