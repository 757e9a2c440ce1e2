// What is known of one topic: its partitions, each with its queue, and whether the cluster will take events for it.
#pragma once

#include <librdkafka/rdkafka.h>

#include "kafka/batch_limit.h"
#include "kafka/broker.h"
#include "record/event.h"

enum {
    PRIMINGS_KEPT = 4,
    MOST_PARTS = 4,
};

// Events that a client was given together.
typedef struct {
    guint count;
    size_t bytes;
    Micros started;
} Part;

// The events of a partition that are in a client's hands.
typedef struct {
    struct Member *member; // NULL while there is no round
    Broker *broker;
    GQueue events; // less those delivered
    Part parts[MOST_PARTS];
    guint part_count;
    guint count; // of all parts
    size_t bytes;
    guint unreported;
    bool cut_short; // by the batch limit
    bool overdue;
    rd_kafka_resp_err_t error;
} Round;

// A partition has acknowledged a bulk client.
typedef struct {
    guint serial;
    Micros at;
} Priming;

typedef struct Partition {
    struct Topic *topic;
    int32_t id;        // negative for the events that await the topic's metadata
    int32_t leader;    // negative if there is none
    uint64_t replicas; // the same for partitions that wait for the same brokers
    Seat seat;
    GQueue queue;
    Round round;
    GPtrArray *pinned_keys; // of GBytes; NULL unless the round began under another partition count
    Priming primings[PRIMINGS_KEPT];
    guint suspects; // one of this many events at the head of the queue spoiled a batch
    guint failures; // rounds in a row that failed through no event's fault
    Micros not_before;
    Micros last_progress; // or when it last began to have events

    GQueue *list; // the list of partitions that it is in, if any
    GList list_link;
    Micros listed_at;

    Micros overtaken_at; // when the cluster was seen to answer something asked well after listed_at; 0 if not yet
    bool stuck;
    bool awaits_report;  // it is listed for the stuck verdict
    guint unseen_events; // those that have not had that verdict
} Partition;

// The cluster's answer that a topic is missing or forbidden.
typedef struct {
    const Failure *failure; // NULL while there is none
    bool from_metadata;     // otherwise only a delivery can show that it has lifted
    bool blocks;            // it has lasted long enough to count
    Micros since, last_heard, next_probe;
} Denial;

typedef struct Topic {
    char *name;
    Partition unrouted;
    GPtrArray *partitions; // never shrinks, so it may be longer than the count
    int32_t partition_count;
    GHashTable *pins; // key to Partition; NULL if there are none
    size_t events;    // queued or in flight
    BatchLimit batch_limit;
    Micros last_used;
    bool answered; // the cluster has said something about it
    bool named;    // lookups ask for it by name
    Denial denial;
    char *weakness; // what the metadata shows to be wrong; NULL if nothing
} Topic;

Topic *topic_new(const char *name);
void topic_free(Topic *topic);

// Puts the event at the end of a partition's queue, and returns that partition.
Partition *topic_route(Topic *topic, Event *event);
// Takes an event out of its partition's queue or round, whichever `from` is.
void topic_remove(GQueue *from, Event *event);
// Call it when a round has ended. Returns whether events may have moved to other partitions.
bool topic_release_pins(Partition *partition);

// May move queued events to other partitions.
void topic_learn(Topic *topic, const rd_kafka_metadata_topic_t *metadata, Micros now);
// The cluster's list of all topics lacks it.
void topic_learn_absence(Topic *topic, Micros now);
void topic_deny_writing(Topic *topic, Micros now);
void topic_lift_denial(Topic *topic);

// Whether the topic's events go straight to outbox_dlq at this moment.
bool topic_is_blocked(const Topic *topic, Micros now);

void partition_note_priming(Partition *partition, guint serial, Micros now);
bool partition_is_primed(const Partition *partition, guint serial, Micros now);
void partition_forget_primings(Partition *partition);
