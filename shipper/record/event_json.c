#include "record/event_json.h"

static json_t *json_text(Text text)
{
    return text.data ? json_stringn_nocheck(text.data, text.length) : json_null();
}

json_t *json_taking(char *string)
{
    json_t *json = json_string_nocheck(string);
    g_free(string);
    return json;
}

json_t *headers_to_json(const Record *record)
{
    json_t *headers = json_object();
    for (size_t i = 0; i < record->header_count; i++)
        json_object_set_new_nocheck(headers, record->headers[i].name, json_text(record->headers[i].value));
    return headers;
}

json_t *event_to_json(const Event *event)
{
    const EventContent *content = &event->content;
    const Record *record = &event->record;
    bool base64 = content->payload_is_binary && content->payload.data;
    json_t *payload = base64
                          ? json_taking(g_base64_encode((const guchar *)content->payload.data, content->payload.length))
                          : json_text(content->payload);
    return json_pack("{so so so so so so ss sb so}", "event_id", json_text(content->event_id), "aggregate_type",
                     json_text(content->aggregate_type), "aggregate_id", json_text(content->aggregate_id), "event_type",
                     json_text(content->event_type), "topic", json_text(record->topic), "payload", payload,
                     "payload_format", base64 ? "base64" : "text", "payload_omitted", content->payload_omitted,
                     "headers", headers_to_json(record));
}
