#include "dlq/store.h"

#include "record/escape.h"
#include "record/event_json.h"

#define WRITE_BYTES ((size_t)2 << 20)

// Every event waits for these statements, so they soon give way to a row that an operator has locked.
#define MAY_WRITE "(SELECT outbox.fence($1, $2) AND set_config('lock_timeout', '200ms', true) <> '')"

static const char write_sql[] =
    "WITH letter AS ("
    "   SELECT * FROM ROWS FROM (json_to_recordset($3) AS ("
    "     id bigint, state text, error jsonb, event_id text, aggregate_type text, aggregate_id text, event_type text,"
    "     topic text, payload text, payload_format text, payload_omitted boolean, headers jsonb, key text,"
    "     identity text)) WITH ORDINALITY"
    "   WHERE " MAY_WRITE "),"
    " added AS ("
    "   INSERT INTO public.outbox_dlq (slot, event_id, aggregate_type, aggregate_id, event_type, topic, payload,"
    "     payload_format, payload_omitted, headers, state, attempts, error, aggregate_key, identity)"
    "   SELECT $1, event_id, aggregate_type, aggregate_id, event_type, topic, payload, payload_format, payload_omitted,"
    "     headers, state, jsonb_array_length(error), error, decode(key, 'hex'), decode(identity, 'hex')"
    "   FROM letter WHERE id IS NULL ORDER BY ordinality"
    "   ON CONFLICT DO NOTHING),"
    " updated AS ("
    "   UPDATE public.outbox_dlq d"
    "   SET state = l.state, attempts = d.attempts + jsonb_array_length(l.error), error = d.error || l.error,"
    "       failed_at = CASE WHEN l.state = 'failed' THEN now() ELSE d.failed_at END,"
    "       resolved_at = CASE WHEN l.state = 'delivered' THEN now() END"
    "   FROM letter l WHERE d.id = l.id AND d.state = 'retrying')"
    " UPDATE outbox.slots SET screen_until = pg_current_wal_insert_lsn()"
    " WHERE slot = $1 AND EXISTS (SELECT FROM letter WHERE id IS NULL)";

// A loose index scan: one probe per aggregate, however many rows it has.
static const char list_sql[] =
    "WITH RECURSIVE head (key, state) AS ("
    "   SELECT decode($2, 'hex'), NULL"
    "   UNION ALL"
    "   SELECT next.* FROM head, LATERAL ("
    "     SELECT aggregate_key, state FROM public.outbox_dlq"
    "     WHERE slot = $1 AND aggregate_key > head.key AND resolved_at IS NULL ORDER BY aggregate_key, id LIMIT 1) next)"
    " SELECT encode(key, 'hex'), state FROM head OFFSET 1 LIMIT $3";

// With a range in place of an equality, only the index of unresolved rows can give the order.
static const char peek_sql[] =
    "SELECT wanted.ordinality - 1, d.id, d.state = 'failed', d.size, d.topic"
    " FROM unnest($2::bytea[]) WITH ORDINALITY wanted (key, ordinality), LATERAL ("
    "   SELECT id, state, coalesce(octet_length(payload), 0) + pg_column_size(headers) AS size, left(topic, 250) AS topic"
    "   FROM public.outbox_dlq"
    "   WHERE slot = $1 AND aggregate_key BETWEEN wanted.key AND wanted.key AND resolved_at IS NULL"
    "   ORDER BY aggregate_key, id LIMIT $3) d"
    " ORDER BY 1, 2";

#define CLAIMED_COLUMNS                                                                                                \
    "id, event_id, aggregate_id, topic, payload, payload_format = 'base64', payload_omitted, headers,"                 \
    " encode(aggregate_key, 'hex')"

static const char claim_sql[] =
    "WITH claimed AS ("
    "   UPDATE public.outbox_dlq SET state = 'retrying'"
    "   WHERE id = ANY ($3) AND state = 'held' AND " MAY_WRITE " RETURNING " CLAIMED_COLUMNS "),"
    " stopped AS ("
    "   UPDATE public.outbox_dlq d SET state = 'held' FROM public.outbox_dlq obstacle"
    "   WHERE obstacle.id = ANY ($4) AND d.slot = $1 AND d.aggregate_key = obstacle.aggregate_key AND d.id >= obstacle.id"
    "     AND d.resolved_at IS NULL AND d.state = 'retrying' AND " MAY_WRITE ")"
    " SELECT * FROM claimed UNION ALL"
    " SELECT " CLAIMED_COLUMNS " FROM public.outbox_dlq WHERE id = ANY ($3) AND state = 'retrying' ORDER BY 1";

static char *hex_of(const char *prefix, Text bytes)
{
    GString *hex = g_string_new(prefix);
    append_hex(hex, bytes);
    return g_string_free(hex, FALSE);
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

static json_t *describe_new_row(const Event *event)
{
    json_t *row = event_to_json(event);
    json_object_set_new(row, "key", json_taking(hex_of("", event->content.aggregate_key)));
    json_object_set_new(row, "identity", json_taking(event_identity(event)));
    return row;
}

static int append_json(const char *bytes, size_t length, void *out)
{
    g_string_append_len(out, bytes, (gssize)length);
    return 0;
}

static void append_letter(GString *out, const Event *event)
{
    static const char *const states[] = {
        [FATE_DELIVERED] = "delivered", [FATE_FAILED] = "failed", [FATE_HELD] = "held"};
    int64_t id = event->content.dlq_id;
    json_t *letter = id ? json_pack("{sI}", "id", (json_int_t)id) : describe_new_row(event);
    json_object_set_new(letter, "state", json_string(states[event->fate]));
    json_object_set_new(letter, "error", describe_attempts(event));
    // Every text was checked to be UTF-8 on its way in. Were it not, the statement would fail and the slot hold.
    if (json_dump_callback(letter, append_json, out, JSON_COMPACT) != 0)
        g_string_append_c(out, '?');
    json_decref(letter);
}

bool letters_write(Lease *lease, const GQueue *events, size_t *written, GError **error)
{
    g_autoptr(GString) letters = g_string_new("[");
    *written = 0;
    for (GList *link = events->head; link && letters->len < WRITE_BYTES && *written < 5000; link = link->next) {
        if ((*written)++)
            g_string_append_c(letters, ',');
        append_letter(letters, link->data);
    }
    g_string_append_c(letters, ']');
    return db_run(lease->db, write_sql, PARAMS(lease->settings->slot, lease->epoch.text, letters->str), error);
}

bool letters_find(Lease *lease, const GPtrArray *events, bool *known, GError **error)
{
    g_autoptr(GPtrArray) identities = g_ptr_array_new_with_free_func(g_free);
    for (guint i = 0; i < events->len; i++)
        g_ptr_array_add(identities, event_identity(events->pdata[i]));
    g_autofree char *array = array_literal(identities);
    g_autoptr(PGresult) found =
        db_query(lease->db,
                 "SELECT ordinality - 1 FROM unnest($2::text[]) WITH ORDINALITY wanted (identity, ordinality)"
                 " JOIN public.outbox_dlq d ON d.slot = $1 AND d.identity = decode(wanted.identity, 'hex')",
                 PARAMS(lease->settings->slot, array), error);
    for (int row = 0; found && row < PQntuples(found); row++)
        known[db_integer(found, row, 0)] = true;
    return found != NULL;
}

PGresult *letters_list_aggregates(Lease *lease, const char *after_hex_key, int limit, GError **error)
{
    return db_query(lease->db, list_sql, PARAMS(lease->settings->slot, after_hex_key, integer_digits(limit).text),
                    error);
}

static void clear_stub(void *stub)
{
    g_free(((LetterStub *)stub)->topic);
}

GArray *letters_peek(Lease *lease, const GPtrArray *aggregate_keys, guint per_aggregate, GError **error)
{
    g_autoptr(GPtrArray) keys = g_ptr_array_new_with_free_func(g_free);
    for (guint i = 0; i < aggregate_keys->len; i++)
        g_ptr_array_add(keys, hex_of("\\x", text_of(aggregate_keys->pdata[i])));
    g_autofree char *array = array_literal(keys);
    g_autoptr(PGresult) rows =
        db_query(lease->db, peek_sql, PARAMS(lease->settings->slot, array, integer_digits(per_aggregate).text), error);
    if (!rows)
        return NULL;
    GArray *stubs = g_array_sized_new(FALSE, FALSE, sizeof(LetterStub), (guint)PQntuples(rows));
    g_array_set_clear_func(stubs, clear_stub);
    for (int row = 0; row < PQntuples(rows); row++) {
        LetterStub stub = {(guint)db_integer(rows, row, 0), db_integer(rows, row, 1), db_bool(rows, row, 2),
                           (size_t)db_integer(rows, row, 3), g_strdup(db_text(rows, row, 4))};
        g_array_append_val(stubs, stub);
    }
    return stubs;
}

static const Failure bad_headers = {"serialize", "BAD_HEADERS", "headers must be an object of strings and nulls"};

static void add_header(GArray *headers, const char *name, const json_t *value, EventContent *content)
{
    Header header = {name, {json_string_value(value), json_string_length(value)}};
    if (!json_is_string(value) && !json_is_null(value))
        content->defect = &bad_headers;
    g_array_append_val(headers, header);
}

// jsonb keeps no order, so the headers are put back in that of a live event.
static void read_headers(const Settings *settings, json_t *object, GArray *headers, EventContent *content)
{
    content->defect = object ? NULL : &bad_headers;
    g_autoptr(json_t) rest = json_copy(object);
    for (guint i = 0; i < settings->fields->len; i++) {
        const Field *field = settings->fields->pdata[i];
        if (json_object_del(rest, field->name) == 0)
            add_header(headers, field->name, json_object_get(object, field->name), content);
    }
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach(object, name, value)
    {
        if (json_object_get(rest, name))
            add_header(headers, name, value, content);
    }
}

static Event *event_from_letter(const Lease *lease, const PGresult *rows, int row)
{
    g_autoptr(GString) aggregate_key = g_string_new(NULL);
    append_unhexed(aggregate_key, text_of(db_text(rows, row, 8)));
    EventContent content = {
        .dlq_id = db_integer(rows, row, 0),
        .event_id = text_of(db_text(rows, row, 1)),
        .aggregate_id = text_of(db_text(rows, row, 2)),
        .payload = text_of(db_text(rows, row, 4)),
        .payload_omitted = db_bool(rows, row, 6),
        .aggregate_key = text_in(aggregate_key),
    };
    g_autofree guchar *bytes = NULL;
    if (db_bool(rows, row, 5) && content.payload.data) {
        bytes = g_base64_decode(content.payload.data, &content.payload.length);
        content.payload.data = (const char *)bytes;
    }
    g_autoptr(GString) key = g_string_new(NULL);
    Record record = {.topic = text_of(db_text(rows, row, 3))};
    record.key = mapping_key(lease->table->mapping, content.aggregate_id, key);

    json_t *object = json_loads(db_text(rows, row, 7), 0, NULL);
    g_autoptr(GArray) headers = g_array_new(FALSE, FALSE, sizeof(Header));
    read_headers(lease->settings, object, headers, &content);
    record.headers = (Header *)headers->data;
    record.header_count = headers->len;
    Event *event = event_create(&content, &record);
    json_decref(object);
    return event;
}

GPtrArray *letters_claim(Lease *lease, const GPtrArray *ids, const GPtrArray *obstacles, GError **error)
{
    g_autofree char *id_array = array_literal(ids);
    g_autofree char *obstacle_array = array_literal(obstacles);
    g_autoptr(PGresult) rows = db_query(
        lease->db, claim_sql, PARAMS(lease->settings->slot, lease->epoch.text, id_array, obstacle_array), error);
    if (!rows)
        return NULL;
    GPtrArray *events = g_ptr_array_sized_new((guint)PQntuples(rows));
    for (int row = 0; row < PQntuples(rows); row++)
        g_ptr_array_add(events, event_from_letter(lease, rows, row));
    return events;
}
