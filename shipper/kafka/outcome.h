// What the end of a round means for its partition, its topic and its client. It does no I/O.
#pragma once

#include "kafka/pool.h"

// The only errors that are an event's own fault. NULL for any other.
const Failure *outcome_as_poison(rd_kafka_resp_err_t code);

typedef enum {
    OUTCOME_DELIVERED,
    OUTCOME_REJECTED, // the event at the head of the queue
    OUTCOME_RESEND,
    OUTCOME_RESEND_AFTER_LOOKUP,
} Outcome;

// A part of the partition's round was delivered, and the round goes on.
void outcome_note_part(Partition *partition, Micros now);

// The round's undelivered events must be back at the head of the queue.
Outcome outcome_judge(Partition *partition, const Round *round, Micros now);
