// Drops other tables' WAL records before the server queues, spills and replays them. It only saves work: what is
// sent is decided in the change callback, with or without it.
#ifndef OUTBOX_PREFILTER_H
#define OUTBOX_PREFILTER_H

#include "replication/logical.h"

#include "options.h"

typedef struct Prefilter Prefilter;

// Lives in the current memory context, and borrows its arguments.
Prefilter *prefilter_create(LogicalDecodingContext *ctx, const Options *options);

// Whether the record being decoded surely has no bearing on the outbox. For filter_by_origin_cb.
bool prefilter_drops_record(Prefilter *filter);

#endif
