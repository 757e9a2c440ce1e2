#include "pipeline/opener.h"

#include "observe/log.h"
#include "source/slot.h"

// The jobs, which run on the worker's thread.

static bool open_poll(Db *db, void *data, GError **error)
{
    Opener *opener = data;
    const Lease *lease = &opener->own;
    opener->source = poll_open(db, lease->settings, lease->table, g_ascii_strtoll(lease->epoch.text, NULL, 10), error);
    return opener->source != NULL;
}

static bool open_stream(Db *db, void *data, GError **error)
{
    Opener *opener = data;
    const Lease *lease = &opener->own;
    const char *slot = lease->settings->slot;
    opener->start = lease->recovering ? opener->handover.position : lease->position;
    Db *replication = slot_connect(db, lease->settings, error);
    if (!replication)
        return false;
    opener->walsender_pid = PQbackendPID(replication->conn);
    StreamStart start = {slot, opener->start, lease->no_prefilter};
    opener->source = stream_open(replication, lease->settings, lease->table, start, error);
    // Asked only now that the slot is ours: the server silently starts from the slot's position if that is later.
    bool intact = false;
    if (!opener->source ||
        !db_ask(db, "SELECT confirmed_flush_lsn <= $2 FROM pg_replication_slots WHERE slot_name = $1",
                PARAMS(slot, lsn_digits(opener->start).text), &intact, error))
        return false;
    return intact || FAIL(error, ERROR_FAILED, "slot \"%s\" is ahead of the stored position", slot);
}

static bool open_scan(Db *db, void *data, GError **error)
{
    Opener *opener = data;
    opener->own.db = db;
    opener->source = recovery_begin(&opener->own, &opener->handover, error);
    return opener->source != NULL;
}

static bool end_recovery(Db *db, void *data, GError **error)
{
    Opener *opener = data;
    opener->own.db = db;
    if (!lease_finish_recovery(&opener->own, opener->handover.position, opener->handover.watermark.text, error))
        return false;
    log_line(LOG_INFO, "recovery finished: every event from the table is settled");
    return true;
}

static void start(Opener *opener, Job job)
{
    g_assert(!opener->worker && !opener->source);
    opener->own = *opener->lease;
    opener->worker = worker_new(opener->lease->settings, opener->lease->db, NULL, opener->wake_fd);
    worker_start(opener->worker, job, opener);
}

void opener_open_poll(Opener *opener)
{
    start(opener, open_poll);
}

void opener_open_stream(Opener *opener)
{
    start(opener, open_stream);
}

void opener_open_scan(Opener *opener)
{
    start(opener, open_scan);
}

void opener_end_recovery(Opener *opener)
{
    start(opener, end_recovery);
}

bool opener_is_busy(const Opener *opener)
{
    return opener->worker != NULL;
}

bool opener_collect(Opener *opener, GError **error)
{
    if (!opener->worker || !worker_is_done(opener->worker))
        return true;
    bool succeeded = worker_finish(opener->worker, error);
    g_clear_pointer(&opener->worker, worker_free);
    Lease *lease = opener->lease;
    if (lease->recovering && !opener->own.recovering) {
        lease->recovering = false;
        lease->position = opener->own.position;
        lease->screen_until = opener->own.screen_until;
    }
    return succeeded;
}

void opener_clear(Opener *opener)
{
    g_clear_pointer(&opener->worker, worker_free);
    g_clear_pointer(&opener->source, source_close);
}
