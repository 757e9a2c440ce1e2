// One librdkafka producer instance. Nothing here blocks.
#pragma once

#include "kafka/properties.h"
#include "record/event.h"

typedef enum {
    // Sends at once and survives a rejection. Order is safe only with one event in flight per partition.
    CLIENT_SOLO,
    // Batches, and dies on a rejection rather than let later events overtake.
    CLIENT_BULK,
} ClientKind;

typedef struct {
    rd_kafka_t *handle;
    rd_kafka_queue_t *reports;
    GHashTable *topics;
    guint serial;     // never the same for two clients
    guint unreported; // events; the owner counts them down
    Micros created_at;
} Client;

// `wake_fd` is an eventfd that is written whenever the queue of reports stops being empty.
Client *client_new(const rd_kafka_conf_t *properties, ClientKind kind, int wake_fd, GError **error);
// Abandons whatever is unreported.
void client_free(Client *client);

// Also makes the client follow the topic's metadata. The client owns the result.
rd_kafka_topic_t *client_topic(Client *client, const char *name);
void client_forget_topic(Client *client, const char *name);

// The event is copied, and is the opaque of its report.
rd_kafka_resp_err_t client_produce(Client *client, rd_kafka_topic_t *topic, int32_t partition, Event *event);

// NULL until the client has had metadata. The caller frees it.
char *client_cluster_id(const Client *client);

bool client_is_dead(const Client *client);
// Makes the client report its events as failed. Repeat it until none is unreported.
void client_purge(Client *client);

// The metadata of a client's topics, fetched by a thread that writes to `wake_fd` when it is done.
typedef struct Lookup Lookup;

Lookup *lookup_start(Client *client, int wake_fd);
bool lookup_is_done(const Lookup *lookup);
// NULL if no broker answered. The lookup owns it.
const rd_kafka_metadata_t *lookup_result(const Lookup *lookup);
// May be called before it is done.
void lookup_free(Lookup *lookup);
