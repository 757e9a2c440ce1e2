// The leader's reads and writes of outbox_dlq.
#pragma once

#include "leader/lease.h"

// Commits the fates of as many leading events as fit one statement, and says how many. An event that already has a
// row gets no second one, and a resolved row is never reopened.
bool letters_write(Lease *lease, const GQueue *events, size_t *written, GError **error);

// Sets known[i] if events[i] has a row in any state.
bool letters_find(Lease *lease, const GPtrArray *events, bool *known, GError **error);

// Aggregates with unresolved rows, in order of their keys, from after a given key: the hex key and the state of the
// first such row. The caller clears the result.
PGresult *letters_list_aggregates(Lease *lease, const char *after_hex_key, int limit, GError **error);

typedef struct {
    guint aggregate; // an index into the keys that were asked for
    int64_t id;
    bool failed;
    size_t size;
    char *topic;
} LetterStub;

// The first unresolved rows of each aggregate, in order: an array of LetterStub, which the caller frees.
GArray *letters_peek(Lease *lease, const GPtrArray *aggregate_keys, guint per_aggregate, GError **error);

// Marks the rows of `ids` as retrying, so that they cannot be discarded under way, and returns them as events in order.
// From each row of `obstacles` on, its aggregate's retrying rows become held. The caller owns the array and the events.
GPtrArray *letters_claim(Lease *lease, const GPtrArray *ids, const GPtrArray *obstacles, GError **error);
