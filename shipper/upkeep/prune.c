// Deletes rows that are past retention: the published rows of a polled table, and resolved dead letters.
#include "observe/log.h"
#include "record/mark.h"
#include "upkeep/pass.h"

// The conditions have the slot as $1 and the retention as $2.
typedef struct {
    const char *table;
    const char *alias;
    const char *condition; // tested again as each row is deleted
    const char *once;      // tested only when the rows are found, as it is costly and stays true
    const char *what;      // for the log
    bool is_outbox;
} Pruning;

// A place alone may be that of a row in each partition, so a name has the partition too.
#define ROW_NAME "pg_catalog.concat(tableoid, ctid)"

static char *column_as_array(const PGresult *rows, const char *name)
{
    g_autoptr(GPtrArray) values = g_ptr_array_new();
    for (int row = 0; row < PQntuples(rows); row++)
        g_ptr_array_add(values, PQgetvalue(rows, row, db_column(rows, name)));
    return array_literal(values);
}

// Runs in a transaction. The rows are chosen and locked under our search_path, and deleted under the role's, on which
// the user's triggers may count.
static bool delete_batch(const Pass *pass, const Pruning *pruning, const PGresult *found, int64_t *deleted,
                         GError **error)
{
    g_autofree char *found_places = column_as_array(found, "place");
    g_autofree char *found_names = column_as_array(found, "name");
    g_autofree char *lock = g_strdup_printf("SELECT ctid AS place, " ROW_NAME " AS name FROM %s %s"
                                            " WHERE ctid = ANY ($3::tid[]) AND " ROW_NAME " = ANY ($4::text[]) AND %s"
                                            " FOR UPDATE SKIP LOCKED",
                                            pruning->table, pruning->alias, pruning->condition);
    g_autoptr(PGresult) locked =
        db_query(pass->db, lock, PARAMS(pass->settings->slot, pass->retention, found_places, found_names), error);
    g_autofree char *role_path = role_path_sql(pass->db);
    if (!locked || !db_run(pass->db, role_path, NO_PARAMS, error))
        return false;

    g_autofree char *places = column_as_array(locked, "place");
    g_autofree char *names = column_as_array(locked, "name");
    g_autofree char *delete =
        g_strdup_printf("DELETE FROM %s WHERE ctid OPERATOR(pg_catalog.=) ANY ($1::pg_catalog.tid[])"
                        " AND " ROW_NAME " OPERATOR(pg_catalog.=) ANY ($2::pg_catalog.text[])",
                        pruning->table);
    g_autoptr(PGresult) result = db_query(pass->db, delete, PARAMS(places, names), error);
    if (!result)
        return false;
    *deleted = g_ascii_strtoll(PQcmdTuples(result), NULL, 10);
    // Tells a streaming slot of the same table that these deletes are not the application's.
    return !pruning->is_outbox ||
           db_run(pass->db, "SELECT outbox.note_pruned($1::pg_catalog.regclass, $2::pg_catalog.int8)",
                  PARAMS(integer_digits(pass->table->oid).text, integer_digits(*deleted).text), error);
}

static bool delete_found(const Pass *pass, const Pruning *pruning, int64_t *total, GError **error)
{
    for (;;) {
        g_autoptr(PGresult) found = db_query(pass->db, "FETCH 1000 FROM doomed", NO_PARAMS, error);
        if (!found || PQntuples(found) == 0)
            return found != NULL;
        int64_t deleted = 0;
        if (!db_run(pass->db, "BEGIN", NO_PARAMS, error))
            return false;
        if (!delete_batch(pass, pruning, found, &deleted, error)) {
            db_run(pass->db, "ROLLBACK", NO_PARAMS, NULL);
            return false;
        }
        if (!db_run(pass->db, "COMMIT", NO_PARAMS, error))
            return false;
        *total += deleted;
        log_progress("pruned %" G_GINT64_FORMAT " rows", *total);
    }
}

// Finds the rows in one scan, and deletes them in short transactions.
static bool prune(const Pass *pass, const Pruning *pruning, GError **error)
{
    g_autofree char *find = g_strdup_printf("DECLARE doomed CURSOR WITH HOLD FOR SELECT ctid AS place, " ROW_NAME
                                            " AS name FROM %s %s WHERE %s AND %s",
                                            pruning->table, pruning->alias, pruning->condition, pruning->once);
    if (!db_run(pass->db, "CLOSE ALL; SET work_mem = '64MB'", NO_PARAMS, error) ||
        !db_run(pass->db, find, PARAMS(pass->settings->slot, pass->retention), error))
        return false;
    int64_t total = 0;
    bool succeeded = delete_found(pass, pruning, &total, error);
    if (total > 0)
        log_line(LOG_INFO, "pruned %" G_GINT64_FORMAT " %s of %s that were past retention", total, pruning->what,
                 pruning->table);
    return succeeded;
}

// Only with the slot's consent, and only by the column that the slot is polled by: `maintain` may have other options.
static bool may_prune_published(const Pass *pass, bool *may, GError **error)
{
    return db_ask(pass->db,
                  "SELECT prunes_published AND outbox.mark_column(slot) = $2 FROM outbox.slots WHERE slot = $1",
                  PARAMS(pass->settings->slot, table_column(pass->table, ROLE_PUBLISHED_AT)->name), may, error);
}

bool prune_published_rows(const Pass *pass, GError **error)
{
    const Table *table = pass->table;
    bool may = false;
    if (pass->settings->source == SOURCE_POLL && !may_prune_published(pass, &may, error))
        return false;
    if (!may)
        return true;
    const Column *age = mark_age_column(table, error);
    if (!age)
        return false;
    g_autofree char *age_name = quote_identifier(age->name);
    g_autofree char *unpublished = mark_unpublished_sql(table);
    g_autofree char *same_id = same_event_id_sql(table);
    // A date may mean the end of that day. Another polled slot has a mark of its own, so it may need any row.
    g_autofree char *condition = g_strdup_printf(
        "source.%s < now() - $2::interval%s AND NOT (%s)"
        " AND EXISTS (SELECT FROM outbox.slots s WHERE s.slot = $1 AND s.prunes_published AND s.outbox_table = %u)"
        " AND NOT EXISTS (SELECT FROM public.outbox_dlq letter WHERE " OMITS_PAYLOAD " AND %s)"
        " AND NOT EXISTS (SELECT FROM outbox.slots s WHERE s.outbox_table = %u AND s.slot <> $1"
        "   AND (s.source = 'poll' OR outbox.may_be_unsettled(source.xmin, outbox.watermark(s.slot))))",
        age_name, age->type == TYPE_DATE ? " - interval '1 day'" : "", unpublished, table->oid, same_id, table->oid);
    return prune(pass, &(Pruning){table->name, "source", condition, "true", "published rows", .is_outbox = true},
                 error);
}

// SQL: the table has no row that the dead letter may have been made from. The event's time finds that row quickly. Its
// id is compared as well if the time is unknown, or if it was taken from headers, which an operator may have edited.
static char *row_is_gone_sql(const Table *table)
{
    const Column *time = table_column(table, ROLE_CREATED_AT);
    g_autofree char *same_id = same_event_id_sql(table);
    g_autofree char *id_is_gone =
        g_strdup_printf("letter.id NOT IN (SELECT DISTINCT letter.id FROM public.outbox_dlq letter JOIN %s source ON %s"
                        "                  WHERE letter.slot = $1 AND letter.resolved_at IS NOT NULL)",
                        table->name, same_id);
    if (!time || !type_is_time(time->type))
        return g_steal_pointer(&id_is_gone);
    g_autofree char *name = quote_identifier(time->name);
    const char *type = time->type == TYPE_DATE ? "date" : time->type == TYPE_TIMESTAMP ? "timestamp" : "timestamptz";
    return g_strdup_printf(
        "NOT EXISTS (SELECT FROM %s source WHERE source.%s = outbox.time_or_null(letter.event_created_at)::%s)"
        " AND CASE WHEN outbox.time_or_null(letter.event_created_at) IS NOT NULL AND NOT letter.time_from_headers"
        "          THEN true ELSE %s END",
        table->name, name, type, id_is_gone);
}

// A resolved row is what keeps a replay from sending its event, so it stays while WAL or the table could replay it.
// A retiring partition hides its rows from the table, but not from a recovery.
bool prune_dead_letters(const Pass *pass, GError **error)
{
    g_autofree char *row_is_gone = row_is_gone_sql(pass->table);
    g_autofree char *condition = g_strdup_printf(
        "letter.slot = $1 AND letter.resolved_at < now() - $2::interval"
        " AND EXISTS (SELECT FROM outbox.slots s WHERE s.slot = $1 AND s.outbox_table = %u AND NOT s.recovering"
        "   AND (s.source = 'poll' OR s.position >= s.screen_until"
        "        OR NOT outbox.may_be_unsettled(letter.xmin, outbox.watermark($1))))"
        " AND NOT EXISTS (SELECT FROM outbox.retiring WHERE outbox_table = %u)",
        pass->table->oid, pass->table->oid);
    return prune(pass, &(Pruning){"public.outbox_dlq", "letter", condition, row_is_gone, "resolved dead letters"},
                 error);
}
