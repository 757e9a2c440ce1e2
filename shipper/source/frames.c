// The frames of outbox_decoder; see docs/wire-format.md.
#include "outbox.pb-c.h"
#include "source/decoder.h"

// A frame is thousands of small allocations that all die together. Ordinary frames fit in one block.
#define ARENA_BYTES ((size_t)256 << 10)

typedef struct {
    Decoder base;
    const Settings *settings;
    const Table *table;
    Mapping *mapping;
    GArray *sent_columns; // for each of a row's values, the index of its column
    Value *values;        // by column

    Outbox__Frame *frame; // NULL once it is used up
    size_t next_row;
    char *arena;
    size_t arena_used;
    GPtrArray *overflow;
} FrameDecoder;

static void *allocate(void *data, size_t size)
{
    FrameDecoder *decoder = data;
    size = (size + 15) & ~(size_t)15;
    if (size > ARENA_BYTES - decoder->arena_used) {
        void *block = g_malloc(size);
        g_ptr_array_add(decoder->overflow, block);
        return block;
    }
    decoder->arena_used += size;
    return decoder->arena + decoder->arena_used - size;
}

static void keep_allocated(G_GNUC_UNUSED void *data, G_GNUC_UNUSED void *block)
{
}

static void release_frame(FrameDecoder *decoder)
{
    decoder->frame = NULL;
    decoder->next_row = 0;
    decoder->arena_used = 0;
    g_ptr_array_set_size(decoder->overflow, 0);
}

static bool malformed(GError **error)
{
    return FAIL(error, ERROR_FAILED, "outbox_decoder sent a malformed frame; install the plugin of release " VERSION);
}

static bool feed(Decoder *base, Text message, GError **error)
{
    FrameDecoder *decoder = (FrameDecoder *)base;
    ProtobufCAllocator allocator = {allocate, keep_allocated, decoder};
    release_frame(decoder);
    Outbox__Frame *frame = outbox__frame__unpack(&allocator, message.length, (const uint8_t *)message.data);
    if (!frame || frame->version != 1)
        return malformed(error);
    decoder->frame = frame;
    base->in_transaction = true;
    base->xid = frame->xid;
    return true;
}

static bool adopt_columns(FrameDecoder *decoder, const Outbox__Row *row, GError **error)
{
    g_autofree Column *columns = g_new(Column, row->n_columns);
    g_array_set_size(decoder->sent_columns, 0);
    for (guint i = 0; i < row->n_columns; i++) {
        const Outbox__Column *column = row->columns[i];
        // Every column that a field may use is requested, so the mapping cannot choose one that is not sent.
        columns[i] = (Column){column->name, column->type_oid, column->presence != OUTBOX__COLUMN__PRESENCE__SENT};
        if (!columns[i].unprintable)
            g_array_append_val(decoder->sent_columns, i);
    }
    decoder->values = g_renew(Value, decoder->values, row->n_columns);
    g_clear_pointer(&decoder->mapping, mapping_free);
    decoder->mapping = table_bind(decoder->table, decoder->settings, columns, row->n_columns, VALUES_RAW_BYTEA,
                                  decoder->frame->commit_time, error);
    return decoder->mapping != NULL;
}

static Value *value_at(FrameDecoder *decoder, size_t index)
{
    const GArray *sent = decoder->sent_columns;
    return index < sent->len ? &decoder->values[g_array_index(sent, guint, index)] : NULL;
}

static bool read_values(FrameDecoder *decoder, const Outbox__Row *row)
{
    if (!decoder->mapping || row->n_values != decoder->sent_columns->len)
        return false;
    for (size_t i = 0; i < row->n_values; i++) {
        const ProtobufCBinaryData *bytes = &row->values[i];
        *value_at(decoder, i) = (Value){.text = {bytes->len ? (const char *)bytes->data : "", bytes->len}};
    }
    for (size_t i = 0; i < row->n_nulls; i++) {
        Value *value = value_at(decoder, row->nulls[i]);
        if (!value)
            return false;
        value->text = (Text){0};
    }
    for (size_t i = 0; i < row->n_faults; i++) {
        Value *value = value_at(decoder, row->faults[i]->value);
        if (!value)
            return false;
        value->state = row->faults[i]->kind == OUTBOX__FAULT__KIND__BAD_ENCODING ? VALUE_BAD_ENCODING : VALUE_TOO_LARGE;
    }
    return true;
}

static Step next(Decoder *base, Item *item, GError **error)
{
    FrameDecoder *decoder = (FrameDecoder *)base;
    const Outbox__Frame *frame = decoder->frame;
    if (!frame)
        return STEP_IDLE;
    if (decoder->next_row == frame->n_rows) {
        item->position = frame->end_lsn;
        base->in_transaction = item->position == 0;
        release_frame(decoder);
        return base->in_transaction ? STEP_IDLE : STEP_POSITION;
    }
    const Outbox__Row *row = frame->rows[decoder->next_row++];
    if (row->n_columns > 0 && !adopt_columns(decoder, row, error))
        return STEP_FAILED;
    if (!read_values(decoder, row)) {
        malformed(error);
        return STEP_FAILED;
    }
    item->row = (Row){decoder->mapping, decoder->values, frame->commit_time};
    return STEP_ROW;
}

static void free_decoder(Decoder *base)
{
    FrameDecoder *decoder = (FrameDecoder *)base;
    g_clear_pointer(&decoder->mapping, mapping_free);
    g_array_unref(decoder->sent_columns);
    g_ptr_array_unref(decoder->overflow);
    g_free(decoder->values);
    g_free(decoder->arena);
    g_free(decoder);
}

Decoder *frame_decoder_new(const Settings *settings, const Table *table)
{
    FrameDecoder decoder = {
        .base = {feed, next, free_decoder, false},
        .settings = settings,
        .table = table,
        .sent_columns = g_array_new(FALSE, FALSE, sizeof(guint)),
        .arena = g_malloc(ARENA_BYTES),
        .overflow = g_ptr_array_new_with_free_func(g_free),
    };
    return g_memdup2(&decoder, sizeof decoder);
}
