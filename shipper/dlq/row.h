// An event as a row of outbox_dlq, and the way back.
#pragma once

#include "leader/lease.h"

enum {
    DLQ_FATE_ARRAYS = 17
};

// The array arguments of outbox.dlq_write for events whose fate is decided. They are in binary form, so that neither
// side has to escape or parse a payload. The caller frees them.
void dlq_pack_fates(const GPtrArray *events, GString *arrays[DLQ_FATE_ARRAYS]);

#define DLQ_EVENT_COLUMNS                                                                                              \
    "id, event_id, aggregate_id, topic, key, payload, payload_format, payload_omitted, headers, aggregate_key"

// A row of those columns as it now stands, with any corrections. The caller owns the event.
Event *dlq_read_event(const PGresult *rows, int row, const Lease *lease);

// PostgreSQL's hex form of a bytea, and the reverse. The caller frees the results.
char *bytea_print(Text bytes);
GString *bytea_parse(const char *printed);
