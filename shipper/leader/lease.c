#include "leader/lease.h"

#include "leader/columns.h"
#include "observe/log.h"

// The leader's statements all go through an index, even when a table has grown faster than its statistics.
static const char leader_settings[] =
    "SET outbox.is_leader = on; SET lock_timeout = '2s'; SET enable_seqscan = off; SET enable_bitmapscan = off;"
    "SET enable_hashjoin = off; SET enable_mergejoin = off; LISTEN outbox_review;"
    "SELECT current_setting('synchronous_standby_names')";

static const char take_sql[] =
    "UPDATE outbox.slots s"
    " SET epoch = epoch + 1, recovering = recovering OR $4, outbox_table = $3::text::regclass, table_name = $3,"
    "     coverage = (outbox.coverage($3::text, $2::text, $1::text)).fingerprint"
    " WHERE slot = $1"
    " RETURNING epoch, position, screen_until, recovering, EXISTS (SELECT FROM public.outbox_dlq WHERE slot = $1),"
    "           coalesce(kafka_cluster, '')";

bool lease_try_lock(Db *db, const Settings *settings, bool *locked, GError **error)
{
    return db_ask(db,
                  "SELECT pg_try_advisory_lock(" LEADER_LOCK ", hashtext($1)),"
                  "       set_config('idle_session_timeout', $2, false), set_config('tcp_user_timeout', $2, false)",
                  PARAMS(settings->slot, integer_digits(LEASE_TIMEOUT / MILLISECOND).text), locked, error);
}

bool refuse_synchronous_role(const char *synchronous_standby_names, GError **error)
{
    g_autofree char *lower = g_ascii_strdown(synchronous_standby_names, -1);
    g_auto(GStrv) names = g_strsplit_set(lower, " \t\r\n,()\"", -1);
    if (!g_strv_contains((const char **)names, "*") && !g_strv_contains((const char **)names, APPLICATION_NAME))
        return true;
    return FAIL(
        error, ERROR_SETTINGS,
        "synchronous_standby_names is '%s', so commits would wait for Kafka instead of a real standby; list your "
        "standbys by name: ALTER SYSTEM SET synchronous_standby_names = 'NAME, ...', then reload",
        synchronous_standby_names);
}

// Best effort: the caller is already failing with a better message, and the next attempt tries again.
void lease_note_coverage_gap(Db *db, const Settings *settings, const Table *table)
{
    db_run(db, "UPDATE outbox.slots SET coverage = NULL WHERE slot = $1 AND table_name = $2 AND source = $3",
           PARAMS(settings->slot, table->name, source_name(settings->source)), NULL);
}

bool lease_take(Lease *lease, Db *db, const Settings *settings, const Table *table, GError **error)
{
    g_autoptr(PGresult) standbys = db_query(db, leader_settings, NO_PARAMS, error);
    if (!standbys || (settings->source != SOURCE_POLL && !refuse_synchronous_role(db_text(standbys, 0, 0), error)))
        return false;
    g_autoptr(Registration) registration = registration_read(db, settings, table, error);
    if (!registration)
        return false;
    if (registration->coverage_gap)
        lease_note_coverage_gap(db, settings, table);
    if (!registration_is_usable(registration, settings, error) || !columns_verify(db, settings, table, error))
        return false;

    const char *loss = registration->loss;
    if (!loss && registration->coverage_lapsed && registration->position != 0)
        loss = "its table was renamed, unlogged or unpublished for a time";
    g_autoptr(PGresult) taken = db_query(
        db, take_sql, PARAMS(settings->slot, source_name(settings->source), table->name, db_flag(loss)), error);
    if (!taken)
        return false;
    if (PQntuples(taken) == 0)
        return FAIL(error, ERROR_FAILED, "slot \"%s\" has just been dropped", settings->slot);
    if (!columns_remember(db, settings, table, error))
        return false;
    if (loss)
        log_line(
            LOG_ERROR,
            "the slot is lost (\"%s\": %s); once Kafka is reachable, events that may be undelivered will be resent "
            "from the table",
            settings->slot, loss);
    *lease = (Lease){
        .db = db,
        .settings = settings,
        .table = table,
        .epoch = integer_digits(db_integer(taken, 0, 0)),
        .position = db_lsn(taken, 0, 1),
        .screen_until = db_lsn(taken, 0, 2),
        .recovering = db_bool(taken, 0, 3),
        .no_prefilter = settings->no_prefilter,
        .has_dead_letters = db_bool(taken, 0, 4),
        .slot_lost = loss != NULL,
    };
    g_strlcpy(lease->kafka_cluster, db_text(taken, 0, 5), sizeof lease->kafka_cluster);
    return true;
}

bool lease_finish_recovery(Lease *lease, Lsn position, const char *watermark, GError **error)
{
    if (!db_run(lease->db,
                "UPDATE outbox.slots SET recovering = false, position = $3, screen_until = $3, watermark = $4"
                " WHERE slot = $1 AND (SELECT outbox.fence($1, $2))",
                PARAMS(lease->settings->slot, lease->epoch.text, lsn_digits(position).text, watermark), error))
        return false;
    lease->recovering = false;
    lease->position = position;
    lease->screen_until = position;
    return true;
}
