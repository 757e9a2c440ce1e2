// Decides what may be sent, what waits, what is dead-lettered and what may be confirmed. It does no I/O and is given
// the time. It owns every event from ledger_admit until the event is settled.
//
// An aggregate's events are handed to the producer in order, and several at once only if they share a partition.
// The producer must keep that order, and may fail only the first of them.
#pragma once

#include "record/event.h"

enum {
    ATTEMPT_LIMIT = 6,
    HELD_AGGREGATE_LIMIT = 100000,
};

// None of these may call back into the ledger.
typedef struct {
    void (*send)(void *context, Event *event);
    void (*recall)(void *context, Event *event);  // takes back a sent event that waited behind a failed one
    void (*settled)(void *context, Event *event); // just before it is freed
    void *context;
} LedgerPorts;

// What keeps the rest of an aggregate's dead letters from being sent.
typedef enum {
    OBSTACLE_NONE,   // there are no more
    OBSTACLE_BUDGET, // they did not fit this time
    OBSTACLE_FAILED, // a row needs an operator
    OBSTACLE_TOPIC,  // a row's topic is held
} Obstacle;

typedef struct {
    size_t source_events; // unsettled
    size_t source_bytes;
    size_t row_bytes; // of dead letters being sent again
    size_t held_aggregates;
    uint64_t retries;
    Lsn settled;
    Micros oldest_commit; // 0 if nothing is unsettled
} LedgerTotals;

typedef struct Ledger Ledger;

Ledger *ledger_new(LedgerPorts ports, bool hold_on_poison);
void ledger_free(Ledger *ledger);
LedgerTotals ledger_totals(const Ledger *ledger);

// From the source: an event, and a position that lies after every event admitted so far.
bool ledger_has_room(const Ledger *ledger);
void ledger_admit(Ledger *ledger, Event *event, Micros now);
void ledger_mark(Ledger *ledger, Lsn position);

// From the producer: Kafka has the event, rejected it when it was sent alone, or its topic is held.
void ledger_delivered(Ledger *ledger, Event *event, Micros now);
void ledger_rejected(Ledger *ledger, Event *event, const Failure *failure, Micros now);
void ledger_topic_held(Ledger *ledger, Event *event, const Failure *failure, Micros now);

// Sends the retries that are due. ledger_next_retry is NEVER if none waits.
void ledger_tick(Ledger *ledger, Micros now);
Micros ledger_next_retry(const Ledger *ledger);

// Events whose fate has to be written to outbox_dlq, in this order. They are settled only once it is committed.
const GQueue *ledger_letters(const Ledger *ledger);
void ledger_letters_stored(Ledger *ledger, size_t count);

// A review looks at an aggregate's dead letters: it admits those that may go, then reports what stops the rest.
// It must happen while there are no letters to store, so that the table and the ledger agree.
void ledger_request_review(Ledger *ledger, const char *aggregate_key, bool hold);
void ledger_request_all_reviews(Ledger *ledger);
// Adds up to `limit` keys, which stay valid until each is reviewed.
void ledger_due_reviews(const Ledger *ledger, GPtrArray *aggregate_keys, size_t limit);
bool ledger_has_due_reviews(const Ledger *ledger);
void ledger_reviewed(Ledger *ledger, const char *aggregate_key, Obstacle obstacle);
