// One event on its way to Kafka, from any source or from a dead letter.
#pragma once

#include <stdbool.h>

#include "bytes.h"
#include "clock.h"

#define EVENT_SIZE_LIMIT ((size_t)16 << 20)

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

// What was committed. In an Event each Text is also NUL-terminated.
typedef struct {
    Text event_id, aggregate_type, aggregate_id, event_type, payload;
    Text created_at;       // part of a dead letter's identity, so its form must never change
    Text aggregate_key;    // identifies the aggregate; derived from its type and id if left NULL
    Text cursor;           // opaque; handed back to the source once the event is settled
    const Failure *defect; // static; set if the event cannot be sent as it stands
    bool payload_is_binary;
    bool payload_omitted;
    Micros committed_at; // Unix time; 0 for a dead letter
    int64_t dlq_id;      // in outbox_dlq; 0 for an event from the source
} EventContent;

// What Kafka gets, beside the payload as the value. It follows from the content and the options.
typedef struct {
    Text topic, key;
    Header *headers;
    size_t header_count;
} Record;

typedef enum {
    FATE_OPEN,
    FATE_DELIVERED,
    FATE_FAILED,
    FATE_HELD, // behind an earlier event of its aggregate
    FATE_AWAITS_TOPIC,
} Fate;

// Which of the ledger's budgets an event counts against.
typedef enum {
    STANDING_MOVING, // the read-ahead
    STANDING_RESENT, // a dead letter on its way
    STANDING_PARKED, // in back-off, behind one that is, or on its way to outbox_dlq
    STANDING_STUCK,  // on a partition that is down, or behind one that is
    STANDING_COUNT,
} Standing;

typedef struct Event {
    EventContent content;
    Record record;
    size_t footprint; // bytes of memory
    size_t wire_size; // at least its bytes in a Kafka batch

    // The ledger's.
    GList ledger_link;
    struct Aggregate *aggregate;
    struct Checkpoint *checkpoint;
    GArray *attempts;        // of Attempt; NULL before the first failure
    GSequenceIter *back_off; // NULL unless it waits for its next attempt
    Fate fate;
    Standing standing;
    bool is_stuck; // by the producer's word, since it was last sent
    bool is_aside;
    bool precedes_hold; // a replay has shown that it is older than one of its aggregate's dead letters
    bool is_spare;      // repeats a row that is still being sent, so it is dropped where another event would get a row

    // The producer's.
    GList partition_link;
    struct Partition *partition;
    bool reported_stuck;
} Event;

// Copies both into one allocation, and finds any defect that the caller has not named.
Event *event_create(const EventContent *content, const Record *record);
void event_destroy(Event *event);

// The hex SHA-256 of the event as committed, the same from every source. The caller frees it.
char *event_identity(const Event *event);
