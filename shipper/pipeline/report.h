// Tells the log, the metrics and /readyz how the relay is doing.
#pragma once

#include "pipeline/dead_letters.h"
#include "pipeline/reader.h"

typedef struct {
    Metrics *metrics;
    const Intake *intake;
    const Producer *producer;
    const Quarantine *quarantine;
    Micros due;
    Micros to_unix; // added to a monotonic time
    Micros next_progress_line;
    uint64_t retries_counted;
    bool troubled;
} Reporter;

// `pause` is the change of the table at which the stream waits, or NULL.
void reporter_report(Reporter *reporter, const GError *pause, Micros now);
