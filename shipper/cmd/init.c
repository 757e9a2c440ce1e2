// `init`: brings the database to where `run` can start, and changes nothing that is already so.
#include "cmd/commands.h"
#include "cmd/preflight.h"
#include "db/migrate.h"
#include "leader/lease.h"
#include "observe/log.h"
#include "source/slot.h"
#include "upkeep/upkeep.h"

typedef struct {
    Db *db;
    Db *replication; // NULL for the poll source
    const Settings *settings;
    const Table *table;
} Setup;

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

static bool check_rights(const Setup *setup, GError **error)
{
    g_autoptr(GPtrArray) findings = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GPtrArray) advice = g_ptr_array_new_with_free_func(g_free);
    if (!preflight_rights(setup->db, setup->settings, setup->table, findings, error) ||
        !preflight_advice(setup->db, setup->table, advice, error))
        return false;
    for (guint i = 0; i < advice->len; i++)
        log_line(LOG_WARNING, "%s", (const char *)advice->pdata[i]);
    return refuse_findings(findings, error);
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

// A publication of our name that covers some other table belongs to someone else, and is left alone.
static bool publish_table(const Setup *setup, GError **error)
{
    const char *slot = setup->settings->slot;
    g_autoptr(PGresult) publication =
        db_query(setup->db,
                 "SELECT p.puballtables OR EXISTS (SELECT FROM pg_publication_namespace WHERE pnpubid = p.oid)"
                 "    OR EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid <> $2::regclass)"
                 " FROM pg_publication p WHERE p.pubname = $1",
                 PARAMS(slot, setup->table->name), error);
    if (!publication)
        return false;
    bool exists = PQntuples(publication) > 0;
    if (exists && db_bool(publication, 0, 0))
        return FAIL(error, ERROR_SETTINGS, "publication \"%s\" covers other tables; drop it, or choose another --slot",
                    slot);
    g_autofree char *sql = g_strdup_printf("DROP PUBLICATION IF EXISTS \"%s\"; CREATE PUBLICATION \"%s\" FOR TABLE %s"
                                           " WITH (publish = 'insert', publish_via_partition_root = true)",
                                           slot, slot, setup->table->name);
    if (db_run(setup->db, sql, NO_PARAMS, error))
        return true;
    g_prefix_error(error, "cannot create the publication, which needs the table's owner and CREATE on the database: ");
    return false;
}

// While we hold it, a shipper that is already started waits as a standby.
static bool take_lease(const Setup *setup, GError **error)
{
    bool locked = false;
    for (int tries = 0; tries < 50 && !locked; tries++) {
        g_usleep(tries ? 100 * MILLISECOND : 0);
        if (!lease_try_lock(setup->db, setup->settings, &locked, error))
            return false;
    }
    return locked ||
           FAIL(error, ERROR_FAILED, "a shipper is running on slot \"%s\"; stop it first", setup->settings->slot);
}

static bool has_rows(const Setup *setup, bool *any, GError **error)
{
    g_autofree char *published_at = table_column_sql(setup->table, ROLE_PUBLISHED_AT);
    g_autofree char *sql = g_strdup_printf("SELECT EXISTS (SELECT FROM %s WHERE %s IS NULL)", setup->table->name,
                                           published_at ? published_at : "NULL");
    return db_ask(setup->db, sql, NO_PARAMS, any, error);
}

// The row comes before the slot and is marked as recovering, so that an init that is killed leaves `run` able to go on.
static bool register_slot(const Setup *setup, GError **error)
{
    const Settings *settings = setup->settings;
    return db_run(
        setup->db,
        "INSERT INTO outbox.slots (slot, source, outbox_table, table_name, coverage, recovering, watermark)"
        " VALUES ($1::text, $2::text, $3::text::regclass, $3, (outbox.coverage($3, $2, $1)).fingerprint, $2 <> 'poll',"
        "         CASE WHEN $4 THEN pg_snapshot_xmin(pg_current_snapshot()) END)",
        PARAMS(settings->slot, source_name(settings->source), setup->table->name, db_flag(!settings->ship_existing)),
        error);
}

static bool create_slot(const Setup *setup, bool exists, GError **error)
{
    const Settings *settings = setup->settings;
    if (!exists) {
        log_progress("creating the slot");
        g_autoptr(PGresult) created =
            slot_create(setup->replication, setup->db, settings, settings->slot, SLOT_PERMANENT, error);
        if (!created)
            return false;
    }
    // Rows that came in while the slot was being made are not in it, and are not "existing" ones to be skipped either.
    bool scan = false;
    if (!settings->skip_existing && !has_rows(setup, &scan, error))
        return false;
    if (scan)
        say("The next run sends the rows that are already in %s.", setup->table->name);
    return scan || db_run(setup->db,
                          "UPDATE outbox.slots SET recovering = false, position = r.confirmed_flush_lsn,"
                          "   watermark = CASE WHEN NOT $2 THEN watermark END"
                          " FROM pg_replication_slots r WHERE slot = $1::text AND r.slot_name = $1::name",
                          PARAMS(settings->slot, db_flag(exists)), error);
}

static bool skip_unpublished(const Setup *setup, GError **error)
{
    g_autofree char *column = table_column_sql(setup->table, ROLE_PUBLISHED_AT);
    g_autofree char *sql =
        g_strdup_printf("UPDATE %s SET %s = now() WHERE %s IS NULL", setup->table->name, column, column);
    return !setup->settings->skip_existing || db_run(setup->db, sql, NO_PARAMS, error);
}

static bool add_slot(const Setup *setup, const Registration *registration, GError **error)
{
    const Settings *settings = setup->settings;
    bool exists = registration->slot_plugin != NULL;
    if (exists &&
        (settings->source != SOURCE_DECODER || !g_str_equal(registration->slot_plugin, slot_plugin(settings))))
        return FAIL(error, ERROR_SETTINGS,
                    "a replication slot \"%s\" exists that init did not make; choose another --slot, or "
                    "remove it with SELECT pg_drop_replication_slot('%s')",
                    settings->slot, settings->slot);
    bool any_rows = false;
    if (!take_lease(setup, error) || !has_rows(setup, &any_rows, error))
        return false;
    if (any_rows && !settings->ship_existing && !settings->skip_existing)
        return FAIL(error, ERROR_SETTINGS,
                    "%s already has rows; say whether to send them, with --ship-existing or --skip-existing",
                    setup->table->name);
    if (settings->source == SOURCE_POLL)
        return skip_unpublished(setup, error) && register_slot(setup, error);
    if ((settings->source == SOURCE_PGOUTPUT && !publish_table(setup, error)) || !register_slot(setup, error))
        return false;
    if (create_slot(setup, exists, error))
        return true;
    db_run(setup->db, "DELETE FROM outbox.slots WHERE slot = $1", PARAMS(settings->slot), NULL);
    return false;
}

// The old slot is of no use to the new source, so the next run treats it as lost and bridges the gap from the table.
static bool change_source(const Setup *setup, const Registration *registration, GError **error)
{
    const Settings *settings = setup->settings;
    if (settings->source == SOURCE_POLL || g_str_equal(registration->source, source_name(SOURCE_POLL)))
        return FAIL(error, ERROR_SETTINGS,
                    "slot \"%s\" was set up for --source %s; to change to or from poll, run "
                    "outbox-shipper drop with the old source first",
                    settings->slot, registration->source);
    return take_lease(setup, error) &&
           db_run(setup->db,
                  "UPDATE outbox.slots SET source = $2, recovering = true, epoch = epoch + 1 WHERE slot = $1",
                  PARAMS(settings->slot, source_name(settings->source)), error);
}

static bool prepare_slot(const Setup *setup, GError **error)
{
    const Settings *settings = setup->settings;
    g_autoptr(Registration) before = registration_read(setup->db, settings, setup->table, error);
    if (!before || !registration_is_ours(before, settings, error))
        return false;
    if (!before->exists && !add_slot(setup, before, error))
        return false;
    if (before->exists && !g_str_equal(before->source, source_name(settings->source)) &&
        !change_source(setup, before, error))
        return false;
    if (before->exists && before->coverage_gap && settings->source == SOURCE_PGOUTPUT && !publish_table(setup, error))
        return false;

    g_autoptr(Registration) after = registration_read(setup->db, settings, setup->table, error);
    if (after && after->loss)
        say("Slot \"%s\" is lost: %s. The next run recovers from the table.", settings->slot, after->loss);
    return after && registration_is_usable(after, settings, error);
}

bool command_init(const Settings *settings, GError **error)
{
    g_autoptr(Db) db = db_connect(settings, COMMAND_TIMEOUT, error);
    Setup setup = {.db = db, .settings = settings};
    bool ready = db && check_server(&setup, error);
    g_autoptr(Db) replication = setup.replication;
    g_autoptr(Table) table =
        ready && migrations_apply(db, settings, error) ? table_describe(db, settings, error) : NULL;
    setup.table = table;
    if (!table || !check_rights(&setup, error) || !prepare_partitions(&setup, error) || !prepare_slot(&setup, error))
        return false;
    say("Slot \"%s\" is ready to ship %s. Next: outbox-shipper run --brokers HOST:PORT --topic NAME", settings->slot,
        table->name);
    return true;
}
