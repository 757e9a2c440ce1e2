#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/partition.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"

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
    uint64 catalog_seen;
    MemoryContext context; // holds `entries` and their layouts
    HTAB *entries;
};

static bool belongs_to_outbox(const Options *options, Oid relation)
{
    Oid outbox = get_relname_relid(options->table, get_namespace_oid(options->schema, true));

    // Not get_partition_ancestors(): it disowns a partition that is being detached, which can still take inserts.
    while (relation != outbox && get_rel_relispartition(relation))
        relation = get_partition_parent(relation, true);
    return relation == outbox;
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

// Forgets everything, since renaming the outbox changes the answer for partitions that no invalidation names.
static void clear(LayoutCache *cache)
{
    HASHCTL control = {.keysize = sizeof(Oid), .entrysize = sizeof(CacheEntry), .hcxt = cache->context};

    MemoryContextReset(cache->context);
    cache->entries = hash_create("outbox_decoder relations", 16, &control, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
}

LayoutCache *layout_cache_create(const Options *options)
{
    LayoutCache *cache = palloc0(sizeof *cache);

    cache->options = options;
    cache->context = AllocSetContextCreate(CurrentMemoryContext, "outbox_decoder layouts", ALLOCSET_DEFAULT_SIZES);
    return cache;
}

const Layout *layout_find(LayoutCache *cache, Relation relation)
{
    Oid id = RelationGetRelid(relation);
    bool known;

    if (catalog_changed(&cache->catalog_seen))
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
