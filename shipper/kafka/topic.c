#include "kafka/topic.h"

#include "observe/log.h"

// A restarting broker can briefly deny a topic that exists, so a denial counts only once it has lasted, unbroken.
#define DENIAL_GRACE (10 * SECOND)
#define DENIAL_GAP (4 * SECOND)

// Under the broker's default limit for a batch.
#define ROUND_BYTES ((size_t)900000)

static const Failure missing = {"topic", "UNKNOWN_TOPIC_OR_PART", "the topic does not exist; create it"};
static const Failure forbidden = {"topic", "TOPIC_AUTHORIZATION_FAILED",
                                  "the topic is forbidden; grant this principal Write on it"};
static const Failure unusable = {"topic", "TOPIC_EXCEPTION", "the cluster does not accept the topic's name"};

Topic *topic_new(const char *name)
{
    Topic *topic = g_new0(Topic, 1);
    topic->name = g_strdup(name);
    topic->unrouted = (Partition){.topic = topic, .partition = -1};
    topic->round_limit = ROUND_BYTES;
    return topic;
}

void topic_free(Topic *topic)
{
    g_free(topic->lanes);
    g_free(topic->weakness);
    g_free(topic->name);
    g_free(topic);
}

Partition *topic_route(Topic *topic, Event *event)
{
    Partition *lane = &topic->unrouted;
    if (topic->routable) {
        Text key = event->record.key;
        lane =
            &topic->lanes[rd_kafka_msg_partitioner_murmur2(NULL, key.data, key.length, topic->lane_count, NULL, NULL)];
    }
    event->partition = lane;
    g_queue_push_tail_link(&lane->queue, &event->partition_link);
    return lane;
}

void topic_rebuild_lanes(Topic *topic)
{
    // Routed events are older than unrouted ones.
    GQueue events = topic->unrouted.queue;
    g_queue_init(&topic->unrouted.queue);
    GList *link = NULL;
    for (int32_t i = 0; i < topic->lane_count; i++) {
        while ((link = g_queue_pop_tail_link(&topic->lanes[i].queue)))
            g_queue_push_head_link(&events, link);
    }
    topic->lane_count = topic->partition_count;
    topic->routable = true;
    topic->lanes = g_renew(Partition, topic->lanes, (size_t)topic->lane_count);
    for (int32_t i = 0; i < topic->lane_count; i++)
        topic->lanes[i] = (Partition){.topic = topic, .partition = i};
    while ((link = g_queue_pop_head_link(&events)))
        topic_route(topic, link->data);
}

static char *find_weakness(const rd_kafka_metadata_topic_t *metadata)
{
    for (int i = 0; i < metadata->partition_cnt; i++) {
        const rd_kafka_metadata_partition_t *partition = &metadata->partitions[i];
        if (partition->leader < 0)
            return g_strdup_printf("partition %d has no leader", partition->id);
        if (partition->isr_cnt < partition->replica_cnt)
            return g_strdup_printf("partition %d has only %d of %d replicas in sync", partition->id, partition->isr_cnt,
                                   partition->replica_cnt);
    }
    return NULL;
}

void topic_learn(Topic *topic, const rd_kafka_metadata_topic_t *metadata, Micros now)
{
    g_free(topic->weakness);
    topic->weakness = metadata->err ? g_strdup(rd_kafka_err2str(metadata->err)) : find_weakness(metadata);
    if (metadata->err == RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART ||
        metadata->err == RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED ||
        metadata->err == RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION) {
        topic_deny(topic, metadata->err, true, now);
    } else if (!metadata->err && metadata->partition_cnt > 0) {
        topic->partition_count = metadata->partition_cnt;
        topic->routable &= topic->partition_count == topic->lane_count;
        if (topic->denial.from_metadata)
            topic_lift_denial(topic);
    }
}

void topic_deny(Topic *topic, rd_kafka_resp_err_t code, bool from_metadata, Micros now)
{
    Denial *denial = &topic->denial;
    if (!denial->failure || now - denial->last_heard > DENIAL_GAP)
        denial->since = now;
    denial->last_heard = now;
    denial->from_metadata = from_metadata;
    denial->failure = code == RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED ? &forbidden
                      : code == RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION          ? &unusable
                                                                           : &missing;
    if (!denial->held && now - denial->since >= DENIAL_GRACE) {
        denial->held = true;
        log_line(LOG_ERROR, "topic %s is held, and its events go to outbox_dlq until it is usable: %s", topic->name,
                 denial->failure->text);
    }
    // If it comes back it is a new topic, which knows no producer.
    for (int32_t i = 0; i < topic->lane_count; i++)
        topic->lanes[i].primed_for = 0;
}

void topic_lift_denial(Topic *topic)
{
    if (topic->denial.held)
        log_line(LOG_INFO, "topic %s is usable again", topic->name);
    topic->denial = (Denial){0};
}

bool topic_is_blocked(const Topic *topic, Micros now)
{
    return topic->denial.held && (topic->denial.from_metadata || now < topic->denial.next_probe);
}

void topic_shrink_rounds(Topic *topic, size_t rejected_bytes, Micros now)
{
    topic->round_limit = MIN(topic->round_limit, rejected_bytes / 4 + 1);
    topic->round_limit_set = now;
}

void topic_reset_rounds(Topic *topic)
{
    topic->round_limit = ROUND_BYTES;
}

size_t topic_round_limit(Topic *topic, Micros now)
{
    if (topic->round_limit < ROUND_BYTES && now - topic->round_limit_set > 10 * SECOND) {
        topic->round_limit = MIN(topic->round_limit * 2, ROUND_BYTES);
        topic->round_limit_set = now;
    }
    return topic->round_limit;
}
