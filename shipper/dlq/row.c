#include "dlq/row.h"

#include "record/escape.h"
#include "record/event_json.h"

static const Failure bad_headers = {"serialize", "BAD_HEADERS", "headers must be an object of strings and nulls"};

char *bytea_print(Text bytes)
{
    GString *printed = g_string_new("\\x");
    append_hex(printed, bytes);
    return g_string_free(printed, FALSE);
}

GString *bytea_parse(const char *printed)
{
    GString *bytes = g_string_new(NULL);
    append_unhexed(bytes, text_of(printed + strlen("\\x")));
    return bytes;
}

static json_t *describe_attempts(const Event *event)
{
    Micros to_unix = g_get_real_time() - g_get_monotonic_time();
    json_t *attempts = json_array();
    for (guint i = 0; event->attempts && i < event->attempts->len; i++) {
        const Attempt *attempt = &g_array_index(event->attempts, Attempt, i);
        g_autoptr(GDateTime) second = g_date_time_new_from_unix_utc((attempt->at + to_unix) / SECOND);
        g_autoptr(GDateTime) time = g_date_time_add(second, (attempt->at + to_unix) % SECOND);
        const Failure *failure = attempt->failure;
        json_array_append_new(attempts,
                              json_pack("{so ss ss ss}", "time", json_taking(g_date_time_format_iso8601(time)), "stage",
                                        failure->stage, "code", failure->code, "text", failure->text));
    }
    return attempts;
}

// The elements of an array in PostgreSQL's binary form: each has its length before it, which is -1 for NULL.
static void append_number(GString *array, int32_t number)
{
    uint32_t big_endian = GUINT32_TO_BE((uint32_t)number);
    g_string_append_len(array, (const char *)&big_endian, sizeof big_endian);
}

static void append_element(GString *array, Text element)
{
    append_number(array, element.data ? (int32_t)element.length : -1);
    if (element.data)
        g_string_append_len(array, element.data, (gssize)element.length);
}

// Takes over the value. Every text was checked to be UTF-8 on its way in. Should one not be, the result is no JSON, so
// that the statement fails and the event stays unsettled.
static char *json_printed(json_t *value)
{
    char *printed = json_dumps(value, JSON_COMPACT);
    json_decref(value);
    return printed ? printed : g_strdup("?");
}

static void append_fate(GString *arrays[DLQ_FATE_ARRAYS], const Event *event)
{
    static const char *const states[] = {
        [FATE_DELIVERED] = "delivered", [FATE_FAILED] = "failed", [FATE_HELD] = "held", [FATE_AWAITS_TOPIC] = "held"};
    g_assert(event->fate != FATE_OPEN);
    // Of an event that has a row, only the fate is written.
    bool is_new = event->content.dlq_id == 0;
    const EventContent content = is_new ? event->content : (EventContent){0};
    const Record record = is_new ? event->record : (Record){0};
    Digits id = integer_digits(event->content.dlq_id);
    g_autofree char *error = event->attempts ? json_printed(describe_attempts(event)) : NULL;
    g_autofree char *headers = is_new ? json_printed(headers_to_json(&record)) : NULL;
    g_autofree char *identity = is_new ? event_identity(event) : NULL;
    g_autofree char *base64 = content.payload_is_binary && content.payload.data
                                  ? g_base64_encode((const guchar *)content.payload.data, content.payload.length)
                                  : NULL;
    const Text elements[DLQ_FATE_ARRAYS] = {
        record.key,
        content.aggregate_key,
        text_of(is_new ? NULL : id.text),
        text_of(states[event->fate]),
        text_of(db_flag(event->fate == FATE_AWAITS_TOPIC)),
        text_of(error ? error : "[]"),
        content.event_id,
        content.aggregate_type,
        content.aggregate_id,
        content.event_type,
        content.created_at,
        record.topic,
        base64 ? text_of(base64) : content.payload,
        text_of(base64 ? "base64" : "text"),
        text_of(db_flag(content.payload_omitted)),
        text_of(headers),
        text_of(identity),
    };
    for (int i = 0; i < DLQ_FATE_ARRAYS; i++)
        append_element(arrays[i], elements[i]);
}

void dlq_pack_fates(const GPtrArray *events, GString *arrays[DLQ_FATE_ARRAYS])
{
    for (int i = 0; i < DLQ_FATE_ARRAYS; i++) {
        // One dimension, with NULLs; the type of the elements; their number; the first index.
        const int32_t header[] = {1, 1, i < 2 ? TYPE_BYTEA : TYPE_TEXT, (int32_t)events->len, 1};
        arrays[i] = g_string_new(NULL);
        for (size_t field = 0; field < G_N_ELEMENTS(header); field++)
            append_number(arrays[i], header[field]);
    }
    for (guint i = 0; i < events->len; i++)
        append_fate(arrays, events->pdata[i]);
}

static bool add_header(GArray *headers, const char *name, const json_t *value)
{
    Header header = {name, {json_string_value(value), json_string_length(value)}};
    g_array_append_val(headers, header);
    return json_is_string(value) || json_is_null(value);
}

// jsonb keeps no order, so the headers are put back in that of a live event. Returns whether all can be sent.
static bool read_headers(const Settings *settings, json_t *object, GArray *headers)
{
    bool valid = object != NULL;
    g_autoptr(json_t) rest = json_copy(object);
    for (guint i = 0; i < settings->fields->len; i++) {
        const Field *field = settings->fields->pdata[i];
        if (json_object_del(rest, field->name) == 0)
            valid &= add_header(headers, field->name, json_object_get(object, field->name));
    }
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach(object, name, value)
    {
        if (json_object_get(rest, name))
            valid &= add_header(headers, name, value);
    }
    return valid;
}

static const char *value_of(const PGresult *rows, int row, const char *column)
{
    return db_text(rows, row, db_column(rows, column));
}

Event *dlq_read_event(const PGresult *rows, int row, const Lease *lease)
{
    g_autoptr(GString) aggregate_key = bytea_parse(value_of(rows, row, "aggregate_key"));
    EventContent content = {
        .dlq_id = db_integer(rows, row, db_column(rows, "id")),
        .event_id = text_of(value_of(rows, row, "event_id")),
        .aggregate_id = text_of(value_of(rows, row, "aggregate_id")),
        .payload = text_of(value_of(rows, row, "payload")),
        .payload_omitted = db_bool(rows, row, db_column(rows, "payload_omitted")),
        .aggregate_key = text_in(aggregate_key),
    };
    g_autofree guchar *bytes = NULL;
    if (content.payload.data && g_str_equal(value_of(rows, row, "payload_format"), "base64")) {
        bytes = g_base64_decode(content.payload.data, &content.payload.length);
        content.payload.data = (const char *)bytes;
        content.payload_is_binary = true;
    }

    // A row has no key once its aggregate id has been corrected.
    const char *stored_key = value_of(rows, row, "key");
    g_autoptr(GString) key = stored_key ? bytea_parse(stored_key) : g_string_new(NULL);
    g_autoptr(json_t) object = json_loads(value_of(rows, row, "headers"), 0, NULL);
    g_autoptr(GArray) headers = g_array_new(FALSE, FALSE, sizeof(Header));
    if (!read_headers(lease->settings, object, headers))
        content.defect = &bad_headers;
    Record record = {
        .topic = text_of(value_of(rows, row, "topic")),
        .key = stored_key ? text_in(key) : mapping_key(lease->table->mapping, content.aggregate_id, key),
        .headers = (Header *)headers->data,
        .header_count = headers->len,
    };
    return event_create(&content, &record);
}
