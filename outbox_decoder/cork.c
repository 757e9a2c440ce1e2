#include "postgres.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "miscadmin.h"
#include "replication/walsender.h"
#include "utils/timeout.h"

#include "compat.h"
#include "cork.h"

#define FAR_BEHIND_BYTES ((XLogRecPtr)128 << 10)

// The WAL ahead may hold no event, and then the plugin is not called again. So a timer ends every cork.
#define LONGEST_CORK_MS 2

static volatile sig_atomic_t corked;

static void set_cork(int on)
{
#ifdef TCP_CORK
    // Fails on a Unix socket, which has no packets to merge.
    (void)setsockopt(CLIENT_SOCKET, IPPROTO_TCP, TCP_CORK, &on, sizeof on);
#endif
    corked = on;
}

// Also runs in a signal handler.
static void uncork(void)
{
    if (corked)
        set_cork(0);
}

static void cork(void)
{
    static TimeoutId timer = MAX_TIMEOUTS;

    if (timer == MAX_TIMEOUTS)
        timer = RegisterTimeout(USER_TIMEOUT, uncork);
    set_cork(1);
    enable_timeout_after(timer, LONGEST_CORK_MS);
}

static void on_stream_end(void *unused)
{
    uncork();
}

void cork_release_with(MemoryContext stream)
{
    MemoryContextCallback *callback = MemoryContextAllocZero(stream, sizeof *callback);

    callback->func = on_stream_end;
    MemoryContextRegisterResetCallback(stream, callback);
}

void cork_while_behind(XLogRecPtr position)
{
    if (!am_walsender)
        return;

    XLogRecPtr end_of_wal = RecoveryInProgress() ? GetXLogReplayRecPtr(NULL) : GetFlushRecPtr(NULL);
    if (end_of_wal < position + FAR_BEHIND_BYTES)
        uncork();
    else if (!corked)
        cork();
}
