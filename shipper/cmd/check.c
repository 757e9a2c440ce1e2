// `check`: tests everything that `run` depends on, goes on past a failure, and prints each one's fix.
#include "cmd/commands.h"
#include "cmd/preflight.h"
#include "db/migrate.h"
#include "kafka/probe.h"
#include "leader/columns.h"
#include "leader/registration.h"
#include "source/slot.h"

typedef struct {
    const Settings *settings;
    GPtrArray *findings; // of the subject in hand
    GError *error;       // likewise
    guint failures;
} Checker;

// Prints and clears what was found.
static bool conclude(Checker *checker, const char *subject)
{
    if (checker->error)
        g_ptr_array_add(checker->findings, g_strdup(checker->error->message));
    guint count = checker->findings->len;
    for (guint i = 0; i < count; i++)
        say("FAIL  %s: %s", subject, (const char *)checker->findings->pdata[i]);
    if (count == 0)
        say("ok    %s", subject);
    checker->failures += count;
    g_ptr_array_set_size(checker->findings, 0);
    g_clear_error(&checker->error);
    return count == 0;
}

static void advise(Checker *checker)
{
    for (guint i = 0; i < checker->findings->len; i++)
        say("note  %s", (const char *)checker->findings->pdata[i]);
    g_ptr_array_set_size(checker->findings, 0);
}

// The server loads the plugin before it waits for open transactions, so a wait is as good as a success.
static void try_plugin(Db *db, Db *replication, const Settings *settings, GError **error)
{
    g_autofree char *name = g_strdup_printf("outbox_check_%d", PQbackendPID(replication->conn));
    g_autoptr(GError) cause = NULL;
    if (!db_run(replication, "SET lock_timeout = '500ms'", NO_PARAMS, error))
        return;
    g_autoptr(PGresult) created = slot_create(replication, db, settings, name, SLOT_TEMPORARY, &cause);
    if (cause && !db_error_is(cause, "55P03"))
        g_propagate_error(error, g_steal_pointer(&cause));
}

static void check_replication(Checker *checker, Db *db)
{
    g_autoptr(Db) replication = slot_connect(db, checker->settings, &checker->error);
    if (!conclude(checker, "replication connection"))
        return;
    bool slots_are_full = false;
    db_ask(db, "SELECT count(*) >= current_setting('max_replication_slots')::int FROM pg_replication_slots", NO_PARAMS,
           &slots_are_full, NULL);
    if (slots_are_full) {
        say("note  the plugin is not tested, as that takes a free replication slot");
        return;
    }
    try_plugin(db, replication, checker->settings, &checker->error);
    conclude(checker, "plugin");
}

static void check_slot(Checker *checker, Db *db, const Table *table)
{
    const Settings *settings = checker->settings;
    g_autoptr(Registration) registration = registration_read(db, settings, table, &checker->error);
    if (registration && registration_is_usable(registration, settings, &checker->error) &&
        columns_verify(db, settings, table, &checker->error) && registration->loss)
        g_set_error(&checker->error, SHIPPER_ERROR, ERROR_FAILED,
                    "the slot is lost: %s; outbox-shipper run recovers from the table", registration->loss);
    conclude(checker, "slot");
}

static void check_partitions(Checker *checker, Db *db, const Table *table)
{
    g_autoptr(PGresult) soon =
        db_query(db, "SELECT ends FROM outbox.partitions_end($1) ends WHERE ends < now() + '3 days'",
                 PARAMS(table->name), &checker->error);
    if (soon && PQntuples(soon) > 0)
        g_set_error(&checker->error, SHIPPER_ERROR, ERROR_FAILED,
                    "inserts fail from %s for want of a partition; run outbox-shipper maintain, after init "
                    "--manage-partitions if the table is your own",
                    db_text(soon, 0, 0));
    conclude(checker, "partitions");
}

static void check_database(Checker *checker)
{
    const Settings *settings = checker->settings;
    g_autoptr(Db) db = db_connect(settings, MINUTE, &checker->error);
    if (!conclude(checker, "PostgreSQL connection"))
        return;
    preflight_server(db, settings, checker->findings, &checker->error);
    conclude(checker, "server settings");
    if (settings->source != SOURCE_POLL)
        check_replication(checker, db);
    g_autoptr(Table) table = table_describe(db, settings, &checker->error);
    conclude(checker, "table");
    migrations_verify(db, &checker->error);
    if (!conclude(checker, "schema") || !table)
        return;
    preflight_advice(db, table, checker->findings, NULL);
    advise(checker);
    preflight_rights(db, settings, table, checker->findings, &checker->error);
    conclude(checker, "rights");
    check_slot(checker, db, table);
    check_partitions(checker, db, table);
}

static void check_kafka(Checker *checker, const rd_kafka_conf_t *properties)
{
    Client *client = probe_connect(properties, &checker->error);
    char *caveat = properties_caveat(properties);
    if (caveat)
        g_ptr_array_add(checker->findings, caveat);
    if (client)
        advise(checker); // the brokers have accepted the login after all
    if (!conclude(checker, "brokers"))
        return;
    const TopicTemplate *topic = checker->settings->topic;
    if (topic->uses_aggregate_type || topic->uses_event_type) {
        say("note  the topic depends on each event, so it is not tested; give --topic one of the names to test it");
    } else {
        if (probe_topic(client, topic->text, &checker->error))
            probe_write_right(client, topic->text, &checker->error);
        if (conclude(checker, "topic") && !PROBE_SEES_RIGHTS)
            say("note  the right to write the topic is not tested, as that takes a build with librdkafka 2.3 or later");
    }
    client_free(client);
}

bool command_check(const Settings *settings, GError **error)
{
    g_autoptr(GPtrArray) findings = g_ptr_array_new_with_free_func(g_free);
    Checker checker = {.settings = settings, .findings = findings};
    g_autoptr(rd_kafka_conf_t) properties = properties_load(settings, error);
    if (!properties || (!settings->topic && !FAIL(error, ERROR_SETTINGS, NO_TOPIC)))
        return false;
    check_database(&checker);
    check_kafka(&checker, properties);
    return checker.failures == 0 || FAIL(error, ERROR_FAILED, "%u of the checks failed", checker.failures);
}
