// Drives kafka/rounds.c as kafka/producer.c does, with no clients behind it.
#pragma once

#include "kafka/rounds.h"

enum {
    MOST_PARTITIONS = 64,
    NO_LEADER = -1,
};

// A new client is ready at once, and a finished one is gone at once.
static inline void tend_pool(Rounds *rounds, Micros now)
{
    GPtrArray *members = rounds->pool->members;
    pool_adjust(rounds->pool, true, now);
    for (guint i = members->len; i-- > 0;) {
        Member *member = members->pdata[i];
        if (member->state == MEMBER_OPENING)
            member->state = MEMBER_READY;
        if (member->state == MEMBER_CLOSING)
            pool_remove(rounds->pool, member);
    }
}

// Each partition has one replica, which is its leader.
static inline void tell_leaders(Rounds *rounds, const char *name, int32_t *leaders, int count, Micros now)
{
    rd_kafka_metadata_partition_t partitions[MOST_PARTITIONS];
    for (int i = 0; i < count; i++)
        partitions[i] = (rd_kafka_metadata_partition_t){
            .id = i, .leader = leaders[i], .replica_cnt = 1, .isr_cnt = 1, .isrs = &leaders[i]};
    stuck_note_lookup(&rounds->watch, true, now, now);
    rd_kafka_metadata_topic_t topic = {.partition_cnt = count, .partitions = partitions};
    rounds_learn(rounds, rounds_topic(rounds, name, now), &topic, now);
}

static inline void tell_missing(Rounds *rounds, const char *name, Micros now)
{
    stuck_note_lookup(&rounds->watch, true, now, now);
    rd_kafka_metadata_topic_t topic = {.err = RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART};
    rounds_learn(rounds, rounds_topic(rounds, name, now), &topic, now);
}

// The texts must outlive the event.
static inline void init_event(Event *event, const char *topic, const char *key, size_t size)
{
    *event = (Event){.wire_size = size, .partition_link.data = event};
    event->record.topic = (Text){topic, strlen(topic)};
    event->record.key = (Text){key, strlen(key)};
}

static inline int32_t partition_of_key(const char *key, int32_t count)
{
    return rd_kafka_msg_partitioner_murmur2(NULL, key, strlen(key), count, NULL, NULL);
}
