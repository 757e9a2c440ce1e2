// Gathers a transaction's rows into frames, and writes them.
#ifndef OUTBOX_FRAME_H
#define OUTBOX_FRAME_H

#include "replication/logical.h"

#include "outbox.pb-c.h"

typedef struct FrameWriter {
    LogicalDecodingContext *ctx;
    bool may_cork;
    StringInfoData pending; // packed rows, not yet written
    bool has_rows;          // the transaction has had a row, written or not
    TransactionId xid;      // for each of the transaction's frames; chosen at its first row
} FrameWriter;

// Takes memory from the current context.
void frame_writer_init(FrameWriter *writer, LogicalDecodingContext *ctx, bool may_cork);

void frame_add_row(FrameWriter *writer, const ReorderBufferTXN *txn, Outbox__Row *row);

// Writes the last frame, unless the transaction had no rows. Nothing may be kept for later: a keepalive could
// overtake it, and the reader would confirm past it.
void frame_end_transaction(FrameWriter *writer, const ReorderBufferTXN *txn);

#endif
