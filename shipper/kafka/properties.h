// The librdkafka properties that users may set: from -F, then OUTBOX_KAFKA_*, then -X, the later winning.
#pragma once

#include <librdkafka/rdkafka.h>

#include "config/settings.h"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(rd_kafka_conf_t, rd_kafka_conf_destroy)

// Our defaults overlaid with the user's properties. Files are read anew on each call. The caller owns the result.
rd_kafka_conf_t *properties_load(const Settings *settings, GError **error);

// Changes when a credential does, be it a property or a file that one names. The caller frees it.
char *properties_fingerprint(const rd_kafka_conf_t *conf);

bool properties_create_topics(const rd_kafka_conf_t *conf);

// What this librdkafka cannot do of what the properties ask; NULL if nothing. The caller frees it.
char *properties_caveat(const rd_kafka_conf_t *conf);
