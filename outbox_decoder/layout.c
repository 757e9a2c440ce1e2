// A row is an event if its table was the outbox, or descended from it, when the row was written. Transactions are
// replayed in commit order, so one that began before a change of the catalog comes after others that saw the change,
// and what the cache learnt from them may be wrong for its first rows. The cache is therefore emptied before and
// after such a transaction, as well as at every invalidation.
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "catalog.h"
#include "catalog_watch.h"
#include "compat.h"
#include "layout.h"
#include "utf8.h"

typedef struct CacheEntry {
    Oid relation;
    const Layout *layout;
} CacheEntry;

struct LayoutCache {
    const Options *options;
    MemoryContext context; // holds `entries` and their layouts
    HTAB *entries;
    bool is_stale;
    bool catalog_changed;  // since the previous transaction's replay began
    XLogRecPtr changed_by; // every change of the catalog that has been decoded was committed before this position
    bool replays_the_past; // the transaction began before that position
};

static bool belongs_to_outbox(const Options *options, Oid relation)
{
    Oid outbox = catalog_find_outbox(options);
    List *lineage = list_make1_oid(relation);

    for (int i = 0; i < list_length(lineage); i++) {
        if (list_nth_oid(lineage, i) == outbox)
            return true;
        lineage = list_concat_unique_oid(lineage, catalog_parents(list_nth_oid(lineage, i)));
    }
    return false;
}

static void add_column(Layout *layout, const Options *options, Form_pg_attribute attribute)
{
    Outbox__Column *column = palloc(sizeof *column);
    SentColumn *sent = &layout->sent[layout->sent_count];

    outbox__column__init(column);
    column->name = utf8_name(NameStr(attribute->attname));
    column->type_oid = getBaseType(attribute->atttypid);
    layout->columns[layout->column_count++] = column;

    if (!options_request_column(options, NameStr(attribute->attname))) {
        column->presence = OUTBOX__COLUMN__PRESENCE__NOT_REQUESTED;
    } else if (IS_VIRTUAL_COLUMN(attribute) || !printer_init(&sent->printer, column->type_oid)) {
        // A virtual column is not in the WAL, and must not pass for NULL.
        column->presence = OUTBOX__COLUMN__PRESENCE__UNPRINTABLE;
    } else {
        sent->attribute = attribute->attnum - 1;
        sent->is_varlena = attribute->attlen == -1;
        sent->is_binary = sent->printer.output.fn_addr == byteaout;
        layout->sent_count++;
    }
}

static ProtobufCBinaryData pack_columns(const Layout *layout)
{
    Outbox__Row row = OUTBOX__ROW__INIT;

    row.columns = layout->columns;
    row.n_columns = layout->column_count;
    uint8 *packed = palloc(outbox__row__get_packed_size(&row));
    return (ProtobufCBinaryData){.len = outbox__row__pack(&row, packed), .data = packed};
}

static Layout *build_layout(const Options *options, TupleDesc descriptor)
{
    Layout *layout = palloc0(sizeof *layout);

    layout->columns = palloc(descriptor->natts * sizeof(Outbox__Column *));
    layout->sent = palloc(descriptor->natts * sizeof(SentColumn));
    for (int i = 0; i < descriptor->natts; i++)
        if (!TupleDescAttr(descriptor, i)->attisdropped)
            add_column(layout, options, TupleDescAttr(descriptor, i));
    layout->signature = pack_columns(layout);
    return layout;
}

static void on_schema_change(void *argument)
{
    LayoutCache *cache = argument;

    cache->is_stale = cache->catalog_changed = true;
}

// Forgets everything, since renaming the outbox changes the answer for descendants that no invalidation names.
static void on_relation_change(void *cache, Oid relation)
{
    on_schema_change(cache);
}

static void clear(LayoutCache *cache)
{
    HASHCTL control = {.keysize = sizeof(Oid), .entrysize = sizeof(CacheEntry), .hcxt = cache->context};

    MemoryContextReset(cache->context);
    cache->entries = hash_create("outbox_decoder relations", 16, &control, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
    cache->is_stale = false;
}

LayoutCache *layout_cache_create(const Options *options)
{
    LayoutCache *cache = palloc0(sizeof *cache);

    cache->options = options;
    cache->context = AllocSetContextCreate(CurrentMemoryContext, "outbox_decoder layouts", ALLOCSET_DEFAULT_SIZES);
    cache->is_stale = true;
    catalog_watch((CatalogWatcher){on_relation_change, on_schema_change, cache});
    return cache;
}

void layout_begin_transaction(LayoutCache *cache, const ReorderBufferTXN *txn)
{
    bool previous_replayed_the_past = cache->replays_the_past;

    if (cache->catalog_changed)
        cache->changed_by = txn->final_lsn;
    cache->catalog_changed = false;
    cache->replays_the_past = txn->first_lsn < cache->changed_by;
    if (cache->replays_the_past || previous_replayed_the_past)
        cache->is_stale = true;
}

const Layout *layout_find(LayoutCache *cache, Relation relation)
{
    Oid id = RelationGetRelid(relation);
    bool known;

    if (cache->is_stale)
        clear(cache);

    CacheEntry *entry = hash_search(cache->entries, &id, HASH_ENTER, &known);
    if (!known) {
        MemoryContext caller = MemoryContextSwitchTo(cache->context);

        entry->layout = NULL;
        if (belongs_to_outbox(cache->options, id))
            entry->layout = build_layout(cache->options, RelationGetDescr(relation));
        MemoryContextSwitchTo(caller);
    }
    return entry->layout;
}
