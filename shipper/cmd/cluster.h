// Which Kafka cluster the options lead to.
#pragma once

#include "config/settings.h"

// Asks a broker, which can take seconds. The caller frees the id.
char *cluster_ask_id(const Settings *settings, GError **error);

// The same for an instance that waits for the lead, and so must not wait for Kafka. It must outlive the process.
typedef struct {
    const Settings *settings;
    GMutex lock;
    GCond answered;
    bool asking;
    Micros ask_at;
    char *id;
} ClusterWatch;

// The last id that was learnt; NULL if none. Asks again now and then, and waits a moment for that. The caller frees it.
char *cluster_watch_id(ClusterWatch *watch);
// Makes the next call ask again.
void cluster_watch_expire(ClusterWatch *watch);
