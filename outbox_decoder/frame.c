// Protobuf messages that are concatenated read as one, with their repeated fields joined. So each row is packed once,
// as a Frame of its own, and a frame is such pieces followed by one that holds the other fields.
#include "postgres.h"

#include "datatype/timestamp.h"
#include "postmaster/interrupt.h"
#include "replication/syncrep.h"

#include "cork.h"
#include "frame.h"
#include "options.h"

#define FRAME_TARGET_SIZE ((size_t)64 << 10)
#define UNIX_TO_POSTGRES_EPOCH ((POSTGRES_EPOCH_JDATE - UNIX_EPOCH_JDATE) * USECS_PER_DAY)

// Whether a commit that is in the WAL may still be invisible, because it waits for a synchronous standby.
//
// After a reload, commits start to wait once the checkpointer has read the new setting, and this process may read it
// much later. But the postmaster signals us before it signals the checkpointer. So a reload that we have been told of
// and have not yet carried out counts as one that names a standby.
static bool commits_may_wait(void)
{
    return ConfigReloadPending || (SyncRepStandbyNames != NULL && SyncRepStandbyNames[0] != '\0');
}

static void append_packed(StringInfo buffer, const Outbox__Frame *piece, size_t size)
{
    enlargeStringInfo(buffer, (int)size);
    buffer->len += (int)outbox__frame__pack(piece, (uint8 *)buffer->data + buffer->len);
    buffer->data[buffer->len] = '\0';
}

// Writes the pending rows, then whatever `last_piece` holds.
static void write_frame(FrameWriter *writer, const ReorderBufferTXN *txn, Outbox__Frame *last_piece)
{
    LogicalDecodingContext *ctx = writer->ctx;
    bool ends_transaction = last_piece->end_lsn != InvalidXLogRecPtr;

    last_piece->version = WIRE_VERSION;
    last_piece->commit_time = txn->xact_time.commit_time + UNIX_TO_POSTGRES_EPOCH;
    last_piece->xid = writer->xid;
    OutputPluginPrepareWrite(ctx, ends_transaction);
    appendBinaryStringInfo(ctx->out, writer->pending.data, writer->pending.len);
    append_packed(ctx->out, last_piece, outbox__frame__get_packed_size(last_piece));
    if (writer->may_cork)
        cork_while_behind(txn->end_lsn, ctx->out->len);
    OutputPluginWrite(ctx, ends_transaction);
    resetStringInfo(&writer->pending);
}

void frame_writer_init(FrameWriter *writer, LogicalDecodingContext *ctx, bool may_cork)
{
    *writer = (FrameWriter){.ctx = ctx, .may_cork = may_cork};
    initStringInfo(&writer->pending);
}

void frame_add_row(FrameWriter *writer, const ReorderBufferTXN *txn, Outbox__Row *row)
{
    Outbox__Frame piece = OUTBOX__FRAME__INIT;

    piece.rows = &row;
    piece.n_rows = 1;
    if (!writer->has_rows)
        writer->xid = commits_may_wait() ? txn->xid : InvalidTransactionId;
    writer->has_rows = true;

    size_t size = outbox__frame__get_packed_size(&piece);
    if (writer->pending.len + size < FRAME_TARGET_SIZE)
        append_packed(&writer->pending, &piece, size);
    else
        write_frame(writer, txn, &piece);
}

void frame_end_transaction(FrameWriter *writer, const ReorderBufferTXN *txn)
{
    Outbox__Frame piece = OUTBOX__FRAME__INIT;

    piece.end_lsn = txn->end_lsn;
    if (writer->has_rows)
        write_frame(writer, txn, &piece);
    writer->has_rows = false;
}
