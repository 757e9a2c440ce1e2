// Decides which events go to Kafka when, and what their delivery reports mean. It does no I/O and is given the time.
#pragma once

#include "kafka/pacing.h"
#include "kafka/pool.h"
#include "kafka/stuck.h"

// Gives the events to the client of the partition's round, in order, up to the first that is refused.
// Returns how many were taken. Each of those gets one rounds_report later.
typedef guint (*Produce)(void *context, const Partition *partition, const GList *events, rd_kafka_resp_err_t *refusal);

typedef struct {
    Verdicts verdicts;
    Produce produce;
    void *produce_context;
    Pool *pool;
    StuckWatch watch;
    Pacing pacing;
    GHashTable *topics;
    Topic *latest_topic; // spares most events the hashing of their topic
    GPtrArray *brokers;
    GHashTable *brokers_by_id;

    // A partition with events is in one of these, or waits for its broker, or is in no list until metadata comes.
    GQueue due;       // for the next rounds_advance
    GQueue delayed;   // for the next tick
    GQueue gathering; // for more events
    GQueue in_flight;
    Micros next_tick, next_extension;

    Micros round_trip_guess;
    Micros lookup_by; // when metadata is wanted; the owner resets it
    Micros delivered_at;
} Rounds;

Rounds *rounds_new(guint max_connections, Verdicts verdicts, Produce produce, void *context, Micros now);
void rounds_free(Rounds *rounds);

// Makes the topic known if it is not.
Topic *rounds_topic(Rounds *rounds, const char *name, Micros now);
// Forgets the topics that have long been unused, if there are many. Returns whether it did.
bool rounds_forget_idle_topics(Rounds *rounds, Micros now);

void rounds_send(Rounds *rounds, Event *event, Micros now);
void rounds_recall(Event *event);

// For the brokers that have yet to answer a round.
void rounds_guess_round_trip(Rounds *rounds, Micros round_trip);

// Starts whatever can start, and returns when to be called again at the latest.
Micros rounds_advance(Rounds *rounds, Micros now);

// `offset` is negative if the broker gave none.
void rounds_report(Rounds *rounds, Event *event, rd_kafka_resp_err_t error, int64_t offset, Micros now);

// `metadata` is NULL for a topic that the cluster's list of all topics lacks.
void rounds_learn(Rounds *rounds, Topic *topic, const rd_kafka_metadata_topic_t *metadata, Micros now);
