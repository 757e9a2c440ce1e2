#include "leader/heartbeat.h"

#define INTERVAL (2 * SECOND)

static const char heartbeat_sql[] =
    "SELECT *, (extract(epoch FROM sampled_at) * 1e6)::bigint AS sampled_micros"
    " FROM outbox.heartbeat($1, $2, $3, $4, $5, nullif($6::pg_lsn, '0/0'), nullif($7::xid8, '0'),"
    "                       to_timestamp(nullif($8::float8, 0) / 1e6), $9,"
    "                       to_timestamp(nullif($10::float8, 0) / 1e6), $11)";

void heartbeat_init(Heartbeat *heartbeat, Lease *lease, Micros now)
{
    // The first beat stores, to replace what the last leader left: its watermark may be old, and its wait over.
    *heartbeat = (Heartbeat){
        .lease = lease,
        .position = {.events_settled = true},
        .sent_at = now,
        .confirmed_at = now,
        .waiting_since = -1,
        .knows_cluster = *lease->kafka_cluster != '\0',
    };
}

// A wait of under a second is not worth a write.
static Micros waiting_since(const Progress *progress)
{
    Micros oldest = progress->oldest_commit;
    return oldest && g_get_real_time() - oldest > SECOND ? oldest : 0;
}

static guint trouble_hash(const Progress *progress)
{
    return progress->trouble ? g_str_hash(progress->trouble) | 1 : 0;
}

static Micros store_due(const Heartbeat *heartbeat, const Progress *progress)
{
    if (progress->cluster && !heartbeat->knows_cluster)
        return 0;
    Micros due = position_due(&heartbeat->position, heartbeat->lease->position, progress->settled);
    if (waiting_since(progress) != heartbeat->waiting_since || trouble_hash(progress) != heartbeat->trouble_hash)
        return MIN(due, heartbeat->position.stored_at + INTERVAL);
    return due;
}

Micros heartbeat_due(const Heartbeat *heartbeat, const Progress *progress)
{
    return heartbeat->in_flight ? NEVER : MIN(heartbeat->sent_at + INTERVAL, store_due(heartbeat, progress));
}

bool heartbeat_send(Heartbeat *heartbeat, const Progress *progress, bool last, Micros now, GError **error)
{
    g_assert(!heartbeat->in_flight);
    const Lease *lease = heartbeat->lease;
    heartbeat->in_flight = true;
    heartbeat->sent_at = now;
    heartbeat->walsender_pid = progress->walsender_pid;
    heartbeat->storing = last || now >= store_due(heartbeat, progress);
    heartbeat->store = (Store){0};
    if (heartbeat->storing) {
        heartbeat->store = position_begin_store(&heartbeat->position, lease->position, progress->settled, now);
        heartbeat->waiting_since = waiting_since(progress);
        heartbeat->trouble_hash = trouble_hash(progress);
        heartbeat->knows_cluster |= progress->cluster != NULL;
    }
    // It may quote another server's words, and must be storable in any encoding.
    g_autofree char *valid = progress->trouble ? g_utf8_make_valid(progress->trouble, -1) : NULL;
    g_autofree char *trouble = valid ? g_str_to_ascii(valid, "C") : NULL;
    const Store *store = &heartbeat->store;
    return db_send(lease->db, heartbeat_sql,
                   PARAMS(lease->settings->slot, lease->epoch.text, lease->table->name,
                          source_name(lease->settings->source), db_flag(heartbeat->storing),
                          lsn_digits(store->position).text, integer_digits((int64_t)store->watermark.xmin).text,
                          integer_digits(store->watermark.at).text, progress->cluster,
                          integer_digits(heartbeat->waiting_since).text, trouble),
                   error);
}

static bool verify(const Heartbeat *heartbeat, const PGresult *answer, GError **error)
{
    const Lease *lease = heartbeat->lease;
    const char *slot = lease->settings->slot;
    const char *coverage_gap = db_text(answer, 0, db_column(answer, "coverage_gap"));
    if (coverage_gap)
        return FAIL(error, ERROR_SETTINGS, "%s", coverage_gap);
    if (db_bool(answer, 0, db_column(answer, "coverage_changed")))
        return FAIL(error, ERROR_FAILED, "publication \"%s\" was altered", slot);
    if (!db_bool(answer, 0, db_column(answer, "still_leading")))
        return FAIL(error, ERROR_FAILED, "this shipper no longer leads slot \"%s\": it was taken over or dropped",
                    slot);
    if (!heartbeat->walsender_pid)
        return true;
    if (db_integer(answer, 0, db_column(answer, "walsender_pid")) != heartbeat->walsender_pid)
        return FAIL(error, ERROR_FAILED,
                    "lost the replication connection: the server no longer streams slot \"%s\" to us", slot);
    return refuse_synchronous_role(db_text(answer, 0, db_column(answer, "standby_names")), error);
}

static Sample read_sample(const PGresult *answer)
{
    return (Sample){
        .xmin = (uint64_t)db_integer(answer, 0, db_column(answer, "snapshot_xmin")),
        .xmax = (uint64_t)db_integer(answer, 0, db_column(answer, "snapshot_xmax")),
        .wal_end = db_lsn(answer, 0, db_column(answer, "wal_end")),
        .at = db_integer(answer, 0, db_column(answer, "sampled_micros")),
    };
}

bool heartbeat_await(Heartbeat *heartbeat, GError **error)
{
    if (!heartbeat->in_flight)
        return true;
    heartbeat->in_flight = false;
    Lease *lease = heartbeat->lease;
    g_autoptr(PGresult) answer = db_finish(lease->db, error);
    if (!answer || !verify(heartbeat, answer, error))
        return false;
    heartbeat->confirmed_at = heartbeat->sent_at;
    heartbeat->position.restart_lsn = db_lsn(answer, 0, db_column(answer, "restart_lsn"));
    lease->position = MAX(lease->position, heartbeat->store.position);
    if (heartbeat->storing && heartbeat->walsender_pid)
        position_end_store(&heartbeat->position, heartbeat->store, read_sample(answer));
    return true;
}

bool heartbeat_receive(Heartbeat *heartbeat, GError **error)
{
    Db *db = heartbeat->lease->db;
    if (heartbeat->in_flight)
        return !db_wait(db, 0) || heartbeat_await(heartbeat, error);
    bool connected = db_receive(db, error);
    PQisBusy(db->conn); // parses what has arrived: notifications, or the reason for a shutdown
    return connected;
}
