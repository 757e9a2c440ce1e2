#include "cmd/cluster.h"

#include "kafka/probe.h"
#include "kafka/properties.h"

// An instance that leads without an answer does no harm: its producer too refuses another cluster.
#define PATIENCE SECOND

char *cluster_ask_id(const Settings *settings, GError **error)
{
    g_autoptr(rd_kafka_conf_t) properties = properties_load(settings, error);
    Client *client = properties ? probe_connect(properties, error) : NULL;
    if (!client)
        return NULL;
    char *id = probe_cluster_id(client, error);
    client_free(client);
    return id;
}

static void *ask(void *data)
{
    ClusterWatch *watch = data;
    char *id = cluster_ask_id(watch->settings, NULL);
    g_mutex_lock(&watch->lock);
    if (id) {
        g_free(watch->id);
        watch->id = id;
    }
    watch->asking = false;
    watch->ask_at = g_get_monotonic_time() + (id ? MINUTE : 5 * SECOND);
    g_cond_signal(&watch->answered);
    g_mutex_unlock(&watch->lock);
    return NULL;
}

char *cluster_watch_id(ClusterWatch *watch)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&watch->lock);
    Micros now = g_get_monotonic_time();
    if (!watch->asking && now >= watch->ask_at) {
        watch->asking = true;
        g_thread_unref(g_thread_new("cluster", ask, watch));
        while (watch->asking && g_cond_wait_until(&watch->answered, &watch->lock, now + PATIENCE))
            continue;
    }
    return g_strdup(watch->id);
}

void cluster_watch_expire(ClusterWatch *watch)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&watch->lock);
    watch->ask_at = 0;
}
