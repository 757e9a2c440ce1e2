// Gets events into Kafka in the order given, per topic and key, and waits out everything that is not the event's fault.
// Each event ends in exactly one verdict, unless it is recalled. The producer never owns an event.
#pragma once

#include "config/settings.h"
#include "record/event.h"

// `rejected` and `topic_blocked` are given only for an event with nothing else in flight on its partition.
typedef struct {
    void (*delivered)(void *context, Event *event, Micros now);
    void (*rejected)(void *context, Event *event, const Failure *failure, Micros now);
    void (*topic_blocked)(void *context, Event *event, const Failure *failure, Micros now);
    // The event waits for a partition that is down, or for a topic that is denied but not yet blocked, while the
    // cluster otherwise answers. It stays here and still gets one of the verdicts above. Given from producer_advance,
    // at most once for each producer_send. It may not call the producer.
    void (*stuck)(void *context, Event *event);
    void *context;
} Verdicts;

typedef enum {
    TOPIC_OPEN,
    TOPIC_PROBING, // blocked, but the next event will be let through to test it
    TOPIC_BLOCKED,
    TOPIC_UNKNOWN, // the cluster has not answered for it yet, or has not denied it for long enough to count
} TopicAccess;

typedef struct Producer Producer;

Producer *producer_new(const Settings *settings, Verdicts verdicts);
void producer_free(Producer *producer);

// Both only queue, so a verdict may call them.
void producer_send(Producer *producer, Event *event);
void producer_recall(Event *event);

// Call producer_receive when the descriptor is readable.
int producer_fd(const Producer *producer);
void producer_receive(Producer *producer, Micros now);

// Starts whatever can start, and returns when to be called again at the latest.
Micros producer_advance(Producer *producer, Micros loop_time);

// How many bytes (footprints) of events to keep in hand, not counting those that are stuck or in back-off.
size_t producer_read_ahead(const Producer *producer, Micros now);

// The id that the brokers last gave; NULL before that. Once it has accepted one, the producer sends to no other
// cluster.
const char *producer_cluster_id(const Producer *producer);
// Nothing is sent to a cluster with another id, and producer_trouble says so. NULL or "" requires none.
void producer_require_cluster(Producer *producer, const char *id);
bool producer_found_other_cluster(const Producer *producer);

bool producer_is_connected(const Producer *producer);
// Why events are not getting through; NULL if they are. The caller frees it.
char *producer_trouble(const Producer *producer, Micros now);

// Starts to follow a topic that is new to the producer.
TopicAccess producer_topic_access(Producer *producer, const char *topic, Micros now);
