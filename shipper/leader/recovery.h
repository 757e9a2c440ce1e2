// Recovery from the table, after a lost slot or for --ship-existing.
#pragma once

#include "leader/lease.h"
#include "source/source.h"

// Where streaming goes on once a scan's events are settled.
typedef struct {
    Lsn position;
    Digits watermark;
    int64_t remaining; // rows still to read
} Handover;

// Replaces the slot, and opens a scan of the rows that were committed before the new one and may be unsettled. It
// blocks until open transactions have ended. The scan goes on updating `handover`.
Source *recovery_begin(Lease *lease, Handover *handover, GError **error);
