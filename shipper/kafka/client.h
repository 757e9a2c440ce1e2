// One librdkafka producer instance. Only making and destroying one takes time.
#pragma once

#include "kafka/properties.h"
#include "record/event.h"

// How long a bulk client waits for the rest of a round once it has the first event.
#define BULK_LINGER MILLISECOND

typedef enum {
    // Sends at once and survives a rejection. Order is safe only with one event in flight per partition.
    CLIENT_SOLO,
    // Batches, and dies on a rejection rather than let later events overtake.
    CLIENT_BULK,
    // Only asks for metadata.
    CLIENT_METADATA,
} ClientKind;

typedef struct {
    rd_kafka_t *handle;
    rd_kafka_queue_t *reports;
    GHashTable *topics;
} Client;

// `wake_fd` is an eventfd that is written whenever the queue of reports stops being empty.
Client *client_new(const rd_kafka_conf_t *properties, ClientKind kind, int wake_fd, GError **error);
// Both abandon whatever is unreported. The first waits for the client's threads, which may be stuck on a name server.
void client_destroy(Client *client);
void client_free(Client *client);

// Also makes the client follow the topic's metadata. The client owns the result.
rd_kafka_topic_t *client_topic(Client *client, const char *name);

// Hands over the events in order, up to the first that is refused, and returns how many were taken. Each is copied, and
// is the opaque of its report.
guint client_produce(Client *client, const char *topic, int32_t partition, const GList *events,
                     rd_kafka_resp_err_t *refusal);

// NULL until the client has had metadata. The caller frees it.
char *client_cluster_id(const Client *client);

bool client_is_dead(const Client *client);
// Makes the client report its events as failed. Repeat it until none is unreported.
void client_purge(Client *client);
