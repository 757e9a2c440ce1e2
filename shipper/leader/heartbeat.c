#include "leader/heartbeat.h"

// A store writes WAL, which would call for another store. So a quiet outbox stores only after this much of it.
#define QUIET_BYTES ((Lsn)16 << 20)
#define HEARTBEAT (2 * SECOND)
#define LAZY_STORE (5 * SECOND)

// The snapshot is older than the WAL position that follows it, and the commit flushes WAL past that position.
static const char pulse_sql[] =
    "WITH c AS (SELECT * FROM outbox.coverage($3::text, $4::text, $1::text)),"
    " stored AS ("
    "   UPDATE outbox.slots s"
    "   SET position = $6, watermark = coalesce(nullif($7, '0')::xid8, s.watermark),"
    "       waiting_since = to_timestamp(nullif($8::float8, 0) / 1e6), outbox_table = to_regclass($3)"
    "   FROM c WHERE $5 AND s.slot = $1 AND s.epoch = $2 AND s.coverage = c.fingerprint RETURNING 1)"
    " SELECT s.epoch = $2 AND $5 = EXISTS (SELECT FROM stored), c.problem, s.coverage <> c.fingerprint,"
    "        pg_snapshot_xmin(pg_current_snapshot()), pg_snapshot_xmax(pg_current_snapshot()),"
    "        pg_current_wal_insert_lsn(), current_setting('synchronous_standby_names'), r.active_pid, r.restart_lsn"
    " FROM c LEFT JOIN outbox.slots s ON s.slot = $1 LEFT JOIN pg_replication_slots r ON r.slot_name = $1::name";

enum {
    STILL_LEADING,
    COVERAGE_GAP,
    COVERAGE_CHANGED,
    SNAPSHOT_XMIN,
    SNAPSHOT_XMAX,
    WAL_END,
    STANDBY_NAMES,
    WALSENDER_PID,
    RESTART_LSN,
};

void pulse_init(Pulse *pulse, Lease *lease, Micros now)
{
    // The first store also replaces what the last leader left: its watermark may be old, and its wait over.
    *pulse = (Pulse){.lease = lease, .events_settled = true, .sent_at = now, .confirmed_at = now, .waiting_since = -1};
}

static bool candidate_is_settled(const Pulse *pulse, Progress progress)
{
    return pulse->candidate_xid && progress.settled >= pulse->candidate_lsn;
}

static Micros waiting_since(Progress progress)
{
    return progress.oldest_commit && g_get_real_time() - progress.oldest_commit > SECOND ? progress.oldest_commit : 0;
}

static Micros store_due(const Pulse *pulse, Progress progress)
{
    Lsn stored = pulse->lease->position;
    if (progress.settled > stored) {
        bool ready = candidate_is_settled(pulse, progress) && pulse->watermark < pulse->wanted_watermark;
        if (pulse->events_settled || progress.settled - stored >= QUIET_BYTES ||
            (ready && pulse->candidate_xid >= pulse->wanted_watermark))
            return pulse->stored_at + SECOND;
        // An open transaction holds the watermark back; or the slot frees old WAL only when it hears from us again.
        if (ready || (pulse->restart_lsn && stored > pulse->restart_lsn + QUIET_BYTES))
            return pulse->stored_at + LAZY_STORE;
    }
    return waiting_since(progress) != pulse->waiting_since ? pulse->stored_at + HEARTBEAT : NEVER;
}

Micros pulse_due(const Pulse *pulse, Progress progress)
{
    return pulse->in_flight ? NEVER : MIN(pulse->sent_at + HEARTBEAT, store_due(pulse, progress));
}

bool pulse_send(Pulse *pulse, Progress progress, bool last, Micros now, GError **error)
{
    const Lease *lease = pulse->lease;
    progress.settled = MAX(progress.settled, lease->position);
    pulse->in_flight = true;
    pulse->sent = progress;
    pulse->sent_at = now;
    pulse->storing = last || now >= store_due(pulse, progress);
    pulse->storing_events = pulse->storing && pulse->events_settled && progress.settled > lease->position;
    if (pulse->storing) {
        pulse->stored_at = now;
        pulse->events_settled &= !pulse->storing_events;
        pulse->waiting_since = waiting_since(progress);
        if (candidate_is_settled(pulse, progress)) {
            pulse->watermark = pulse->candidate_xid;
            pulse->candidate_xid = 0;
        }
    }
    return db_send(lease->db, pulse_sql,
                   PARAMS(lease->settings->slot, lease->epoch.text, lease->table->name,
                          source_name(lease->settings->source), db_flag(pulse->storing),
                          lsn_digits(progress.settled).text, integer_digits((int64_t)pulse->watermark).text,
                          integer_digits(pulse->waiting_since).text),
                   error);
}

static bool verify(const Pulse *pulse, const PGresult *answer, GError **error)
{
    const Lease *lease = pulse->lease;
    const char *slot = lease->settings->slot;
    if (db_text(answer, 0, COVERAGE_GAP)) {
        lease_note_coverage_gap(lease->db, lease->settings, lease->table);
        return FAIL(error, ERROR_SETTINGS, "%s", db_text(answer, 0, COVERAGE_GAP));
    }
    if (db_bool(answer, 0, COVERAGE_CHANGED))
        return FAIL(error, ERROR_FAILED, "publication \"%s\" was altered", slot);
    if (!db_bool(answer, 0, STILL_LEADING))
        return FAIL(error, ERROR_FAILED, "this shipper no longer leads slot \"%s\": it was taken over or dropped",
                    slot);
    if (!pulse->sent.walsender_pid)
        return true;
    if (db_integer(answer, 0, WALSENDER_PID) != pulse->sent.walsender_pid)
        return FAIL(error, ERROR_FAILED,
                    "lost the replication connection: the server no longer streams slot \"%s\" to us", slot);
    return refuse_synchronous_role(db_text(answer, 0, STANDBY_NAMES), error);
}

bool pulse_finish(Pulse *pulse, GError **error)
{
    if (!pulse->in_flight)
        return true;
    pulse->in_flight = false;
    g_autoptr(PGresult) answer = db_finish(pulse->lease->db, error);
    if (!answer || !verify(pulse, answer, error))
        return false;
    pulse->confirmed_at = pulse->sent_at;
    pulse->restart_lsn = db_lsn(answer, 0, RESTART_LSN);
    if (pulse->storing)
        pulse->lease->position = pulse->sent.settled;
    if (pulse->storing_events)
        pulse->wanted_watermark = (uint64_t)db_integer(answer, 0, SNAPSHOT_XMAX);
    if (pulse->storing && pulse->sent.walsender_pid && !pulse->candidate_xid) {
        pulse->candidate_xid = (uint64_t)db_integer(answer, 0, SNAPSHOT_XMIN);
        pulse->candidate_lsn = db_lsn(answer, 0, WAL_END);
    }
    return true;
}

bool pulse_receive(Pulse *pulse, GError **error)
{
    Db *db = pulse->lease->db;
    if (!pulse->in_flight) {
        bool connected = db_receive(db, error);
        PQisBusy(db->conn); // parses what has arrived: notifications, or the reason for a shutdown
        return connected;
    }
    return !db_wait(db, 0) || pulse_finish(pulse, error);
}
