// Which relations belong to the outbox, and the columns of each, as of the change being decoded.
#ifndef OUTBOX_LAYOUT_H
#define OUTBOX_LAYOUT_H

#include "replication/reorderbuffer.h"
#include "utils/relcache.h"

#include "options.h"
#include "outbox.pb-c.h"
#include "printer.h"

typedef struct SentColumn {
    int attribute; // index in the tuple descriptor
    bool is_varlena;
    bool is_binary;
    Printer printer;
} SentColumn;

typedef struct Layout {
    Outbox__Column **columns; // every live column
    size_t column_count;
    SentColumn *sent;
    size_t sent_count;
    ProtobufCBinaryData signature; // equal for equal `columns`
} Layout;

typedef struct LayoutCache LayoutCache;

// Lives in the current memory context, and borrows `options`.
LayoutCache *layout_cache_create(const Options *options);

// Call before each transaction is replayed.
void layout_begin_transaction(LayoutCache *cache, const ReorderBufferTXN *txn);

// NULL unless the relation is the outbox table or a descendant of it. The result is valid until the next call.
// Needs the historic snapshot of a change callback.
const Layout *layout_find(LayoutCache *cache, Relation relation);

#endif
