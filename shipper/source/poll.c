// Polling, for servers without logical WAL. It cannot go on from the last row that it read, as that would skip late
// commits. So each round lists the origins of all unpublished rows, in order, and then fetches those that are not
// already under way, a batch at a time. A listing is small and serves many batches, so a backlog is rarely sorted.
//
// Each query is read to its end before a row is yielded, so that no transaction waits for Kafka. If a row has changed
// between the listing and its fetch, the rest of the listing is dropped, since it must not overtake that row.
#include "observe/log.h"
#include "record/judge.h"
#include "record/mark.h"
#include "record/order.h"
#include "source/marker.h"
#include "source/rows.h"

#define POLL_INTERVAL (40 * MILLISECOND)
#define VERDICT_INTERVAL (2 * SECOND)
// Printing one giant value can take the server many seconds. The relay does not wait meanwhile.
#define QUERY_TIMEOUT (2 * MINUTE)
#define BATCH_BYTES ((size_t)4 << 20)

enum {
    FIRST_BATCH = 16,
    LARGEST_BATCH = 4096,
    LISTING_SIZE = 65536,   // beyond the rows that are under way
    UNMARKED_LIMIT = 32768, // reading waits while more settled rows than this are unmarked
};

typedef enum {
    POLL_RESTING,
    POLL_VERIFYING, // that new rows are still unpublished
    POLL_LISTING,
    POLL_FETCHING,
    POLL_YIELDING,
} PollState;

typedef struct {
    Source base;
    Db *db;
    const Table *table;
    RowReader *reader;
    Underway *underway; // NULL when only watching
    Marker *marker;     // likewise
    char *last_seen;    // when watching, the highest value of the column that new rows are told by
    char *list_sql, *fetch_sql;

    PollState state;
    Micros asked_at, next_poll, next_verdict;
    PGresult *listing;
    guint listing_limit;
    GArray *wanted; // the listing's rows that are to be fetched, as guint
    guint fetched;  // how many of them have been
    bool is_stale;  // one of them has changed
    guint batch_size, batch_end;
    size_t batch_bytes;
    GQueue ready; // of PGresult: fetched, and not yet yielded
    PGresult *yielded;
} Poll;

// After the event's values come its origin, its time, and a NULL of each column, which shows the table's layout.
static char *fetch_sql(const Poll *poll, const char *origin)
{
    const Table *table = poll->table;
    const Column *created_at = table_column(table, ROLE_CREATED_AT);
    g_autofree char *time = created_at && created_at->type == TYPE_TIMESTAMPTZ
                                ? table_column_sql(table, ROLE_CREATED_AT)
                                : g_strdup("now()");
    return g_strdup_printf(
        "SELECT fetched.*, (NULL::%s).* FROM unnest($1::text[]) wanted (origin), LATERAL ("
        " SELECT %s, wanted.origin, date_part('epoch', least(%s, now())) FROM %s source"
        " WHERE ctid = split_part(wanted.origin, ' ', 1)::tid AND %s = wanted.origin OFFSET 0) fetched",
        table->name, poll->reader->select_list, time, table->name, origin);
}

static bool layout_is_unchanged(const Poll *poll, const PGresult *row)
{
    Layout layout = poll->table->layout;
    int first = poll->reader->column_count + 2;
    bool same = PQnfields(row) == first + (int)layout.count;
    for (int i = 0; same && i < (int)layout.count; i++)
        same = PQftype(row, first + i) == layout.columns[i].type &&
               g_str_equal(PQfname(row, first + i), layout.columns[i].name);
    return same;
}

static void enter(Poll *poll, PollState state, Micros now)
{
    poll->state = state;
    poll->asked_at = now;
}

static bool request_listing(Poll *poll, Micros now, GError **error)
{
    enter(poll, POLL_LISTING, now);
    poll->listing_limit = LISTING_SIZE + (poll->underway ? underway_begin_listing(poll->underway) : 0);
    Digits limit = integer_digits(poll->listing_limit);
    return db_send(poll->db, poll->list_sql, poll->underway ? PARAMS(limit.text) : PARAMS(limit.text, poll->last_seen),
                   error);
}

// A row may have come to wait for its mark.
static void wake_marker(Poll *poll)
{
    if (poll->base.attend_at == NEVER)
        poll->base.attend_at = 0;
}

static bool read_listing(Poll *poll, Micros now, GError **error)
{
    PQclear(poll->listing);
    poll->listing = db_finish(poll->db, error);
    if (!poll->listing)
        return false;
    guint count = (guint)PQntuples(poll->listing);
    bool complete = count < poll->listing_limit;
    g_array_unref(poll->wanted);
    if (poll->underway) {
        g_autofree const char **origins = g_new(const char *, count);
        for (guint i = 0; i < count; i++)
            origins[i] = db_text(poll->listing, (int)i, 0);
        poll->wanted = underway_sift(poll->underway, origins, count, complete);
        wake_marker(poll);
    } else {
        poll->wanted = g_array_new(FALSE, FALSE, sizeof(guint));
        for (guint i = 0; i < count; i++)
            g_array_append_val(poll->wanted, i);
    }
    poll->fetched = 0;
    poll->is_stale = false;
    // A slow query, as without an index, must not keep the server busy all the time.
    bool has_backlog = poll->wanted->len >= LARGEST_BATCH;
    poll->next_poll = has_backlog ? now : now + CLAMP(2 * (now - poll->asked_at), POLL_INTERVAL, 2 * SECOND);
    poll->state = POLL_RESTING;
    return true;
}

static const char *wanted_value(const Poll *poll, guint index, int column)
{
    return db_text(poll->listing, (int)g_array_index(poll->wanted, guint, index), column);
}

static bool request_batch(Poll *poll, Micros now, GError **error)
{
    poll->batch_end = MIN(poll->fetched + poll->batch_size, poll->wanted->len);
    poll->batch_bytes = 0;
    g_autoptr(GPtrArray) origins = g_ptr_array_new();
    for (guint i = poll->fetched; i < poll->batch_end; i++)
        g_ptr_array_add(origins, (char *)wanted_value(poll, i, 0));
    g_autofree char *array = array_literal(origins);
    enter(poll, POLL_FETCHING, now);
    return rows_request(poll->db, poll->fetch_sql, PARAMS(array), error);
}

// Rows past the byte limit are dropped, to be fetched again; the size of a batch adapts so that this is rare.
static void keep_row(Poll *poll, PGresult *row)
{
    const char *origin = db_text(row, 0, poll->reader->column_count);
    bool has_room = poll->batch_bytes < BATCH_BYTES && !poll->is_stale;
    if (has_room && !g_str_equal(origin, wanted_value(poll, poll->fetched, 0)))
        poll->is_stale = true;
    if (!has_room || poll->is_stale) {
        PQclear(row);
        return;
    }
    for (int column = 0; column < PQnfields(row); column++)
        poll->batch_bytes += (size_t)PQgetlength(row, 0, column);
    if (!poll->underway) {
        g_free(poll->last_seen);
        poll->last_seen = g_strdup(wanted_value(poll, poll->fetched, 1));
    }
    poll->fetched++;
    g_queue_push_tail(&poll->ready, row);
}

static bool read_batch(Poll *poll, GError **error)
{
    for (;;) {
        g_autoptr(PGresult) row = NULL;
        Step step = rows_fetch(poll->db, 0, &row, error);
        if (step == STEP_END)
            break;
        if (step != STEP_ROW)
            return step == STEP_IDLE;
        if (!poll->ready.head && !layout_is_unchanged(poll, row))
            return table_report_change(poll->table, error);
        keep_row(poll, g_steal_pointer(&row));
    }
    if (poll->batch_bytes >= BATCH_BYTES)
        poll->batch_size = poll->ready.length;
    else if (poll->fetched < poll->batch_end)
        poll->is_stale = true;
    else if (poll->ready.length == poll->batch_size)
        poll->batch_size = MIN(poll->batch_size * 2, LARGEST_BATCH);
    poll->state = POLL_YIELDING;
    return true;
}

static bool may_fetch(const Poll *poll)
{
    if (poll->fetched == poll->wanted->len || poll->is_stale)
        return false;
    return !poll->underway || (!poll->base.problem && underway_unmarked(poll->underway) < UNMARKED_LIMIT);
}

static bool ask(Poll *poll, Micros now, GError **error)
{
    if (poll->underway && now >= poll->next_verdict) {
        poll->next_verdict = now + VERDICT_INTERVAL;
        enter(poll, POLL_VERIFYING, now);
        return mark_request_verdict(poll->db, poll->table, error);
    }
    if (may_fetch(poll))
        return request_batch(poll, now, error);
    // While marks are behind, a listing is needed only now and then, to follow rows that have moved.
    bool is_held_up = poll->fetched < poll->wanted->len && !poll->is_stale;
    if (now >= poll->next_poll + (is_held_up ? SECOND : 0))
        return request_listing(poll, now, error);
    return true;
}

// Takes the answer to the query that is under way, if it has come.
static bool listen_to_server(Poll *poll, Micros now, GError **error)
{
    if (poll->state == POLL_RESTING || poll->state == POLL_YIELDING)
        return true;
    if (now - poll->asked_at > QUERY_TIMEOUT && !db_wait(poll->db, 0))
        return FAIL(error, ERROR_FAILED, "PostgreSQL has not answered a poll for two minutes");
    if (poll->state == POLL_FETCHING)
        return read_batch(poll, error);
    if (!db_wait(poll->db, 0))
        return true;
    if (poll->state == POLL_LISTING)
        return read_listing(poll, now, error);
    poll->state = POLL_RESTING;
    return mark_read_verdict(poll->db, error);
}

static Row yield_row(Poll *poll)
{
    const PGresult *row = poll->yielded = g_queue_pop_head(&poll->ready);
    int origin = poll->reader->column_count;
    const char *cursor = poll->underway ? underway_add(poll->underway, db_text(row, 0, origin))->cursor : NULL;
    double seconds = g_ascii_strtod(db_text(row, 0, origin + 1), NULL);
    return row_reader_read(poll->reader, row, (Micros)(MAX(seconds, 1) * SECOND), text_of(cursor));
}

static Step next(Source *base, Item *item, GError **error)
{
    Poll *poll = (Poll *)base;
    Micros now = g_get_monotonic_time();
    g_clear_pointer(&poll->yielded, PQclear);
    if (!listen_to_server(poll, now, error))
        return STEP_FAILED;
    base->in_transaction = poll->state == POLL_YIELDING && poll->ready.head;
    if (base->in_transaction) {
        item->row = yield_row(poll);
        return STEP_ROW;
    }
    if (poll->state == POLL_YIELDING)
        poll->state = POLL_RESTING;
    if (poll->state == POLL_RESTING && !ask(poll, now, error))
        return STEP_FAILED;
    if (poll->state == POLL_RESTING) {
        base->fd = -1;
        base->read_at = poll->next_poll > now ? MIN(poll->next_poll, now + POLL_INTERVAL) : now + POLL_INTERVAL;
    } else {
        // The descriptor does not signal when more of a large query can be sent.
        base->fd = PQsocket(poll->db->conn);
        base->read_at = now + (PQflush(poll->db->conn) ? MILLISECOND : POLL_INTERVAL);
    }
    return STEP_IDLE;
}

static bool attend(Source *base, Micros now, GError **error)
{
    Poll *poll = (Poll *)base;
    if (now >= base->attend_at && !marker_attend(poll->marker, now, &base->attend_at, error))
        return false;
    const char *problem = marker_problem(poll->marker);
    if (problem && !base->problem)
        log_line(LOG_ERROR, "%s", problem);
    else if (!problem && base->problem)
        log_line(LOG_INFO, "rows of %s are being marked as published again", poll->table->name);
    base->problem = problem;
    return true;
}

static bool finish(Source *base, GError **error)
{
    Poll *poll = (Poll *)base;
    if (!marker_finish(poll->marker, error))
        return false;
    if (underway_unmarked(poll->underway) == 0)
        return true;
    // The rest may have been updated. One more listing finds them.
    PQclear(db_finish(poll->db, NULL));
    Micros now = g_get_monotonic_time();
    return request_listing(poll, now, error) && read_listing(poll, now, error) && marker_finish(poll->marker, error);
}

static void settled(Source *base, Text cursor)
{
    underway_settle(((Poll *)base)->underway, cursor.data);
    wake_marker((Poll *)base);
}

static void close_poll(Source *base)
{
    Poll *poll = (Poll *)base;
    g_clear_pointer(&poll->marker, marker_close);
    g_clear_pointer(&poll->underway, underway_free);
    g_queue_clear_full(&poll->ready, (GDestroyNotify)PQclear);
    PQclear(poll->yielded);
    PQclear(poll->listing);
    g_array_unref(poll->wanted);
    row_reader_free(poll->reader);
    db_close(poll->db);
    g_free(poll->list_sql);
    g_free(poll->fetch_sql);
    g_free(poll->last_seen);
    g_free(poll);
}

static Poll *poll_new(const Db *beside, const Settings *settings, const Table *table, const char *origin,
                      GError **error)
{
    g_autoptr(Db) db = db_connect_beside(settings, beside, false, 5 * SECOND, error);
    // Statistics lag behind a backlog, and would have each listing sort or scan the whole table.
    if (!db || !db_run(db,
                       "SET enable_sort = off; SET enable_seqscan = off; SET enable_bitmapscan = off;"
                       "SET enable_memoize = off; SET work_mem = '64MB'; SET statement_timeout = 0",
                       NO_PARAMS, error))
        return NULL;
    Poll *poll = g_new(Poll, 1);
    *poll = (Poll){
        .base = {next, .close = close_poll, .fd = -1, .attend_at = NEVER},
        .table = table,
        .reader = row_reader_new(db, settings, table),
        .wanted = g_array_new(FALSE, FALSE, sizeof(guint)),
        .batch_size = FIRST_BATCH,
    };
    poll->db = g_steal_pointer(&db);
    poll->fetch_sql = fetch_sql(poll, origin);
    return poll;
}

// Without an index of the unpublished rows in this order, a leading key that is always false keeps the planner from
// walking an index of all rows.
static char *list_sql(const Table *table, const char *origin)
{
    g_auto(Order) order = order_of(table);
    g_autofree char *order_by = order_by_sql(&order);
    g_autofree char *unpublished = mark_unpublished_sql(table);
    bool indexed = order.column && judge_has_poll_index(table, order.column);
    return g_strdup_printf("SELECT %s AS \"outbox origin\" FROM %s WHERE %s ORDER BY %s%s LIMIT $1", origin,
                           table->name, unpublished, indexed ? "" : "ctid IS NULL, ", order_by);
}

Source *poll_open(const Db *beside, const Settings *settings, const Table *table, int64_t epoch, GError **error)
{
    g_autofree char *origin = origin_sql(table);
    Poll *poll = poll_new(beside, settings, table, origin, error);
    if (!poll)
        return NULL;
    g_autoptr(Source) source = &poll->base;
    source->attend = attend;
    source->finish = finish;
    source->settled = settled;
    poll->list_sql = list_sql(table, origin);
    poll->underway = underway_new();
    poll->marker = marker_open(beside, settings, table, epoch, poll->underway, error);
    return poll->marker ? g_steal_pointer(&source) : NULL;
}

Source *poll_watch(const Db *beside, const Settings *settings, const Table *table, GError **error)
{
    const Column *rising = order_rough_column(table);
    if (!rising)
        return FAIL_NULL(error, ERROR_SETTINGS, "%s has no created_at or integer id to tell new rows by", table->name);
    g_autofree char *origin = origin_sql(table);
    Poll *poll = poll_new(beside, settings, table, origin, error);
    if (!poll)
        return NULL;
    g_autoptr(Source) source = &poll->base;
    g_autofree char *column = quote_identifier(rising->name);
    g_autofree char *latest_sql = g_strdup_printf("SELECT max(%s) FROM %s", column, table->name);
    g_autoptr(PGresult) latest = db_query(poll->db, latest_sql, NO_PARAMS, error);
    if (!latest)
        return NULL;
    poll->last_seen = g_strdup(db_text(latest, 0, 0));
    poll->batch_size = LARGEST_BATCH;
    poll->list_sql = g_strdup_printf("SELECT %s, %s FROM %s WHERE (%s > $2 OR $2 IS NULL) AND %s IS NOT NULL"
                                     " ORDER BY 2, cmin::text::bigint, ctid LIMIT $1",
                                     origin, column, table->name, column, column);
    return g_steal_pointer(&source);
}
