// Tells the log, the metrics and /readyz how the term is going.
#pragma once

#include "pipeline/dead_letters.h"
#include "source/source.h"

// What the loop knows of its source.
typedef struct {
    const Source *source; // NULL while none is open
    bool awaits_kafka;    // before a recovery can begin
    const GError *pause;  // the change of the table at which the stream waits, or NULL
    int64_t rows_to_scan;
} Reading;

typedef struct {
    Metrics *metrics;
    const Ledger *ledger;
    const Producer *producer;
    const DeadLetters *letters;
    size_t stuck_buffer;

    Micros due;
    Micros to_unix; // added to a monotonic time
    char *trouble;  // why events are not moving; NULL if they are. The owner frees the last one.
    Micros next_progress_line;
    uint64_t retries_counted;
} Reporter;

void reporter_report(Reporter *reporter, Reading reading, Micros now);
