#include "record/event.h"

#include "config/topic_template.h"

// Longer keys are hashed, which bounds both the holds in memory and the index of outbox_dlq.
enum {
    AGGREGATE_KEY_LIMIT = 96
};

static const Failure payload_omitted = {"serialize", "TOO_LARGE", "the event is over 16 MiB as text"};
static const Failure no_event_id = {"serialize", "NULL_EVENT_ID", "the event id is NULL"};
static const Failure no_aggregate_id = {"serialize", "NULL_AGGREGATE_ID", "the aggregate id is NULL"};
static const Failure invalid_topic = {"route", "INVALID_TOPIC", "the topic is invalid: " TOPIC_NAME_RULE};

static const Failure *find_defect(const EventContent *content, const Record *record)
{
    if (content->payload_omitted && !content->payload.data)
        return &payload_omitted;
    if (!content->event_id.data)
        return &no_event_id;
    if (!content->aggregate_id.data)
        return &no_aggregate_id;
    return topic_name_is_valid(record->topic.data) ? NULL : &invalid_topic;
}

// The length goes first, so that no two sequences of texts hash alike.
static void hash_text(GChecksum *checksum, Text text)
{
    guint64 length = GUINT64_TO_LE(text.data ? text.length : G_MAXUINT64);
    g_checksum_update(checksum, (const guchar *)&length, sizeof length);
    if (text.data)
        g_checksum_update(checksum, (const guchar *)text.data, (gssize)text.length);
}

static char *put(char *cursor, Text text)
{
    return text.data ? mempcpy(cursor, text.data, text.length) : cursor;
}

// A plain key is the type, a byte that UTF-8 never uses, and the id. A hashed one lacks that byte.
static Text derive_aggregate_key(const EventContent *content, char buffer[AGGREGATE_KEY_LIMIT + 1])
{
    if (content->aggregate_type.length + content->aggregate_id.length < AGGREGATE_KEY_LIMIT) {
        char *end = put(put(put(buffer, content->aggregate_type), text_of("\xFF")), content->aggregate_id);
        return (Text){buffer, (size_t)(end - buffer)};
    }
    g_autoptr(GChecksum) checksum = g_checksum_new(G_CHECKSUM_SHA256);
    hash_text(checksum, content->aggregate_type);
    hash_text(checksum, content->aggregate_id);
    return (Text){buffer, g_strlcpy(buffer, g_checksum_get_string(checksum), AGGREGATE_KEY_LIMIT + 1)};
}

static void move_text(Text *text, char **cursor)
{
    if (!text->data)
        return;
    char *end = put(*cursor, *text);
    *end = '\0';
    text->data = *cursor;
    *cursor = end + 1;
}

Event *event_create(const EventContent *content, const Record *record)
{
    char key_buffer[AGGREGATE_KEY_LIMIT + 1];
    EventContent own = *content;
    Record sent = *record;
    if (!own.aggregate_key.data)
        own.aggregate_key = derive_aggregate_key(content, key_buffer);
    Text *texts[] = {&own.event_id,   &own.aggregate_type, &own.aggregate_id, &own.event_type, &own.payload,
                     &own.created_at, &own.aggregate_key,  &own.cursor,       &sent.topic,     &sent.key};

    size_t header_bytes = 0;
    for (size_t i = 0; i < sent.header_count; i++)
        header_bytes += strlen(sent.headers[i].name) + sent.headers[i].value.length + 2;
    size_t footprint = sizeof(Event) + sent.header_count * sizeof(Header) + header_bytes;
    for (size_t i = 0; i < G_N_ELEMENTS(texts); i++)
        footprint += texts[i]->length + 1;

    Event *event = g_malloc(footprint);
    sent.headers = (Header *)(event + 1);
    char *cursor = (char *)(sent.headers + sent.header_count);
    for (size_t i = 0; i < G_N_ELEMENTS(texts); i++)
        move_text(texts[i], &cursor);
    for (size_t i = 0; i < sent.header_count; i++) {
        sent.headers[i] = (Header){cursor, record->headers[i].value};
        cursor = g_stpcpy(cursor, record->headers[i].name) + 1;
        move_text(&sent.headers[i].value, &cursor);
    }
    if (!own.defect)
        own.defect = find_defect(&own, &sent);

    *event = (Event){
        .content = own,
        .record = sent,
        .footprint = footprint,
        .wire_size = 32 + sent.key.length + own.payload.length + header_bytes + 4 * sent.header_count,
        .ledger_link.data = event,
        .partition_link.data = event,
    };
    return event;
}

void event_destroy(Event *event)
{
    g_clear_pointer(&event->attempts, g_array_unref);
    g_free(event);
}

// The topic, the key and extra headers are left out: they follow from options, which may change before a replay.
char *event_identity(const Event *event)
{
    const EventContent *content = &event->content;
    const Text texts[] = {content->event_id, content->aggregate_type, content->aggregate_id, content->event_type,
                          content->payload};
    g_autoptr(GChecksum) checksum = g_checksum_new(G_CHECKSUM_SHA256);
    for (size_t i = 0; i < G_N_ELEMENTS(texts); i++)
        hash_text(checksum, texts[i]);
    if (content->created_at.data)
        hash_text(checksum, content->created_at);
    return g_strdup(g_checksum_get_string(checksum));
}
