// What goes into one partition's round, and what its delivery reports count for. It does no I/O.
#pragma once

#include "kafka/pool.h"

typedef struct {
    Need need;
    guint count;
    bool cut_short; // by the batch limit
} Plan;

// For a partition that has events queued and no round.
Plan round_plan(const Partition *partition, const Broker *broker, bool has_bulk_client);

// Both move events from the queue into a new part of the round, and return the first of them.
const GList *round_start(Partition *partition, Member *member, Broker *broker, Plan plan, Micros now);
const GList *round_extend(Partition *partition, Micros now);
// NEVER while the round cannot take the partition's next event.
Micros round_extends_at(const Partition *partition, Micros now);
// The client took so many events of the new part. If not all, `refusal` says why.
void round_note_taken(Round *round, guint taken, rd_kafka_resp_err_t refusal);

// Returns whether the event is delivered, in which case it has left the round.
bool round_note_report(Round *round, Event *event, rd_kafka_resp_err_t error, int64_t offset);
// Drops the oldest part if that is delivered and others follow it. Returns whether it did.
bool round_drop_part(Round *round);
// Puts the undelivered events back at the head of the queue, and returns the round as it was.
Round round_end(Partition *partition);
