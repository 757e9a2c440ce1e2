// Blocking questions to the cluster, for `check`. They write nothing to any topic.
#pragma once

#include "kafka/client.h"

// A client that has reached a broker. The caller frees it.
Client *probe_connect(const rd_kafka_conf_t *properties, GError **error);

// The id is empty if the cluster has none. The caller frees it.
char *probe_cluster_id(Client *client, GError **error);

// Fails unless the topic exists, may be described, and has every partition led and fully replicated.
bool probe_topic(Client *client, const char *name, GError **error);

// Whether probe_write_right can ask the cluster, which takes librdkafka 2.3 at build time.
#define PROBE_SEES_RIGHTS (RD_KAFKA_VERSION >= 0x020300ff)

// Fails if the cluster says that this principal may not write the topic.
bool probe_write_right(Client *client, const char *name, GError **error);
