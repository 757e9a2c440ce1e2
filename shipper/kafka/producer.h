// Gets events into Kafka in the order given, per partition, and waits out everything that is not the event's fault.
// Each event ends in exactly one verdict, unless it is recalled. The producer never owns an event.
#pragma once

#include "config/settings.h"
#include "record/event.h"

// A verdict other than delivery is given only for an event with nothing else in flight on its partition.
typedef struct {
    void (*delivered)(void *context, Event *event, Micros now);
    void (*rejected)(void *context, Event *event, const Failure *failure, Micros now);
    void (*topic_held)(void *context, Event *event, const Failure *failure, Micros now);
    void *context;
} Verdicts;

typedef enum {
    TOPIC_OPEN,    // not held
    TOPIC_PROBING, // held, but the next event will be let through to test it
    TOPIC_BLOCKED,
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
Micros producer_advance(Producer *producer, Micros now);

// Until when more events would not speed it up, given how many bytes of them wait. That time soon passes if Kafka is
// far away or a partition is stuck, since then more do help.
Micros producer_sated_until(const Producer *producer, size_t waiting_bytes);

bool producer_is_connected(const Producer *producer);
// Why events are not getting through; NULL if they are. The caller frees it.
char *producer_trouble(const Producer *producer, Micros now);

TopicAccess producer_topic_access(const Producer *producer, const char *topic, Micros now);
