// Metadata comes through a client of its own, so that no held-up Produce request delays it.
//
// librdkafka keeps a client's topics in a list that it searches for each of them, and never forgets one. So only the
// first few hundred topics are asked for by name, and the rest are found in the cluster's list of all topics, at a
// cost that does not depend on how many are missing. That list does not tell a missing topic from a forbidden one,
// and creates none: with allow.auto.create.topics, every topic is named.
#include "kafka/cluster.h"

#include <sys/eventfd.h>
#include <unistd.h>

#define USUAL_INTERVAL (5 * SECOND)
#define TROUBLE_INTERVAL (SECOND / 2)
#define ERROR_INTERVAL (100 * MILLISECOND)

enum {
    NAMED_TOPICS = 256,
    // librdkafka sends a request for each new name.
    NEW_NAMES_PER_LOOKUP = 16,
};

Cluster *cluster_new(const Settings *settings, Rounds *rounds)
{
    Cluster *cluster = g_new(Cluster, 1);
    *cluster = (Cluster){settings, rounds, eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};
    return cluster;
}

void cluster_free(Cluster *cluster)
{
    g_clear_pointer(&cluster->client, async_client_free);
    close(cluster->wake_fd);
    g_free(cluster->last_error);
    g_free(cluster->credentials);
    g_free(cluster->id);
    g_free(cluster->required_id);
    g_free(cluster);
}

static void set_text(char **field, const char *text)
{
    g_free(*field);
    *field = g_strdup(text);
}

AsyncClient *cluster_open_client(Cluster *cluster, ClientKind kind)
{
    g_autoptr(GError) error = NULL;
    rd_kafka_conf_t *properties = properties_load(cluster->settings, &error);
    if (!properties) {
        set_text(&cluster->last_error, error->message);
        return NULL;
    }
    if (!cluster->credentials)
        cluster->credentials = properties_fingerprint(properties);
    cluster->creates_topics = properties_create_topics(properties);
    return async_client_open(properties, kind, cluster->wake_fd);
}

static void fail_pool(Cluster *cluster, Micros now)
{
    Pool *pool = cluster->rounds->pool;
    for (guint i = 0; i < pool->members->len; i++)
        pool_fail(pool, pool->members->pdata[i], now);
}

// A client keeps the credentials that it was made with, so all are replaced if those have been rotated.
static void adopt_credentials(Cluster *cluster, Micros now)
{
    if (now < cluster->next_credential_check || !cluster->credentials)
        return;
    cluster->next_credential_check = now + SECOND;
    g_autoptr(rd_kafka_conf_t) properties = properties_load(cluster->settings, NULL);
    g_autofree char *credentials = properties ? properties_fingerprint(properties) : NULL;
    if (credentials && !g_str_equal(credentials, cluster->credentials)) {
        g_clear_pointer(&cluster->credentials, g_free);
        fail_pool(cluster, now);
        cluster->closing = true;
    }
}

void cluster_note_error(Cluster *cluster, const char *text, Micros now)
{
    if (text)
        set_text(&cluster->last_error, text);
    adopt_credentials(cluster, now);
}

bool cluster_note_error_event(Cluster *cluster, const Client *client, rd_kafka_event_t *event, Micros now)
{
    char reason[512];
    rd_kafka_resp_err_t fatal = rd_kafka_fatal_error(client->handle, reason, sizeof reason);
    const char *text = fatal ? reason : rd_kafka_event_error_string(event);
    bool routine = fatal == RD_KAFKA_RESP_ERR__GAPLESS_GUARANTEE;
    bool vague = !fatal && rd_kafka_event_error(event) == RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN;
    cluster_note_error(cluster, routine || (vague && cluster->last_error) ? NULL : text, now);
    return fatal != RD_KAFKA_RESP_ERR_NO_ERROR;
}

bool cluster_is_other(const Cluster *cluster)
{
    return cluster->id && cluster->required_id && !g_str_equal(cluster->id, cluster->required_id);
}

bool cluster_admits(const Cluster *cluster, const Client *client)
{
    g_autofree char *id = client_cluster_id(client);
    return !cluster->required_id || g_strcmp0(id, cluster->required_id) == 0;
}

static void learn_topic(Cluster *cluster, Topic *topic, const rd_kafka_metadata_topic_t *metadata, Micros now)
{
    Pool *pool = cluster->rounds->pool;
    rounds_learn(cluster->rounds, topic, metadata, now);
    if (topic->denial.failure || topic->weakness)
        cluster->next_lookup = now + TROUBLE_INTERVAL;
    else if (!pool->latest_topic)
        pool->latest_topic = topic;
}

static void learn_named(Cluster *cluster, const rd_kafka_metadata_t *metadata, Micros now)
{
    for (int i = 0; i < metadata->topic_cnt; i++) {
        Topic *topic = g_hash_table_lookup(cluster->rounds->topics, metadata->topics[i].topic);
        if (topic)
            learn_topic(cluster, topic, &metadata->topics[i], now);
    }
}

static void learn_unnamed(Cluster *cluster, const rd_kafka_metadata_t *metadata, Micros now)
{
    g_autoptr(GHashTable) listed = g_hash_table_new(g_str_hash, g_str_equal);
    for (int i = 0; i < metadata->topic_cnt; i++)
        g_hash_table_insert(listed, metadata->topics[i].topic, &metadata->topics[i]);
    GHashTableIter iterator;
    Topic *topic = NULL;
    g_hash_table_iter_init(&iterator, cluster->rounds->topics);
    while (g_hash_table_iter_next(&iterator, NULL, (void **)&topic)) {
        const rd_kafka_metadata_topic_t *found = g_hash_table_lookup(listed, topic->name);
        if (!topic->named && (found || !cluster->creates_topics))
            learn_topic(cluster, topic, found, now);
        else if (!topic->named)
            cluster->rounds->lookup_by = now;
    }
}

static void learn(Cluster *cluster, const Lookup *lookup, Micros now)
{
    Rounds *rounds = cluster->rounds;
    if (!lookup->error)
        set_text(&cluster->id, lookup->cluster_id ? lookup->cluster_id : "");
    bool answered = !lookup->error && !cluster_is_other(cluster);
    stuck_note_lookup(&rounds->watch, answered, lookup->asked_at, now);
    if (lookup->error) {
        // Even without a new error, as librdkafka repeats that of a refused login only every 30 s.
        const char *failure = async_client_failure(cluster->client);
        cluster_note_error(cluster, failure, now);
        // A client stays with a broker that has gone quiet, while a new one finds another.
        cluster->closing |= failure || lookup->error == RD_KAFKA_RESP_ERR__TIMED_OUT;
        cluster->next_lookup = cluster->rested_at = now + (failure ? SECOND : ERROR_INTERVAL);
        return;
    }
    if (!answered) {
        // Only a new client goes back to the bootstrap address, which may be corrected in the meantime.
        fail_pool(cluster, now);
        cluster->closing = true;
        cluster->next_lookup = cluster->rested_at = now + SECOND;
        return;
    }
    if (!cluster->required_id && *cluster->id)
        cluster->required_id = g_strdup(cluster->id);
    cluster->next_lookup = now + (rounds->watch.unreported.head ? TROUBLE_INTERVAL : USUAL_INTERVAL);
    // Listing a large cluster is work for its broker, which gets as long again to rest.
    cluster->rested_at = lookup->all ? now + MIN(now - lookup->asked_at, SECOND) : now;
    if (lookup->followed)
        learn_named(cluster, lookup->followed, now);
    if (lookup->all)
        learn_unnamed(cluster, lookup->all, now);
    cluster->closing |= rounds_forget_idle_topics(rounds, now);
}

void cluster_receive(Cluster *cluster, Micros now)
{
    Client *client = cluster->client ? async_client_get(cluster->client) : NULL;
    for (rd_kafka_event_t *event = NULL; client && (event = rd_kafka_queue_poll(client->reports, 0));) {
        if (rd_kafka_event_type(event) == RD_KAFKA_EVENT_ERROR)
            cluster->closing |= cluster_note_error_event(cluster, client, event, now);
        rd_kafka_event_destroy(event);
    }
    g_autoptr(Lookup) lookup = cluster->client ? async_client_take_answer(cluster->client) : NULL;
    if (lookup)
        learn(cluster, lookup, now);
}

static void ask(Cluster *cluster, Micros now)
{
    // A name could make another cluster create the topic.
    bool may_name = !cluster->creates_topics || !cluster->required_id || (cluster->id && !cluster_is_other(cluster));
    guint limit = cluster->creates_topics ? G_MAXUINT : NAMED_TOPICS;
    GPtrArray *names = g_ptr_array_new_with_free_func(g_free);
    GHashTableIter iterator;
    Topic *topic = NULL;
    g_hash_table_iter_init(&iterator, cluster->rounds->topics);
    while (may_name && cluster->named_topics < limit && names->len < NEW_NAMES_PER_LOOKUP &&
           g_hash_table_iter_next(&iterator, NULL, (void **)&topic)) {
        if (topic->named)
            continue;
        topic->named = true;
        cluster->named_topics++;
        g_ptr_array_add(names, g_strdup(topic->name));
    }
    async_client_ask(cluster->client, names, cluster->named_topics < g_hash_table_size(cluster->rounds->topics), now);
    cluster->rounds->lookup_by = NEVER;
}

static void forget_name(G_GNUC_UNUSED void *name, void *topic, G_GNUC_UNUSED void *data)
{
    ((Topic *)topic)->named = false;
}

Micros cluster_advance(Cluster *cluster, Micros now)
{
    if (cluster->closing) {
        if (cluster->client && !async_client_close(cluster->client))
            return NEVER;
        g_clear_pointer(&cluster->client, async_client_free);
        g_hash_table_foreach(cluster->rounds->topics, forget_name, NULL);
        cluster->named_topics = 0;
        cluster->closing = false;
        cluster->next_lookup = now;
    }
    if (cluster->client && async_client_is_asking(cluster->client))
        return NEVER;
    Micros due = MAX(MIN(cluster->next_lookup, cluster->rounds->lookup_by), cluster->rested_at);
    if (now < due)
        return due;
    if (!cluster->client)
        cluster->client = cluster_open_client(cluster, CLIENT_METADATA);
    if (!cluster->client)
        return cluster->rested_at = now + SECOND;
    ask(cluster, now);
    return NEVER;
}
