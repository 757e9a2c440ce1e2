#include "kafka/client.h"

#include <stdatomic.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "observe/log.h"

enum {
    LOOKUP_TIMEOUT_MS = 2000
};

struct Lookup {
    Client *client;
    int wake_fd; // a copy of its own, as the lookup may outlive its caller
    const rd_kafka_metadata_t *metadata;
    bool all_topics;
    atomic_bool done;
};

static void log_librdkafka(G_GNUC_UNUSED const rd_kafka_t *handle, G_GNUC_UNUSED int level, const char *facility,
                           const char *message)
{
    if (!g_str_equal(facility, "FATAL")) // also an error event, and routine for a bulk client
        log_line(LOG_INFO, "librdkafka: %s: %s", facility, message);
}

Client *client_new(const rd_kafka_conf_t *properties, ClientKind kind, int wake_fd, GError **error)
{
    static guint serial;
    char reason[512];
    rd_kafka_conf_t *conf = rd_kafka_conf_dup(properties);
    rd_kafka_conf_set_log_cb(conf, log_librdkafka);
    rd_kafka_conf_set_events(conf, RD_KAFKA_EVENT_DR | RD_KAFKA_EVENT_ERROR);
    rd_kafka_conf_res_t set = kind == CLIENT_SOLO
                                  ? rd_kafka_conf_set(conf, "linger.ms", "0", reason, sizeof reason)
                                  : rd_kafka_conf_set(conf, "enable.gapless.guarantee", "true", reason, sizeof reason);
    rd_kafka_t *handle = set == RD_KAFKA_CONF_OK ? rd_kafka_new(RD_KAFKA_PRODUCER, conf, reason, sizeof reason) : NULL;
    if (!handle) {
        rd_kafka_conf_destroy(conf);
        return FAIL_NULL(error, ERROR_SETTINGS, "cannot create a Kafka producer: %s", reason);
    }

    Client *client = g_atomic_rc_box_new(Client);
    *client = (Client){
        .handle = handle,
        .reports = rd_kafka_queue_get_main(handle),
        .topics = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, (GDestroyNotify)rd_kafka_topic_destroy),
        .serial = ++serial,
        .created_at = g_get_monotonic_time(),
    };
    const eventfd_t one = 1;
    rd_kafka_queue_io_event_enable(client->reports, wake_fd, &one, sizeof one);
    eventfd_write(wake_fd, one); // for anything queued before that
    return client;
}

static void destroy(void *data)
{
    Client *client = data;
    g_hash_table_unref(client->topics);
    rd_kafka_queue_destroy(client->reports);
    rd_kafka_destroy(client->handle);
}

// Destroying joins the client's threads, which may be stuck on a name server.
static void *release(void *client)
{
    g_atomic_rc_box_release_full(client, destroy);
    return NULL;
}

void client_free(Client *client)
{
    rd_kafka_queue_io_event_enable(client->reports, -1, NULL, 0);
    rd_kafka_purge(client->handle, RD_KAFKA_PURGE_F_QUEUE | RD_KAFKA_PURGE_F_INFLIGHT | RD_KAFKA_PURGE_F_NON_BLOCKING);
    g_thread_unref(g_thread_new("kafka-close", release, client));
}

rd_kafka_topic_t *client_topic(Client *client, const char *name)
{
    rd_kafka_topic_t *topic = g_hash_table_lookup(client->topics, name);
    if (!topic && (topic = rd_kafka_topic_new(client->handle, name, NULL)))
        g_hash_table_insert(client->topics, g_strdup(name), topic);
    return topic;
}

void client_forget_topic(Client *client, const char *name)
{
    g_hash_table_remove(client->topics, name);
}

rd_kafka_resp_err_t client_produce(Client *client, rd_kafka_topic_t *topic, int32_t partition, Event *event)
{
    const Record *record = &event->record;
    Text value = event->content.payload;
    rd_kafka_headers_t *headers = rd_kafka_headers_new(record->header_count);
    for (size_t i = 0; i < record->header_count; i++) {
        const Header *header = &record->headers[i];
        rd_kafka_header_add(headers, header->name, -1, header->value.data, (ssize_t)header->value.length);
    }
    rd_kafka_resp_err_t code =
        rd_kafka_producev(client->handle, RD_KAFKA_V_RKT(topic), RD_KAFKA_V_PARTITION(partition),
                          RD_KAFKA_V_KEY(record->key.data, record->key.length),
                          RD_KAFKA_V_VALUE((void *)value.data, value.length), RD_KAFKA_V_MSGFLAGS(RD_KAFKA_MSG_F_COPY),
                          RD_KAFKA_V_HEADERS(headers), RD_KAFKA_V_OPAQUE(event), RD_KAFKA_V_END);
    if (code)
        rd_kafka_headers_destroy(headers);
    else
        client->unreported++;
    return code;
}

char *client_cluster_id(const Client *client)
{
    char *id = rd_kafka_clusterid(client->handle, 0);
    char *copy = g_strdup(id);
    rd_kafka_mem_free(client->handle, id);
    return copy;
}

bool client_is_dead(const Client *client)
{
    return rd_kafka_fatal_error(client->handle, NULL, 0) != RD_KAFKA_RESP_ERR_NO_ERROR;
}

// A dead client sends nothing more, so what it has in flight can await its answer, which spares duplicates. A live
// one would renumber a batch in flight and resend it past a purged one.
void client_purge(Client *client)
{
    int in_flight = client_is_dead(client) ? 0 : RD_KAFKA_PURGE_F_INFLIGHT;
    rd_kafka_purge(client->handle, RD_KAFKA_PURGE_F_QUEUE | RD_KAFKA_PURGE_F_NON_BLOCKING | in_flight);
}

static void clear_lookup(void *data)
{
    Lookup *lookup = data;
    if (lookup->metadata)
        rd_kafka_metadata_destroy(lookup->metadata);
    close(lookup->wake_fd);
}

static void *look_up(void *data)
{
    Lookup *lookup = data;
    if (rd_kafka_metadata(lookup->client->handle, lookup->all_topics, NULL, &lookup->metadata, LOOKUP_TIMEOUT_MS))
        lookup->metadata = NULL;
    lookup->done = true;
    eventfd_write(lookup->wake_fd, 1);
    release(lookup->client);
    lookup_free(lookup);
    return NULL;
}

Lookup *lookup_start(Client *client, int wake_fd)
{
    Lookup *lookup = g_atomic_rc_box_new0(Lookup);
    lookup->client = g_atomic_rc_box_acquire(client);
    // Asked for its own topics when it has none, librdkafka lets the broker create whatever it then asks about.
    lookup->all_topics = g_hash_table_size(client->topics) == 0;
    lookup->wake_fd = dup(wake_fd);
    g_thread_unref(g_thread_new("kafka-lookup", look_up, g_atomic_rc_box_acquire(lookup)));
    return lookup;
}

bool lookup_is_done(const Lookup *lookup)
{
    return lookup->done;
}

const rd_kafka_metadata_t *lookup_result(const Lookup *lookup)
{
    return lookup->metadata;
}

void lookup_free(Lookup *lookup)
{
    g_atomic_rc_box_release_full(lookup, clear_lookup);
}
