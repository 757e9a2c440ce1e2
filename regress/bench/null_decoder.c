/* An output plugin that does nothing: what a walsender costs before any plugin adds to it. */
#include "postgres.h"

#include "fmgr.h"
#include "replication/logical.h"
#include "replication/output_plugin.h"

PG_MODULE_MAGIC;

extern PGDLLEXPORT void _PG_output_plugin_init(OutputPluginCallbacks *callbacks);

static void start(LogicalDecodingContext *context, OutputPluginOptions *options, bool is_init)
{
    options->output_type = OUTPUT_PLUGIN_BINARY_OUTPUT;
}

static void ignore_begin(LogicalDecodingContext *context, ReorderBufferTXN *transaction)
{
}

static void ignore_change(LogicalDecodingContext *context, ReorderBufferTXN *transaction, Relation relation,
                          ReorderBufferChange *change)
{
}

static void ignore_commit(LogicalDecodingContext *context, ReorderBufferTXN *transaction, XLogRecPtr position)
{
}

void _PG_output_plugin_init(OutputPluginCallbacks *callbacks)
{
    callbacks->startup_cb = start;
    callbacks->begin_cb = ignore_begin;
    callbacks->change_cb = ignore_change;
    callbacks->commit_cb = ignore_commit;
}
