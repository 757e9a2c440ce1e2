// Version 1 of pgoutput's protocol, with values as text.
//
// Partitions are published as their root. A table that inherits from the outbox is published as itself, with its own
// columns, and so is any other table that someone adds to the publication. The catalog tells the two apart, except for
// a table that has been dropped since: that one counts as an outbox if it has the column for the key or the payload.
#include "source/decoder.h"
#include "source/wire.h"

// A table that the stream has described.
typedef struct {
    Column *columns;
    size_t count;
    GStringChunk *names;
    Mapping *mapping; // NULL until it is needed
} Relation;

typedef struct {
    Decoder base;
    const Settings *settings;
    const Table *table;
    ValueFormat format;
    GHashTable *base_types; // from a domain's OID
    GHashTable *relations;  // from an OID to its Relation
    Mapping *mapping;       // of the row in hand
    GArray *values;         // likewise
    Micros committed_at;
    Step step; // what the last message yields
    Lsn end_lsn;
} PgoutputDecoder;

// For a domain, the message carries the name of its base type.
static void read_type(PgoutputDecoder *decoder, Wire *wire)
{
    static const struct {
        const char *name;
        guint oid;
    } known[] = {
        {"bytea", TYPE_BYTEA},         {"int2", TYPE_INT2},
        {"int4", TYPE_INT4},           {"int8", TYPE_INT8},
        {"text", TYPE_TEXT},           {"varchar", TYPE_VARCHAR},
        {"json", TYPE_JSON},           {"jsonb", TYPE_JSONB},
        {"timestamp", TYPE_TIMESTAMP}, {"timestamptz", TYPE_TIMESTAMPTZ},
        {"bool", TYPE_BOOL},
    };
    guint oid = (guint)wire_number(wire, 4);
    bool built_in = *wire_string(wire) == '\0';
    const char *name = wire_string(wire);
    for (size_t i = 0; built_in && i < G_N_ELEMENTS(known); i++) {
        if (g_str_equal(name, known[i].name))
            g_hash_table_insert(decoder->base_types, GUINT_TO_POINTER(oid), GUINT_TO_POINTER(known[i].oid));
    }
}

static void free_relation(void *data)
{
    Relation *relation = data;
    g_clear_pointer(&relation->mapping, mapping_free);
    g_string_chunk_free(relation->names);
    g_free(relation->columns);
    g_free(relation);
}

static bool bind_relation(PgoutputDecoder *decoder, Relation *relation, GError **error)
{
    if (!relation->mapping)
        relation->mapping = table_bind(decoder->table, decoder->settings, relation->columns, relation->count,
                                       decoder->format, decoder->committed_at, error);
    return relation->mapping != NULL;
}

static bool read_relation(PgoutputDecoder *decoder, Wire *wire, GError **error)
{
    guint oid = (guint)wire_number(wire, 4);
    wire_string(wire);   // schema
    wire_string(wire);   // name
    wire_bytes(wire, 1); // replica identity
    size_t count = wire_number(wire, 2);
    Relation *relation = g_new(Relation, 1);
    *relation = (Relation){.columns = g_new0(Column, count), .count = count, .names = g_string_chunk_new(128)};
    for (size_t i = 0; i < count; i++) {
        wire_bytes(wire, 1); // flags
        relation->columns[i].name = g_string_chunk_insert(relation->names, wire_string(wire));
        guint type = (guint)wire_number(wire, 4);
        guint base_type = GPOINTER_TO_UINT(g_hash_table_lookup(decoder->base_types, GUINT_TO_POINTER(type)));
        relation->columns[i].type = base_type ? base_type : type;
        wire_bytes(wire, 4); // type modifier
    }
    if (wire->overrun) {
        free_relation(relation);
        return true; // the caller reports it
    }
    g_hash_table_insert(decoder->relations, GUINT_TO_POINTER(oid), relation);
    // Any other table is bound at its first insert, since each partition is described too and never has one.
    return oid != decoder->table->oid || bind_relation(decoder, relation, error);
}

static bool resembles_outbox(const Settings *settings, const Relation *relation)
{
    static const Role telling[] = {ROLE_AGGREGATE_ID, ROLE_PAYLOAD};
    for (size_t i = 0; i < G_N_ELEMENTS(telling); i++) {
        const GPtrArray *names = ((const Field *)settings->fields->pdata[telling[i]])->columns;
        for (guint j = 0; j < names->len; j++) {
            if (layout_find((Layout){relation->columns, relation->count}, names->pdata[j]) >= 0)
                return true;
        }
    }
    return false;
}

static void read_values(PgoutputDecoder *decoder, Wire *wire, size_t count)
{
    bool sound = wire_number(wire, 1) == 'N' && wire_number(wire, 2) == count;
    g_array_set_size(decoder->values, (guint)count);
    for (size_t i = 0; sound && i < count; i++) {
        uint64_t kind = wire_number(wire, 1);
        g_array_index(decoder->values, Value, i) =
            (Value){.text = kind == 't' ? wire_bytes(wire, wire_number(wire, 4)) : (Text){0}};
        sound = kind == 't' || kind == 'n';
    }
    wire->overrun |= !sound;
}

static bool read_insert(PgoutputDecoder *decoder, Wire *wire, GError **error)
{
    guint oid = (guint)wire_number(wire, 4);
    Kinship kinship = table_kinship(decoder->table, oid);
    if (kinship == KIN_STRANGER)
        return true;
    Relation *relation = g_hash_table_lookup(decoder->relations, GUINT_TO_POINTER(oid));
    if (!relation) {
        wire->overrun = true;
        return true;
    }
    if (kinship == KIN_UNKNOWN && !resembles_outbox(decoder->settings, relation))
        return true;
    if (kinship == KIN_UNKNOWN && decoder->committed_at > decoder->table->described_at)
        return table_report_change(decoder->table, error);
    if (!bind_relation(decoder, relation, error))
        return false;
    read_values(decoder, wire, relation->count);
    decoder->mapping = relation->mapping;
    decoder->step = STEP_ROW;
    return true;
}

static bool feed(Decoder *base, Text message, GError **error)
{
    PgoutputDecoder *decoder = (PgoutputDecoder *)base;
    Wire wire = {.rest = message};
    switch (wire_number(&wire, 1)) {
    case 'B':
        wire_bytes(&wire, 8); // where the commit record starts
        decoder->committed_at = (Micros)(wire_number(&wire, 8) + POSTGRES_EPOCH);
        base->xid = (uint32_t)wire_number(&wire, 4);
        base->in_transaction = true;
        break;
    case 'C':
        wire_bytes(&wire, 9); // flags, and where the commit record starts
        decoder->end_lsn = wire_number(&wire, 8);
        decoder->step = STEP_POSITION;
        base->in_transaction = false;
        break;
    case 'Y':
        read_type(decoder, &wire);
        break;
    case 'R':
        base->table_changed = true;
        if (!read_relation(decoder, &wire, error))
            return false;
        break;
    case 'I':
        if (!read_insert(decoder, &wire, error))
            return false;
        break;
    default: // origins, and whatever else someone has added to the publication
        break;
    }
    if (!wire.overrun)
        return true;
    decoder->step = STEP_IDLE;
    return FAIL(error, ERROR_FAILED, "pgoutput sent a message that does not follow version 1 of its protocol");
}

static Step next(Decoder *base, Item *item, G_GNUC_UNUSED GError **error)
{
    PgoutputDecoder *decoder = (PgoutputDecoder *)base;
    Step step = decoder->step;
    decoder->step = STEP_IDLE;
    item->row = (Row){decoder->mapping, (const Value *)decoder->values->data, decoder->committed_at};
    item->position = decoder->end_lsn;
    return step;
}

static void free_decoder(Decoder *base)
{
    PgoutputDecoder *decoder = (PgoutputDecoder *)base;
    g_hash_table_unref(decoder->relations);
    g_hash_table_unref(decoder->base_types);
    g_array_unref(decoder->values);
    g_free(decoder);
}

Decoder *pgoutput_decoder_new(const Settings *settings, const Table *table, ValueFormat format)
{
    PgoutputDecoder decoder = {
        .base = {feed, next, free_decoder, false},
        .settings = settings,
        .table = table,
        .format = format,
        .base_types = g_hash_table_new(NULL, NULL),
        .relations = g_hash_table_new_full(NULL, NULL, NULL, free_relation),
        .values = g_array_new(FALSE, FALSE, sizeof(Value)),
        .step = STEP_IDLE,
    };
    return g_memdup2(&decoder, sizeof decoder);
}
