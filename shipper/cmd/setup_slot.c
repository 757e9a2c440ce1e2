// Making a slot, and the changes to one that take an operator: another source, a replaced table, a restored database.
#include "cmd/commands.h"
#include "cmd/setup.h"
#include "leader/lease.h"
#include "observe/log.h"
#include "record/mark.h"
#include "source/slot.h"

// While we hold it, a shipper that is already started waits as a standby.
static bool take_lock(const Setup *setup, GError **error)
{
    for (int tries = 0; tries < 50; tries++) {
        bool locked = false;
        if (!lease_try_lock(setup->db, setup->settings, &locked, error))
            return false;
        if (locked)
            return true;
        g_usleep(100 * MILLISECOND);
    }
    return FAIL(error, ERROR_FAILED, "a shipper is running on slot \"%s\"; stop it first", setup->settings->slot);
}

static bool has_rows(const Setup *setup, bool *any, GError **error)
{
    g_autofree char *unpublished = mark_unpublished_sql(setup->table);
    g_autofree char *sql = g_strdup_printf("SELECT EXISTS (SELECT FROM %s WHERE %s)", setup->table->name,
                                           unpublished ? unpublished : "true");
    return db_ask(setup->db, sql, NO_PARAMS, any, error);
}

// Such a table can be neither streamed nor published.
static bool refuse_unlogged_members(const Setup *setup, GError **error)
{
    g_autoptr(PGresult) gap =
        db_query(setup->db, "SELECT problem FROM outbox.coverage($1, $2, NULL)",
                 PARAMS(setup->table->name, setup->settings->source == SOURCE_POLL ? "poll" : "decoder"), error);
    if (gap && db_text(gap, 0, 0))
        return FAIL(error, ERROR_SETTINGS, "%s", db_text(gap, 0, 0));
    return gap != NULL;
}

// The row comes before the slot and is marked as recovering, so that an init that is killed leaves `run` able to go on.
// Rows that were removed before now are nothing to this slot, so the first sample and `settled_at` share one time.
static bool register_slot(const Setup *setup, GError **error)
{
    const Settings *settings = setup->settings;
    return db_run(setup->db, "BEGIN", NO_PARAMS, error) &&
           db_run(
               setup->db,
               "INSERT INTO outbox.slots (slot, source, outbox_table, table_name, coverage, recovering, watermark,"
               "                          shipped_existing, allows_unordered_recovery, settled_at)"
               " VALUES ($1::text, $2::text, $3::text::regclass, $3, (outbox.coverage($3, $2, $1)).fingerprint,"
               "         $2 <> 'poll', CASE WHEN NOT $4 THEN pg_snapshot_xmin(pg_current_snapshot()) END, $4, $5, now())",
               PARAMS(settings->slot, source_name(settings->source), setup->table->name,
                      db_flag(settings->ship_existing), db_flag(settings->allow_unordered_recovery)),
               error) &&
           db_run(setup->db, "SELECT outbox.review($1)", PARAMS(settings->slot), error) &&
           db_run(setup->db, "COMMIT", NO_PARAMS, error);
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
    if (scan) {
        say("The next run sends the rows that are already in %s.", setup->table->name);
        return true;
    }
    return db_run(setup->db,
                  "UPDATE outbox.slots SET recovering = false, position = r.confirmed_flush_lsn,"
                  "   watermark = CASE WHEN NOT $2 THEN watermark END"
                  " FROM pg_replication_slots r WHERE slot = $1::text AND r.slot_name = $1::name",
                  PARAMS(settings->slot, db_flag(exists)), error);
}

static const char *existing_option(const Settings *settings)
{
    if (settings->ship_existing)
        return "--ship-existing";
    return settings->skip_existing ? "--skip-existing" : NULL;
}

bool setup_add_slot(const Setup *setup, const Registration *registration, GError **error)
{
    const Settings *settings = setup->settings;
    bool exists = registration->slot_plugin != NULL;
    if (exists &&
        (settings->source != SOURCE_DECODER || !g_str_equal(registration->slot_plugin, slot_plugin(settings))))
        return FAIL(error, ERROR_SETTINGS,
                    "a replication slot \"%s\" exists that init did not make; choose another --slot, or "
                    "run: SELECT pg_drop_replication_slot('%s')",
                    settings->slot, settings->slot);
    bool any_rows = false;
    if (!refuse_unlogged_members(setup, error) || !take_lock(setup, error) || !has_rows(setup, &any_rows, error))
        return false;
    if (any_rows && !existing_option(settings))
        return FAIL(error, ERROR_SETTINGS,
                    "%s already has rows; say whether to send them, with --ship-existing or --skip-existing",
                    setup->table->name);
    if (!any_rows && existing_option(settings))
        say("%s does nothing, as %s has no rows to send.", existing_option(settings), setup->table->name);

    if (settings->source == SOURCE_POLL) {
        if (settings->skip_existing && !mark_all_published(setup->db, setup->table, error))
            return false;
        return register_slot(setup, error);
    }
    if (settings->source == SOURCE_PGOUTPUT && !setup_publish(setup, error))
        return false;
    if (!register_slot(setup, error))
        return false;
    if (create_slot(setup, exists, error))
        return true;
    db_run(setup->db, "DELETE FROM outbox.slots WHERE slot = $1", PARAMS(settings->slot), NULL);
    return false;
}

// The slot starts afresh, but keeps its dead letters, its consents and any report of possible loss. A slot that
// pg_upgrade has carried over has every event since, and is kept unless the table is to be sent anyway.
static bool answer_for_copy(const Setup *setup, GError **error)
{
    const Settings *settings = setup->settings;
    Db *db = setup->db;
    bool carried_over = false;
    if (!take_lock(setup, error) || !db_run(db, "SELECT outbox.review($1)", PARAMS(settings->slot), error) ||
        !db_ask(db,
                "SELECT substring(s.home FROM '/.*') = substring(outbox.home() FROM '/.*')"
                " FROM outbox.slots s, outbox.valid_slot(s.slot) WHERE s.slot = $1",
                PARAMS(settings->slot), &carried_over, error))
        return false;
    bool polls = settings->source == SOURCE_POLL;
    if (polls && settings->skip_existing && !mark_all_published(db, setup->table, error))
        return false;
    if (!polls && !carried_over && !slot_drop(db, settings->slot, error))
        return false;
    // The first update lets the row's trigger clear what belongs to the old cluster, so the second may set a watermark.
    if (!db_run(db, "UPDATE outbox.slots SET epoch = epoch + 1 WHERE slot = $1", PARAMS(settings->slot), error) ||
        !db_run(db,
                "UPDATE outbox.slots SET home = outbox.home(), position = '0/0', screen_until = '0/0',"
                "   recovering = source <> 'poll', shipped_existing = $2, outbox_table = $3::text::regclass,"
                "   table_name = $3, coverage = (outbox.coverage($3, source, slot)).fingerprint,"
                "   replaced_at = CASE WHEN $4 THEN replaced_at ELSE now() END,"
                "   watermark = CASE WHEN NOT $2 THEN pg_snapshot_xmin(pg_current_snapshot()) END,"
                "   decoding_error_position = NULL"
                " WHERE slot = $1",
                PARAMS(settings->slot, db_flag(settings->ship_existing), setup->table->name, db_flag(carried_over)),
                error))
        return false;
    return polls || create_slot(setup, carried_over, error);
}

// Neither option may be taken for done when it is not. Repeating the first init is no mistake, though.
static bool refuse_idle_option(const Setup *setup, const Registration *registration, GError **error)
{
    const Settings *settings = setup->settings;
    if (settings->ship_existing && !registration->shipped_existing && settings->source != SOURCE_POLL)
        return FAIL(error, ERROR_SETTINGS,
                    "--ship-existing would do nothing, as slot \"%s\" is set up already; leave it out, or to send the "
                    "whole table run outbox-shipper drop, then outbox-shipper init --ship-existing",
                    settings->slot);
    if (existing_option(settings))
        say("%s does nothing, as slot \"%s\" is set up already.", existing_option(settings), settings->slot);
    return true;
}

// The old slot is of no use to the new source, so the next run replaces it and bridges the gap from the table.
static bool change_source(const Setup *setup, const Registration *registration, GError **error)
{
    const Settings *settings = setup->settings;
    if (settings->source == SOURCE_POLL || g_str_equal(registration->source, source_name(SOURCE_POLL)))
        return FAIL(error, ERROR_SETTINGS,
                    "slot \"%s\" was set up for --source %s; to change to or from poll, first run "
                    "outbox-shipper drop --source %s",
                    settings->slot, registration->source, registration->source);
    g_autoptr(PGresult) risk =
        db_query(setup->db, "SELECT outbox.risk_of_replacing(outbox.reviewed(s)) FROM outbox.slots s WHERE slot = $1",
                 PARAMS(settings->slot), error);
    if (!risk)
        return false;
    if (PQntuples(risk) > 0 && db_text(risk, 0, 0) && !settings->acknowledge_loss && !registration->is_copy)
        return FAIL(error, ERROR_SETTINGS,
                    "changing the source replaces slot \"%s\", which may have the only copy of some events, as %s; "
                    "stop the writers and let the shipper deliver those if it can, then run outbox-shipper init "
                    "--source %s --acknowledge-loss",
                    settings->slot, db_text(risk, 0, 0), source_name(settings->source));
    return take_lock(setup, error) &&
           db_run(setup->db,
                  "UPDATE outbox.slots SET source = $2, recovering = true, epoch = epoch + 1 WHERE slot = $1",
                  PARAMS(settings->slot, source_name(settings->source)), error);
}

// The old table has gone with its rows, which is a doubt like any removal unless they are known to have been copied.
static bool follow_replaced_table(const Setup *setup, GError **error)
{
    const char *slot = setup->settings->slot;
    if (!take_lock(setup, error))
        return false;
    say("%s was replaced by another table. The next run sends that one's rows, so those that were copied may be repeated.",
        setup->table->name);
    if (!setup_events_were_copied(setup))
        return true;
    return db_run(
        setup->db,
        "UPDATE outbox.slots SET removal_sample = outbox.sample_removals($2), doubted_at = NULL WHERE slot = $1",
        PARAMS(slot, setup->table->name), error);
}

bool setup_revise_slot(const Setup *setup, const Registration *registration, GError **error)
{
    const Settings *settings = setup->settings;
    if (registration->is_copy && !existing_option(settings))
        return FAIL(error, ERROR_SETTINGS, "%s", registration->question);
    if (!registration->is_copy && !refuse_idle_option(setup, registration, error))
        return false;
    bool keeps_source = g_str_equal(registration->source, source_name(settings->source));
    if (!keeps_source && !command_names_source())
        return registration_matches(registration, settings, error);
    bool needs_publishing = registration->coverage_gap && settings->source == SOURCE_PGOUTPUT;
    if (needs_publishing && !refuse_unlogged_members(setup, error))
        return false;
    if (needs_publishing && keeps_source && registration->table_replaced && !follow_replaced_table(setup, error))
        return false;
    if (!keeps_source && !change_source(setup, registration, error))
        return false;
    if (needs_publishing && !setup_publish(setup, error))
        return false;
    return !registration->is_copy || answer_for_copy(setup, error);
}
