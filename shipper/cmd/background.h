// The leader's two slow jobs, each on a thread and a connection of its own: reading the metrics that come from the
// database, and upkeep. Both go on while the stream is broken, as that is when they matter most.
#pragma once

#include "config/settings.h"
#include "observe/metrics.h"

typedef struct {
    const Settings *settings;
    Metrics *metrics;
    atomic_bool on_duty; // set from taking the lease until another instance is seen to hold it
} Background;

// The argument must outlive the process.
void background_start(Background *background);
