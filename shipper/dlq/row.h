// An event as a row of outbox_dlq, and the way back.
#pragma once

#include "db/db.h"
#include "record/mapping.h"

enum {
    DLQ_FATE_ARRAYS = 17
};

// The array arguments of outbox.dlq_write for events whose fate is decided. They are in binary form, so that neither
// side has to escape or parse a payload. The caller frees them.
void dlq_pack_fates(const GPtrArray *events, GString *arrays[DLQ_FATE_ARRAYS]);

#define DLQ_EVENT_COLUMNS                                                                                              \
    "id, event_id, aggregate_id, topic, key, payload, payload_format, payload_omitted, headers, aggregate_key"

// The rows as they now stand, with any corrections. The caller owns the array and the events.
GPtrArray *dlq_read_events(const PGresult *rows, const Settings *settings, const Mapping *mapping);

// PostgreSQL's hex form of a bytea, and the reverse. The caller frees the results.
char *bytea_print(Text bytes);
GString *bytea_parse(const char *printed);
