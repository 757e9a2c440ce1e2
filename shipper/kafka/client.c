#include "kafka/client.h"

#include <sys/eventfd.h>

#include "observe/log.h"

static void log_librdkafka(G_GNUC_UNUSED const rd_kafka_t *handle, G_GNUC_UNUSED int level, const char *facility,
                           const char *message)
{
    if (!g_str_equal(facility, "FATAL")) // also an error event, and routine for a bulk client
        log_line(LOG_INFO, "librdkafka: %s: %s", facility, message);
}

static const char *const property_of_kind[][2] = {
    [CLIENT_SOLO] = {"linger.ms", "0"},
    [CLIENT_BULK] = {"enable.gapless.guarantee", "true"},
    [CLIENT_METADATA] = {"enable.idempotence", "false"},
};

Client *client_new(const rd_kafka_conf_t *properties, ClientKind kind, int wake_fd, GError **error)
{
    char reason[512];
    rd_kafka_conf_t *conf = rd_kafka_conf_dup(properties);
    rd_kafka_conf_set_log_cb(conf, log_librdkafka);
    rd_kafka_conf_set_events(conf, RD_KAFKA_EVENT_DR | RD_KAFKA_EVENT_ERROR);
    rd_kafka_conf_res_t set =
        rd_kafka_conf_set(conf, property_of_kind[kind][0], property_of_kind[kind][1], reason, sizeof reason);
    rd_kafka_t *handle = set == RD_KAFKA_CONF_OK ? rd_kafka_new(RD_KAFKA_PRODUCER, conf, reason, sizeof reason) : NULL;
    if (!handle) {
        rd_kafka_conf_destroy(conf);
        return FAIL_NULL(error, ERROR_SETTINGS, "cannot create a Kafka producer: %s", reason);
    }

    Client *client = g_new(Client, 1);
    *client = (Client){
        .handle = handle,
        .reports = rd_kafka_queue_get_main(handle),
        .topics = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, (GDestroyNotify)rd_kafka_topic_destroy),
    };
    const eventfd_t one = 1;
    rd_kafka_queue_io_event_enable(client->reports, wake_fd, &one, sizeof one);
    eventfd_write(wake_fd, one); // for anything queued before that
    return client;
}

static void abandon(Client *client)
{
    rd_kafka_queue_io_event_enable(client->reports, -1, NULL, 0);
    rd_kafka_purge(client->handle, RD_KAFKA_PURGE_F_QUEUE | RD_KAFKA_PURGE_F_INFLIGHT | RD_KAFKA_PURGE_F_NON_BLOCKING);
}

void client_destroy(Client *client)
{
    abandon(client);
    g_hash_table_unref(client->topics);
    rd_kafka_queue_destroy(client->reports);
    rd_kafka_destroy(client->handle);
    g_free(client);
}

static void *destroy_in_thread(void *client)
{
    client_destroy(client);
    return NULL;
}

void client_free(Client *client)
{
    abandon(client);
    g_thread_unref(g_thread_new("kafka-close", destroy_in_thread, client));
}

rd_kafka_topic_t *client_topic(Client *client, const char *name)
{
    rd_kafka_topic_t *topic = g_hash_table_lookup(client->topics, name);
    if (!topic && (topic = rd_kafka_topic_new(client->handle, name, NULL)))
        g_hash_table_insert(client->topics, g_strdup(name), topic);
    return topic;
}

static rd_kafka_headers_t *make_headers(const Record *record)
{
    rd_kafka_headers_t *headers = rd_kafka_headers_new(record->header_count);
    for (size_t i = 0; i < record->header_count; i++) {
        const Header *header = &record->headers[i];
        rd_kafka_header_add(headers, header->name, -1, header->value.data, (ssize_t)header->value.length);
    }
    return headers;
}

// The headers are made beforehand, so that the events go in within the linger and leave as one batch. The rest of a
// round that is split waits a round trip, during which librdkafka's thread spins.
guint client_produce(Client *client, const char *topic, int32_t partition, const GList *events,
                     rd_kafka_resp_err_t *refusal)
{
    rd_kafka_topic_t *handle = client_topic(client, topic);
    g_autoptr(GPtrArray) headers = g_ptr_array_new();
    for (const GList *link = events; link; link = link->next)
        g_ptr_array_add(headers, make_headers(&((Event *)link->data)->record));

    guint taken = 0;
    *refusal = handle ? RD_KAFKA_RESP_ERR_NO_ERROR : RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC;
    for (const GList *link = events; link && !*refusal; link = link->next) {
        Event *event = link->data;
        rd_kafka_headers_t *own_headers = headers->pdata[taken];
        Text key = event->record.key;
        Text value = event->content.payload;
        *refusal =
            rd_kafka_producev(client->handle, RD_KAFKA_V_RKT(handle), RD_KAFKA_V_PARTITION(partition),
                              RD_KAFKA_V_KEY(key.data, key.length), RD_KAFKA_V_VALUE((void *)value.data, value.length),
                              RD_KAFKA_V_MSGFLAGS(RD_KAFKA_MSG_F_COPY), RD_KAFKA_V_HEADERS(own_headers),
                              RD_KAFKA_V_OPAQUE(event), RD_KAFKA_V_END);
        taken += !*refusal;
    }
    for (guint i = taken; i < headers->len; i++)
        rd_kafka_headers_destroy(headers->pdata[i]);
    return taken;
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
