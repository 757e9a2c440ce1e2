#include "kafka/async_client.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum {
    LOOKUP_TIMEOUT_MS = 2000,
    LISTING_TIMEOUT_MS = 10000, // when the broker has just answered, and the cluster may be large
};

// Shared with the thread, and freed by whichever lets go last.
struct AsyncClient {
    rd_kafka_conf_t *properties;
    ClientKind kind;
    int wake_fd;            // a copy, as the thread may outlive the caller's
    GAsyncQueue *questions; // of Lookup; the AsyncClient itself means "close"
    _Atomic(Client *) client;
    _Atomic(char *) failure;
    _Atomic(Lookup *) answer;
    atomic_bool closed;
    bool asking, closing; // the caller's alone
};

void lookup_free(Lookup *lookup)
{
    g_clear_pointer(&lookup->new_topics, g_ptr_array_unref);
    g_clear_pointer(&lookup->followed, rd_kafka_metadata_destroy);
    g_clear_pointer(&lookup->all, rd_kafka_metadata_destroy);
    g_free(lookup->cluster_id);
    g_free(lookup);
}

static void clear(void *data)
{
    AsyncClient *async = data;
    if (async->answer)
        lookup_free(async->answer);
    g_free(async->failure);
    g_async_queue_unref(async->questions);
    rd_kafka_conf_destroy(async->properties);
    close(async->wake_fd);
}

// `topics` holds the thread's own handles.
static void look_up(Client *client, GPtrArray *topics, Lookup *lookup)
{
    for (guint i = 0; lookup->new_topics && i < lookup->new_topics->len; i++) {
        rd_kafka_topic_t *topic = rd_kafka_topic_new(client->handle, lookup->new_topics->pdata[i], NULL);
        if (topic)
            g_ptr_array_add(topics, topic);
    }
    // Asked for its own topics when it has none, librdkafka lets the broker create whatever it then asks about.
    if (topics->len > 0)
        lookup->error = rd_kafka_metadata(client->handle, 0, NULL, &lookup->followed, LOOKUP_TIMEOUT_MS);
    if (!lookup->error && (lookup->lists_all || topics->len == 0))
        lookup->error = rd_kafka_metadata(client->handle, 1, NULL, &lookup->all,
                                          lookup->followed ? LISTING_TIMEOUT_MS : LOOKUP_TIMEOUT_MS);
    lookup->cluster_id = client_cluster_id(client);
}

static void *serve(void *data)
{
    AsyncClient *async = data;
    g_autoptr(GError) error = NULL;
    GPtrArray *topics = g_ptr_array_new_with_free_func((GDestroyNotify)rd_kafka_topic_destroy);
    Client *client = client_new(async->properties, async->kind, async->wake_fd, &error);
    async->client = client;
    if (!client)
        async->failure = g_strdup(error->message);
    eventfd_write(async->wake_fd, 1);

    for (void *question = NULL; (question = g_async_queue_pop(async->questions)) != async;) {
        Lookup *lookup = question;
        if (client)
            look_up(client, topics, lookup);
        else
            lookup->error = RD_KAFKA_RESP_ERR__FAIL;
        async->answer = lookup;
        eventfd_write(async->wake_fd, 1);
    }

    g_ptr_array_unref(topics);
    if (client)
        client_destroy(client);
    async->closed = true;
    eventfd_write(async->wake_fd, 1);
    g_atomic_rc_box_release_full(async, clear);
    return NULL;
}

AsyncClient *async_client_open(rd_kafka_conf_t *properties, ClientKind kind, int wake_fd)
{
    AsyncClient *async = g_atomic_rc_box_new0(AsyncClient);
    async->properties = properties;
    async->kind = kind;
    async->wake_fd = fcntl(wake_fd, F_DUPFD_CLOEXEC, 0);
    async->questions = g_async_queue_new();
    g_thread_unref(g_thread_new("kafka-client", serve, g_atomic_rc_box_acquire(async)));
    return async;
}

Client *async_client_get(AsyncClient *async)
{
    return async->closing ? NULL : async->client;
}

const char *async_client_failure(AsyncClient *async)
{
    return async->failure;
}

void async_client_ask(AsyncClient *async, GPtrArray *new_topics, bool lists_all, Micros now)
{
    g_assert(!async->asking && !async->closing);
    Lookup *lookup = g_new(Lookup, 1);
    *lookup = (Lookup){new_topics, lists_all, now};
    async->asking = true;
    g_async_queue_push(async->questions, lookup);
}

bool async_client_is_asking(const AsyncClient *async)
{
    return async->asking;
}

Lookup *async_client_take_answer(AsyncClient *async)
{
    if (async->closing || !async->answer)
        return NULL;
    async->asking = false;
    return atomic_exchange(&async->answer, NULL);
}

bool async_client_close(AsyncClient *async)
{
    if (async->closing)
        return async->closed;
    // At once, since the thread may be busy, and events must not go out after the caller has given them up.
    if (async->client)
        client_purge(async->client);
    async->closing = true;
    g_async_queue_push(async->questions, async);
    return false;
}

void async_client_free(AsyncClient *async)
{
    async_client_close(async);
    g_atomic_rc_box_release_full(async, clear);
}
