// The leader's two slow jobs, each on a thread and a connection of its own: reading the metrics that come from the
// database, and upkeep. Both go on while the stream is broken, as that is when they matter most.
#pragma once

#include "db/db.h"
#include "observe/metrics.h"

typedef struct {
    const Settings *settings;
    Metrics *metrics;
    atomic_bool reports;  // set from taking the lease, or finding it free, until another instance is seen to hold it
    atomic_bool keeps_up; // the same, but never on an instance whose options differ from the slot's
    // While this is not 0, `end_term` is called once the stored position has reached it.
    _Atomic Lsn end_term_at;
    void (*end_term)(void);
} Background;

// The argument must outlive the process.
void background_start(Background *background);
