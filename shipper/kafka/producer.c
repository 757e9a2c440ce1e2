// Connects the decisions of rounds.c and pool.c to librdkafka's clients.
#include "kafka/producer.h"

#include <sys/eventfd.h>

#include "kafka/cluster.h"

#define SLOW_ROUND (3 * SECOND)
#define PURGE_INTERVAL (20 * MILLISECOND)

enum {
    // The second answer makes librdkafka ask for a producer id, if it could not after the first. Otherwise it would
    // wait half a second to do so.
    LOOKUPS_TO_OPEN = 2
};

struct Producer {
    Rounds *rounds;
    Cluster *cluster;
    Micros now; // as last given
};

static guint produce(void *context, const Partition *partition, const GList *events, rd_kafka_resp_err_t *refusal)
{
    Producer *producer = context;
    Client *client = async_client_get(partition->round.member->client);
    if (cluster_admits(producer->cluster, client))
        return client_produce(client, partition->topic->name, partition->id, events, refusal);
    producer->rounds->lookup_by = producer->now;
    *refusal = RD_KAFKA_RESP_ERR__FATAL;
    return 0;
}

Producer *producer_new(const Settings *settings, Verdicts verdicts)
{
    Producer *producer = g_new(Producer, 1);
    producer->now = g_get_monotonic_time();
    producer->rounds = rounds_new(settings->max_connections, verdicts, produce, producer, producer->now);
    producer->cluster = cluster_new(settings, producer->rounds);
    // A fixed topic is followed before its first event, as a client that knows no topic looks up the whole cluster's.
    if (!settings->topic->uses_aggregate_type && !settings->topic->uses_event_type)
        rounds_topic(producer->rounds, settings->topic->text, producer->now);
    return producer;
}

void producer_free(Producer *producer)
{
    GPtrArray *members = producer->rounds->pool->members;
    for (guint i = 0; i < members->len; i++)
        g_clear_pointer(&((Member *)members->pdata[i])->client, async_client_free);
    cluster_free(producer->cluster);
    rounds_free(producer->rounds);
    g_free(producer);
}

void producer_send(Producer *producer, Event *event)
{
    rounds_send(producer->rounds, event, producer->now);
}

void producer_recall(Event *event)
{
    rounds_recall(event);
}

int producer_fd(const Producer *producer)
{
    return producer->cluster->wake_fd;
}

static void receive_reports(Producer *producer, Member *member, rd_kafka_event_t *event, Micros now)
{
    // A client sends what it holds to whichever broker it reconnects to. Another cluster's word is no delivery.
    bool admitted = cluster_admits(producer->cluster, async_client_get(member->client));
    if (!admitted)
        pool_fail(producer->rounds->pool, member, now);
    for (const rd_kafka_message_t *report = NULL; (report = rd_kafka_event_message_next(event));)
        rounds_report(producer->rounds, report->_private, admitted ? report->err : RD_KAFKA_RESP_ERR__FATAL,
                      report->offset, now);
}

static void receive_lookup(Producer *producer, Member *member, const Lookup *lookup, Micros now)
{
    if (member->state != MEMBER_OPENING)
        return;
    if (lookup->error || !cluster_admits(producer->cluster, async_client_get(member->client))) {
        cluster_note_error(producer->cluster, async_client_failure(member->client), now);
        pool_fail(producer->rounds->pool, member, now);
    } else if (++member->lookups == LOOKUPS_TO_OPEN) {
        member->state = MEMBER_READY;
        rounds_guess_round_trip(producer->rounds, now - lookup->asked_at);
    } else {
        member->needs_metadata = true;
    }
}

static void receive_from(Producer *producer, Member *member, Micros now)
{
    Client *client = async_client_get(member->client);
    for (rd_kafka_event_t *event = NULL; client && (event = rd_kafka_queue_poll(client->reports, 0));) {
        rd_kafka_event_type_t type = rd_kafka_event_type(event);
        if (type == RD_KAFKA_EVENT_DR)
            receive_reports(producer, member, event, now);
        if (type == RD_KAFKA_EVENT_ERROR && cluster_note_error_event(producer->cluster, client, event, now))
            pool_fail(producer->rounds->pool, member, now);
        rd_kafka_event_destroy(event);
        if (member->state == MEMBER_FAILED && member->rounds > 0 && type == RD_KAFKA_EVENT_DR)
            client_purge(client);
    }
    g_autoptr(Lookup) lookup = async_client_take_answer(member->client);
    if (lookup)
        receive_lookup(producer, member, lookup, now);
}

void producer_receive(Producer *producer, Micros now)
{
    Rounds *rounds = producer->rounds;
    eventfd_t wakes = 0;
    producer->now = now;
    // First, since a queue writes to it only when it stops being empty.
    eventfd_read(producer->cluster->wake_fd, &wakes);
    for (guint i = 0; i < rounds->pool->members->len; i++) {
        Member *member = rounds->pool->members->pdata[i];
        if (member->client)
            receive_from(producer, member, now);
    }
    if (rounds->delivered_at == now && !rounds->in_flight.head)
        g_clear_pointer(&producer->cluster->last_error, g_free);
    cluster_receive(producer->cluster, now);
}

static void open_client(Producer *producer, Member *member, Micros now)
{
    member->client = cluster_open_client(producer->cluster, member->kind);
    if (!member->client) {
        pool_fail(producer->rounds->pool, member, now);
        return;
    }
    GPtrArray *topics = g_ptr_array_new_with_free_func(g_free);
    if (member->first_topic)
        g_ptr_array_add(topics, g_strdup(member->first_topic));
    async_client_ask(member->client, topics, false, now);
}

// Makes the member's client follow its state, and returns when to do so again at the latest.
static Micros tend(Producer *producer, Member *member, Micros now)
{
    if (member->state == MEMBER_OPENING && !member->client)
        open_client(producer, member, now);
    if (member->state == MEMBER_FAILED) {
        // A batch that was in flight can return to the client's queue after a purge.
        if (member->rounds > 0)
            client_purge(async_client_get(member->client));
        return now + PURGE_INTERVAL;
    }
    if (member->state == MEMBER_CLOSING) {
        if (member->client && !async_client_close(member->client))
            return NEVER;
        g_clear_pointer(&member->client, async_client_free);
        pool_remove(producer->rounds->pool, member);
        return now;
    }
    if (member->needs_metadata && !async_client_is_asking(member->client)) {
        async_client_ask(member->client, NULL, false, now);
        member->needs_metadata = false;
    }
    return NEVER;
}

Micros producer_advance(Producer *producer, G_GNUC_UNUSED Micros loop_time)
{
    Pool *pool = producer->rounds->pool;
    // The caller may have been reading for some milliseconds, which are no part of a round.
    Micros now = producer->now = g_get_monotonic_time();
    producer->rounds->pacing.to_unix = g_get_real_time() - now;
    Micros rounds_due = rounds_advance(producer->rounds, now);
    Micros pool_due = pool_adjust(pool, producer_is_connected(producer), now);
    Micros due = MIN(rounds_due, pool_due);
    for (guint i = pool->members->len; i-- > 0;) {
        Micros member_due = tend(producer, pool->members->pdata[i], now);
        due = MIN(due, member_due);
    }
    Micros cluster_due = cluster_advance(producer->cluster, now);
    return MIN(due, cluster_due);
}

size_t producer_read_ahead(const Producer *producer, G_GNUC_UNUSED Micros now)
{
    return producer->rounds->pacing.read_ahead;
}

const char *producer_cluster_id(const Producer *producer)
{
    return producer->cluster->id;
}

void producer_require_cluster(Producer *producer, const char *id)
{
    if (!id || !*id)
        return;
    g_free(producer->cluster->required_id);
    producer->cluster->required_id = g_strdup(id);
}

bool producer_found_other_cluster(const Producer *producer)
{
    return cluster_is_other(producer->cluster);
}

bool producer_is_connected(const Producer *producer)
{
    return !producer->rounds->watch.silent_since && !cluster_is_other(producer->cluster);
}

static bool is_slow(const Partition *partition, Micros now)
{
    return (partition->queue.head || partition->round.member) && now - partition->last_progress > SLOW_ROUND;
}

static char *topic_trouble(const Topic *topic, const char *last_error, Micros now)
{
    if (topic->events == 0)
        return NULL;
    if (topic->denial.failure)
        return g_strdup_printf("waiting for topic %s: %s", topic->name, topic->denial.failure->text);
    bool slow = is_slow(&topic->unrouted, now);
    for (guint i = 0; i < topic->partitions->len && !slow; i++)
        slow = is_slow(topic->partitions->pdata[i], now);
    if (!slow)
        return NULL;
    const char *reason = topic->weakness ? topic->weakness : last_error;
    return g_strdup_printf("waiting for Kafka to acknowledge events of topic %s: %s", topic->name,
                           reason ? reason : "the partition's leader is silent, or short of min.insync.replicas");
}

char *producer_trouble(const Producer *producer, Micros now)
{
    const Cluster *cluster = producer->cluster;
    const char *brokers = cluster->settings->brokers;
    Micros silent_since = producer->rounds->watch.silent_since;
    if (cluster_is_other(cluster))
        return g_strdup_printf(
            "the brokers are another Kafka cluster (%s) than the slot has delivered to (%s); correct "
            "--brokers, or run `outbox-shipper init --accept-changes`",
            cluster->id, cluster->required_id);
    if (silent_since && now - silent_since > SECOND)
        return g_strdup_printf("waiting for Kafka%s%s: %s", brokers ? " at " : "", brokers ? brokers : "",
                               cluster->last_error ? cluster->last_error : "no broker answers; check --brokers");
    GHashTableIter iterator;
    Topic *topic = NULL;
    char *trouble = NULL;
    g_hash_table_iter_init(&iterator, producer->rounds->topics);
    while (!trouble && g_hash_table_iter_next(&iterator, NULL, (void **)&topic))
        trouble = topic_trouble(topic, cluster->last_error, now);
    return trouble;
}

TopicAccess producer_topic_access(Producer *producer, const char *name, Micros now)
{
    const Topic *topic = rounds_topic(producer->rounds, name, now);
    if (topic->denial.blocks)
        return topic_is_blocked(topic, now) ? TOPIC_BLOCKED : TOPIC_PROBING;
    return topic->denial.failure || topic->partition_count == 0 ? TOPIC_UNKNOWN : TOPIC_OPEN;
}
