// The server asks filter_by_origin_cb about each row change after it has tracked the record's transaction and
// snapshot, and before it queues the change. Catalog invalidations and command ids never pass that way. A record is
// dropped only if all of these hold:
//
// 1. It changes a row. The callback is also asked about commits, and would make the server forget the transaction.
// 2. Its transaction began after the stream's start. Before that, catalog rows that we would read may be vacuumed.
// 3. Its transaction has not itself altered the outbox, which the committed catalog would not show.
// 4. Its file is not that of the outbox, a descendant or their TOAST tables, in the catalog as committed at that point
//    of the WAL.
//
// Rule 3 is judged against the tree of rule 4, so it is judged again when that changes: another transaction's rename
// can make an outbox of a table that this one has already altered.
//
// One row can take several records (TOAST chunks, a speculative insert and its confirmation), and the server raises
// an error if it gets only some. So the verdict goes by relation and never by operation, and it holds from a row's
// first record to its last, unless a table joins or leaves the tree without a lock that excludes its writers. That
// error loses nothing: the reader gets past it with the prefilter off.
#include "postgres.h"

#include "utils/syscache.h"

#include "compat.h"
#include "prefilter.h"
#include "tree.h"

struct Prefilter {
    LogicalDecodingContext *ctx;
    Tree *tree;
};

// A top transaction's output_plugin_private is the number of its invalidations found harmless, or this. The server
// does not tell us of an abort, so it cannot point to anything that would have to be freed.
#define KEEP_ALL UINTPTR_MAX

// Giving the outbox a new child or file, or its name to another table, invalidates one of its relations or a schema.
// While there is no outbox, any change might be making one.
static bool may_alter_outbox(const Tree *tree, const SharedInvalidationMessage *message)
{
    if (message->id == SHAREDINVALRELCACHE_ID)
        return tree_is_empty(tree) || !OidIsValid(message->rc.relId) || tree_has_relation(tree, message->rc.relId);
    return message->id == NAMESPACEOID || message->id == SHAREDINVALCATALOG_ID;
}

// The top transaction of the record, which gathers the invalidations of all its subtransactions; NULL if unsure.
static ReorderBufferTXN *top_transaction(LogicalDecodingContext *ctx)
{
    TransactionId xid = XLogRecGetXid(ctx->reader);

    // The look-up is private to the server, but leaves its result in a public field.
    (void)ReorderBufferXidHasCatalogChanges(ctx->reorder, xid);
    ReorderBufferTXN *txn = ctx->reorder->by_txn_last_txn;
    if (txn == NULL || txn->xid != xid)
        return NULL;
    return txn->toptxn != NULL ? txn->toptxn : txn;
}

static bool began_after_start(SnapBuild *builder, const ReorderBufferTXN *txn)
{
    return SnapBuildCurrentState(builder) == SNAPBUILD_CONSISTENT && !SnapBuildXactNeedsSkip(builder, txn->first_lsn);
}

static void forget_harmless_invalidations(ReorderBuffer *buffer)
{
    dlist_iter each;

    dlist_foreach(each, &buffer->toplevel_by_lsn)
    {
        ReorderBufferTXN *txn = dlist_container(ReorderBufferTXN, node, each.cur);

        if ((uintptr_t)txn->output_plugin_private != KEEP_ALL)
            txn->output_plugin_private = NULL;
    }
}

static bool leaves_outbox_alone(const Tree *tree, ReorderBufferTXN *txn)
{
    uintptr_t harmless = (uintptr_t)txn->output_plugin_private;

    if (!rbtxn_has_catalog_changes(txn))
        return true;
    while (harmless < txn->ninvalidations)
        harmless = may_alter_outbox(tree, &txn->invalidations[harmless]) ? KEEP_ALL : harmless + 1;
    txn->output_plugin_private = (void *)harmless;
    return harmless != KEEP_ALL;
}

static bool changes_a_row(XLogReaderState *record)
{
    RmgrId manager = XLogRecGetRmid(record);

    return (manager == RM_HEAP_ID || manager == RM_HEAP2_ID) && XLogRecHasBlockRef(record, 0);
}

Prefilter *prefilter_create(LogicalDecodingContext *ctx, const Options *options)
{
    Prefilter *filter = palloc0(sizeof *filter);

    filter->ctx = ctx;
    filter->tree = tree_create(ctx, options);
    return filter;
}

bool prefilter_drops_record(Prefilter *filter)
{
    LogicalDecodingContext *ctx = filter->ctx;

    if (!changes_a_row(ctx->reader))
        return false;

    ReorderBufferTXN *txn = top_transaction(ctx);
    if (txn == NULL || !began_after_start(ctx->snapshot_builder, txn))
        return false;
    if (tree_update(filter->tree))
        forget_harmless_invalidations(ctx->reorder);
    return leaves_outbox_alone(filter->tree, txn) && !tree_has_file(filter->tree, RECORD_FILE_NUMBER(ctx->reader));
}
