// Version 1 of pgoutput's protocol, with values as text. Partitions are published as their root.
#include "source/decoder.h"
#include "source/wire.h"

typedef struct {
    Decoder base;
    const Settings *settings;
    const Table *table;
    ValueFormat format;
    GHashTable *base_types; // from a domain's OID
    Mapping *mapping;
    Value *values;
    size_t column_count;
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
    };
    guint oid = (guint)wire_number(wire, 4);
    bool built_in = *wire_string(wire) == '\0';
    const char *name = wire_string(wire);
    for (size_t i = 0; built_in && i < G_N_ELEMENTS(known); i++) {
        if (g_str_equal(name, known[i].name))
            g_hash_table_insert(decoder->base_types, GUINT_TO_POINTER(oid), GUINT_TO_POINTER(known[i].oid));
    }
}

static bool read_relation(PgoutputDecoder *decoder, Wire *wire, GError **error)
{
    if (wire_number(wire, 4) != decoder->table->oid)
        return true;
    wire_string(wire);   // schema
    wire_string(wire);   // name
    wire_bytes(wire, 1); // replica identity
    size_t count = wire_number(wire, 2);
    g_autofree Column *columns = g_new0(Column, count);
    for (size_t i = 0; i < count; i++) {
        wire_bytes(wire, 1); // flags
        columns[i].name = wire_string(wire);
        guint type = (guint)wire_number(wire, 4);
        guint base_type = GPOINTER_TO_UINT(g_hash_table_lookup(decoder->base_types, GUINT_TO_POINTER(type)));
        columns[i].type = base_type ? base_type : type;
        wire_bytes(wire, 4); // type modifier
    }
    if (wire->overrun)
        return true; // the caller reports it
    decoder->column_count = count;
    decoder->values = g_renew(Value, decoder->values, count);
    g_clear_pointer(&decoder->mapping, mapping_free);
    decoder->mapping =
        mapping_new(decoder->settings, (Layout){columns, count}, &decoder->table->layout, decoder->format, error);
    return decoder->mapping != NULL;
}

static void read_insert(PgoutputDecoder *decoder, Wire *wire)
{
    if (wire_number(wire, 4) != decoder->table->oid)
        return;
    bool sound = decoder->mapping && wire_number(wire, 1) == 'N' && wire_number(wire, 2) == decoder->column_count;
    for (size_t i = 0; sound && i < decoder->column_count; i++) {
        uint64_t kind = wire_number(wire, 1);
        decoder->values[i] = (Value){.text = kind == 't' ? wire_bytes(wire, wire_number(wire, 4)) : (Text){0}};
        sound = kind == 't' || kind == 'n';
    }
    wire->overrun |= !sound;
    decoder->step = STEP_ROW;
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
        if (!read_relation(decoder, &wire, error))
            return false;
        break;
    case 'I':
        read_insert(decoder, &wire);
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
    item->row = (Row){decoder->mapping, decoder->values, decoder->committed_at};
    item->position = decoder->end_lsn;
    return step;
}

static void free_decoder(Decoder *base)
{
    PgoutputDecoder *decoder = (PgoutputDecoder *)base;
    g_clear_pointer(&decoder->mapping, mapping_free);
    g_hash_table_unref(decoder->base_types);
    g_free(decoder->values);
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
        .step = STEP_IDLE,
    };
    return g_memdup2(&decoder, sizeof decoder);
}
