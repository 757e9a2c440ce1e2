#include "samples.h"

#include "source/wire.h"

static const Column columns[SAMPLE_COLUMNS] = {
    {"event_id", 2950},
    {"aggregate_type", TYPE_VARCHAR},
    {"aggregate_id", TYPE_VARCHAR},
    {"event_type", TYPE_VARCHAR},
    {"payload", TYPE_JSONB},
    {"traceparent", TYPE_VARCHAR},
    {"created_at", TYPE_TIMESTAMPTZ},
};

const Table sample_table = {.name = "public.outbox_events", .oid = SAMPLE_OID, .layout = {columns, SAMPLE_COLUMNS}};
const char *const sample_row[SAMPLE_COLUMNS] = {
    "e1", "order", "42", "OrderPlaced", "{\"total\": 5}", "", "2027-01-02 03:04:05.678+00",
};

Settings *settings_from(const char *const *flags)
{
    g_autoptr(GStrvBuilder) builder = g_strv_builder_new();
    g_strv_builder_add(builder, "outbox-shipper");
    g_strv_builder_addv(builder, (const char **)flags);
    g_auto(GStrv) argv = g_strv_builder_end(builder);
    GError *error = NULL;
    Settings *settings = settings_parse(argv, "", &error);
    g_assert_no_error(error);
    return settings;
}

void assert_failure(GError **error, ErrorCode code, const char *text)
{
    g_assert_error(*error, SHIPPER_ERROR, (int)code);
    if (!strstr((*error)->message, text))
        g_error("\"%s\" lacks \"%s\"", (*error)->message, text);
    g_clear_error(error);
}

Text text_of_bytes(GBytes *bytes)
{
    return (Text){g_bytes_get_data(bytes, NULL), g_bytes_get_size(bytes)};
}

GBytes *frame_packed(const Outbox__Frame *frame)
{
    uint8_t *packed = g_malloc(outbox__frame__get_packed_size(frame));
    return g_bytes_new_take(packed, outbox__frame__pack(frame, packed));
}

GBytes *frame_of(Layout layout, const char *const *values, size_t count, Outbox__Fault *fault, Lsn end_lsn)
{
    g_autoptr(GPtrArray) described = g_ptr_array_new_with_free_func(g_free);
    for (size_t i = 0; i < layout.count; i++) {
        Outbox__Column column = OUTBOX__COLUMN__INIT;
        column.name = (char *)layout.columns[i].name;
        column.type_oid = layout.columns[i].type;
        if (layout.columns[i].unprintable)
            column.presence = OUTBOX__COLUMN__PRESENCE__UNPRINTABLE;
        g_ptr_array_add(described, g_memdup2(&column, sizeof column));
    }
    g_autofree ProtobufCBinaryData *bytes = g_new(ProtobufCBinaryData, count);
    g_autofree uint32_t *nulls = g_new(uint32_t, count);
    Outbox__Row row = OUTBOX__ROW__INIT;
    for (uint32_t i = 0; i < count; i++) {
        bytes[i] = (ProtobufCBinaryData){text_of(values[i]).length, (uint8_t *)(values[i] ? values[i] : "")};
        if (!values[i])
            nulls[row.n_nulls++] = i;
    }
    row.columns = (Outbox__Column **)described->pdata;
    row.n_columns = described->len;
    row.values = bytes;
    row.n_values = count;
    row.nulls = nulls;
    row.faults = &fault;
    row.n_faults = fault != NULL;

    Outbox__Row *rows[] = {&row};
    Outbox__Frame frame = OUTBOX__FRAME__INIT;
    frame.version = 1;
    frame.rows = rows;
    frame.n_rows = 1;
    frame.commit_time = SAMPLE_COMMIT_TIME;
    frame.end_lsn = end_lsn;
    return frame_packed(&frame);
}

static GString *put_number(GString *message, uint64_t number, size_t size)
{
    while (size-- > 0)
        g_string_append_c(message, (char)(number >> (8 * size)));
    return message;
}

static GString *put_string(GString *message, const char *string)
{
    return g_string_append_len(message, string, (gssize)strlen(string) + 1);
}

GBytes *pgoutput_begin(void)
{
    GString *message = put_number(g_string_new("B"), 1, 8);
    put_number(message, SAMPLE_COMMIT_TIME - POSTGRES_EPOCH, 8);
    return g_string_free_to_bytes(put_number(message, 700, 4));
}

GBytes *pgoutput_commit(Lsn end_lsn)
{
    GString *message = put_number(put_number(g_string_new("C"), 0, 1), 1, 8);
    put_number(message, end_lsn, 8);
    return g_string_free_to_bytes(put_number(message, SAMPLE_COMMIT_TIME - POSTGRES_EPOCH, 8));
}

GBytes *pgoutput_domain(uint32_t oid, const char *base_type)
{
    return g_string_free_to_bytes(put_string(put_string(put_number(g_string_new("Y"), oid, 4), ""), base_type));
}

GBytes *pgoutput_relation(uint32_t oid, Layout layout)
{
    GString *message = put_string(put_string(put_number(g_string_new("R"), oid, 4), "public"), "outbox_events");
    put_number(g_string_append_c(message, 'd'), layout.count, 2);
    for (size_t i = 0; i < layout.count; i++) {
        put_string(put_number(message, 0, 1), layout.columns[i].name);
        put_number(put_number(message, layout.columns[i].type, 4), UINT32_MAX, 4);
    }
    return g_string_free_to_bytes(message);
}

GBytes *pgoutput_insert(uint32_t oid, const char *const *values, size_t count)
{
    GString *message = put_number(g_string_new("I"), oid, 4);
    put_number(g_string_append_c(message, 'N'), count, 2);
    for (size_t i = 0; i < count; i++) {
        g_string_append_c(message, values[i] ? 't' : 'n');
        if (values[i])
            g_string_append(put_number(message, strlen(values[i]), 4), values[i]);
    }
    return g_string_free_to_bytes(message);
}

GBytes *server_keepalive(Lsn wal_end, bool wants_reply)
{
    GString *message = put_number(put_number(g_string_new("k"), wal_end, 8), 0, 8);
    return g_string_free_to_bytes(put_number(message, wants_reply, 1));
}

GBytes *server_data(const char *payload)
{
    GString *message = put_number(put_number(put_number(g_string_new("w"), 1, 8), 2, 8), 3, 8);
    return g_string_free_to_bytes(g_string_append(message, payload));
}
