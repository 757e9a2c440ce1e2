// A client with a thread of its own for the calls that block: making it, asking for metadata, and destroying it.
// Nothing here blocks. The thread writes to `wake_fd`, an eventfd, whenever it has done something.
#pragma once

#include "kafka/client.h"

typedef struct {
    // The question.
    GPtrArray *new_topics; // names that the client follows from now on; may be NULL
    bool lists_all;        // also asks for all the topics that this principal may see
    Micros asked_at;

    // The answer. Each is NULL if it was not asked for, or on an error.
    const rd_kafka_metadata_t *followed, *all;
    rd_kafka_resp_err_t error;
    char *cluster_id;
} Lookup;

void lookup_free(Lookup *lookup);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Lookup, lookup_free)

typedef struct AsyncClient AsyncClient;

// Takes over the properties.
AsyncClient *async_client_open(rd_kafka_conf_t *properties, ClientKind kind, int wake_fd);
// NULL until it is made, and once it is being closed.
Client *async_client_get(AsyncClient *async);
// Why it could not be made; NULL if it could, or is still being made.
const char *async_client_failure(AsyncClient *async);

// One at a time, and not once it is being closed. Takes over `new_topics`.
void async_client_ask(AsyncClient *async, GPtrArray *new_topics, bool lists_all, Micros now);
bool async_client_is_asking(const AsyncClient *async);
// NULL until it is done. The caller frees it.
Lookup *async_client_take_answer(AsyncClient *async);

// Abandons whatever is unreported. Repeat it until it returns true, which says that the connections are closed.
bool async_client_close(AsyncClient *async);
// Also closes it, without waiting.
void async_client_free(AsyncClient *async);
