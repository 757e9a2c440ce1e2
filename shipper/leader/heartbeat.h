// The leader's regular statement, and the only one on the lease's connection while it leads. It keeps the lease, checks
// that going on is still safe, and stores the leader's progress when that is worth a write. Nothing here waits for the
// answer, except heartbeat_await.
#pragma once

#include "leader/lease.h"
#include "leader/position.h"

typedef struct {
    Lsn settled;          // 0 unless the slot may be confirmed that far
    Micros oldest_commit; // of an unsettled event; 0 if there is none
    int walsender_pid;    // 0 unless streaming
    const char *cluster;  // the Kafka cluster that has acknowledged an event in this term; NULL if none has
    const char *trouble;  // why events are not flowing; NULL if they are
} Progress;

typedef struct {
    Lease *lease;
    Position position;
    Micros sent_at;
    Micros confirmed_at; // when the last answered beat was sent, so the lease held at least until then

    // The beat in flight.
    bool in_flight, storing;
    Store store;
    int walsender_pid;

    // As stored.
    Micros waiting_since;
    guint trouble_hash;
    bool knows_cluster;
} Heartbeat;

void heartbeat_init(Heartbeat *heartbeat, Lease *lease, Micros now);

// When heartbeat_send should next be called.
Micros heartbeat_due(const Heartbeat *heartbeat, const Progress *progress);
// `last` stores whatever is settled, however little.
bool heartbeat_send(Heartbeat *heartbeat, const Progress *progress, bool last, Micros now, GError **error);

// Call when the connection is readable. Raises lease->position once a store is committed.
bool heartbeat_receive(Heartbeat *heartbeat, GError **error);
// Waits for the answer to the beat in flight, if any.
bool heartbeat_await(Heartbeat *heartbeat, GError **error);
