// Decides when the settled position and the watermark are worth storing, and what they are. It does no I/O.
#pragma once

#include <stdbool.h>

#include "clock.h"

// A look at the server: every transaction below `xmin`, and every commit before `at`, lies before `wal_end`.
typedef struct {
    uint64_t xmin, xmax;
    Lsn wal_end;
    Micros at; // Unix time
} Sample;

// What one store writes.
typedef struct {
    Lsn position;     // 0 if that stays as it is
    Sample watermark; // its xmin is 0 if that stays as it is
    bool covers_events;
} Store;

typedef struct {
    bool events_settled; // since the last store; the owner sets it
    Lsn restart_lsn;     // of the slot; likewise
    Micros stored_at;
    uint64_t watermark;
    uint64_t wanted_watermark; // above every event whose position is stored
    Sample candidate;          // the next watermark; its xmin is 0 if there is none
} Position;

// `stored` is the position in outbox.slots. `settled` is the ledger's, or 0 while that is not one of the slot.
Micros position_due(const Position *position, Lsn stored, Lsn settled);
Store position_begin_store(Position *position, Lsn stored, Lsn settled, Micros now);
// Call once the store is committed, with a sample that was taken while streaming and no earlier than the store began.
void position_end_store(Position *position, Store store, Sample sample);
