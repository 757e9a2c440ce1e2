// From a row to an event: each field's value as it was committed, in one form whichever source it came from. A dead
// letter's identity is a hash of these forms, so they must never change. What Kafka gets is decided in record.c.
#include "record/binding.h"
#include "record/escape.h"

static const Failure bad_encoding = {"serialize", "BAD_ENCODING", "a value has no UTF-8 form"};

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
    if (field == ROLE_CREATED_AT && type_is_timestamp(binding->type))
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

static EventContent read_content(const Row *row)
{
    Mapping *mapping = row->mapping;
    EventContent content = {.committed_at = row->committed_at, .cursor = row->cursor};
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
    return content;
}

Event *event_from_row(const Row *row)
{
    EventContent content = read_content(row);
    Record record = record_build(row->mapping, &content);
    return event_create(&content, &record);
}
