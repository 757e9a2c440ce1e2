// Which source position is settled: the latest one with no unsettled event before it.
#pragma once

#include "record/event.h"

typedef struct Checkpoint Checkpoint;

// Zero-initialized, it is empty. It holds at most one checkpoint per unsettled event.
typedef struct {
    GQueue pending; // oldest first; each has an unsettled event
    Lsn settled;
} Checkpoints;

// Counts an event that lies before the next mark.
Checkpoint *checkpoints_add(Checkpoints *checkpoints, Micros committed_at);
void checkpoints_mark(Checkpoints *checkpoints, Lsn position);
void checkpoints_settle(Checkpoints *checkpoints, Checkpoint *checkpoint);

// The commit time of the oldest transaction that is not settled; 0 if there is none.
Micros checkpoints_oldest(const Checkpoints *checkpoints);

void checkpoints_clear(Checkpoints *checkpoints);
