// Turns an inserted tuple into a Row message. A value that cannot be sent becomes a fault, never an error.
#ifndef OUTBOX_ROW_H
#define OUTBOX_ROW_H

#include "access/htup.h"
#include "access/tupdesc.h"

#include "layout.h"

typedef struct RowEncoder RowEncoder;

// Lives in the current memory context.
RowEncoder *row_encoder_create(void);

// The result is valid until the next call, and no longer than `layout`. Every result must be sent, in order: the
// columns are left out while they stay the same.
Outbox__Row *row_encode(RowEncoder *encoder, const Layout *layout, TupleDesc descriptor, HeapTuple tuple);

#endif
