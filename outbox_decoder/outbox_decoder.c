// A logical decoding output plugin that sends the inserts on one table as protobuf frames (docs/wire-format.md).
#include "postgres.h"

#include "replication/logical.h"
#include "replication/output_plugin.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/rel.h"

#include "compat.h"
#include "cork.h"
#include "frame.h"
#include "layout.h"
#include "options.h"
#include "prefilter.h"
#include "row.h"

PG_MODULE_MAGIC;

extern PGDLLEXPORT void _PG_output_plugin_init(OutputPluginCallbacks *callbacks);

#define CHANGES_PER_PROGRESS_REPORT 100

// All of it lives in the decoding context's memory, so there is nothing to shut down.
typedef struct Decoder {
    Options options;
    Prefilter *prefilter; // NULL when off
    LayoutCache *layouts;
    RowEncoder *rows;
    FrameWriter frames;
    uint64 changes;
} Decoder;

// Earlier minor releases do not pass one transaction's invalidations on to the others under way, which leaves those
// with a stale catalog. Or they do, but mixed with the others' own, which flips the prefilter's verdict in mid-row.
// The headers that we were built with tell nothing about the minor release that has loaded us.
static void require_fixed_server(void)
{
    int running = pg_strtoint32(GetConfigOption("server_version_num", false, false));
    int major = running / 10000;
    int minor = running % 10000;

    if (minor < OLDEST_MINOR_RELEASE)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("outbox_decoder refuses PostgreSQL %d.%d, whose logical decoding can lose events or stall: "
                       "upgrade the server to %d.%d or later, or use --source pgoutput",
                       major, minor, major, OLDEST_MINOR_RELEASE));
}

static void on_startup(LogicalDecodingContext *ctx, OutputPluginOptions *output, bool creating_slot)
{
    require_fixed_server();

    MemoryContext caller = MemoryContextSwitchTo(ctx->context);
    Decoder *decoder = palloc0(sizeof *decoder);

    decoder->options = options_parse(ctx->output_plugin_options);
    if (decoder->options.prefilter && !creating_slot)
        decoder->prefilter = prefilter_create(ctx, &decoder->options);
    decoder->layouts = layout_cache_create(&decoder->options);
    decoder->rows = row_encoder_create();
    frame_writer_init(&decoder->frames, ctx, decoder->options.cork);
    cork_release_with(ctx->context);
    MemoryContextSwitchTo(caller);

    ctx->output_plugin_private = decoder;
    ctx->streaming = false; // on_stream_abort alone would turn it on
    output->output_type = OUTPUT_PLUGIN_BINARY_OUTPUT;
}

static bool on_record(LogicalDecodingContext *ctx, RepOriginId origin)
{
    Decoder *decoder = ctx->output_plugin_private;

    return decoder->prefilter != NULL && prefilter_drops_record(decoder->prefilter);
}

// Sends nothing: a transaction's first frame waits for its first row.
static void on_begin(LogicalDecodingContext *ctx, ReorderBufferTXN *txn)
{
    Decoder *decoder = ctx->output_plugin_private;

    layout_begin_transaction(decoder->layouts, txn);
}

static void on_change(LogicalDecodingContext *ctx, ReorderBufferTXN *txn, Relation relation,
                      ReorderBufferChange *change)
{
    Decoder *decoder = ctx->output_plugin_private;

    cork_flush_if_due();
    // A long run of changes that send nothing would otherwise time the connection out.
    if (!SERVER_REPORTS_PROGRESS && ++decoder->changes % CHANGES_PER_PROGRESS_REPORT == 0)
        OutputPluginUpdateProgress(ctx, false);
    if (change->action != REORDER_BUFFER_CHANGE_INSERT)
        return;

    const Layout *layout = layout_find(decoder->layouts, relation);
    if (layout != NULL)
        frame_add_row(&decoder->frames, txn,
                      row_encode(decoder->rows, layout, RelationGetDescr(relation), INSERTED_TUPLE(change)));
}

static void on_commit(LogicalDecodingContext *ctx, ReorderBufferTXN *txn, XLogRecPtr commit_lsn)
{
    Decoder *decoder = ctx->output_plugin_private;

    OutputPluginUpdateProgress(ctx, !decoder->frames.has_rows);
    frame_end_transaction(&decoder->frames, txn);
}

// Nothing was streamed, so there is nothing to take back.
static void on_stream_abort(LogicalDecodingContext *ctx, ReorderBufferTXN *txn, XLogRecPtr abort_lsn)
{
}

void _PG_output_plugin_init(OutputPluginCallbacks *callbacks)
{
    callbacks->startup_cb = on_startup;
    callbacks->filter_by_origin_cb = on_record;
    callbacks->begin_cb = on_begin;
    callbacks->change_cb = on_change;
    callbacks->commit_cb = on_commit;
    if (SERVER_NEEDS_STREAM_ABORT)
        callbacks->stream_abort_cb = on_stream_abort;
}
