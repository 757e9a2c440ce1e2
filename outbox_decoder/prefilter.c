// The server asks filter_by_origin_cb about each row change after it has tracked the record's transaction and
// snapshot, and before it queues the change. Catalog invalidations and command ids never pass that way. A record is
// dropped only if all of these hold:
//
// 1. It changes a row. The callback is also asked about commits, and would make the server forget the transaction.
// 2. Its transaction began after the stream's start. Before that, catalog rows that we would read may be vacuumed.
// 3. Its transaction has not itself altered the outbox, which the committed catalog would not show.
// 4. Its file is not that of the outbox, a partition or their TOAST tables, in the catalog as committed at that point
//    of the WAL.
//
// One row can take several records (TOAST chunks, a speculative insert and its confirmation), and the server raises
// an error if it gets only some. So the verdict goes by relation and never by operation; a transaction's standing
// changes only through its own statements; and a relation's only under a lock that excludes its writers.
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_class.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_namespace.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "catalog_watch.h"
#include "compat.h"
#include "prefilter.h"

struct Prefilter {
    LogicalDecodingContext *ctx;
    const Options *options;
    uint64 catalog_seen;
    MemoryContext context; // holds the lists
    List *relations;       // sorted OIDs of the outbox, its partitions and their TOAST tables; NIL if there is none
    List *files;           // their file numbers, sorted. Another tablespace may reuse one, which errs toward keeping.
};

// A top transaction's output_plugin_private is the number of its invalidations found harmless, or this. The server
// does not tell us of an abort, so it cannot point to anything that would have to be freed.
#define KEEP_ALL UINTPTR_MAX

// Copies of the rows that match. The system caches are no use here: they may hold rows from another point in the WAL.
static List *scan_catalog(Oid catalog, Oid index, int key_count, ScanKey keys)
{
    Relation relation = table_open(catalog, AccessShareLock);
    SysScanDesc scan = systable_beginscan(relation, index, true, NULL, key_count, keys);
    List *rows = NIL;

    for (HeapTuple row = systable_getnext(scan); row != NULL; row = systable_getnext(scan))
        rows = lappend(rows, GETSTRUCT(heap_copytuple(row)));
    systable_endscan(scan);
    table_close(relation, AccessShareLock);
    return rows;
}

static List *scan_by_oid(Oid catalog, Oid index, AttrNumber column, Oid value)
{
    ScanKeyData key;

    ScanKeyInit(&key, column, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(value));
    return scan_catalog(catalog, index, 1, &key);
}

static Oid find_outbox(const Options *options)
{
    ScanKeyData keys[2];

    ScanKeyInit(&keys[0], Anum_pg_namespace_nspname, BTEqualStrategyNumber, F_NAMEEQ, CStringGetDatum(options->schema));
    List *schemas = scan_catalog(NamespaceRelationId, NamespaceNameIndexId, 1, keys);
    if (schemas == NIL)
        return InvalidOid;

    Oid schema = ((Form_pg_namespace)linitial(schemas))->oid;
    ScanKeyInit(&keys[0], Anum_pg_class_relname, BTEqualStrategyNumber, F_NAMEEQ, CStringGetDatum(options->table));
    ScanKeyInit(&keys[1], Anum_pg_class_relnamespace, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(schema));
    List *tables = scan_catalog(RelationRelationId, ClassNameNspIndexId, 2, keys);
    return tables == NIL ? InvalidOid : ((Form_pg_class)linitial(tables))->oid;
}

// Notes a relation's file, and queues its TOAST table and its partitions, those being detached included.
static void visit(Prefilter *filter, Form_pg_class class)
{
    ListCell *cell;

    filter->files = lappend_oid(filter->files, class->relfilenode);
    if (OidIsValid(class->reltoastrelid))
        filter->relations = lappend_oid(filter->relations, class->reltoastrelid);
    if (class->relkind != RELKIND_PARTITIONED_TABLE)
        return;

    List *children = scan_by_oid(InheritsRelationId, InheritsParentIndexId, Anum_pg_inherits_inhparent, class->oid);
    foreach (cell, children)
        filter->relations = lappend_oid(filter->relations, ((Form_pg_inherits)lfirst(cell))->inhrelid);
}

static void read_catalog(Prefilter *filter)
{
    MemoryContextReset(filter->context);
    MemoryContextSwitchTo(filter->context);

    Oid outbox = find_outbox(filter->options);
    filter->relations = OidIsValid(outbox) ? list_make1_oid(outbox) : NIL;
    filter->files = NIL;
    for (int i = 0; i < list_length(filter->relations); i++) {
        Oid relation = list_nth_oid(filter->relations, i);
        List *rows = scan_by_oid(RelationRelationId, ClassOidIndexId, Anum_pg_class_oid, relation);

        if (rows != NIL)
            visit(filter, linitial(rows));
    }
    list_sort(filter->relations, list_oid_cmp);
    list_sort(filter->files, list_oid_cmp);
}

// Reads the catalog the way the server does to replay a commit: in a transaction that is then aborted.
static void refresh(Prefilter *filter)
{
    MemoryContext caller = CurrentMemoryContext;
    ResourceOwner owner = CurrentResourceOwner;
    bool called_from_sql = IsTransactionOrTransactionBlock();

    SetupHistoricSnapshot(COMMITTED_CATALOG_SNAPSHOT(filter->ctx->snapshot_builder), NULL);
    PG_TRY();
    {
        if (called_from_sql)
            BeginInternalSubTransaction("outbox_decoder");
        else
            StartTransactionCommand();
        read_catalog(filter);
    }
    PG_FINALLY();
    {
        TeardownHistoricSnapshot(false);
        AbortCurrentTransaction();
        if (called_from_sql)
            RollbackAndReleaseCurrentSubTransaction();
        MemoryContextSwitchTo(caller);
        CurrentResourceOwner = owner;
    }
    PG_END_TRY();
}

static bool contains(const List *sorted, Oid oid)
{
    int low = 0;
    int high = list_length(sorted);

    while (low < high) {
        int middle = (low + high) / 2;

        if (list_nth_oid(sorted, middle) < oid)
            low = middle + 1;
        else
            high = middle;
    }
    return low < list_length(sorted) && list_nth_oid(sorted, low) == oid;
}

// Giving the outbox a new partition or file, or its name to another table, invalidates one of its relations or a
// schema. While there is no outbox, any change might be making one.
static bool may_alter_outbox(const Prefilter *filter, const SharedInvalidationMessage *message)
{
    if (message->id == SHAREDINVALRELCACHE_ID)
        return filter->relations == NIL || !OidIsValid(message->rc.relId) ||
               contains(filter->relations, message->rc.relId);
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

// Judges each invalidation once, so that another transaction's commit cannot change the answer in mid-row.
static bool leaves_outbox_alone(const Prefilter *filter, ReorderBufferTXN *txn)
{
    uintptr_t harmless = (uintptr_t)txn->output_plugin_private;

    if (!rbtxn_has_catalog_changes(txn))
        return true;
    while (harmless < txn->ninvalidations)
        harmless = may_alter_outbox(filter, &txn->invalidations[harmless]) ? KEEP_ALL : harmless + 1;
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
    filter->options = options;
    filter->context = AllocSetContextCreate(CurrentMemoryContext, "outbox_decoder prefilter", ALLOCSET_DEFAULT_SIZES);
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
    if (catalog_changed(&filter->catalog_seen))
        refresh(filter);
    return leaves_outbox_alone(filter, txn) && !contains(filter->files, RECORD_FILE_NUMBER(ctx->reader));
}
