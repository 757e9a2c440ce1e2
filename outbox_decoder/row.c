#include "postgres.h"

#include "access/htup_details.h"
#include "lib/stringinfo.h"
#include "utils/memutils.h"

#include "compat.h"
#include "row.h"
#include "utf8.h"

#define VALUE_LIMIT ((size_t)16 << 20)
#define ROW_LIMIT ((size_t)32 << 20)

struct RowEncoder {
    MemoryContext value_context; // emptied after each value, so a row of many large ones costs no more than one
    StringInfoData announced;    // signature of the previous row's columns
    char *storage;               // ROW_LIMIT bytes for the values; only pages that a row has reached take memory
    size_t used;
    Outbox__Row row;
    Datum datums[MaxHeapAttributeNumber];
    bool is_null[MaxHeapAttributeNumber];
    ProtobufCBinaryData values[MaxHeapAttributeNumber];
    uint32 nulls[MaxHeapAttributeNumber];
    Outbox__Fault faults[MaxHeapAttributeNumber];
    Outbox__Fault *fault_pointers[MaxHeapAttributeNumber];
};

RowEncoder *row_encoder_create(void)
{
    RowEncoder *encoder = palloc(sizeof *encoder);

    encoder->value_context =
        AllocSetContextCreate(CurrentMemoryContext, "outbox_decoder value", ALLOCSET_DEFAULT_SIZES);
    initStringInfo(&encoder->announced);
    encoder->storage = palloc(ROW_LIMIT);
    outbox__row__init(&encoder->row);
    encoder->row.values = encoder->values;
    encoder->row.nulls = encoder->nulls;
    encoder->row.faults = encoder->fault_pointers;
    return encoder;
}

static void announce_columns(RowEncoder *encoder, const Layout *layout)
{
    StringInfo announced = &encoder->announced;
    ProtobufCBinaryData signature = layout->signature;

    encoder->row.n_columns = 0;
    if (signature.len == (size_t)announced->len && memcmp(signature.data, announced->data, signature.len) == 0)
        return;
    encoder->row.columns = layout->columns;
    encoder->row.n_columns = layout->column_count;
    resetStringInfo(announced);
    appendBinaryStringInfo(announced, (const char *)signature.data, (int)signature.len);
}

static void add_fault(RowEncoder *encoder, uint32 index, Outbox__Fault__Kind kind, const char *reason)
{
    Outbox__Fault *fault = &encoder->faults[encoder->row.n_faults];

    outbox__fault__init(fault);
    fault->value = index;
    fault->kind = kind;
    fault->reason = unconstify(char *, reason);
    encoder->fault_pointers[encoder->row.n_faults++] = fault;
}

// Decoding hands over toasted values in memory. The table's own copy may be long gone, so it is never fetched.
static void require_decoded(Datum varlena)
{
    if (unlikely(VARATT_IS_EXTERNAL_ONDISK(DatumGetPointer(varlena))))
        ereport(ERROR, errcode(ERRCODE_INTERNAL_ERROR), errmsg("a toasted value of an outbox row was not decoded"),
                errhint("Read past this transaction with the option prefilter set to off."));
}

static void add_value(RowEncoder *encoder, uint32 index, SentColumn *column, Datum value)
{
    size_t room = Min(VALUE_LIMIT, ROW_LIMIT - encoder->used);
    char *start = encoder->storage + encoder->used;
    Text text = {.at = start, .end = start + room};

    if (column->is_varlena)
        require_decoded(value);
    column->printer.print(&column->printer, &text, value);
    if (!text.overflowed && !column->is_binary && !utf8_convert(&text, start))
        add_fault(encoder, index, OUTBOX__FAULT__KIND__BAD_ENCODING, "the value has no UTF-8 form");
    if (text.overflowed) {
        add_fault(encoder, index, OUTBOX__FAULT__KIND__TOO_LARGE,
                  room == VALUE_LIMIT ? "the value is over 16 MiB as text" : "the row is over 32 MiB as text");
        return;
    }
    encoder->values[index].len = text.at - start;
    encoder->used += text.at - start;
}

Outbox__Row *row_encode(RowEncoder *encoder, const Layout *layout, TupleDesc descriptor, HeapTuple tuple)
{
    Outbox__Row *row = &encoder->row;

    announce_columns(encoder, layout);
    row->n_values = layout->sent_count;
    row->n_nulls = row->n_faults = encoder->used = 0;
    heap_deform_tuple(tuple, descriptor, encoder->datums, encoder->is_null);

    MemoryContext caller = MemoryContextSwitchTo(encoder->value_context);
    for (uint32 i = 0; i < layout->sent_count; i++) {
        SentColumn *column = &layout->sent[i];

        encoder->values[i] = (ProtobufCBinaryData){.data = (uint8 *)encoder->storage + encoder->used};
        if (encoder->is_null[column->attribute])
            encoder->nulls[row->n_nulls++] = i;
        else
            add_value(encoder, i, column, encoder->datums[column->attribute]);
        MemoryContextReset(encoder->value_context);
    }
    MemoryContextSwitchTo(caller);
    return row;
}
