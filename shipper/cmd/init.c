// `init`: brings the database to where `run` can start, and changes nothing that is already so.
#include "cmd/cluster.h"
#include "cmd/commands.h"
#include "cmd/preflight.h"
#include "cmd/setup.h"
#include "db/migrate.h"
#include "leader/destination.h"
#include "observe/log.h"
#include "record/judge.h"
#include "source/slot.h"
#include "upkeep/upkeep.h"

static bool refuse_findings(const GPtrArray *findings, GError **error)
{
    for (guint i = 0; i < findings->len; i++)
        log_line(LOG_ERROR, "%s", (const char *)findings->pdata[i]);
    return findings->len == 0 || FAIL(error, ERROR_SETTINGS, "fix the above, then run init again");
}

static bool check_server(Setup *setup, GError **error)
{
    g_autoptr(GPtrArray) findings = g_ptr_array_new_with_free_func(g_free);
    if (!preflight_server(setup->db, setup->settings, findings, error))
        return false;
    g_autoptr(GError) refusal = NULL;
    if (setup->settings->source != SOURCE_POLL &&
        !(setup->replication = slot_connect(setup->db, setup->settings, &refusal)))
        g_ptr_array_add(findings, g_strdup(refusal->message));
    return refuse_findings(findings, error);
}

static bool check_table(const Setup *setup, const Registration *registration, GError **error)
{
    const Settings *settings = setup->settings;
    if (!registration_is_ours(registration, settings, error))
        return false;
    g_autoptr(GPtrArray) findings = g_ptr_array_new_with_free_func(g_free);
    if (!preflight_rights(setup->db, settings, setup->table, findings, error) || !refuse_findings(findings, error))
        return false;
    return judge_order(setup->table, settings->allow_unordered_recovery || registration->allows_unordered_recovery,
                       error);
}

static bool prepare_partitions(const Setup *setup, GError **error)
{
    Db *db = setup->db;
    if (setup->settings->manage_partitions &&
        (!upkeep_can_manage(db, setup->table, error) ||
         !db_run(db, "INSERT INTO outbox.managed_tables VALUES ($1) ON CONFLICT DO NOTHING", PARAMS(setup->table->name),
                 error)))
        return false;
    return setup->settings->no_upkeep || upkeep_create_partitions(db, setup->settings, setup->table, error);
}

static bool store_consents(const Setup *setup, GError **error)
{
    const Settings *settings = setup->settings;
    bool polls = settings->source == SOURCE_POLL;
    if (settings->prune_published && !polls)
        say("--prune-published does nothing, as it is for --source poll.");
    return db_run(setup->db,
                  "UPDATE outbox.slots SET prunes_published = prunes_published OR $2,"
                  "                        allows_unordered_recovery = allows_unordered_recovery OR $3"
                  " WHERE slot = $1 AND ($2 > prunes_published OR $3 > allows_unordered_recovery)",
                  PARAMS(settings->slot, db_flag(settings->prune_published && polls),
                         db_flag(settings->allow_unordered_recovery)),
                  error);
}

// What init is not told, or cannot find out, stays as it is.
static bool accept_changes(const Setup *setup, GError **error)
{
    const Settings *settings = setup->settings;
    g_autoptr(GError) unknown = NULL;
    g_autofree char *cluster = cluster_ask_id(settings, &unknown);
    g_autoptr(GPtrArray) changes = g_ptr_array_new_with_free_func(g_free);
    if (!destination_accept(setup->db, settings, setup->table, cluster, changes, error))
        return false;
    for (guint i = 0; i < changes->len; i++)
        say("Accepted: %s.", (const char *)changes->pdata[i]);
    if (changes->len == 0)
        say("--accept-changes does nothing, as these options change nothing that needs consent.");
    if (!settings->topic)
        say("The topic stays as it is, as --topic is not given.");
    if (!cluster)
        say("The Kafka cluster stays as it is: %s.", unknown->message);
    return true;
}

static bool acknowledge_loss(const Setup *setup, GError **error)
{
    const char *slot = setup->settings->slot;
    g_autoptr(json_t) health = health_read(setup->db, setup->settings, error);
    g_autoptr(PGresult) row =
        health ? db_query(setup->db, "SELECT * FROM outbox.acknowledge_loss($1)", PARAMS(slot), error) : NULL;
    if (!row)
        return false;
    bool reported = db_bool(row, 0, db_column(row, "reported"));
    bool given_up = db_bool(row, 0, db_column(row, "given_up"));
    const char *from = json_string_value(json_object_get(json_object_get(health, "possible_loss"), "from"));
    if (reported)
        say("Cleared the report that events since %s may be lost.", from ? from : "an unknown time");
    if (given_up)
        say("Slot \"%s\" is given up. Undelivered events whose rows are gone from the table will be lost.", slot);
    if (!reported && !given_up)
        say("--acknowledge-loss does nothing, as no loss is reported or waits for consent.");
    return true;
}

// Fails if `run` would not ship with these options.
static bool conclude(const Setup *setup, GError **error)
{
    const Settings *settings = setup->settings;
    g_autoptr(GPtrArray) notes = g_ptr_array_new_with_free_func(g_free);
    if (!judge_advise(setup->db, setup->table, notes, error) ||
        !preflight_removals(setup->db, settings, setup->table, notes, error))
        return false;
    for (guint i = 0; i < notes->len; i++)
        log_line(LOG_WARNING, "%s", (const char *)notes->pdata[i]);
    g_autoptr(Registration) registration = registration_read(setup->db, settings, setup->table, error);
    if (!registration || !registration_is_usable(registration, settings, error))
        return false;
    if (registration->question)
        return FAIL(error, ERROR_SETTINGS, "%s", registration->question);
    // init is often run without the options of the record, so a difference here need not be one of the shipper's.
    g_autoptr(GError) difference = NULL;
    if (!destination_verify(setup->db, settings, setup->table, &difference))
        log_line(LOG_WARNING, "%s", difference->message);
    if (registration->loss)
        say("Slot \"%s\" is lost: %s. The next run recovers from the table.", settings->slot, registration->loss);
    say("Slot \"%s\" is ready to ship %s. Next: outbox-shipper run --brokers HOST:PORT --topic NAME", settings->slot,
        setup->table->name);
    return true;
}

static bool prepare_slot(const Setup *setup, GError **error)
{
    const Settings *settings = setup->settings;
    g_autoptr(Registration) registration = registration_read(setup->db, settings, setup->table, error);
    if (!registration || !check_table(setup, registration, error) || !prepare_partitions(setup, error))
        return false;
    bool prepared = registration->exists ? setup_revise_slot(setup, registration, error)
                                         : setup_add_slot(setup, registration, error);
    if (!prepared || !store_consents(setup, error))
        return false;
    if (settings->accept_changes && !accept_changes(setup, error))
        return false;
    if (settings->acknowledge_loss && !acknowledge_loss(setup, error))
        return false;
    return conclude(setup, error);
}

bool command_init(const Settings *settings, GError **error)
{
    g_autoptr(Db) db = db_connect(settings, COMMAND_TIMEOUT, error);
    if (!db)
        return false;
    Setup setup = {.db = db, .settings = settings};
    bool suitable = check_server(&setup, error);
    g_autoptr(Db) replication = setup.replication;
    if (!suitable || !migrations_apply(db, settings, error))
        return false;
    g_autoptr(Table) table = table_describe(db, settings, error);
    setup.table = table;
    return table && prepare_slot(&setup, error);
}
