// Decides what may be sent, what waits, what goes to outbox_dlq and what is settled. It does no I/O and is given the
// time. It owns every event from ledger_admit until the event is settled. ledger.c has the rules.
#pragma once

#include "dlq/review_end.h"
#include "record/event.h"

enum {
    ATTEMPT_LIMIT = 6,
    HOLD_LIMIT = 100000, // aggregates and topics together
    // What the ledger spends on an event besides its footprint, if each has its own aggregate and transaction.
    LEDGER_OVERHEAD = 256,
};

// None of these may call back into the ledger.
typedef struct {
    // The producer must keep the order of an aggregate's events on one partition, and may fail only the first of them.
    void (*send)(void *context, Event *event);
    void (*recall)(void *context, Event *event);  // takes back a sent event that waited behind a failed one
    void (*settled)(void *context, Event *event); // just before it is freed
    void (*needs_review)(void *context, const char *aggregate_key);
    void (*resent_all)(void *context, const char *aggregate_key); // its last dead letter under way has settled
    void *context;
} LedgerPorts;

typedef struct {
    size_t source_events;         // unsettled
    size_t dead_letters;          // being sent again
    size_t bytes[STANDING_COUNT]; // footprints; with LEDGER_OVERHEAD for the events that are parked or stuck
    size_t held_aggregates;
    uint64_t retries;
    Lsn settled;
    Micros oldest_commit; // 0 if nothing is unsettled
} LedgerTotals;

typedef struct Ledger Ledger;

Ledger *ledger_new(LedgerPorts ports, bool hold_on_poison, size_t stuck_buffer);
void ledger_free(Ledger *ledger);
LedgerTotals ledger_totals(const Ledger *ledger);

// Whether the source may be read, and whether more dead letters may be fetched.
bool ledger_has_room(const Ledger *ledger, size_t read_ahead);
bool ledger_has_room_to_resend(const Ledger *ledger);
bool ledger_has_too_many_holds(const Ledger *ledger);

// From the source: an event, and a position that lies after every event admitted so far (0 if it has no positions).
void ledger_admit(Ledger *ledger, Event *event, Micros now);
void ledger_mark(Ledger *ledger, Lsn position);

// During a replay an event of a held aggregate may be a repeat from before the hold, which must not end up behind the
// dead letters. So such events wait here. They are sent if the replay then meets a dead letter of their aggregate and
// topic, and otherwise go to outbox_dlq when it ends, or when they run out of room.
void ledger_begin_replay(Ledger *ledger);
void ledger_meet_dead_letter(Ledger *ledger, const Event *replayed, Micros now);
bool ledger_awaits_replay(const Ledger *ledger);
void ledger_end_replay(Ledger *ledger, Micros now);
// A spare must never be an event's first copy, which could pass an earlier row that fails. So it may be admitted only
// if its row is already ahead of it here, and it is dropped if that row goes back to the table.
bool ledger_takes_spare(const Ledger *ledger, const Event *spare);

// The producer's verdicts; see kafka/producer.h.
void ledger_delivered(Ledger *ledger, Event *event, Micros now);
void ledger_rejected(Ledger *ledger, Event *event, const Failure *failure, Micros now);
void ledger_topic_blocked(Ledger *ledger, Event *event, const Failure *failure, Micros now);
void ledger_stuck(Ledger *ledger, Event *event);

// Sends what has become due, such as retries. ledger_next_tick is NEVER if nothing will.
void ledger_tick(Ledger *ledger, Micros now);
Micros ledger_next_tick(const Ledger *ledger);

// Events whose fate has to be written to outbox_dlq, in this order. They are settled only once that is committed, and
// the ledger does not change them meanwhile. An event from the source that is FATE_DELIVERED only waits its turn.
const GQueue *ledger_writes(const Ledger *ledger);
void ledger_written(Ledger *ledger, size_t count);

// A topic whose events go to outbox_dlq, because earlier ones wait there for it.
typedef struct {
    bool draining;    // it is usable again, and its rows are being handed to their aggregates
    int64_t released; // the id of the last of those
    char name[];
} HeldTopic;

// Holds the topic, or makes a draining one wait again.
void ledger_hold_topic(Ledger *ledger, const char *name);
// Of HeldTopic, by name. Removing one lifts its hold.
GHashTable *ledger_held_topics(const Ledger *ledger);

// Holds the aggregate until a review lifts that, and asks for the review.
void ledger_hold(Ledger *ledger, const char *aggregate_key);
void ledger_review_all_holds(Ledger *ledger);

// Refuses while dead letters of the aggregate are under way. The review must see all of ledger_writes committed.
bool ledger_begin_review(Ledger *ledger, const char *aggregate_key);
// Takes over the dead letters, which go ahead of the aggregate's events from the source.
void ledger_end_review(Ledger *ledger, const char *aggregate_key, Event **dead_letters, size_t count, ReviewEnd end,
                       Micros now);
