// Order rests on three rules, since librdkafka lets later batches overtake a rejected one:
//  - A partition has one round in flight, on one client.
//  - A round of several events goes through a bulk client, which dies on a rejection instead of sending the rest.
//  - A broker accepts any sequence number from a producer that it does not know, and so would not refuse the rest.
//    A bulk client therefore sends a single event until that partition has acknowledged it.
#include "kafka/producer.h"

#include "kafka/pool.h"
#include "kafka/topic.h"
#include "observe/log.h"

#define PRIMING_LIFETIME MINUTE
#define ERROR_BACKOFF (100 * MILLISECOND)
#define BULK_LINGER (2 * MILLISECOND)
#define SLOW_ROUND (3 * SECOND)
#define TOPIC_IDLE_LIMIT (10 * MINUTE)

#define READ_AHEAD ((size_t)12 << 20)

struct Producer {
    Verdicts verdicts;
    Fleet *fleet;
    GHashTable *topics;
    Topic *latest;  // spares most events the hashing of their topic
    GQueue pending; // lanes that have events queued and no round under way
    guint rounds;   // under way
    Micros round_finished;
    Micros solo_round_trip;
    Lookup *lookup;
    bool lookup_wanted;
    Micros next_lookup;
    char *cluster_id, *required_cluster;
    Micros silent_since; // 0 while the cluster answers
};

// The only errors that are an event's own fault. A bad timestamp is not among them: that is our clock.
static const struct {
    rd_kafka_resp_err_t code;
    Failure failure;
} poison[] = {
    {RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE,
     {"produce", "MSG_SIZE_TOO_LARGE", "the record is too large for the topic's max.message.bytes"}},
    {RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE,
     {"produce", "RECORD_LIST_TOO_LARGE", "the record is too large for the topic's segment.bytes"}},
    {RD_KAFKA_RESP_ERR_INVALID_RECORD, {"produce", "INVALID_RECORD", "the broker found the record invalid"}},
    {RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION, {"produce", "TOPIC_EXCEPTION", "the broker does not let clients write there"}},
    {RD_KAFKA_RESP_ERR_POLICY_VIOLATION, {"produce", "POLICY_VIOLATION", "the record violates the cluster's policy"}},
};

static const Failure *as_poison(rd_kafka_resp_err_t code)
{
    for (size_t i = 0; i < G_N_ELEMENTS(poison); i++) {
        if (poison[i].code == code)
            return &poison[i].failure;
    }
    return NULL;
}

Producer *producer_new(const Settings *settings, Verdicts verdicts)
{
    Producer *producer = g_new0(Producer, 1);
    producer->verdicts = verdicts;
    producer->fleet = fleet_new(settings);
    producer->topics = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, (GDestroyNotify)topic_free);
    producer->silent_since = g_get_monotonic_time();
    return producer;
}

void producer_free(Producer *producer)
{
    g_clear_pointer(&producer->lookup, lookup_free);
    fleet_free(producer->fleet);
    g_hash_table_unref(producer->topics);
    g_free(producer->cluster_id);
    g_free(producer->required_cluster);
    g_free(producer);
}

int producer_fd(const Producer *producer)
{
    return producer->fleet->wake_fd;
}

bool producer_is_connected(const Producer *producer)
{
    return producer->silent_since == 0;
}

size_t producer_read_ahead(G_GNUC_UNUSED const Producer *producer, G_GNUC_UNUSED Micros now)
{
    return READ_AHEAD;
}

const char *producer_cluster_id(const Producer *producer)
{
    return producer->cluster_id;
}

void producer_require_cluster(Producer *producer, const char *id)
{
    g_free(producer->required_cluster);
    producer->required_cluster = id && *id ? g_strdup(id) : NULL;
}

static bool is_wrong_cluster(const Producer *producer)
{
    return producer->cluster_id && producer->required_cluster &&
           !g_str_equal(producer->cluster_id, producer->required_cluster);
}

static void set_pending(Producer *producer, Partition *lane, bool pending)
{
    if (pending == (lane->pending_link.data != NULL))
        return;
    if (pending)
        g_queue_push_tail_link(&producer->pending, &lane->pending_link);
    else
        g_queue_unlink(&producer->pending, &lane->pending_link);
    lane->pending_link.data = pending ? lane : NULL;
}

static Topic *topic_for(Producer *producer, const char *name)
{
    if (producer->latest && g_str_equal(producer->latest->name, name))
        return producer->latest;
    Topic *topic = g_hash_table_lookup(producer->topics, name);
    if (!topic) {
        topic = topic_new(name);
        topic->last_used = g_get_monotonic_time();
        g_hash_table_insert(producer->topics, topic->name, topic);
        fleet_follow(producer->fleet, name, true);
        producer->lookup_wanted = true;
    }
    return producer->latest = topic;
}

void producer_send(Producer *producer, Event *event)
{
    Topic *topic = topic_for(producer, event->record.topic.data);
    Partition *lane = topic_route(topic, event);
    topic->events++;
    set_pending(producer, lane, lane->unreported == 0);
}

void producer_recall(Event *event)
{
    g_queue_unlink(&event->partition->queue, &event->partition_link);
    event->partition->topic->events--;
}

static void follow_partition_count(Producer *producer, Topic *topic)
{
    if (topic->routable || topic->partition_count == 0 || topic->rounds > 0)
        return;
    for (int32_t i = 0; i < topic->lane_count; i++)
        set_pending(producer, &topic->lanes[i], false);
    set_pending(producer, &topic->unrouted, false);
    topic_rebuild_lanes(topic);
    for (int32_t i = 0; i < topic->lane_count; i++)
        set_pending(producer, &topic->lanes[i], topic->lanes[i].queue.head != NULL);
}

// The round's undelivered events are back at the head of the queue.
static void judge_failure(Producer *producer, Partition *lane, Micros now)
{
    Topic *topic = lane->topic;
    rd_kafka_resp_err_t code = lane->round_error;
    const Failure *failure = as_poison(code);
    if (failure && lane->round_events == 1) {
        Event *event = g_queue_peek_head(&lane->queue);
        producer_recall(event);
        if (!event->attempts && code != RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE)
            topic_reset_rounds(topic);
        if (!topic->denial.from_metadata)
            topic_lift_denial(topic); // a broker judges only records that it would let us write
        producer->verdicts.rejected(producer->verdicts.context, event, failure, now);
    } else if (failure) {
        topic_shrink_rounds(topic, lane->round_bytes, now);
    } else if (code == RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED) {
        topic_deny(topic, code, topic->denial.from_metadata, now);
        producer->lookup_wanted = true; // also clears the error that librdkafka remembers
    } else if (code != RD_KAFKA_RESP_ERR__PURGE_QUEUE && code != RD_KAFKA_RESP_ERR__PURGE_INFLIGHT) {
        log_line(LOG_WARNING, "Kafka did not take events for topic %s: %s; sending them again", topic->name,
                 rd_kafka_err2str(code));
        lane->not_before = now + ERROR_BACKOFF;
        producer->next_lookup = MIN(producer->next_lookup, now + ERROR_BACKOFF);
    }
}

static void finish_round(Producer *producer, Partition *lane, Micros now)
{
    Topic *topic = lane->topic;
    GList *link = NULL;
    while ((link = g_queue_pop_tail_link(&lane->flight)))
        g_queue_push_head_link(&lane->queue, link);
    topic->rounds--;
    producer->rounds--;
    producer->round_finished = now;
    if (lane->round_error) {
        judge_failure(producer, lane, now);
    } else if (lane->client == producer->fleet->bulk) {
        lane->primed_for = lane->client->serial;
        lane->primed_at = now;
    } else {
        Micros round_trip = MIN(now - lane->round_started, 10 * BULK_LINGER);
        producer->solo_round_trip += (round_trip - producer->solo_round_trip) / 16;
    }
    if (!lane->round_error && producer->rounds == 0)
        g_clear_pointer(&producer->fleet->last_error, g_free);
    if (!lane->round_error && topic->denial.failure && !topic->denial.from_metadata)
        topic_lift_denial(topic);
    set_pending(producer, lane, lane->queue.head != NULL);
}

static void fail_round(Producer *producer, Partition *lane, rd_kafka_resp_err_t code)
{
    // The bystanders of a rejection carry other codes, and may be reported first.
    if (!lane->round_error || as_poison(code))
        lane->round_error = code;
    if (lane->client != producer->fleet->solo || client_is_dead(lane->client))
        fleet_retire(producer->fleet, lane->client);
}

static void on_report(void *context, const rd_kafka_message_t *report, Micros now)
{
    Producer *producer = context;
    Event *event = report->_private;
    Partition *lane = event->partition;
    if (report->err) {
        fail_round(producer, lane, report->err);
    } else if (report->offset < 0) {
        // librdkafka inferred this success from a later batch's, which is wrong if the broker had forgotten us.
        fail_round(producer, lane, RD_KAFKA_RESP_ERR__INCONSISTENT);
    } else {
        g_queue_unlink(&lane->flight, &event->partition_link);
        lane->topic->events--;
        producer->verdicts.delivered(producer->verdicts.context, event, now);
    }
    if (--lane->unreported == 0) {
        finish_round(producer, lane, now);
        follow_partition_count(producer, lane->topic);
    }
}

// An event that has failed before goes alone, since only a failure on its own counts against it.
static guint batchable_events(Partition *lane, Micros now)
{
    size_t room = topic_round_limit(lane->topic, now);
    guint count = 0;
    for (GList *link = lane->queue.head; link; link = link->next, count++) {
        const Event *event = link->data;
        if (event->attempts || event->wire_size > room)
            break;
        room -= event->wire_size;
    }
    return count;
}

// Chooses the client, and returns how many events it gets.
static guint plan_round(Producer *producer, Partition *lane, Micros now)
{
    Fleet *fleet = producer->fleet;
    lane->client = fleet->solo;
    if (!fleet->bulk || now < fleet->bulk_usable_at || lane->topic->denial.failure)
        return 1;
    // A few events arrive sooner one by one than after the bulk client's linger.
    if (lane->queue.length <= 4 && (lane->queue.length - 1) * producer->solo_round_trip < BULK_LINGER)
        return 1;
    guint count = batchable_events(lane, now);
    if (count < 2)
        return 1;
    lane->client = fleet->bulk;
    return lane->primed_for == fleet->bulk->serial && now - lane->primed_at < PRIMING_LIFETIME ? count : 1;
}

static void start_round(Producer *producer, Partition *lane, Micros now)
{
    Topic *topic = lane->topic;
    guint count = plan_round(producer, lane, now);
    rd_kafka_topic_t *handle = client_topic(lane->client, topic->name);
    lane->round_events = 0;
    lane->round_bytes = 0;
    lane->round_started = topic->last_used = now;
    lane->round_error = RD_KAFKA_RESP_ERR_NO_ERROR;
    topic->rounds++;
    producer->rounds++;
    if (topic->denial.failure)
        topic->denial.next_probe = now + (topic->denial.held ? 2 * SECOND : SECOND / 2);
    while (lane->round_events < count && !lane->round_error) {
        Event *event = g_queue_peek_head(&lane->queue);
        g_queue_push_tail_link(&lane->flight, g_queue_pop_head_link(&lane->queue));
        lane->round_events++;
        lane->round_bytes += event->wire_size;
        rd_kafka_resp_err_t code =
            handle ? client_produce(lane->client, handle, lane->partition, event) : RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC;
        // Here a denial is librdkafka's memory, not the cluster's answer.
        if (code)
            fail_round(producer, lane,
                       code == RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED ? RD_KAFKA_RESP_ERR__STATE : code);
        else
            lane->unreported++;
    }
    if (lane->unreported == 0)
        finish_round(producer, lane, now);
}

// An unrouted event may have an earlier one of its aggregate in any lane, so those go first.
static bool may_bounce(const Partition *lane)
{
    return lane->partition >= 0 || lane->topic->events == lane->queue.length;
}

static void serve_lane(Producer *producer, Partition *lane, Micros now)
{
    Topic *topic = lane->topic;
    if (producer_is_connected(producer) && topic_is_blocked(topic, now) && may_bounce(lane)) {
        Event *event = NULL;
        while ((event = g_queue_peek_head(&lane->queue))) {
            producer_recall(event);
            producer->verdicts.topic_held(producer->verdicts.context, event, topic->denial.failure, now);
        }
        topic->last_used = now;
    } else if (lane->queue.head && topic->routable && producer->fleet->solo && !topic->denial.from_metadata &&
               now >= MAX(lane->not_before, topic->denial.next_probe)) {
        start_round(producer, lane, now);
    }
    set_pending(producer, lane, lane->queue.head && lane->unreported == 0);
}

// The client may wait long for a deleted topic, and its events must not be stuck with it.
static void abandon_rounds(Producer *producer, const Topic *topic)
{
    for (int32_t i = 0; i < topic->lane_count; i++) {
        if (topic->lanes[i].unreported > 0)
            fleet_retire(producer->fleet, topic->lanes[i].client);
    }
}

static gboolean forget_if_idle(G_GNUC_UNUSED void *name, void *value, void *data)
{
    Topic *topic = value;
    Producer *producer = data;
    bool idle =
        topic->events == 0 && !topic->denial.held && g_get_monotonic_time() - topic->last_used > TOPIC_IDLE_LIMIT;
    if (idle && g_hash_table_size(producer->topics) > 1000 && producer->pending.length == 0) {
        fleet_follow(producer->fleet, topic->name, false);
        producer->latest = NULL;
        return TRUE;
    }
    return FALSE;
}

static void learn(Producer *producer, const rd_kafka_metadata_t *metadata, Micros now)
{
    if (!metadata) {
        fleet_adopt_credentials(producer->fleet, now); // librdkafka repeats a refused login's error only every 30 s
        producer->silent_since = producer->silent_since ? producer->silent_since : now;
        producer->next_lookup = now + ERROR_BACKOFF;
        return;
    }
    if (!producer->cluster_id && producer->fleet->solo)
        producer->cluster_id = client_cluster_id(producer->fleet->solo);
    if (is_wrong_cluster(producer))
        return;
    producer->silent_since = 0;
    for (int i = 0; i < metadata->topic_cnt; i++) {
        Topic *topic = g_hash_table_lookup(producer->topics, metadata->topics[i].topic);
        if (!topic)
            continue;
        topic_learn(topic, &metadata->topics[i], now);
        if (topic->denial.held && topic->denial.from_metadata)
            abandon_rounds(producer, topic);
        follow_partition_count(producer, topic);
        if (topic->denial.failure || topic->weakness)
            producer->next_lookup = MIN(producer->next_lookup, now + SECOND / 2);
    }
    g_hash_table_foreach_remove(producer->topics, forget_if_idle, producer);
}

void producer_receive(Producer *producer, Micros now)
{
    fleet_poll(producer->fleet, on_report, producer, now);
    if (producer->lookup && lookup_is_done(producer->lookup)) {
        producer->next_lookup = now + 5 * SECOND;
        learn(producer, lookup_result(producer->lookup), now);
        g_clear_pointer(&producer->lookup, lookup_free);
    }
}

static void follow_topic(void *name, G_GNUC_UNUSED void *topic, void *fleet)
{
    fleet_follow(fleet, name, true);
}

// A fixed topic is followed before its first event, as a client that knows no topic looks up the whole cluster's.
static void follow_topics(Producer *producer)
{
    const TopicTemplate *template = producer->fleet->settings->topic;
    if (!template->uses_aggregate_type && !template->uses_event_type)
        fleet_follow(producer->fleet, template->text, true);
    g_hash_table_foreach(producer->topics, follow_topic, producer->fleet);
}

Micros producer_advance(Producer *producer, Micros now)
{
    Fleet *fleet = producer->fleet;
    if (fleet_needs_repair(fleet) && fleet_repair(fleet, now))
        follow_topics(producer);
    // A verdict can add lanes, always at the end; each lane gets one turn.
    for (guint turns = producer->pending.length; turns > 0 && producer->pending.head; turns--) {
        Partition *lane = producer->pending.head->data;
        set_pending(producer, lane, false);
        serve_lane(producer, lane, now);
    }
    if (!producer->lookup && fleet->solo && (producer->lookup_wanted || now >= producer->next_lookup)) {
        producer->lookup = lookup_start(fleet->solo, fleet->wake_fd);
        producer->lookup_wanted = false;
    }
    if (producer->pending.head || fleet_needs_repair(fleet))
        return now + 20 * MILLISECOND;
    return producer->lookup ? NEVER : producer->next_lookup;
}

static char *topic_trouble(const Topic *topic, const char *last_error, Micros now)
{
    if (topic->denial.failure && topic->events > 0)
        return g_strdup_printf("waiting for topic %s: %s", topic->name, topic->denial.failure->text);
    bool slow = topic->events > 0 && now - topic->last_used > SLOW_ROUND;
    for (int32_t i = 0; i < topic->lane_count; i++)
        slow |= topic->lanes[i].unreported > 0 && now - topic->lanes[i].round_started > SLOW_ROUND;
    if (!slow)
        return NULL;
    const char *reason = topic->weakness ? topic->weakness : last_error;
    return g_strdup_printf("waiting for Kafka to acknowledge events of topic %s: %s", topic->name,
                           reason ? reason : "the partition's leader is silent, or short of min.insync.replicas");
}

char *producer_trouble(const Producer *producer, Micros now)
{
    const char *last_error = producer->fleet->last_error;
    const char *brokers = producer->fleet->settings->brokers;
    if (is_wrong_cluster(producer))
        return g_strdup_printf(
            "the brokers are another Kafka cluster (%s) than the slot has delivered to (%s); correct "
            "--brokers, or run `outbox-shipper init --accept-changes`",
            producer->cluster_id, producer->required_cluster);
    if (producer->silent_since && now - producer->silent_since > SECOND)
        return g_strdup_printf("waiting for Kafka%s%s: %s", brokers ? " at " : "", brokers ? brokers : "",
                               last_error ? last_error : "no broker answers; check --brokers");
    GHashTableIter iterator;
    Topic *topic = NULL;
    char *trouble = NULL;
    g_hash_table_iter_init(&iterator, producer->topics);
    while (!trouble && g_hash_table_iter_next(&iterator, NULL, (void **)&topic))
        trouble = topic_trouble(topic, last_error, now);
    return trouble;
}

TopicAccess producer_topic_access(Producer *producer, const char *name, Micros now)
{
    const Topic *topic = topic_for(producer, name);
    if (!topic->denial.held)
        return topic->denial.failure || topic->partition_count == 0 ? TOPIC_UNKNOWN : TOPIC_OPEN;
    return topic_is_blocked(topic, now) ? TOPIC_BLOCKED : TOPIC_PROBING;
}
