// `dlq`: shows and marks dead letters. The running shipper does the sending.
#include "cmd/commands.h"
#include "observe/log.h"
#include "source/rows.h"

#define SUMMARY                                                                                                        \
    "format('%-8s %-9s %s %s %s -> %s%s', id, state, left(concat_ws('/', aggregate_type, aggregate_id), 80),"          \
    " left(event_type, 80), left(event_id, 80), left(topic, 250), ': ' || (error -> -1 ->> 'text'))"
// Without the shipper's own columns.
#define AS_JSON                                                                                                        \
    "to_jsonb(d) - '{aggregate_key,identity,event_created_at,awaits_topic,original_event_id,time_from_headers}'::text[]"

// In these, $1 is the slot, $2 the named rows, or none for all, and $3 the last row that there was at the start.
#define NAMED_AGGREGATES "ARRAY(SELECT DISTINCT aggregate_key FROM public.outbox_dlq WHERE id = ANY ($2))"

// How many rows of the named rows' aggregates are free to go.
static const char awaited_sql[] =
    "SELECT CASE WHEN cardinality($2::bigint[]) = 0"
    "   THEN (SELECT count(*) FROM outbox.dlq_queue($1) WHERE id <= $3 AND waits_for IS NULL)"
    "   ELSE (SELECT count(*) FROM unnest(" NAMED_AGGREGATES ") named, outbox.dlq_free_rows($1, named)"
    "         WHERE id <= $3 AND state <> 'failed') END";

// The named rows, and the failed ones of their aggregates.
static const char outcome_sql[] =
    "SELECT " SUMMARY ", false FROM public.outbox_dlq WHERE id = ANY ($2::bigint[] || ARRAY("
    "   SELECT id FROM public.outbox_dlq WHERE slot = $1 AND state = 'failed' AND id <= $3"
    "     AND (cardinality($2) = 0 OR aggregate_key = ANY (" NAMED_AGGREGATES ")))) ORDER BY id";

// Prints the first column of each row as it comes, so that millions of rows take no memory.
static bool print_rows(Db *db, const char *sql, Params params, int64_t *count, GError **error)
{
    Step step = rows_request(db, sql, params, error) ? STEP_IDLE : STEP_FAILED;
    for (*count = 0; step == STEP_IDLE || step == STEP_ROW; *count += step == STEP_ROW) {
        g_autoptr(PGresult) row = NULL;
        step = rows_fetch(db, db->timeout, &row, error);
        g_auto(GStrv) lines = row ? g_strsplit(db_text(row, 0, 0), db_bool(row, 0, 1) ? "\n" : "\xFF", -1) : NULL;
        for (char **line = lines; line && *line; line++)
            say("%s", *line);
    }
    return step == STEP_END;
}

static bool list(Db *db, const Settings *settings, G_GNUC_UNUSED const char *ids, GError **error)
{
    int64_t count = 0;
    if (!print_rows(db,
                    "SELECT CASE WHEN $3 THEN (" AS_JSON " - 'payload')::text ELSE " SUMMARY " END, false"
                    " FROM public.outbox_dlq d WHERE slot = $1 AND (resolved_at IS NULL OR $2) ORDER BY id",
                    PARAMS(settings->slot, db_flag(settings->all), db_flag(settings->json)), &count, error))
        return false;
    if (count == 0 && !settings->json)
        say("No dead letters.");
    return true;
}

static bool show(Db *db, G_GNUC_UNUSED const Settings *settings, const char *ids, GError **error)
{
    int64_t count = 0;
    return print_rows(db, "SELECT jsonb_pretty(" AS_JSON "), true FROM public.outbox_dlq d WHERE id = ANY ($1)",
                      PARAMS(ids), &count, error);
}

static bool discard(Db *db, const Settings *settings, const char *ids, GError **error)
{
    int64_t count = 0;
    if (!print_rows(db, "SELECT 'released ' || " SUMMARY ", false FROM outbox.dlq_discard(VARIADIC $1::bigint[])",
                    PARAMS(ids), &count, error))
        return false;
    g_autofree char *named = g_strjoinv(", ", settings->arguments + 2);
    say("Discarded %s: the shipper now sends the %" G_GINT64_FORMAT " rows that were held behind.", named, count);
    return true;
}

// Returns once nothing more can be sent, or nothing has been for --timeout.
static bool await_outcome(Db *db, const Settings *settings, Params awaited, GError **error)
{
    int64_t fewest = INT64_MAX;
    for (Micros deadline = NEVER;;) {
        Micros started = g_get_monotonic_time();
        g_autoptr(PGresult) left = db_query(db, awaited_sql, awaited, error);
        if (!left)
            return false;
        int64_t count = db_integer(left, 0, 0);
        if (count == 0)
            return true;
        if (count < fewest) {
            fewest = count;
            deadline = started + settings->timeout;
        }
        if (started >= deadline)
            return FAIL(error, ERROR_FAILED,
                        "%" G_GINT64_FORMAT
                        " rows are still to be sent, and will be by a running shipper once Kafka and "
                        "their topic are usable; see outbox-shipper status",
                        count);
        log_progress("waiting for the shipper to send %" G_GINT64_FORMAT " rows", count);
        g_usleep((gulong)CLAMP(5 * (g_get_monotonic_time() - started), 50 * MILLISECOND, 5 * SECOND));
    }
}

static bool retry(Db *db, const Settings *settings, const char *ids, GError **error)
{
    g_autoptr(PGresult) marked =
        db_query(db,
                 "SELECT CASE WHEN $3 THEN outbox.dlq_retry_all($1) ELSE outbox.dlq_retry(VARIADIC $2::bigint[]) END,"
                 "       (SELECT coalesce(max(id), 0) FROM public.outbox_dlq)",
                 PARAMS(settings->slot, ids, db_flag(settings->all)), error);
    if (!marked)
        return false;
    Params awaited = PARAMS(settings->slot, ids, db_text(marked, 0, 1));
    int64_t failed = 0;
    bool named_failed = false;
    if (!await_outcome(db, settings, awaited, error) || !print_rows(db, outcome_sql, awaited, &failed, error) ||
        !db_ask(db, "SELECT EXISTS (SELECT FROM public.outbox_dlq WHERE id = ANY ($1) AND state <> 'delivered')",
                PARAMS(ids), &named_failed, error))
        return false;
    if (settings->all ? failed > 0 : named_failed)
        return FAIL(error, ERROR_FAILED, "not every row was delivered; see why with outbox-shipper dlq show ID");
    if (settings->all)
        say("Retried %s failed rows; they and those held behind them are delivered.", db_text(marked, 0, 0));
    return true;
}

static const struct {
    const char *name;
    bool (*run)(Db *db, const Settings *settings, const char *ids, GError **error);
    guint fewest_ids, most_ids;
} actions[] = {
    {"list", list, 0, 0}, {"show", show, 1, 1}, {"retry", retry, 1, G_MAXUINT}, {"discard", discard, 1, G_MAXUINT}};

static char *parse_ids(char **words, GError **error)
{
    g_autoptr(GPtrArray) ids = g_ptr_array_new();
    for (char **word = words; *word; word++) {
        if (!g_ascii_string_to_signed(*word, 10, 1, INT64_MAX, NULL, NULL))
            return FAIL_NULL(error, ERROR_SETTINGS,
                             "\"%s\" is not a dead letter's id; outbox-shipper dlq list shows them", *word);
        g_ptr_array_add(ids, *word);
    }
    return array_literal(ids);
}

static bool belong_to_slot(Db *db, const Settings *settings, const char *ids, GError **error)
{
    g_autoptr(PGresult) stray = db_query(
        db,
        "SELECT id, d.slot FROM unnest($2::bigint[]) id LEFT JOIN public.outbox_dlq d USING (id) WHERE d.slot IS DISTINCT FROM $1",
        PARAMS(settings->slot, ids), error);
    if (!stray || PQntuples(stray) == 0)
        return stray != NULL;
    if (db_text(stray, 0, 1))
        return FAIL(error, ERROR_FAILED, "dead letter %s is another slot's; add --slot %s", db_text(stray, 0, 0),
                    db_text(stray, 0, 1));
    return FAIL(error, ERROR_FAILED, "dead letter %s does not exist; outbox-shipper dlq list shows them",
                db_text(stray, 0, 0));
}

bool command_dlq(const Settings *settings, GError **error)
{
    char **words = settings->arguments + 1;
    for (size_t i = 0; words[0] && i < G_N_ELEMENTS(actions); i++) {
        guint count = g_strv_length(words + 1);
        bool takes_all = settings->all && actions[i].run == retry;
        if (!g_str_equal(words[0], actions[i].name) ||
            (takes_all ? count > 0 : count < actions[i].fewest_ids || count > actions[i].most_ids))
            continue;
        g_autofree char *ids = parse_ids(words + 1, error);
        g_autoptr(Db) db = ids ? command_connect(settings, COMMAND_TIMEOUT, error) : NULL;
        return db && belong_to_slot(db, settings, ids, error) && actions[i].run(db, settings, ids, error);
    }
    return FAIL(error, ERROR_SETTINGS, "usage: outbox-shipper dlq " DLQ_OPERANDS);
}
