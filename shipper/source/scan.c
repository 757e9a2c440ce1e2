// Reads the table once, in order, for a recovery. A new slot's snapshot splits history exactly: what it sees is read
// here, and everything else is in the slot. Rows are chosen by their xmin alone, as neither a time nor an id follows
// commit order.
//
// One exception: a transaction below the watermark can have written after one above it. Repeating only the earlier row
// would leave its key on a stale event. So a settled row is read too if it follows a chosen row of its aggregate.
//
// Sorting the rows themselves would write the whole backlog to the server's disk. So only their keys are sorted, or
// read from an index, and each row is then fetched by its place. Where temp_file_limit would not allow even that sort,
// the keys are taken a page at a time, each page starting after the last key of the one before.
#include "observe/log.h"
#include "record/order.h"
#include "source/rows.h"

#define UNSETTLED "outbox.may_be_unsettled(xmin, $1)"
#define PLACE "concat(tableoid, ctid)"

// The snapshot holds back vacuum in the whole database, so it does not wait out an outage.
#define LONGEST_PAUSE MINUTE

// A sort of this many keys fits in SORT_MEMORY. On disk, a key takes less than KEY_BYTES.
#define SORT_MEMORY "64MB"
enum {
    KEYS_IN_MEMORY = 150000,
    KEY_BYTES = 300,
};

typedef enum {
    STAGE_COUNTING,
    STAGE_FINDING_FOLLOWERS,
    STAGE_READING,
} Stage;

typedef struct {
    Source base;
    Db *db;
    const Table *table;
    RowReader *reader;
    PGresult *yielded;
    int64_t *remaining;
    char *watermark; // NULL if every row is to be sent
    char *rows_sql;  // the table, as a FROM item
    Order order;
    Stage stage;
    char *followers;   // an array of the places of the settled rows that are read too
    char *start;       // a literal that the first key is not below; NULL if there is none
    int64_t page_size; // 0 if one query reads it all
    int64_t page_rows; // how many of this page have been yielded
    Micros moved_at;   // 0 if it has been read, or an event has settled, since the last look at the clock
} Scan;

// A partition on its way out is hidden from queries on its parent, yet may have taken a late row.
static const char leaving_sql[] =
    "SELECT member::text FROM outbox.members($1) WHERE detaching UNION"
    " SELECT partition::text FROM outbox.retiring r JOIN pg_class c ON c.oid = r.partition"
    " WHERE outbox_table = $1 AND NOT c.relispartition";

// A table that was rewritten after the snapshot looks empty to it.
static const char rewritten_sql[] =
    "SELECT EXISTS (SELECT FROM outbox.members($1) m JOIN pg_class c ON c.oid = m.member"
    "               WHERE c.relkind = 'r' AND c.relfilenode IS DISTINCT FROM pg_relation_filenode(c.oid)"
    "                  OR c.relispartition AND NOT m.detaching AND c.oid <> $1 AND pg_partition_root(c.oid) IS NULL)";

static char *union_sql(const Table *table, const PGresult *leaving)
{
    if (PQntuples(leaving) == 0)
        return g_strdup(table->name);
    g_autoptr(GString) select = g_string_new("SELECT xmin, cmin, tableoid, ctid");
    for (size_t i = 0; i < table->layout.count; i++) {
        g_autofree char *name = quote_identifier(table->layout.columns[i].name);
        g_string_append_printf(select, ", %s", name);
    }
    GString *sql = g_string_new(NULL);
    g_string_printf(sql, "(%s FROM %s", select->str, table->name);
    for (int row = 0; row < PQntuples(leaving); row++)
        g_string_append_printf(sql, " UNION ALL %s FROM %s", select->str, db_text(leaving, row, 0));
    return g_string_free(g_string_append(sql, ")"), FALSE);
}

static bool enter_snapshot(Scan *scan, const char *snapshot, GError **error)
{
    // Reading pauses when Kafka does, hence no timeouts. The planner cannot tell how many rows are unsettled, so it may
    // use a nested loop only where there is no other way.
    g_autofree char *begin = g_strdup_printf(
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT '%s';"
        "LOCK TABLE %s IN ACCESS SHARE MODE; SET LOCAL statement_timeout = 0; SET LOCAL enable_memoize = off;"
        "SET LOCAL enable_nestloop = off;"
        "SET LOCAL work_mem = '" SORT_MEMORY "'; SET LOCAL idle_in_transaction_session_timeout = 0",
        snapshot, scan->table->name);
    bool rewritten = false;
    if (!db_run(scan->db, begin, NO_PARAMS, error) ||
        !db_ask(scan->db, rewritten_sql, PARAMS(scan->table->name), &rewritten, error))
        return false;
    if (rewritten)
        return FAIL(error, ERROR_FAILED, "%s was altered as the recovery began; starting it again", scan->table->name);
    g_autoptr(PGresult) leaving = db_query(scan->db, leaving_sql, PARAMS(scan->table->name), error);
    scan->rows_sql = leaving ? union_sql(scan->table, leaving) : NULL;
    return leaving != NULL;
}

// One sequential pass finds how many rows there are and where the ordered read can start.
static bool request_count(Scan *scan, GError **error)
{
    const Order *order = &scan->order;
    g_autofree char *sql = g_strdup_printf(
        "SELECT count(*) AS count, quote_literal(min(%s)) AS start, count(*) FILTER (WHERE %s) AS untimed,"
        "       pg_size_bytes(current_setting('temp_file_limit')) AS disk"
        " FROM %s source WHERE " UNSETTLED,
        order->starts_plain ? (const char *)order->keys->pdata[0] : "NULL::integer",
        order->kind == ORDER_BY_COMMIT_TIME ? "pg_xact_commit_timestamp(xmin) IS NULL" : "false", scan->rows_sql);
    return db_send(scan->db, sql, PARAMS(scan->watermark), error);
}

// The quoted name of a column by which a fetch can tell the row's partition, and skip the others; NULL if none will do.
static char *partition_key_sql(const Table *table)
{
    for (size_t i = 0; i < table->layout.count; i++) {
        const Column *column = &table->layout.columns[i];
        bool comparable = type_is_time(column->type) || type_is_integer(column->type);
        if (table->facts[i].is_partition_key && table->facts[i].not_null && comparable)
            return quote_identifier(column->name);
    }
    return NULL;
}

// The keys of the rows, in order, as the columns k0, k1 and so on; the last two are tableoid and ctid.
static char *keys_sql(const Scan *scan, const char *partition_key, const PGresult *after)
{
    const GPtrArray *keys = scan->order.keys;
    g_autoptr(GString) named = g_string_new(NULL);
    g_autoptr(GString) plain = g_string_new(NULL);
    g_autoptr(GString) positions = g_string_new(NULL);
    for (guint i = 0; i < keys->len; i++) {
        g_string_append_printf(named, "%s AS k%u, ", (const char *)keys->pdata[i], i);
        g_string_append_printf(plain, "%s%s", i ? ", " : "", (const char *)keys->pdata[i]);
        g_string_append_printf(positions, "%s%u", i ? ", " : "", i + 1);
    }
    GString *sql = g_string_new(NULL);
    g_string_printf(sql, "SELECT %s%s AS partition_key FROM %s source WHERE (" UNSETTLED " OR " PLACE " = ANY ($2))",
                    named->str, partition_key ? partition_key : "NULL", scan->rows_sql);
    if (scan->start)
        g_string_append_printf(sql, " AND %s >= %s", (const char *)keys->pdata[0], scan->start);
    if (after)
        g_string_append_printf(sql, " AND (%s) > (%s)", plain->str, db_text(after, 0, scan->reader->column_count));
    g_string_append_printf(sql, " ORDER BY %s", positions->str);
    if (scan->page_size)
        g_string_append_printf(sql, " LIMIT %" G_GINT64_FORMAT, scan->page_size);
    return g_string_free(sql, FALSE);
}

// With pages, each row is followed by its keys as a list of literals, and `after` is the last row of the page before.
static bool request_page(Scan *scan, const PGresult *after, GError **error)
{
    guint count = scan->order.keys->len;
    g_autofree char *partition_key = partition_key_sql(scan->table);
    g_autofree char *keys = keys_sql(scan, partition_key, after);
    g_autoptr(GString) sql = g_string_new("SELECT fetched.*");
    for (guint i = 0; scan->page_size && i < count; i++)
        g_string_append_printf(sql, "%s quote_literal(sorted.k%u)", i ? " || ',' ||" : ",", i);
    g_string_append_printf(sql,
                           " FROM (%s) sorted, LATERAL (SELECT %s FROM %s source"
                           " WHERE source.tableoid = sorted.k%u AND source.ctid = sorted.k%u",
                           keys, scan->reader->select_list, scan->rows_sql, count - 2, count - 1);
    if (partition_key)
        g_string_append_printf(sql, " AND source.%s = sorted.partition_key", partition_key);
    // OFFSET keeps the subquery whole, which makes the join a nested loop that preserves the order.
    g_string_append(sql, " OFFSET 0) fetched");
    scan->page_rows = 0;
    return rows_request(scan->db, sql->str, PARAMS(scan->watermark, scan->followers ? scan->followers : "{}"), error);
}

// Usually settled and unsettled rows overlap only by a few seconds, and the join sees no more than those.
static bool request_followers(Scan *scan, GError **error)
{
    const char *key = scan->order.keys->pdata[0];
    g_autofree char *aggregate_id = table_column_sql(scan->table, ROLE_AGGREGATE_ID);
    g_autofree char *bound = scan->start ? g_strdup_printf("%s >= %s", key, scan->start) : g_strdup("true");
    g_autofree char *sql =
        g_strdup_printf("WITH r AS NOT MATERIALIZED ("
                        "   SELECT %s AS key, concat(%s) AS aggregate, " PLACE " AS place, " UNSETTLED " AS unsettled"
                        "   FROM %s source WHERE %s),"
                        " chosen AS (SELECT aggregate, min(key) AS key FROM r"
                        "            WHERE unsettled AND key < (SELECT max(key) FROM r WHERE NOT unsettled) GROUP BY 1)"
                        " SELECT array_agg(place) AS places, count(*) FROM r JOIN chosen USING (aggregate)"
                        " WHERE NOT unsettled AND r.key > chosen.key",
                        key, aggregate_id, scan->rows_sql, bound);
    scan->stage = STAGE_FINDING_FOLLOWERS;
    return db_send(scan->db, sql, PARAMS(scan->watermark), error);
}

static bool start_reading(Scan *scan, GError **error)
{
    scan->stage = STAGE_READING;
    log_line(LOG_INFO, "sending %" G_GINT64_FORMAT " events from the table", *scan->remaining);
    return *scan->remaining == 0 || request_page(scan, NULL, error);
}

static bool read_count(Scan *scan, GError **error)
{
    g_autoptr(PGresult) count = db_finish(scan->db, error);
    if (!count)
        return false;
    scan->start = g_strdup(db_text(count, 0, db_column(count, "start")));
    *scan->remaining = db_integer(count, 0, db_column(count, "count"));
    int64_t disk = db_integer(count, 0, db_column(count, "disk"));
    int64_t page_size = MAX(disk / KEY_BYTES, KEYS_IN_MEMORY);
    scan->page_size = disk >= 0 && *scan->remaining > page_size ? page_size : 0;

    int64_t untimed = db_integer(count, 0, db_column(count, "untimed"));
    if (untimed > 0)
        log_line(LOG_WARNING,
                 "%" G_GINT64_FORMAT " of them are older than the server's commit timestamps; they go first, in an "
                 "order that is only a guess",
                 untimed);
    if (*scan->remaining > 0 && scan->watermark && scan->order.kind != ORDER_UNKNOWN)
        return request_followers(scan, error);
    return start_reading(scan, error);
}

static bool read_followers(Scan *scan, GError **error)
{
    g_autoptr(PGresult) followers = db_finish(scan->db, error);
    if (!followers)
        return false;
    scan->followers = g_strdup(db_text(followers, 0, db_column(followers, "places")));
    *scan->remaining += db_integer(followers, 0, db_column(followers, "count"));
    return start_reading(scan, error);
}

static Step next(Source *base, Item *item, GError **error)
{
    Scan *scan = (Scan *)base;
    scan->moved_at = 0;
    while (scan->stage != STAGE_READING) {
        if (!db_wait(scan->db, 0))
            return STEP_IDLE;
        if (!(scan->stage == STAGE_COUNTING ? read_count(scan, error) : read_followers(scan, error)))
            return STEP_FAILED;
    }

    PGresult *row = NULL;
    Step step = rows_fetch(scan->db, 0, &row, error);
    if (step == STEP_ROW) {
        PQclear(scan->yielded);
        scan->yielded = row;
        item->row = row_reader_read(scan->reader, row, g_get_real_time(), (Text){0});
        --*scan->remaining;
        scan->page_rows++;
    }
    if (step != STEP_END)
        return step;
    if (scan->page_size && scan->page_rows == scan->page_size)
        return request_page(scan, scan->yielded, error) ? STEP_IDLE : STEP_FAILED;
    if (*scan->remaining <= 0)
        return STEP_END;
    // The count and the rows come from one snapshot, but not the list of partitions.
    g_set_error(error, SHIPPER_ERROR, ERROR_FAILED, "%s was altered during the recovery; starting it again",
                scan->table->name);
    return STEP_FAILED;
}

static bool limit_pause(Source *base, Micros now, GError **error)
{
    Scan *scan = (Scan *)base;
    if (!scan->moved_at) {
        scan->moved_at = now;
        base->read_at = now + SECOND; // so that a slow query does not pass for a pause
    }
    return now - scan->moved_at < LONGEST_PAUSE ||
           FAIL(error, ERROR_FAILED,
                "the recovery has stood still for a minute; it lets go of the table, and starts again when it can");
}

static void note_progress(Source *base, G_GNUC_UNUSED Text cursor)
{
    ((Scan *)base)->moved_at = 0;
}

static void close_scan(Source *base)
{
    Scan *scan = (Scan *)base;
    row_reader_free(scan->reader);
    PQclear(scan->yielded);
    db_close(scan->db);
    order_clear(&scan->order);
    g_free(scan->start);
    g_free(scan->followers);
    g_free(scan->watermark);
    g_free(scan->rows_sql);
    g_free(scan);
}

Source *scan_open(const Db *beside, const Settings *settings, const Table *table, ScanBounds bounds, int64_t *remaining,
                  GError **error)
{
    Db *db = db_connect_beside(settings, beside, false, beside->timeout, error);
    if (!db)
        return NULL;
    Scan *scan = g_new(Scan, 1);
    *scan = (Scan){
        .base = {next, note_progress, .attend = limit_pause, .close = close_scan, .fd = PQsocket(db->conn),
                 .attend_at = NEVER, .in_transaction = true},
        .db = db,
        .table = table,
        .reader = row_reader_new(db, settings, table),
        .order = order_of(table),
        .watermark = g_strdup(bounds.watermark),
    };
    scan->remaining = remaining;
    g_autoptr(Source) source = &scan->base;
    if (!enter_snapshot(scan, bounds.snapshot, error) || !request_count(scan, error))
        return NULL;
    return g_steal_pointer(&source);
}
