// What is known of one topic: its partitions, each with its queue, and whether the cluster will take events for it.
#pragma once

#include "kafka/client.h"

// The events bound for one partition. They go in rounds, and a round starts when the last is fully reported.
typedef struct Partition {
    struct Topic *topic;
    int32_t partition; // negative for the events that await the topic's metadata
    GQueue queue;
    GQueue flight; // the round's events, less those delivered
    guint unreported;
    guint round_events;
    size_t round_bytes;
    Micros round_started;
    rd_kafka_resp_err_t round_error;
    Client *client;   // of the round
    guint primed_for; // the serial of the bulk client that this partition has acknowledged
    Micros primed_at;
    Micros not_before;
    GList pending_link; // in the producer's queue of lanes with work if its data is set
} Partition;

// The cluster's answer that a topic is missing or forbidden.
typedef struct {
    const Failure *failure; // NULL while there is none
    bool from_metadata;     // otherwise only a delivery can show that it has lifted
    bool held;              // it has lasted long enough to count
    Micros since, last_heard, next_probe;
} Denial;

typedef struct Topic {
    char *name;
    Partition unrouted;
    Partition *lanes;
    int32_t lane_count;
    int32_t partition_count;
    bool routable;      // false from a change of the count until the lanes have followed it
    guint rounds;       // under way
    size_t events;      // queued or in flight
    size_t round_limit; // bytes
    Micros round_limit_set;
    Micros last_used;
    Denial denial;
    char *weakness; // what the metadata shows to be wrong with a partition; NULL if nothing
} Topic;

Topic *topic_new(const char *name);
void topic_free(Topic *topic);

// Puts the event at the end of its lane, and returns the lane.
Partition *topic_route(Topic *topic, Event *event);

// Brings the lanes in line with the partition count, and routes every queued event anew. No round may be under way,
// and no lane may be listed as pending.
void topic_rebuild_lanes(Topic *topic);

void topic_learn(Topic *topic, const rd_kafka_metadata_topic_t *metadata, Micros now);
void topic_deny(Topic *topic, rd_kafka_resp_err_t code, bool from_metadata, Micros now);
void topic_lift_denial(Topic *topic);

// Whether the topic's events go straight to outbox_dlq at this moment.
bool topic_is_blocked(const Topic *topic, Micros now);

// Kafka rejects a batch, not a record, so a rejected round is followed by smaller ones until the culprit is alone.
void topic_shrink_rounds(Topic *topic, size_t rejected_bytes, Micros now);
void topic_reset_rounds(Topic *topic);
size_t topic_round_limit(Topic *topic, Micros now);
