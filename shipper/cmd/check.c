// `check`: tests everything that `run` depends on, goes on past a failure, and prints each one's fix.
#include "cmd/commands.h"
#include "cmd/preflight.h"
#include "db/migrate.h"
#include "kafka/probe.h"
#include "leader/destination.h"
#include "leader/lease.h"
#include "record/judge.h"
#include "source/slot.h"
#include "source/source.h"

typedef struct {
    const Settings *settings;
    GPtrArray *findings; // of the subject in hand
    GError *error;       // likewise
    guint failures;
    char *kafka_cluster; // that the slot is bound to, if it could be read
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

// The server loads the plugin before it waits for open transactions, so a wait is as good as a success. Only a stream
// shows whether the plugin takes our options. Takes over the connection.
static void try_plugin(Db *db, Db *replication, const Settings *settings, const Table *table, GError **error)
{
    g_autoptr(Db) owned = replication;
    g_autofree char *name = g_strdup_printf("outbox_check_%d", PQbackendPID(replication->conn));
    if (!db_run(replication, "SET lock_timeout = '500ms'", NO_PARAMS, error))
        return;
    g_autoptr(GError) cause = NULL;
    g_autoptr(PGresult) created = slot_create(replication, db, settings, name, SLOT_TEMPORARY, &cause);
    if (cause && !db_error_is(cause, SQLSTATE_LOCK_TIMEOUT))
        g_propagate_error(error, g_steal_pointer(&cause));
    if (!created || !table || settings->source != SOURCE_DECODER)
        return;
    Source *stream =
        stream_open(g_steal_pointer(&owned), settings, table, (StreamStart){name, 0, settings->no_prefilter}, error);
    if (stream)
        source_close(stream);
}

static void check_replication(Checker *checker, Db *db, const Table *table)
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
    try_plugin(db, g_steal_pointer(&replication), checker->settings, table, &checker->error);
    conclude(checker, "plugin");
}

static bool verify_slot(Db *db, const Settings *settings, const Table *table, const Registration *registration,
                        GError **error)
{
    if (!lease_verify_options(db, settings, table, registration, error))
        return false;
    if (registration->question && !registration->coverage_gap)
        return FAIL(error, ERROR_FAILED, "%s", registration->question);
    if (!registration_is_usable(registration, settings, error))
        return false;
    if (registration->loss)
        return FAIL(error, ERROR_FAILED, "the slot is lost: %s; outbox-shipper run recovers from the table",
                    registration->loss);
    return true;
}

static void check_delivery(Checker *checker, Db *db)
{
    g_autoptr(json_t) health = health_read(db, checker->settings, &checker->error);
    char *possible_loss = health_describe_loss(health);
    if (possible_loss)
        g_ptr_array_add(checker->findings, possible_loss);
    const char *decoding_error = json_string_value(json_object_get(health, "decoding_error"));
    if (decoding_error)
        g_ptr_array_add(
            checker->findings,
            g_strdup_printf("decoding has failed at the slot's position: %s; " DECODING_PLAN, decoding_error));
    conclude(checker, "delivery");
}

static void check_slot(Checker *checker, Db *db, const Table *table)
{
    const Settings *settings = checker->settings;
    g_autoptr(Registration) registration = registration_read(db, settings, table, &checker->error);
    if (registration)
        verify_slot(db, settings, table, registration, &checker->error);
    conclude(checker, "slot");
    if (!registration)
        return;
    judge_order(
        table, registration->allows_unordered_recovery || (!registration->exists && settings->allow_unordered_recovery),
        &checker->error);
    conclude(checker, "order of the table");
    if (!registration->exists)
        return;
    checker->kafka_cluster = g_strdup(registration->kafka_cluster);
    check_delivery(checker, db);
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

static void check_upgrade(Checker *checker, Db *db, const Table *table)
{
    if (!table)
        return;
    preflight_rights(db, checker->settings, table, checker->findings, &checker->error);
    conclude(checker, "rights");
    preflight_upgrade(db, checker->settings, table, checker->findings, &checker->error);
    conclude(checker, "upgrade");
}

static void check_database(Checker *checker)
{
    const Settings *settings = checker->settings;
    g_autoptr(Db) db = db_connect(settings, MINUTE, &checker->error);
    if (!conclude(checker, "PostgreSQL connection"))
        return;
    preflight_server(db, settings, checker->findings, &checker->error);
    conclude(checker, "server settings");
    g_autoptr(Table) table = table_describe(db, settings, &checker->error);
    conclude(checker, "table");
    // Before an upgrade the old plugin and the old schema are no faults, so the check looks past them.
    bool is_behind = migrations_are_behind(db);
    if (settings->source != SOURCE_POLL)
        check_replication(checker, db, is_behind ? NULL : table);
    if (is_behind) {
        say("note  schema outbox is from an earlier release; to upgrade, install the new plugin and run "
            "outbox-shipper init");
        check_upgrade(checker, db, table);
        return;
    }
    migrations_verify(db, &checker->error);
    if (!conclude(checker, "schema") || !table)
        return;
    judge_advise(db, table, checker->findings, NULL);
    preflight_removals(db, settings, table, checker->findings, NULL);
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
    g_autofree char *cluster = probe_cluster_id(client, &checker->error);
    destination_verify_cluster(checker->kafka_cluster, cluster, checker->settings, &checker->error);
    conclude(checker, "cluster");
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
    if (!properties)
        return false;
    if (!settings->topic)
        return FAIL(error, ERROR_SETTINGS, NO_TOPIC);
    check_database(&checker);
    check_kafka(&checker, properties);
    g_free(checker.kafka_cluster);
    return checker.failures == 0 || FAIL(error, ERROR_FAILED, "%u of the checks failed", checker.failures);
}
