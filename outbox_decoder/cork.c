// The walsender puts each message in the connection's send buffer and flushes that at once. While corked, it is told
// that there is nothing to flush. Keepalives queue in the same buffer, so none can overtake a frame.
#include "postgres.h"

// libpq.h would include the headers of these libraries, which need not be installed, for a struct that we do not use.
#undef ENABLE_GSS
#undef USE_OPENSSL

#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "libpq/libpq.h"
#include "replication/walsender.h"
#include "utils/timeout.h"

#include "cork.h"

#define FAR_BEHIND_BYTES ((XLogRecPtr)128 << 10)
#define BATCH_BYTES ((size_t)64 << 10)

// The WAL ahead may hold no further event, so a timer ends every cork. Its signal also wakes a sleeping walsender.
#define LONGEST_CORK_MS 2

static const PQcommMethods *connection; // the server's own methods; NULL until ours stand in for them
static TimeoutId timer;
static volatile sig_atomic_t corked;
static volatile sig_atomic_t flush_is_due;
static size_t batch_size; // written since the last uncorked write, which waits for a slow reader

static int flush_unless_corked(void)
{
    return corked ? 0 : connection->flush_if_writable();
}

static bool is_pending_unless_corked(void)
{
    return !corked && connection->is_send_pending();
}

// Runs in a signal handler.
static void on_timer(void)
{
    flush_is_due = corked;
    corked = false;
}

static void on_stream_end(void *unused)
{
    corked = flush_is_due = false;
}

static void cork(void)
{
    static PQcommMethods corkable;

    if (connection == NULL) {
        timer = RegisterTimeout(USER_TIMEOUT, on_timer);
        connection = PqCommMethods;
        corkable = *connection;
        corkable.flush_if_writable = flush_unless_corked;
        corkable.is_send_pending = is_pending_unless_corked;
        PqCommMethods = &corkable;
    }
    corked = true;
    enable_timeout_after(timer, LONGEST_CORK_MS);
}

static bool is_far_behind(XLogRecPtr position)
{
    XLogRecPtr end_of_wal = RecoveryInProgress() ? GetXLogReplayRecPtr(NULL) : GetFlushRecPtr(NULL);

    return position + FAR_BEHIND_BYTES < end_of_wal;
}

void cork_release_with(MemoryContext stream)
{
    MemoryContextCallback *callback = MemoryContextAllocZero(stream, sizeof *callback);

    callback->func = on_stream_end;
    MemoryContextRegisterResetCallback(stream, callback);
}

void cork_while_behind(XLogRecPtr position, size_t size)
{
    batch_size += size;
    if (!am_walsender || batch_size >= BATCH_BYTES || !is_far_behind(position)) {
        corked = false;
        batch_size = 0;
    } else if (!corked) {
        cork();
    }
}

void cork_flush_if_due(void)
{
    if (likely(!flush_is_due))
        return;
    flush_is_due = false;
    (void)pq_flush_if_writable(); // a lost connection is flagged, and ends the walsender at its next check
}
