// From an event to its Kafka record: the topic, the key and the headers.
#include "record/binding.h"
#include "record/escape.h"

static bool is_hex_bytea(Text text)
{
    if (text.length < 2 || text.length % 2 != 0 || memcmp(text.data, "\\x", 2) != 0)
        return false;
    for (size_t i = 2; i < text.length; i++) {
        if (!g_ascii_isxdigit(text.data[i]))
            return false;
    }
    return true;
}

// An id that is not in hex was typed into a dead letter by an operator, and stands for its own bytes.
static Text bytea_key(Text aggregate_id, bool as_json, GString *key)
{
    if (is_hex_bytea(aggregate_id))
        append_unhexed(key, (Text){aggregate_id.data + 2, aggregate_id.length - 2});
    else
        g_string_append_len(key, aggregate_id.data, (gssize)aggregate_id.length);
    if (as_json) {
        g_autofree char *base64 = g_base64_encode((const guchar *)key->str, key->len);
        g_string_printf(key, "\"%s\"", base64);
    }
    return text_in(key);
}

Text mapping_key(const Mapping *mapping, Text aggregate_id, GString *scratch)
{
    uint32_t type = mapping->bindings[ROLE_AGGREGATE_ID].type;
    if (!aggregate_id.data)
        return aggregate_id;
    if (type == TYPE_BYTEA)
        return bytea_key(aggregate_id, mapping->settings->json_keys, g_string_truncate(scratch, 0));
    if (!mapping->settings->json_keys || type_is_integer(type))
        return aggregate_id;
    append_json_key(g_string_truncate(scratch, 0), aggregate_id);
    return text_in(scratch);
}

static Text header_value(Mapping *mapping, guint field)
{
    const Binding *binding = &mapping->bindings[field];
    Text text = mapping->texts[field];
    if (text.length == 0)
        return text;
    if (binding->type == TYPE_BOOL)
        return text_of(*text.data == 't' ? "true" : "false");
    if (!type_is_timestamp(binding->type))
        return text;
    if (field != ROLE_CREATED_AT) // which an event has in this form already
        text = rfc3339(text, g_string_truncate(binding->header, 0));
    bool is_local = binding->type == TYPE_TIMESTAMP && (mapping->format & VALUES_LOCAL_TIME);
    if (is_local && text.data[text.length - 1] == 'Z')
        text.length--;
    return text;
}

// A role without a value has no header. An extra header is there even if it is NULL, as Debezium's is.
static bool has_header(const Mapping *mapping, guint field)
{
    if (field >= ROLE_COUNT)
        return mapping->bindings[field].column >= 0;
    if (field == ROLE_TRACEPARENT)
        return mapping->texts[field].length > 0;
    return mapping->texts[field].data && field != ROLE_AGGREGATE_ID && field != ROLE_PAYLOAD;
}

Record record_build(Mapping *mapping, const EventContent *content)
{
    const Settings *settings = mapping->settings;
    if (settings->topic)
        topic_template_expand(settings->topic, content->aggregate_type, content->event_type, mapping->topic);
    Record record = {
        .topic = text_in(mapping->topic),
        .key = mapping_key(mapping, content->aggregate_id, mapping->key),
        .headers = mapping->headers,
    };
    for (guint field = 0; field < mapping->field_count; field++) {
        const Field *wanted = settings->fields->pdata[field];
        if (has_header(mapping, field))
            record.headers[record.header_count++] = (Header){wanted->name, header_value(mapping, field)};
    }
    return record;
}
