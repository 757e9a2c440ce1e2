// The leader's regular statement, sent without waiting for its answer. It keeps the lease, checks that streaming is
// still safe, and stores the settled position and the watermark when that is worth a write.
#pragma once

#include "leader/lease.h"

typedef struct {
    Lsn settled;
    Micros oldest_commit; // of an unsettled event; 0 if there is none
    int walsender_pid;    // 0 unless streaming
} Progress;

typedef struct {
    Lease *lease;
    bool events_settled; // since the last store; the owner sets it
    bool in_flight;
    Micros sent_at;
    Micros confirmed_at; // when the last answered pulse was sent, so the lease held at least until then
    Micros stored_at;

    // What the pulse in flight carries.
    bool storing, storing_events;
    Progress sent;

    // Every transaction below candidate_xid ended before candidate_lsn, so it is the watermark once that is settled.
    uint64_t watermark, candidate_xid;
    Lsn candidate_lsn;
    uint64_t wanted_watermark; // above every event settled so far
    Lsn restart_lsn;
    Micros waiting_since; // as stored
} Pulse;

void pulse_init(Pulse *pulse, Lease *lease, Micros now);

// When pulse_send should next be called.
Micros pulse_due(const Pulse *pulse, Progress progress);
// `last` stores whatever is settled, however little.
bool pulse_send(Pulse *pulse, Progress progress, bool last, Micros now, GError **error);

// Call when the connection is readable. Raises lease->position once a store is committed.
bool pulse_receive(Pulse *pulse, GError **error);
// Waits for the answer to the pulse in flight, if any.
bool pulse_finish(Pulse *pulse, GError **error);
