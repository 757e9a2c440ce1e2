// One term as leader: the loop that joins source, ledger, producer and store. All its state dies with it, so after
// any fault the next term starts from what is stored, exactly as after a crash.
#pragma once

#include <signal.h>

#include "leader/lease.h"
#include "observe/metrics.h"

#define DRAIN_LIMIT (19 * SECOND)

// Shared with the signal handler.
typedef struct {
    atomic_bool requested;
    atomic_bool needs_drain; // while it is false, the process may simply exit
    int fd;                  // readable once a stop is requested
} Stop;

// Returns true after a stop, and false on a fault.
bool pipeline_run(Lease *lease, Metrics *metrics, Stop *stop, GError **error);
