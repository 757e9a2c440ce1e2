// Polling, for servers without logical WAL. Each query asks for all unpublished rows that are not already under way,
// since a cursor would skip late commits. It is read to its end at once, so no transaction waits for Kafka.
#include "source/rows.h"

#define POLL_INTERVAL (40 * MILLISECOND)
// Printing one giant value can take the server many seconds. The relay does not wait meanwhile.
#define QUERY_TIMEOUT (2 * MINUTE)
#define BATCH_BYTES ((size_t)4 << 20)

enum {
    FIRST_BATCH = 16,
    LARGEST_BATCH = 4096,
};

typedef struct {
    Source base;
    Db *db;
    const char *slot;
    int64_t epoch; // 0 when only watching
    RowReader *reader;
    char *select_sql;
    char *mark_sql;
    GQueue ready; // of PGresult: read, and not yet yielded
    PGresult *yielded;
    GHashTable *underway; // the origins of rows that are read and not yet marked
    GPtrArray *settled;   // those of them to mark
    char *cursor;         // when watching
    guint batch;
    size_t batch_bytes;
    Micros asked_at; // nonzero while a query is under way
    Micros next_poll, next_mark;
} Poll;

// An id need not be unique, and a row's place can be taken by another; together they name one row.
static char *origin_sql(const Table *table)
{
    g_autofree char *id = table_column_sql(table, ROLE_EVENT_ID);
    return g_strdup_printf("concat_ws(' ', ctid, tableoid, hash_record_extended(ROW(%s), 0))", id);
}

// After the event's values come its origin, its time, and a NULL of each column, which shows the table's layout.
static char *select_sql(const Poll *poll, const char *origin, const char *condition)
{
    const Table *table = poll->reader->table;
    const Column *created_at = table_column(table, ROLE_CREATED_AT);
    g_autofree char *time = created_at && created_at->type == TYPE_TIMESTAMPTZ
                                ? table_column_sql(table, ROLE_CREATED_AT)
                                : g_strdup("now()");
    g_autofree char *order = table_order_sql(table);
    return g_strdup_printf("SELECT *, (NULL::%s).* FROM (SELECT %s, %s AS \"outbox origin\","
                           " date_part('epoch', least(%s, now())) FROM %s WHERE %s ORDER BY %s LIMIT $2) batch",
                           table->name, poll->reader->select_list, origin, time, table->name, condition, order);
}

static bool layout_is_unchanged(const Poll *poll, const PGresult *row)
{
    Layout layout = poll->reader->table->layout;
    int first = poll->reader->column_count + 2;
    bool same = PQnfields(row) == first + (int)layout.count;
    for (int i = 0; same && i < (int)layout.count; i++)
        same = PQftype(row, first + i) == layout.columns[i].type &&
               g_str_equal(PQfname(row, first + i), layout.columns[i].name);
    return same;
}

static bool mark_published(Poll *poll, GError **error)
{
    if (poll->settled->len == 0)
        return true;
    g_autofree char *origins = array_literal(poll->settled);
    if (!db_run(poll->db, poll->mark_sql, PARAMS(poll->slot, integer_digits(poll->epoch).text, origins), error))
        return false;
    for (guint i = 0; i < poll->settled->len; i++)
        g_hash_table_remove(poll->underway, poll->settled->pdata[i]);
    g_ptr_array_set_size(poll->settled, 0);
    return true;
}

static void keep_row(Poll *poll, PGresult *row)
{
    const char *origin = db_text(row, 0, poll->reader->column_count);
    g_queue_push_tail(&poll->ready, row);
    for (int column = 0; column < PQnfields(row); column++)
        poll->batch_bytes += (size_t)PQgetlength(row, 0, column);
    if (poll->epoch) {
        g_hash_table_add(poll->underway, g_strdup(origin));
    } else {
        g_free(poll->cursor);
        poll->cursor = g_strdup(origin);
    }
}

static bool request_batch(Poll *poll, GError **error)
{
    g_autoptr(GPtrArray) origins = g_ptr_array_new();
    GHashTableIter iterator;
    void *origin = NULL;
    g_hash_table_iter_init(&iterator, poll->underway);
    while (g_hash_table_iter_next(&iterator, &origin, NULL))
        g_ptr_array_add(origins, origin);
    g_autofree char *underway = array_literal(origins);
    poll->batch_bytes = 0;
    poll->asked_at = g_get_monotonic_time();
    return rows_request(poll->db, poll->select_sql,
                        PARAMS(poll->epoch ? underway : poll->cursor, integer_digits(poll->batch).text), error);
}

static void plan_next_poll(Poll *poll, Micros now)
{
    bool too_large = poll->batch_bytes >= BATCH_BYTES;
    bool more = too_large || poll->ready.length == poll->batch;
    if (more)
        poll->batch = too_large ? poll->ready.length : MIN(poll->batch * 2, LARGEST_BATCH);
    // A slow query, as without an index, must not keep the server busy all the time.
    poll->next_poll = more ? now : now + CLAMP(2 * (now - poll->asked_at), POLL_INTERVAL, 2 * SECOND);
    poll->asked_at = 0;
}

// Takes the rows that have arrived. Those past the byte limit are dropped, to be read again; the size of a batch
// adapts so that this is rare.
static bool read_batch(Poll *poll, GError **error)
{
    Step step = STEP_ROW;
    while (step == STEP_ROW) {
        g_autoptr(PGresult) row = NULL;
        step = rows_fetch(poll->db, 0, &row, error);
        if (row && poll->ready.length == 0 && !layout_is_unchanged(poll, row))
            return FAIL(error, ERROR_FAILED, "the columns of %s have changed; looking at it again",
                        poll->reader->table->name);
        if (row && poll->batch_bytes < BATCH_BYTES)
            keep_row(poll, g_steal_pointer(&row));
    }
    Micros now = g_get_monotonic_time();
    if (step == STEP_END)
        plan_next_poll(poll, now);
    else if (step == STEP_IDLE && now - poll->asked_at > QUERY_TIMEOUT)
        return FAIL(error, ERROR_FAILED, "PostgreSQL has not answered a poll for two minutes");
    return step != STEP_FAILED;
}

static Step next(Source *base, Item *item, GError **error)
{
    Poll *poll = (Poll *)base;
    // In a backlog each batch gets its turn with the producer before the next is read.
    bool may_ask = !poll->asked_at && !poll->ready.head && !base->in_transaction;
    if (may_ask && g_get_monotonic_time() >= poll->next_poll &&
        (!mark_published(poll, error) || !request_batch(poll, error)))
        return STEP_FAILED;
    if (poll->asked_at && !read_batch(poll, error))
        return STEP_FAILED;
    // Nothing is yielded before the query has ended, as back-pressure would then keep its transaction open.
    PQclear(poll->yielded);
    PGresult *row = poll->yielded = poll->asked_at ? NULL : g_queue_pop_head(&poll->ready);
    if (row) {
        double seconds = g_ascii_strtod(db_text(row, 0, poll->reader->column_count + 1), NULL);
        item->row = row_reader_read(poll->reader, row, (Micros)(MAX(seconds, 1) * SECOND),
                                    text_of(db_text(row, 0, poll->reader->column_count)));
    }
    base->in_transaction = row != NULL;
    base->fd = poll->asked_at ? PQsocket(poll->db->conn) : -1;
    base->read_at = poll->asked_at ? g_get_monotonic_time() + POLL_INTERVAL : poll->next_poll;
    return row ? STEP_ROW : STEP_IDLE;
}

// Marking normally goes with the next query. This is for when reading has stopped.
static bool attend(Source *base, Micros now, GError **error)
{
    Poll *poll = (Poll *)base;
    if (poll->asked_at || now < MAX(poll->next_poll + 5 * POLL_INTERVAL, poll->next_mark))
        return true;
    poll->next_mark = now + 5 * POLL_INTERVAL;
    return mark_published(poll, error);
}

static bool finish(Source *base, GError **error)
{
    Poll *poll = (Poll *)base;
    if (poll->asked_at)
        PQclear(db_finish(poll->db, NULL));
    poll->asked_at = 0;
    return mark_published(poll, error);
}

static void settled(Source *base, Text cursor)
{
    g_ptr_array_add(((Poll *)base)->settled, g_strdup(cursor.data));
}

static void close_poll(Source *base)
{
    Poll *poll = (Poll *)base;
    g_queue_clear_full(&poll->ready, (GDestroyNotify)PQclear);
    PQclear(poll->yielded);
    g_hash_table_unref(poll->underway);
    g_ptr_array_unref(poll->settled);
    row_reader_free(poll->reader);
    db_close(poll->db);
    g_free(poll->select_sql);
    g_free(poll->mark_sql);
    g_free(poll->cursor);
    g_free(poll);
}

static Poll *poll_new(const Db *beside, const Settings *settings, const Table *table, GError **error)
{
    Db *db = db_connect_beside(settings, beside, false, 5 * SECOND, error);
    if (!db)
        return NULL;
    Poll poll = {
        .base = {next, .close = close_poll, .fd = -1, .attend_at = NEVER},
        .db = db,
        .reader = row_reader_new(db, settings, table),
        .underway = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL),
        .settled = g_ptr_array_new_with_free_func(g_free),
        .batch = FIRST_BATCH,
    };
    return g_memdup2(&poll, sizeof poll);
}

Source *poll_open(const Db *beside, const Settings *settings, const Table *table, int64_t epoch, GError **error)
{
    Poll *poll = poll_new(beside, settings, table, error);
    if (!poll)
        return NULL;
    g_autofree char *origin = origin_sql(table);
    g_autofree char *published_at = table_column_sql(table, ROLE_PUBLISHED_AT);
    g_autofree char *condition = g_strdup_printf("%s IS NULL AND %s <> ALL ($1::text[])", published_at, origin);
    poll->slot = settings->slot;
    poll->epoch = epoch;
    poll->base.attend = attend;
    poll->base.finish = finish;
    poll->base.settled = settled;
    poll->select_sql = select_sql(poll, origin, condition);
    poll->mark_sql = g_strdup_printf(
        "UPDATE %s SET %s = now() WHERE ctid = ANY (ARRAY(SELECT split_part(unnest($3::text[]), ' ', 1)::tid))"
        " AND %s = ANY ($3) AND (SELECT outbox.fence($1, $2))",
        table->name, published_at, origin);
    // Statistics lag behind a backlog, and would have each batch sort or scan all of it.
    g_autoptr(Source) source = &poll->base;
    return db_run(poll->db,
                  "SET enable_sort = off; SET enable_seqscan = off; SET enable_bitmapscan = off;"
                  "SET statement_timeout = 0",
                  NO_PARAMS, error)
               ? g_steal_pointer(&source)
               : NULL;
}

Source *poll_watch(const Db *beside, const Settings *settings, const Table *table, GError **error)
{
    g_autofree char *column = table_order_column_sql(table);
    if (!column)
        return FAIL_NULL(error, ERROR_SETTINGS, "%s has no created_at or integer id to tell new rows by", table->name);
    Poll *poll = poll_new(beside, settings, table, error);
    if (!poll)
        return NULL;
    g_autoptr(Source) source = &poll->base;
    g_autofree char *latest_sql = g_strdup_printf("SELECT max(%s) FROM %s", column, table->name);
    g_autoptr(PGresult) latest = db_query(poll->db, latest_sql, NO_PARAMS, error);
    if (!latest)
        return NULL;
    g_autofree char *condition = g_strdup_printf("(%s > $1 OR $1 IS NULL) AND %s IS NOT NULL", column, column);
    poll->cursor = g_strdup(db_text(latest, 0, 0));
    poll->select_sql = select_sql(poll, column, condition);
    poll->batch = LARGEST_BATCH;
    return g_steal_pointer(&source);
}
