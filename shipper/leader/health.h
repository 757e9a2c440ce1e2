// The state of a slot as the database shows it, for the status command and for the metrics.
#pragma once

#include "db/db.h"
#include "record/event_json.h"

// The object that `status --json` prints; docs/operations.md lists its members. The caller releases it.
json_t *health_read(Db *db, const Settings *settings, GError **error);

// The report of a possible loss as a sentence; NULL if there is none. The caller frees it.
char *health_describe_loss(const json_t *health);

// What follows a `decoding_error`.
#define DECODING_PLAN                                                                                                  \
    "if that repeats, the shipper tries without the prefilter and then recovers from the table, but asks first if anything except upkeep removes rows"
