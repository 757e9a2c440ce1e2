#include "dlq/store.h"

#include "dlq/row.h"

// The planner's statistics lag behind a table that fills in seconds, so it is told to go through the indexes. A row
// that an operator has locked is given up soon. A frozen shipper must not keep the lock that its epoch check takes.
const char dlq_session_settings[] =
    "SET outbox.is_leader = on; SET lock_timeout = '1s'; SET tcp_user_timeout = '10s'; SET enable_seqscan = off;"
    "SET enable_bitmapscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off";

static void clear_row(void *data)
{
    DlqRow *row = data;
    g_free(row->topic);
    g_free(row->aggregate_key);
}

GArray *dlq_rows_new(void)
{
    GArray *rows = g_array_new(FALSE, FALSE, sizeof(DlqRow));
    g_array_set_clear_func(rows, clear_row);
    return rows;
}

// The statement's columns are named like the members of DlqRow, and may be any of them.
static GArray *query_rows(Dlq dlq, const char *sql, Params params, GError **error)
{
    g_autoptr(PGresult) result = db_query(dlq.db, sql, params, error);
    if (!result)
        return NULL;
    int index = PQfnumber(result, "index");
    int id = PQfnumber(result, "id");
    int failed = PQfnumber(result, "failed");
    int size = PQfnumber(result, "size");
    int topic = PQfnumber(result, "topic");
    int aggregate_key = PQfnumber(result, "aggregate_key");
    GArray *rows = dlq_rows_new();
    for (int i = 0; i < PQntuples(result); i++) {
        DlqRow row = {
            .index = index < 0 ? 0 : (guint)db_integer(result, i, index),
            .id = id < 0 ? 0 : db_integer(result, i, id),
            .failed = failed >= 0 && db_bool(result, i, failed),
            .size = size < 0 ? 0 : (size_t)db_integer(result, i, size),
            .topic = topic < 0 ? NULL : g_strdup(db_text(result, i, topic)),
            .aggregate_key =
                aggregate_key < 0 ? NULL : g_string_free(bytea_parse(db_text(result, i, aggregate_key)), FALSE),
        };
        g_array_append_val(rows, row);
    }
    return rows;
}

static char *id_array(const GArray *ids)
{
    GString *literal = g_string_new("{");
    for (guint i = 0; i < ids->len; i++)
        g_string_append(g_string_append(literal, i ? "," : ""), integer_digits(g_array_index(ids, int64_t, i)).text);
    return g_string_free(g_string_append_c(literal, '}'), FALSE);
}

// Two array parameters, which the caller frees.
static void range_arrays(const GArray *ranges, bool as_bytea, char **names, char **after_ids)
{
    g_autoptr(GPtrArray) texts = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GArray) ids = g_array_new(FALSE, FALSE, sizeof(int64_t));
    for (guint i = 0; i < ranges->len; i++) {
        const DlqRange *range = &g_array_index(ranges, DlqRange, i);
        g_ptr_array_add(texts, as_bytea ? bytea_print(text_of(range->name)) : g_strdup(range->name));
        g_array_append_val(ids, range->after_id);
    }
    *names = array_literal(texts);
    *after_ids = id_array(ids);
}

#define SLOT (dlq.lease->settings->slot)
#define EPOCH (dlq.lease->epoch.text)

bool dlq_write(Dlq dlq, const GPtrArray *events, GError **error)
{
    static const char sql[] =
        "SELECT outbox.dlq_write($18, $19, $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17)";
    GString *arrays[DLQ_FATE_ARRAYS];
    dlq_pack_fates(events, arrays);
    const char *values[] = {[DLQ_FATE_ARRAYS] = SLOT, EPOCH};
    int lengths[G_N_ELEMENTS(values)] = {0};
    int is_binary[G_N_ELEMENTS(values)] = {0};
    for (int i = 0; i < DLQ_FATE_ARRAYS; i++) {
        values[i] = arrays[i]->str;
        lengths[i] = (int)arrays[i]->len;
        is_binary[i] = true;
    }
    bool sent = PQsendQueryParams(dlq.db->conn, sql, G_N_ELEMENTS(values), NULL, values, lengths, is_binary, 0);
    for (int i = 0; i < DLQ_FATE_ARRAYS; i++)
        g_string_free(arrays[i], TRUE);
    if (!sent)
        return db_fail(dlq.db, NULL, error);
    g_autoptr(PGresult) result = db_finish(dlq.db, error);
    return result != NULL;
}

// The same event, as an operator may have corrected it.
static Event *repeat_of(const Event *replayed, const Event *row)
{
    EventContent content = replayed->content;
    content.event_id = row->content.event_id;
    content.aggregate_id = row->content.aggregate_id;
    content.payload = row->content.payload;
    content.payload_is_binary = row->content.payload_is_binary;
    content.payload_omitted = false;
    content.defect = NULL;
    return event_create(&content, &row->record);
}

bool dlq_screen(Dlq dlq, GPtrArray *events, Screened *outcomes, GError **error)
{
    static const char sql[] =
        "SELECT ordinality - 1 AS index, found.state = 'delivered' AS delivered, sent.*"
        " FROM unnest($2::text[]) WITH ORDINALITY wanted (identity, ordinality)"
        " JOIN public.outbox_dlq found ON found.slot = $1 AND found.identity = decode(wanted.identity, 'hex')"
        " LEFT JOIN LATERAL (SELECT " DLQ_EVENT_COLUMNS " FROM (SELECT found.*) whole"
        "                    WHERE state IN ('delivered', 'retrying')) sent ON true";
    g_autoptr(GPtrArray) identities = g_ptr_array_new_with_free_func(g_free);
    for (guint i = 0; i < events->len; i++)
        g_ptr_array_add(identities, event_identity(events->pdata[i]));
    g_autofree char *array = array_literal(identities);
    g_autoptr(PGresult) rows = db_query(dlq.db, sql, PARAMS(SLOT, array), error);
    for (int row = 0; rows && row < PQntuples(rows); row++) {
        int64_t index = db_integer(rows, row, db_column(rows, "index"));
        Event *sent = db_text(rows, row, db_column(rows, "id")) ? dlq_read_event(rows, row, dlq.lease) : NULL;
        if (sent && !sent->content.defect) {
            Event *replayed = events->pdata[index];
            events->pdata[index] = repeat_of(replayed, sent);
            event_destroy(replayed);
            outcomes[index] = db_bool(rows, row, db_column(rows, "delivered")) ? SCREENED_REPEAT : SCREENED_SPARE;
        } else {
            outcomes[index] = SCREENED_LEFT_OUT;
        }
        g_clear_pointer(&sent, event_destroy);
    }
    return rows != NULL;
}

GArray *dlq_held_aggregates(Dlq dlq, const char *after_key, guint limit, GError **error)
{
    g_autofree char *after = bytea_print(text_of(after_key));
    return query_rows(dlq, "SELECT * FROM outbox.dlq_held_aggregates($1, $2, $3)",
                      PARAMS(SLOT, after, integer_digits(limit).text), error);
}

GArray *dlq_awaited_topics(Dlq dlq, GError **error)
{
    return query_rows(dlq, "SELECT * FROM outbox.dlq_awaited_topics($1) topic", PARAMS(SLOT), error);
}

GArray *dlq_peek(Dlq dlq, const GArray *aggregates, guint per_aggregate, const GPtrArray *blocked_topics,
                 GError **error)
{
    g_autofree char *keys = NULL;
    g_autofree char *after_ids = NULL;
    range_arrays(aggregates, true, &keys, &after_ids);
    g_autofree char *blocked = array_literal(blocked_topics);
    return query_rows(dlq, "SELECT * FROM outbox.dlq_peek($1, $2, $3, $4, $5)",
                      PARAMS(SLOT, keys, after_ids, integer_digits(per_aggregate).text, blocked), error);
}

GArray *dlq_release(Dlq dlq, const GArray *topics, guint per_topic, GError **error)
{
    g_autofree char *names = NULL;
    g_autofree char *after_ids = NULL;
    range_arrays(topics, false, &names, &after_ids);
    return query_rows(dlq, "SELECT * FROM outbox.dlq_release($1, $2, $3, $4, $5)",
                      PARAMS(SLOT, EPOCH, names, after_ids, integer_digits(per_topic).text), error);
}

static GPtrArray *query_events(Dlq dlq, const char *sql, Params params, GError **error)
{
    g_autoptr(PGresult) rows = db_query(dlq.db, sql, params, error);
    if (!rows)
        return NULL;
    GPtrArray *events = g_ptr_array_sized_new((guint)PQntuples(rows));
    for (int row = 0; row < PQntuples(rows); row++)
        g_ptr_array_add(events, dlq_read_event(rows, row, dlq.lease));
    return events;
}

GPtrArray *dlq_claim(Dlq dlq, DlqClaim claim, GError **error)
{
    g_autofree char *send = id_array(claim.send);
    g_autofree char *postpone = id_array(claim.postpone);
    g_autofree char *failed = id_array(claim.failed);
    return query_events(dlq, "SELECT " DLQ_EVENT_COLUMNS " FROM outbox.dlq_claim($1, $2, $3, $4, $5)",
                        PARAMS(SLOT, EPOCH, send, postpone, failed), error);
}

GPtrArray *dlq_claim_probes(Dlq dlq, const GPtrArray *topics, GError **error)
{
    g_autofree char *names = array_literal(topics);
    return query_events(dlq, "SELECT " DLQ_EVENT_COLUMNS " FROM outbox.dlq_claim_probes($1, $2, $3)",
                        PARAMS(SLOT, EPOCH, names), error);
}
