// An event as a row of outbox_dlq, and the way back.
#pragma once

#include "db/db.h"
#include "record/mapping.h"

// Appends the JSON object that outbox.dlq_write takes for an event whose fate is decided.
void dlq_append_fate(GString *json, const Event *event);

#define DLQ_EVENT_COLUMNS                                                                                              \
    "id, event_id, aggregate_id, topic, key, payload, payload_format, payload_omitted, headers, aggregate_key"

// The rows as they now stand, with any corrections. The caller owns the array and the events.
GPtrArray *dlq_read_events(const PGresult *rows, const Settings *settings, const Mapping *mapping);

// PostgreSQL's hex form of a bytea, and the reverse. The caller frees the results.
char *bytea_print(Text bytes);
GString *bytea_parse(const char *printed);
