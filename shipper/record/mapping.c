#include "record/mapping.h"

#include "record/escape.h"

typedef struct {
    int column;
    uint32_t type;
    GString *scratch; // holds the value when it has to be rewritten
} Binding;

struct Mapping {
    const Settings *settings;
    ValueFormat format;
    guint field_count;
    Binding *bindings;
    Text *texts;     // per field, for the row in hand
    Header *headers; // likewise
    GString *topic;
    GString *key;
};

static const Failure bad_encoding = {"serialize", "BAD_ENCODING", "a value has no UTF-8 form"};

int layout_find(Layout layout, const char *name)
{
    for (size_t i = 0; i < layout.count; i++) {
        if (g_str_equal(layout.columns[i].name, name))
            return (int)i;
    }
    return -1;
}

static bool is_subset(Layout layout, Layout of)
{
    for (size_t i = 0; i < layout.count; i++) {
        if (layout_find(of, layout.columns[i].name) < 0)
            return false;
    }
    return true;
}

static bool is_required(const Settings *settings, guint field, Layout layout, const Layout *current)
{
    const Field *wanted = settings->fields->pdata[field];
    if (field <= ROLE_PAYLOAD || (field == ROLE_PUBLISHED_AT && settings->source == SOURCE_POLL))
        return true;
    if (field == ROLE_AGGREGATE_TYPE && settings->topic && settings->topic->uses_aggregate_type)
        return true;
    if (field == ROLE_EVENT_TYPE && settings->topic && settings->topic->uses_event_type)
        return true;
    // Rows from before a column was added lack it, which is fine. Beside an unknown column, it was likely renamed.
    return wanted->chosen_count > 0 && (!current || !is_subset(layout, *current));
}

static bool report_missing(const Field *wanted, guint field, Layout layout, GError **error)
{
    g_autoptr(GString) present = g_string_new(NULL);
    for (size_t i = 0; i < layout.count; i++)
        g_string_append_printf(present, "%s%s", i ? ", " : "", layout.columns[i].name);
    g_autofree char *remedy = field < ROLE_COUNT ? g_strdup_printf("--column %s=NAME", wanted->name)
                                                 : g_strdup_printf("--header COLUMN:%s", wanted->name);
    return FAIL(error, ERROR_SCHEMA_CHANGED, "the outbox has no column \"%s\" for %s; name one with %s (it has %s)",
                (const char *)wanted->columns->pdata[0], wanted->name, remedy, present->str);
}

static const char *first_present(const Field *wanted, Layout layout)
{
    for (guint i = 0; i < wanted->columns->len; i++) {
        if (layout_find(layout, wanted->columns->pdata[i]) >= 0)
            return wanted->columns->pdata[i];
    }
    return NULL;
}

static bool has_stranger(const Settings *settings, Layout layout, Layout known)
{
    for (size_t i = 0; i < layout.count; i++) {
        bool accounted_for = layout_find(known, layout.columns[i].name) >= 0;
        for (guint field = 0; field < settings->fields->len && !accounted_for; field++)
            accounted_for =
                g_strcmp0(first_present(settings->fields->pdata[field], layout), layout.columns[i].name) == 0;
        if (!accounted_for)
            return true;
    }
    return false;
}

// These roles name an event's aggregate, its identity and its place in a scan, so none may vanish or move unnoticed.
bool mapping_refuse_renames(const Settings *settings, Layout layout, Layout known, GError **error)
{
    static const Role guarded[] = {ROLE_EVENT_ID, ROLE_AGGREGATE_TYPE, ROLE_EVENT_TYPE, ROLE_CREATED_AT};
    for (size_t i = 0; i < G_N_ELEMENTS(guarded); i++) {
        const Field *wanted = settings->fields->pdata[guarded[i]];
        const char *before = first_present(wanted, known);
        const char *now = first_present(wanted, layout);
        bool vanished = before && layout_find(layout, before) < 0 && (!now || layout_find(known, now) >= 0);
        if (vanished && !wanted->may_vanish && has_stranger(settings, layout, known))
            return FAIL(error, ERROR_SCHEMA_CHANGED,
                        "column \"%s\" of the outbox seems to have been renamed; name it with --column %s=NAME, or "
                        "pass --column %s= if it was dropped",
                        before, wanted->name, wanted->name);
    }
    return true;
}

static bool is_payload_type(uint32_t type)
{
    return type == TYPE_JSONB || type == TYPE_JSON || type == TYPE_TEXT || type == TYPE_VARCHAR || type == TYPE_BYTEA;
}

static bool bind_field(Mapping *mapping, guint field, Layout layout, const Layout *current, GError **error)
{
    const Field *wanted = mapping->settings->fields->pdata[field];
    for (guint i = 0; i < wanted->columns->len; i++) {
        int index = layout_find(layout, wanted->columns->pdata[i]);
        if (index < 0)
            continue;
        const Column *column = &layout.columns[index];
        if (column->unprintable)
            return FAIL(error, ERROR_SCHEMA_CHANGED,
                        "column \"%s\" is an array, a composite or a range, which cannot be sent; name another for %s "
                        "with --column or --header",
                        column->name, wanted->name);
        if (field == ROLE_PAYLOAD && i >= wanted->chosen_count && !is_payload_type(column->type))
            return FAIL(error, ERROR_SCHEMA_CHANGED,
                        "column \"%s\" is not jsonb, json, text or bytea; name another with --column payload=NAME, or "
                        "send it as text with --column payload=%s",
                        column->name, column->name);
        mapping->bindings[field].column = index;
        mapping->bindings[field].type = column->type;
        return true;
    }
    return !is_required(mapping->settings, field, layout, current) || report_missing(wanted, field, layout, error);
}

Mapping *mapping_new(const Settings *settings, Layout layout, const Layout *current, ValueFormat format, GError **error)
{
    guint count = settings->fields->len;
    g_autoptr(Mapping) mapping = g_new(Mapping, 1);
    *mapping = (Mapping){
        settings,
        format,
        count,
        g_new(Binding, count),
        g_new(Text, count),
        g_new(Header, count),
        g_string_new(NULL),
        g_string_new(NULL),
    };
    for (guint field = 0; field < count; field++)
        mapping->bindings[field] = (Binding){.column = -1, .scratch = g_string_new(NULL)};
    for (guint field = 0; field < count; field++) {
        bool unused = field == ROLE_PUBLISHED_AT && settings->source != SOURCE_POLL;
        if (!unused && !bind_field(mapping, field, layout, current, error))
            return NULL;
    }
    return !current || mapping_refuse_renames(settings, layout, *current, error) ? g_steal_pointer(&mapping) : NULL;
}

void mapping_free(Mapping *mapping)
{
    for (guint field = 0; field < mapping->field_count; field++)
        g_string_free(mapping->bindings[field].scratch, TRUE);
    g_string_free(mapping->topic, TRUE);
    g_string_free(mapping->key, TRUE);
    g_free(mapping->bindings);
    g_free(mapping->texts);
    g_free(mapping->headers);
    g_free(mapping);
}

int mapping_column(const Mapping *mapping, guint field)
{
    return mapping->bindings[field].column;
}

Text mapping_key(const Mapping *mapping, Text aggregate_id, GString *scratch)
{
    if (!mapping->settings->json_keys || type_is_integer(mapping->bindings[ROLE_AGGREGATE_ID].type))
        return aggregate_id;
    append_json_key(g_string_truncate(scratch, 0), aggregate_id);
    return text_in(scratch);
}

// From "2027-01-02 03:04:05.678+00". What RFC 3339 cannot express, such as infinity, stays as it was printed.
static Text rfc3339(Text printed, GString *out)
{
    const size_t whole = strlen("2027-01-02 03:04:05");
    if (printed.length < whole || printed.data[10] != ' ' || printed.data[printed.length - 1] == 'C')
        return printed;
    char formatted[] = "0000-00-00T00:00:00.000000Z";
    memcpy(formatted, printed.data, whole); // NOLINT(bugprone-not-null-terminated-result)
    formatted[10] = 'T';
    bool has_fraction = printed.length > whole && printed.data[whole] == '.';
    for (size_t i = whole + 1; has_fraction && i < MIN(printed.length, whole + 7); i++) {
        if (!g_ascii_isdigit(printed.data[i]))
            break;
        formatted[i] = printed.data[i];
    }
    return text_in(g_string_append_len(out, formatted, sizeof formatted - 1));
}

// The dead letter must be storable whatever the database's encoding, so the offending value is reduced to ASCII.
static Text escape_bytes(Text bytes, GString *out)
{
    for (size_t i = 0; i < bytes.length; i++) {
        if ((guchar)bytes.data[i] < 0x80)
            g_string_append_c(out, bytes.data[i]);
        else
            g_string_append_printf(out, "\\x%02X", (guchar)bytes.data[i]);
    }
    return text_in(out);
}

// A payload is raw bytes. Any other bytea has to be text, so it is hex.
static Text convert_bytea(Text value, bool is_raw, bool want_raw, GString *out)
{
    if (is_raw == want_raw)
        return value;
    if (is_raw)
        append_hex(g_string_append(out, "\\x"), value);
    else if (value.length >= 2)
        append_unhexed(out, (Text){value.data + 2, value.length - 2});
    return text_in(out);
}

static Text field_text(Mapping *mapping, guint field, Value value, EventContent *content)
{
    const Binding *binding = &mapping->bindings[field];
    GString *scratch = g_string_truncate(binding->scratch, 0);
    content->payload_omitted |= value.state == VALUE_TOO_LARGE;
    if (!value.text.data || value.state == VALUE_TOO_LARGE)
        return (Text){0};
    if (binding->type == TYPE_BYTEA) {
        content->payload_is_binary |= field == ROLE_PAYLOAD;
        return convert_bytea(value.text, mapping->format & VALUES_RAW_BYTEA, field == ROLE_PAYLOAD, scratch);
    }
    if (value.state == VALUE_BAD_ENCODING ||
        ((mapping->format & VALUES_UNCHECKED) && !g_utf8_validate_len(value.text.data, value.text.length, NULL))) {
        content->defect = &bad_encoding;
        content->payload_is_binary |= field == ROLE_PAYLOAD;
        return field == ROLE_PAYLOAD ? value.text : escape_bytes(value.text, scratch);
    }
    if (field == ROLE_CREATED_AT && (binding->type == TYPE_TIMESTAMPTZ || binding->type == TYPE_TIMESTAMP))
        return rfc3339(value.text, scratch);
    return value.text;
}

// What is kept of an oversized event has to be small, whichever of its values was to blame.
static void omit_large_texts(Mapping *mapping)
{
    for (guint field = 0; field < mapping->field_count; field++) {
        if (field == ROLE_PAYLOAD || mapping->texts[field].length > 65536)
            mapping->texts[field] = (Text){0};
    }
}

static size_t collect_headers(Mapping *mapping)
{
    size_t count = 0;
    for (guint field = 0; field < mapping->field_count; field++) {
        Text text = mapping->texts[field];
        bool wanted = field >= ROLE_COUNT ? mapping->bindings[field].column >= 0
                                          : text.data && field != ROLE_AGGREGATE_ID && field != ROLE_PAYLOAD;
        if (wanted && (field != ROLE_TRACEPARENT || text.length > 0))
            mapping->headers[count++] = (Header){((Field *)mapping->settings->fields->pdata[field])->name, text};
    }
    return count;
}

Event *event_from_row(const Row *row)
{
    Mapping *mapping = row->mapping;
    EventContent content = {.committed_at = row->committed_at, .cursor = row->cursor};
    Record record = {.headers = mapping->headers};
    Text *texts = mapping->texts;
    size_t total = 0;
    for (guint field = 0; field < mapping->field_count; field++) {
        int column = field == ROLE_PUBLISHED_AT ? -1 : mapping->bindings[field].column;
        texts[field] = column < 0 ? (Text){0} : field_text(mapping, field, row->values[column], &content);
        total += texts[field].length;
    }
    content.payload_omitted |= total > EVENT_SIZE_LIMIT;
    if (content.payload_omitted)
        omit_large_texts(mapping);

    content.event_id = texts[ROLE_EVENT_ID];
    content.aggregate_type = texts[ROLE_AGGREGATE_TYPE];
    content.aggregate_id = texts[ROLE_AGGREGATE_ID];
    content.event_type = texts[ROLE_EVENT_TYPE];
    content.payload = texts[ROLE_PAYLOAD];
    content.created_at = texts[ROLE_CREATED_AT];
    record.header_count = collect_headers(mapping);
    if (mapping->settings->topic)
        topic_template_expand(mapping->settings->topic, content.aggregate_type, content.event_type, mapping->topic);
    record.topic = text_in(mapping->topic);
    record.key = mapping_key(mapping, content.aggregate_id, mapping->key);
    return event_create(&content, &record);
}
