// Two things record how far a slot has come. The position says where the stream goes on. The watermark says where a
// recovery begins if the slot is lost: every transaction with a lower id is settled.
//
// Problem: transactions do not commit in the order of their ids, so no event's id can serve as the watermark.
//
// Rule: take a snapshot's xmin, and afterwards the end of WAL. Every transaction below that xmin had ended by then, so
// its commit lies before that position. Once the stream has settled that far, the xmin is the watermark. One such
// candidate is kept at a time, since a newer one would always be just out of reach. It is dropped with the term, as a
// server that has crashed may use ids again.
//
// Storing writes WAL, which moves the position, which would call for another store. So a quiet outbox stores only
// while something gains by it: the watermark is still below delivered events, or the slot holds much WAL.
#include "leader/position.h"

#include <glib.h>

#define QUIET_BYTES ((Lsn)16 << 20)
#define PROMPT_STORE SECOND
#define LAZY_STORE (5 * SECOND)

static bool candidate_is_settled(const Position *position, Lsn settled)
{
    return position->candidate.xmin != 0 && settled >= position->candidate.wal_end;
}

Micros position_due(const Position *position, Lsn stored, Lsn settled)
{
    if (settled <= stored)
        return NEVER;
    if (position->events_settled || settled - stored >= QUIET_BYTES)
        return position->stored_at + PROMPT_STORE;
    if (position->watermark < position->wanted_watermark && candidate_is_settled(position, settled)) {
        // A candidate falls short while an older transaction stays open, which can be for hours.
        bool suffices = position->candidate.xmin >= position->wanted_watermark;
        return position->stored_at + (suffices ? PROMPT_STORE : LAZY_STORE);
    }
    // The slot lets go of old WAL only when it is confirmed again.
    if (position->restart_lsn && stored > position->restart_lsn + QUIET_BYTES)
        return position->stored_at + LAZY_STORE;
    return NEVER;
}

Store position_begin_store(Position *position, Lsn stored, Lsn settled, Micros now)
{
    Store store = {0};
    position->stored_at = now;
    if (settled > stored) {
        store.position = settled;
        store.covers_events = position->events_settled;
        position->events_settled = false;
    }
    if (candidate_is_settled(position, settled)) {
        g_assert(position->candidate.xmin >= position->watermark);
        store.watermark = position->candidate;
        position->watermark = position->candidate.xmin;
        position->candidate = (Sample){0};
    }
    return store;
}

void position_end_store(Position *position, Store store, Sample sample)
{
    if (store.covers_events)
        position->wanted_watermark = sample.xmax;
    if (position->candidate.xmin == 0)
        position->candidate = sample;
}
