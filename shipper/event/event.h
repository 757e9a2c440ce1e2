// One event on its way to Kafka, from any source or from a dead letter.
#pragma once

#include <glib.h>
#include <stdbool.h>
#include <string.h>

#include "clock.h"

typedef uint64_t Lsn;

#define EVENT_SIZE_LIMIT ((size_t)16 << 20)
#define TOPIC_NAME_RULE "a topic's name is 1 to 249 letters, digits, dots, dashes and underscores"

// Bytes that belong to someone else. NULL data is SQL NULL.
typedef struct {
    const char *data;
    size_t length;
} Text;

static inline Text text_of(const char *string)
{
    return (Text){string, string ? strlen(string) : 0};
}

static inline Text text_in(const GString *string)
{
    return (Text){string->str, string->len};
}

typedef struct {
    const char *name;
    Text value;
} Header;

// Why an attempt failed. All ASCII, and never a payload.
typedef struct {
    const char *stage; // serialize, route, produce or topic
    const char *code;
    const char *text;
} Failure;

typedef struct {
    const Failure *failure; // static
    Micros at;              // monotonic
} Attempt;

// In an Event each Text is also NUL-terminated.
typedef struct {
    Text event_id, aggregate_type, aggregate_id, event_type;
    Text topic, key, payload;
    Text aggregate_key; // identifies the aggregate; derived from its type and id if left NULL
    Text origin;        // how a polled row is found again
    Header *headers;
    size_t header_count;
    const Failure *defect; // static; set if the event cannot be sent as it stands
    bool payload_is_binary;
    bool payload_omitted;
    Micros committed_at; // Unix time; 0 for a dead letter
    int64_t row_id;      // in outbox_dlq; 0 for an event from the source
} EventContent;

typedef enum {
    FATE_DELIVERED,
    FATE_FAILED,
    FATE_HELD,
} Fate;

typedef struct Event {
    EventContent content;
    size_t footprint; // bytes of memory
    size_t wire_size; // at least its bytes in a Kafka batch

    // The ledger's.
    GList ledger_link;
    struct Aggregate *aggregate;
    struct Checkpoint *checkpoint;
    GArray *attempts; // of Attempt; NULL before the first failure
    Fate fate;

    // The producer's.
    GList lane_link;
    struct Lane *lane;
} Event;

// Copies the content into one allocation, and finds any defect that the caller has not named.
Event *event_create(const EventContent *content);
void event_destroy(Event *event);

// The hex SHA-256 of the event as committed, the same from every source. The caller frees it.
char *event_identity(const Event *event);

bool topic_name_is_valid(const char *name);
