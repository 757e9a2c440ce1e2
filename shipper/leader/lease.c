// One instance ships a slot at a time. It holds an advisory lock, which the server frees when its session ends or
// falls silent. The lock alone is not enough, as a leader that was frozen may wake up and write. So each new leader
// raises the slot's epoch before anything else, and each of its writes checks the epoch under a lock on the slot's row:
// a former leader can change nothing. `init` raises the epoch too, to depose a leader.
//
// Taking the lease is also when it is decided whether the stream can go on from the stored position. It cannot if the
// replication slot is lost; if coverage was broken, which means that the source may have missed inserts (see
// outbox.coverage); or if decoding keeps failing there. The slot is then replaced and the table scanned, except where
// that could lose an event that the old slot still has: then an operator must agree first (see outbox.question).
#include "leader/lease.h"

#include "leader/columns.h"
#include "leader/destination.h"
#include "observe/log.h"
#include "record/judge.h"
#include "source/slot.h"

#define FENCED " WHERE slot = $1 AND (SELECT outbox.fence($1, $2))"

#define SQLSTATE_INTERNAL_ERROR "XX000"

enum {
    // After this many at one position the prefilter is left out. One more, and outbox.is_undecodable holds.
    ERRORS_WITH_PREFILTER = 2
};

// The leader's statements all go through an index, even when a table has grown faster than its statistics.
static const char leader_settings[] =
    "SET outbox.is_leader = on; SET lock_timeout = '2s'; SET enable_seqscan = off; SET enable_bitmapscan = off;"
    "SET enable_hashjoin = off; SET enable_mergejoin = off; LISTEN outbox_review;"
    "SELECT current_setting('synchronous_standby_names')";

// $3 is the table, $4 whether a recovery must begin.
static const char begin_sql[] =
    "UPDATE outbox.slots"
    " SET recovering = recovering OR $4, outbox_table = $3::text::regclass, table_name = $3,"
    "     coverage = (outbox.coverage($3::text, source, slot)).fingerprint,"
    "     decoding_error_position = CASE WHEN NOT $4 THEN decoding_error_position END" FENCED
    " RETURNING position, screen_until, recovering, pg_current_wal_flush_lsn() AS wal_end,"
    "           EXISTS (SELECT FROM public.outbox_dlq WHERE slot = $1) AS has_dead_letters";

bool lease_verify_options(Db *db, const Settings *settings, const Table *table, const Registration *registration,
                          GError **error)
{
    return registration_matches(registration, settings, error) && columns_verify(db, settings, table, error) &&
           destination_verify(db, settings, table, error);
}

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

// So that the table is scanned once the gap is mended. If this fails, the next attempt tries again.
static void note_broken_coverage(const Lease *lease)
{
    db_run(lease->db, "UPDATE outbox.slots SET coverage = NULL" FENCED,
           PARAMS(lease->settings->slot, lease->epoch.text), NULL);
}

// Best effort: an error that is not counted comes again.
void lease_note_failure(const Lease *lease, const GError *failure)
{
    if (!db_error_is(failure, SQLSTATE_INTERNAL_ERROR) || lease->recovering || lease->settings->source == SOURCE_POLL)
        return;
    db_run(
        lease->db,
        "UPDATE outbox.slots SET decoding_error = $3, decoding_error_at = now(), decoding_error_position = position,"
        "  decoding_errors = CASE WHEN decoding_error_position = position THEN decoding_errors + 1 ELSE 1 END" FENCED,
        PARAMS(lease->settings->slot, lease->epoch.text, failure->message), NULL);
}

static bool prepare_session(Db *db, const Settings *settings, GError **error)
{
    g_autoptr(PGresult) standbys = db_query(db, leader_settings, NO_PARAMS, error);
    if (!standbys)
        return false;
    if (settings->source == SOURCE_POLL)
        return true;
    return refuse_synchronous_role(db_text(standbys, 0, 0), error) && slot_verify_server(db, settings, error);
}

static bool raise_epoch(Lease *lease, GError **error)
{
    const char *slot = lease->settings->slot;
    g_autoptr(PGresult) raised = db_query(
        lease->db, "UPDATE outbox.slots SET epoch = epoch + 1 WHERE slot = $1 RETURNING epoch", PARAMS(slot), error);
    if (!raised)
        return false;
    if (PQntuples(raised) == 0)
        return FAIL(error, ERROR_SETTINGS, SLOT_NOT_SET_UP, slot);
    lease->epoch = integer_digits(db_integer(raised, 0, 0));
    return true;
}

// If this fails, the coverage's own message says what to do.
static void publish_children(const Lease *lease)
{
    g_autoptr(GError) refusal = NULL;
    g_autoptr(PGresult) added =
        db_query(lease->db, "SELECT outbox.publish_children($1)", PARAMS(lease->settings->slot), &refusal);
    if (!added)
        log_line(LOG_WARNING, "cannot add to the publication: %s", refusal->message);
    for (int row = 0; added && row < PQntuples(added); row++)
        log_line(LOG_INFO, "added %s to the publication", db_text(added, row, 0));
}

// The options are judged once more, since consent may have been given to others just before the epoch rose.
static Registration *examine_slot(const Lease *lease, GError **error)
{
    const Settings *settings = lease->settings;
    g_autoptr(Registration) registration = registration_read(lease->db, settings, lease->table, error);
    if (!registration || !lease_verify_options(lease->db, settings, lease->table, registration, error))
        return NULL;
    if (!db_run(lease->db, "SELECT outbox.review($1)", PARAMS(settings->slot), error))
        return NULL;
    if (!registration->coverage_gap)
        return g_steal_pointer(&registration);
    note_broken_coverage(lease);
    publish_children(lease);
    return registration_read(lease->db, settings, lease->table, error);
}

static bool begin_term(Lease *lease, const Registration *registration, const char *loss, GError **error)
{
    const Settings *settings = lease->settings;
    g_autoptr(PGresult) row = db_query(
        lease->db, begin_sql, PARAMS(settings->slot, lease->epoch.text, lease->table->name, db_flag(loss)), error);
    if (!row)
        return false;
    lease->position = db_lsn(row, 0, db_column(row, "position"));
    lease->screen_until = db_lsn(row, 0, db_column(row, "screen_until"));
    lease->recovering = db_bool(row, 0, db_column(row, "recovering"));
    lease->has_dead_letters = db_bool(row, 0, db_column(row, "has_dead_letters"));
    lease->slot_lost = loss != NULL;
    g_strlcpy(lease->kafka_cluster, registration->kafka_cluster, sizeof lease->kafka_cluster);
    if (loss) {
        log_line(LOG_ERROR,
                 "the slot is lost (\"%s\": %s); once Kafka is reachable, events that may be undelivered will be "
                 "resent from the table",
                 settings->slot, loss);
    } else if (registration->decoding_errors >= ERRORS_WITH_PREFILTER && settings->source == SOURCE_DECODER &&
               !lease->no_prefilter) {
        log_line(LOG_WARNING, "decoding keeps failing after %s; trying without the prefilter",
                 lsn_digits(lease->position).text);
        lease->no_prefilter = true;
        lease->prefilter_from = db_lsn(row, 0, db_column(row, "wal_end"));
    }
    return true;
}

bool lease_take(Lease *lease, Db *db, const Settings *settings, const Table *table, GError **error)
{
    *lease = (Lease){.db = db, .settings = settings, .table = table, .no_prefilter = settings->no_prefilter};
    if (!prepare_session(db, settings, error) || !raise_epoch(lease, error))
        return false;
    g_autoptr(Registration) registration = examine_slot(lease, error);
    if (!registration)
        return false;
    if (registration->is_copy)
        return FAIL(error, ERROR_SETTINGS, "%s", registration->question);
    if (!registration_is_usable(registration, settings, error) ||
        !judge_order(table, registration->allows_unordered_recovery, error))
        return false;
    // While the question stands, decoding is tried now and then: a new plugin or server may have mended it.
    if (registration->question && !registration->may_decode_again)
        return FAIL(error, ERROR_SETTINGS, "%s", registration->question);
    if (!columns_remember(db, settings, table, lease->epoch.text, error) ||
        !destination_remember(db, settings, table, lease->epoch.text, error))
        return false;
    return begin_term(lease, registration, registration->question ? NULL : registration->loss, error);
}

bool lease_may_replace_slot(const Lease *lease, GError **error)
{
    g_autoptr(PGresult) question = db_query(lease->db, "SELECT outbox.begin_replacing($1, $2)",
                                            PARAMS(lease->settings->slot, lease->epoch.text), error);
    if (question && db_text(question, 0, 0))
        return FAIL(error, ERROR_SETTINGS, "%s", db_text(question, 0, 0));
    return question != NULL;
}

bool lease_finish_recovery(Lease *lease, Lsn position, const char *watermark, GError **error)
{
    if (!db_run(lease->db,
                "UPDATE outbox.slots SET recovering = false, position = $3, watermark = $4,"
                " screen_until = pg_current_wal_insert_lsn()" FENCED,
                PARAMS(lease->settings->slot, lease->epoch.text, lsn_digits(position).text, watermark), error))
        return false;
    lease->recovering = false;
    lease->position = position;
    lease->screen_until = position;
    return true;
}
