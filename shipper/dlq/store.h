// The leader's statements on outbox_dlq. All of them block, so they run on a worker. Each write checks the epoch.
//
// An unresolved row is kept back by one of two holds. If `awaits_topic` is set, that is its topic's; otherwise it is
// its aggregate's. Aggregate keys are C strings here.
#pragma once

#include "leader/lease.h"

// For the connection that these statements run on.
extern const char dlq_session_settings[];

typedef struct {
    Db *db;
    const Lease *lease; // only what is fixed for the term is read
} Dlq;

// Commits the events' fates. An event that already has a row gets no second one, and a resolved row is never reopened.
bool dlq_write(Dlq dlq, const GPtrArray *events, GError **error);

typedef enum {
    SCREENED_UNKNOWN,  // it has no row
    SCREENED_LEFT_OUT, // its row is not to be sent, or not yet
    SCREENED_REPEAT,   // its row has been sent, and a repeat of that has replaced the event
    SCREENED_SPARE,    // the same, but the row is still being sent, and may yet fail
} Screened;

// Looks up replayed events. `outcomes` has one entry for each, and starts as SCREENED_UNKNOWN.
bool dlq_screen(Dlq dlq, GPtrArray *events, Screened *outcomes, GError **error);

// What a review needs to know of a row.
typedef struct {
    guint index; // of the aggregate or topic that was asked for
    int64_t id;
    bool failed;
    size_t size;
    char *topic;
    char *aggregate_key;
} DlqRow;

// The functions that return an array of DlqRow fill in only what their comment names. The caller frees the array.
GArray *dlq_rows_new(void);

// One row for each aggregate that is held for its own sake, in order of key from after the one given: `aggregate_key`,
// and whether all its such rows have `failed`.
GArray *dlq_held_aggregates(Dlq dlq, const char *after_key, guint limit, GError **error);
// One row for each topic that rows await: `topic`.
GArray *dlq_awaited_topics(Dlq dlq, GError **error);

// A name, which is an aggregate's key or a topic, and the id after which its rows are wanted.
typedef struct {
    char *name;
    int64_t after_id;
} DlqRange;

// The first unresolved rows of each aggregate, in order, less those that await one of `blocked_topics`: everything but
// `aggregate_key`.
GArray *dlq_peek(Dlq dlq, const GArray *aggregates, guint per_aggregate, const GPtrArray *blocked_topics,
                 GError **error);

// Hands the first rows that await each topic over to their aggregates: `index`, `id` and `aggregate_key`.
GArray *dlq_release(Dlq dlq, const GArray *topics, guint per_topic, GError **error);

// Arrays of the ids of rows.
typedef struct {
    GArray *send;     // become retrying, so that they cannot be discarded under way
    GArray *postpone; // now await their topic
    GArray *failed;   // the retrying rows behind each of these become held
} DlqClaim;

// These two return rows as events, in order. The caller owns the array and the events.
GPtrArray *dlq_claim(Dlq dlq, DlqClaim claim, GError **error);
// For each topic, claims a row that awaits it and that no other row has to precede. The row goes on awaiting it.
GPtrArray *dlq_claim_probes(Dlq dlq, const GPtrArray *topics, GError **error);
