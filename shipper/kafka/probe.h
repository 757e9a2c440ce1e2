// Blocking questions to the cluster, for `check`. They write nothing to any topic.
#pragma once

#include "kafka/client.h"

// A client that has reached a broker. The caller frees it.
Client *probe_connect(const rd_kafka_conf_t *properties, GError **error);

// Fails unless the topic exists, may be described, and has every partition led and fully replicated.
bool probe_topic(Client *client, const char *name, GError **error);
