// A simulated world around the real ledger and dead letters: the source, Kafka, outbox_dlq and an operator.
// It keeps its own books, and learns what the ledger does only as the rest of the shipper would.
#pragma once

#include "pipeline/dead_letters.h"

enum {
    MOST_AGGREGATES = 8,
    MOST_FACTS = 120,
    TOPICS = 2,
    ALWAYS = 1000000,
};

#define LARGE_EVENT ((size_t)3 << 20)
#define READ_AHEAD ((size_t)12 << 20)
#define STUCK_BUFFER ((size_t)8 << 20)

typedef enum {
    ROW_ABSENT,
    ROW_FAILED,
    ROW_HELD,
    ROW_RETRYING,
    ROW_DELIVERED,
    ROW_DISCARDED,
} RowState;

// A committed event. Its index gives the order of commit.
typedef struct {
    int aggregate;
    int routed_to; // the topic before any correction
    int topic;
    Lsn commit; // shared by the events of a transaction
    size_t size;
    bool defective;
    int rejections_left;

    RowState row;
    int64_t dlq_id;
    bool awaits_topic;
    bool in_kafka;
    bool acknowledged;
    bool was_rejected;
    bool was_moved;     // to another topic, by an operator
    bool may_be_passed; // under --on-poison skip
    bool was_delayed;   // by its partition or its topic, so that events for other topics may pass it
} Fact;

typedef enum {
    STAGE_WAITING,
    STAGE_SENT,
    STAGE_WRITTEN, // Kafka has it, but has not said so
    STAGE_ACKNOWLEDGED,
    STAGE_LETTER,
    STAGE_STORED,
} Stage;

// An event that the ledger owns.
typedef struct {
    Event *event;
    Fact *fact;
    bool is_row;
    Lsn marked_before;
    Stage stage;
    int rejections;
    Micros rejected_at;
    bool stuck;
    int acknowledged_at; // counts acknowledgements
} Copy;

typedef struct {
    GRand *dice;
    Micros now;
    int aggregate_count;
    int fact_count;
    int acknowledgements;
    bool hold_on_poison;
    bool calm; // no new faults

    // What outlasts a crash.
    Fact facts[MOST_FACTS];
    Fact *rows[MOST_FACTS]; // by row id, less one
    int row_count;
    Lsn stored;
    TopicAccess topics[TOPICS];
    bool may_hold[MOST_AGGREGATES]; // something has happened that justifies a hold
    bool has_skipped[MOST_AGGREGATES];
    bool was_stuck[MOST_AGGREGATES];
    bool was_blocked[TOPICS];

    // What does not.
    Ledger *ledger;
    Reviews reviews;
    DeadLetters *letters;
    bool worker_is_busy;
    GPtrArray *copies; // in order of admission
    GPtrArray *sent;   // of Copy, in order of sending
    GQueue notifications;
    int next_fact;
    Lsn unmarked; // the commit of the last event read, until it is marked
    Lsn marked;
    int replay_end; // the fact after the last one that had a row when the term began
} World;

// Global, as the stand-ins for the shipper's own functions get no context.
extern World world;

static inline int roll(int sides)
{
    return g_rand_int_range(world.dice, 0, sides);
}

static inline bool one_in(int chances)
{
    return roll(chances) == 0;
}

static inline bool is_unresolved(const Fact *fact)
{
    return fact->row == ROW_FAILED || fact->row == ROW_HELD || fact->row == ROW_RETRYING;
}

// model_source.c. A function that returns a boolean tells whether there was anything to do.
void source_invent_history(void);
void source_rewind(void);
bool source_step(void);
const char *topic_name(int topic);
// Enters the event in the books; the caller admits it.
Event *copy_new(Fact *fact, int64_t dlq_id);
Copy *copy_of(const Event *event);

// model_kafka.c
void kafka_send(void *context, Event *event);
void kafka_recall(void *context, Event *event);
bool kafka_step(void);
bool kafka_stall(void);

// model_worker.c
bool worker_step(void);

// model_table.c
bool operator_step(void);

// model_invariants.c
void note_delay(const Fact *fact);
void check_send(const Copy *copy);
void check_arrival(const Copy *copy);
void check_settlement(void *context, Event *event);
void check_letters(void);
void check_world(void);
void check_only_failures_remain(void);
void check_everything_settled(void);
