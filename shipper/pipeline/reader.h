// Opens the source that the lease calls for, and moves its events into the ledger. After a lost slot that is the table
// first, then the stream. Events that already have a dead letter are left out.
#pragma once

#include "leader/recovery.h"
#include "observe/metrics.h"
#include "pipeline/ledger.h"

typedef struct {
    Lease *lease;
    Ledger *ledger;
    Metrics *metrics;
    Source *source;    // NULL before it is opened, and from the end of a scan until its events are settled
    int walsender_pid; // 0 unless the source is a stream
    bool scanned;
    Handover handover;
    bool screening;
    bool has_more; // the last read stopped before the source ran dry
} Intake;

// Whether intake_open has something to do. A scan starts only when its events have somewhere to go.
bool intake_can_open(const Intake *intake, bool kafka_connected);
// Both may block, and need the lease's connection to be free. The second ends a recovery whose events are all settled.
bool intake_open(Intake *intake, GError **error);
bool intake_finish_scan(Intake *intake, GError **error);

// Reads a burst. With `finishing` it stops at the end of the current transaction. While `screening` is set it needs the
// lease's connection to be free.
bool intake_read(Intake *intake, bool finishing, Micros now, GError **error);

void intake_settled(Intake *intake, const Event *event);
