// Recovery from the table. A new slot's snapshot splits history exactly: what it sees is read here, and everything
// else is in the slot. Rows are chosen by their xmin alone, as neither a time nor an id follows commit order.
#include "observe/log.h"
#include "source/rows.h"

#define UNSETTLED "outbox.may_be_unsettled(xmin, $1)"

// The snapshot holds back vacuum in the whole database, so it does not wait out an outage.
#define LONGEST_PAUSE MINUTE

typedef struct {
    Source base;
    Db *db;
    const Table *table;
    RowReader *reader;
    PGresult *yielded;
    int64_t *remaining;
    char *watermark; // NULL if every row is to be sent
    char *rows_sql;  // the table, as a FROM item
    bool counting;
    Micros moved_at; // 0 if it has been read, or an event has settled, since the last look at the clock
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
    g_autoptr(GString) select = g_string_new("SELECT xmin, cmin, ctid");
    for (size_t i = 0; i < table->layout.count; i++) {
        g_autofree char *name = quote_identifier(table->layout.columns[i].name);
        g_string_append_printf(select, ", %s", name);
    }
    GString *sql = g_string_new(NULL);
    g_string_printf(sql, "(%s FROM %s", select->str, table->name);
    for (int row = 0; row < PQntuples(leaving); row++)
        g_string_append_printf(sql, " UNION ALL %s FROM %s", select->str, db_text(leaving, row, 0));
    return g_string_free(g_string_append(sql, ") source"), FALSE);
}

static bool enter_snapshot(Scan *scan, const char *snapshot, GError **error)
{
    // Reading pauses when Kafka does. An index that gives the order spares sorting the backlog on disk.
    g_autofree char *begin = g_strdup_printf(
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT '%s';"
        "LOCK TABLE %s IN ACCESS SHARE MODE; SET LOCAL statement_timeout = 0; SET LOCAL enable_sort = off;"
        "SET LOCAL idle_in_transaction_session_timeout = 0",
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
    g_autofree char *column = table_order_column_sql(scan->table);
    g_autofree char *sql =
        g_strdup_printf("SELECT count(*), CASE WHEN count(*) = count(%s) THEN min(%s) END FROM %s WHERE " UNSETTLED,
                        column ? column : "1", column ? column : "NULL::integer", scan->rows_sql);
    scan->counting = true;
    return db_send(scan->db, sql, PARAMS(scan->watermark), error);
}

static bool request_rows(Scan *scan, const PGresult *count, GError **error)
{
    scan->counting = false;
    *scan->remaining = db_integer(count, 0, 0);
    log_line(LOG_INFO, "sending %s events from the table", db_text(count, 0, 0));
    const char *first = db_text(count, 0, 1);
    g_autofree char *column = table_order_column_sql(scan->table);
    g_autofree char *start = first ? g_strdup_printf("%s >= $2", column) : g_strdup("$2::text IS NULL");
    g_autofree char *order = table_order_sql(scan->table);
    g_autofree char *sql =
        g_strdup_printf("SELECT %s FROM %s WHERE " UNSETTLED " AND %s AND %s ORDER BY %s", scan->reader->select_list,
                        scan->rows_sql, start, *scan->remaining ? "true" : "false", order);
    return rows_request(scan->db, sql, PARAMS(scan->watermark, first), error);
}

static Step next(Source *base, Item *item, GError **error)
{
    Scan *scan = (Scan *)base;
    scan->moved_at = 0;
    if (scan->counting) {
        if (!db_wait(scan->db, 0))
            return STEP_IDLE;
        g_autoptr(PGresult) count = db_finish(scan->db, error);
        if (!count || !request_rows(scan, count, error))
            return STEP_FAILED;
    }
    g_clear_pointer(&scan->yielded, PQclear);
    Step step = rows_fetch(scan->db, 0, &scan->yielded, error);
    if (step == STEP_ROW) {
        item->row = row_reader_read(scan->reader, scan->yielded, g_get_real_time(), (Text){0});
        --*scan->remaining;
    }
    return step;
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
        .watermark = g_strdup(bounds.watermark),
    };
    scan->remaining = remaining;
    g_autoptr(Source) source = &scan->base;
    if (!enter_snapshot(scan, bounds.snapshot, error) || !request_count(scan, error))
        return NULL;
    return g_steal_pointer(&source);
}
