// When the partition count changes, keys move to other partitions, and a later event must not overtake an earlier one
// that is still in flight to the old partition. Waiting for every round to end would let one dead partition stop the
// whole topic. So only the keys that are in flight stay behind: each is pinned to its old partition until that round
// ends, and all other events move at once. The events of a key are thus always in a single partition, in order.
#include "kafka/topic.h"

#include "observe/log.h"

// A restarting broker can briefly deny a topic that exists, so a denial counts only once it has lasted, unbroken.
#define DENIAL_GRACE (10 * SECOND)
#define DENIAL_GAP (4 * SECOND)

// A broker forgets a producer that has long been silent.
#define PRIMING_LIFETIME MINUTE

static const Failure missing = {"topic", "UNKNOWN_TOPIC_OR_PART", "the topic does not exist; create it"};
static const Failure unlisted = {"topic", "UNKNOWN_TOPIC_OR_PART",
                                 "the topic does not exist or is forbidden; create it, or grant this principal Write "
                                 "on it"};
static const Failure forbidden = {"topic", "TOPIC_AUTHORIZATION_FAILED",
                                  "the topic is forbidden; grant this principal Write on it"};
static const Failure unusable = {"topic", "TOPIC_EXCEPTION", "the cluster does not accept the topic's name"};

static void free_partition(void *data)
{
    Partition *partition = data;
    g_clear_pointer(&partition->pinned_keys, g_ptr_array_unref);
    g_free(partition);
}

Topic *topic_new(const char *name)
{
    Topic *topic = g_new0(Topic, 1);
    topic->name = g_strdup(name);
    topic->unrouted = (Partition){.topic = topic, .id = -1, .leader = -1, .list_link.data = &topic->unrouted};
    topic->partitions = g_ptr_array_new_with_free_func(free_partition);
    topic->batch_limit = batch_limit_initial();
    return topic;
}

void topic_free(Topic *topic)
{
    g_clear_pointer(&topic->pins, g_hash_table_unref);
    g_ptr_array_unref(topic->partitions);
    g_free(topic->weakness);
    g_free(topic->name);
    g_free(topic);
}

static Partition *partition_for(Topic *topic, Text key)
{
    if (topic->partition_count == 0)
        return &topic->unrouted;
    if (topic->pins) {
        g_autoptr(GBytes) bytes = g_bytes_new_static(key.data, key.length);
        Partition *pinned = g_hash_table_lookup(topic->pins, bytes);
        if (pinned)
            return pinned;
    }
    int32_t id = rd_kafka_msg_partitioner_murmur2(NULL, key.data, key.length, topic->partition_count, NULL, NULL);
    return topic->partitions->pdata[id];
}

Partition *topic_route(Topic *topic, Event *event)
{
    Partition *partition = event->partition = partition_for(topic, event->record.key);
    if (!partition->queue.head && !partition->round.member)
        partition->last_progress = topic->last_used;
    g_queue_push_tail_link(&partition->queue, &event->partition_link);
    partition->unseen_events += !event->reported_stuck;
    topic->events++;
    return partition;
}

void topic_remove(GQueue *from, Event *event)
{
    g_queue_unlink(from, &event->partition_link);
    event->partition->unseen_events -= !event->reported_stuck;
    event->partition->topic->events--;
}

static void reroute(Partition *partition)
{
    for (guint left = partition->queue.length; left > 0; left--) {
        Event *event = g_queue_peek_head(&partition->queue);
        topic_remove(&partition->queue, event);
        topic_route(partition->topic, event);
    }
    partition->suspects = 0;
}

static void pin_keys_in_flight(Topic *topic, Partition *partition)
{
    for (GList *link = partition->round.events.head; link; link = link->next) {
        const Event *event = link->data;
        if (!topic->pins)
            topic->pins = g_hash_table_new(g_bytes_hash, g_bytes_equal);
        if (!partition->pinned_keys)
            partition->pinned_keys = g_ptr_array_new_with_free_func((GDestroyNotify)g_bytes_unref);
        g_autoptr(GBytes) key = g_bytes_new(event->record.key.data, event->record.key.length);
        if (!g_hash_table_contains(topic->pins, key)) {
            g_hash_table_insert(topic->pins, key, partition);
            g_ptr_array_add(partition->pinned_keys, g_steal_pointer(&key));
        }
    }
}

bool topic_release_pins(Partition *partition)
{
    Topic *topic = partition->topic;
    g_assert(!partition->round.member);
    if (!partition->pinned_keys)
        return false;
    for (guint i = 0; i < partition->pinned_keys->len; i++)
        g_hash_table_remove(topic->pins, partition->pinned_keys->pdata[i]);
    g_clear_pointer(&partition->pinned_keys, g_ptr_array_unref);
    if (g_hash_table_size(topic->pins) == 0)
        g_clear_pointer(&topic->pins, g_hash_table_unref);
    reroute(partition);
    return true;
}

static void change_partition_count(Topic *topic, int32_t count)
{
    topic->partition_count = count;
    for (int32_t id = (int32_t)topic->partitions->len; id < count; id++) {
        Partition *partition = g_new(Partition, 1);
        *partition = (Partition){.topic = topic, .id = id, .leader = -1, .list_link.data = partition};
        g_ptr_array_add(topic->partitions, partition);
    }
    for (guint i = 0; i < topic->partitions->len; i++) {
        pin_keys_in_flight(topic, topic->partitions->pdata[i]);
        partition_forget_primings(topic->partitions->pdata[i]);
    }
    for (guint i = 0; i < topic->partitions->len; i++)
        reroute(topic->partitions->pdata[i]);
    reroute(&topic->unrouted);
}

static void learn_partition(Topic *topic, const rd_kafka_metadata_partition_t *metadata)
{
    if (metadata->id < 0 || metadata->id >= topic->partition_count)
        return;
    Partition *partition = topic->partitions->pdata[metadata->id];
    partition->leader = metadata->leader;
    partition->replicas = 0;
    for (int i = 0; i < metadata->isr_cnt; i++)
        partition->replicas |= UINT64_C(1) << ((guint)metadata->isrs[i] % 64);
    if (topic->weakness)
        return;
    if (metadata->leader < 0)
        topic->weakness = g_strdup_printf("partition %d has no leader", metadata->id);
    else if (metadata->isr_cnt < metadata->replica_cnt)
        topic->weakness = g_strdup_printf("partition %d has only %d of %d replicas in sync", metadata->id,
                                          metadata->isr_cnt, metadata->replica_cnt);
}

static void deny(Topic *topic, const Failure *failure, bool from_metadata, Micros now)
{
    Denial *denial = &topic->denial;
    if (!denial->failure || now - denial->last_heard > DENIAL_GAP)
        denial->since = now;
    denial->last_heard = now;
    denial->from_metadata = from_metadata;
    denial->failure = failure;
    if (!denial->blocks && now - denial->since >= DENIAL_GRACE) {
        denial->blocks = true;
        log_line(LOG_ERROR, "topic %s is held, and its events go to outbox_dlq until it is usable: %s", topic->name,
                 failure->text);
    }
    // If it comes back it is a new topic, which knows no producer.
    for (guint i = 0; i < topic->partitions->len; i++)
        partition_forget_primings(topic->partitions->pdata[i]);
}

static const Failure *as_denial(rd_kafka_resp_err_t code)
{
    switch (code) {
    case RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART:
        return &missing;
    case RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED:
        return &forbidden;
    case RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION:
        return &unusable;
    default:
        return NULL;
    }
}

void topic_learn(Topic *topic, const rd_kafka_metadata_topic_t *metadata, Micros now)
{
    topic->answered = true;
    g_clear_pointer(&topic->weakness, g_free);
    if (as_denial(metadata->err)) {
        deny(topic, as_denial(metadata->err), true, now);
    } else if (metadata->err || metadata->partition_cnt <= 0) {
        topic->weakness = g_strdup(metadata->err ? rd_kafka_err2str(metadata->err) : "the topic has no partitions");
    } else {
        if (metadata->partition_cnt != topic->partition_count)
            change_partition_count(topic, metadata->partition_cnt);
        for (int i = 0; i < metadata->partition_cnt; i++)
            learn_partition(topic, &metadata->partitions[i]);
        if (topic->denial.from_metadata)
            topic_lift_denial(topic);
    }
}

void topic_learn_absence(Topic *topic, Micros now)
{
    topic->answered = true;
    deny(topic, &unlisted, true, now);
}

void topic_deny_writing(Topic *topic, Micros now)
{
    deny(topic, &forbidden, topic->denial.from_metadata, now);
}

void topic_lift_denial(Topic *topic)
{
    if (topic->denial.blocks)
        log_line(LOG_INFO, "topic %s is usable again", topic->name);
    topic->denial = (Denial){0};
}

bool topic_is_blocked(const Topic *topic, Micros now)
{
    return topic->denial.blocks && (topic->denial.from_metadata || now < topic->denial.next_probe);
}

void partition_note_priming(Partition *partition, guint serial, Micros now)
{
    Priming *replaced = &partition->primings[0];
    for (size_t i = 0; i < PRIMINGS_KEPT && replaced->serial != serial; i++) {
        if (partition->primings[i].serial == serial || partition->primings[i].at < replaced->at)
            replaced = &partition->primings[i];
    }
    *replaced = (Priming){serial, now};
}

bool partition_is_primed(const Partition *partition, guint serial, Micros now)
{
    for (size_t i = 0; i < PRIMINGS_KEPT; i++) {
        if (partition->primings[i].serial == serial)
            return now - partition->primings[i].at < PRIMING_LIFETIME;
    }
    return false;
}

void partition_forget_primings(Partition *partition)
{
    for (size_t i = 0; i < PRIMINGS_KEPT; i++)
        partition->primings[i] = (Priming){0};
}
