// A row that someone has locked is skipped and tried again later. So is one that was updated, once a listing has found
// its new version. No event waits for that, but the marks of its aggregate's later rows do: if the term ended, the row
// would otherwise be sent again alone, and its key would end on a stale event.
//
// The user's triggers and constraints can refuse the update, skip it or undo it. Ending the term over that would send
// the same rows again and again. Instead the rows stay here and are retried, and the poll stops reading and says why.
//
// The epoch is checked at the end of each transaction, so that a slow trigger does not keep the slot's row locked.
#include "source/marker.h"

#include "record/mark.h"

#define BYTEWISE " COLLATE pg_catalog.\"C\""

#define MARK_INTERVAL (40 * MILLISECOND)
#define RETRY_INTERVAL (250 * MILLISECOND)
#define ANSWER_INTERVAL (4 * MILLISECOND)
#define MARK_TIMEOUT (2 * MINUTE)

enum {
    MARK_BATCH = 4096
};

struct Marker {
    Db *db;
    const Table *table;
    Underway *underway;
    char *origin, *assignment, *role_path, *fence; // SQL
    GPtrArray *batch;                              // of Flight; NULL unless the server is working on it
    PGresult *lockable, *marked;                   // what the server has answered so far
    GError *failure;                               // likewise
    Micros sent_at, next_mark, next_retry;
    char *refusal; // why the last update failed; until one does, the likely reason for a refusal
};

// regclass and its kin.
static bool prints_by_search_path(uint32_t type)
{
    return type == 24 || (type >= 2202 && type <= 2206) || type == 3734 || type == 3769 || type == 4191;
}

static char *hashable_sql(const Table *table, Role role)
{
    g_autofree char *name = table_column_sql(table, role);
    uint32_t type = table_column(table, role)->type;
    if (type == TYPE_TEXT || type == TYPE_VARCHAR || type == TYPE_BYTEA) // a giant one is not read whole
        return g_strdup_printf("pg_catalog.substr(%s, 1, 1000)%s", name, type == TYPE_BYTEA ? "" : BYTEWISE);
    return g_strconcat(name, prints_by_search_path(type) ? "::pg_catalog.oid" : "", NULL);
}

char *origin_sql(const Table *table)
{
    g_autofree char *id = hashable_sql(table, ROLE_EVENT_ID);
    g_autofree char *key = hashable_sql(table, ROLE_AGGREGATE_ID);
    return g_strdup_printf("pg_catalog.concat_ws(' ', ctid, tableoid, xmin,"
                           " pg_catalog.hashtext(pg_catalog.concat(%s)" BYTEWISE "),"
                           " pg_catalog.hashtextextended(pg_catalog.concat(%s, ' ', %s)" BYTEWISE ", 0))",
                           key, id, key);
}

// Locks the batch's rows, and selects those of each aggregate that come before any that is changed or locked by others.
static char *lock_sql(const Marker *marker, const char *origins)
{
    return g_strdup_printf(
        "SELECT origin, relation, place FROM ("
        " SELECT wanted.origin, found.relation, found.place, pg_catalog.bool_and(found.place IS NOT NULL) OVER ("
        "          PARTITION BY pg_catalog.split_part(wanted.origin, ' ', 4)" BYTEWISE " ORDER BY wanted.n) AS is_free"
        " FROM pg_catalog.unnest('{%s}'::pg_catalog.text[]) WITH ORDINALITY wanted (origin, n) LEFT JOIN LATERAL ("
        "   SELECT tableoid AS relation, ctid AS place FROM %s candidate"
        "   WHERE ctid OPERATOR(pg_catalog.=) pg_catalog.split_part(wanted.origin, ' ', 1)::pg_catalog.tid"
        "     AND %s OPERATOR(pg_catalog.=) wanted.origin FOR NO KEY UPDATE SKIP LOCKED) found ON true"
        ") batch WHERE is_free",
        origins, marker->table->name, marker->origin);
}

// An origin has only digits and punctuation, so it needs no escaping. A retry first asks which rows it can lock: one
// that it can, and that is then not updated, was skipped by a trigger.
static bool send_batch(Marker *marker, bool is_retry, Micros now, GError **error)
{
    g_autoptr(GString) origins = g_string_new(NULL);
    for (guint i = 0; i < marker->batch->len; i++) {
        const char *origin = ((const Flight *)marker->batch->pdata[i])->origin;
        g_string_append_printf(origins, "%s\"%s\"", i ? "," : "", origin);
    }
    g_autofree char *lock = lock_sql(marker, origins->str);
    g_autofree char *sql = g_strdup_printf(
        "%s; %s; UPDATE %s source SET %s FROM (%s) locked"
        " WHERE source.ctid OPERATOR(pg_catalog.=) locked.place AND source.tableoid OPERATOR(pg_catalog.=) locked.relation"
        " RETURNING locked.origin AS marked, pg_catalog.xid(pg_catalog.pg_current_xact_id()) AS xid;"
        " SET CONSTRAINTS ALL IMMEDIATE; %s",
        is_retry ? lock : "", marker->role_path, marker->table->name, marker->assignment, lock, marker->fence);
    marker->sent_at = now;
    return db_send(marker->db, sql, NO_PARAMS, error);
}

// Returns whether the answer is complete.
static bool read_answer(Marker *marker, Micros patience)
{
    while (db_wait(marker->db, patience)) {
        g_autoptr(PGresult) result = PQgetResult(marker->db->conn);
        bool failed = PQresultStatus(result) == PGRES_FATAL_ERROR && result;
        if ((failed || db_is_broken(marker->db)) && !marker->failure)
            db_fail(marker->db, result, &marker->failure);
        if (!result || db_is_broken(marker->db))
            return true;
        if (PQfnumber(result, "origin") >= 0)
            marker->lockable = g_steal_pointer(&result);
        else if (PQfnumber(result, "marked") >= 0)
            marker->marked = g_steal_pointer(&result);
    }
    return false;
}

static GHashTable *origins_in(const PGresult *result)
{
    GHashTable *origins = g_hash_table_new(g_str_hash, g_str_equal);
    for (int row = 0; row < PQntuples(result); row++)
        g_hash_table_add(origins, PQgetvalue(result, row, 0));
    return origins;
}

static void clear_batch(Marker *marker)
{
    g_clear_pointer(&marker->batch, g_ptr_array_unref);
    g_clear_pointer(&marker->lockable, PQclear);
    g_clear_pointer(&marker->marked, PQclear);
    g_clear_error(&marker->failure);
}

static bool apply_answer(Marker *marker, GError **error)
{
    const GError *failure = marker->failure;
    if (failure && (db_is_broken(marker->db) || db_error_is(failure, "OB001"))) {
        g_propagate_error(error, g_error_copy(failure));
        clear_batch(marker);
        return false;
    }
    g_autoptr(GHashTable) lockable = origins_in(marker->lockable);
    g_autoptr(GHashTable) marked = origins_in(failure ? NULL : marker->marked);
    for (guint i = 0; i < marker->batch->len; i++) {
        Flight *flight = marker->batch->pdata[i];
        if (g_hash_table_contains(marked, flight->origin))
            underway_marked(marker->underway, flight, db_text(marker->marked, 0, db_column(marker->marked, "xid")));
        else
            underway_not_marked(marker->underway, flight, failure || g_hash_table_contains(lockable, flight->origin));
    }
    if (failure) {
        g_free(marker->refusal);
        marker->refusal = g_strdup_printf("the update that marks a row of %s as published fails: %s; let that update "
                                          "through",
                                          marker->table->name, failure->message);
    }
    clear_batch(marker);
    return true;
}

// Returns false only on failure. Afterwards `batch` tells whether there was anything to send.
static bool start_batch(Marker *marker, bool retries, Micros now, GError **error)
{
    g_autoptr(GPtrArray) batch = underway_take(marker->underway, retries, MARK_BATCH);
    if (batch->len == 0)
        return true;
    marker->batch = g_steal_pointer(&batch);
    if (retries)
        marker->next_retry = now + (marker->batch->len < MARK_BATCH ? RETRY_INTERVAL : MARK_INTERVAL);
    else
        marker->next_mark = now + (marker->batch->len < MARK_BATCH ? MARK_INTERVAL : 0);
    return send_batch(marker, retries, now, error);
}

bool marker_attend(Marker *marker, Micros now, Micros *attend_at, GError **error)
{
    if (marker->batch && read_answer(marker, 0) && !apply_answer(marker, error))
        return false;
    if (marker->batch && now - marker->sent_at > MARK_TIMEOUT)
        return FAIL(error, ERROR_FAILED, "PostgreSQL has not marked rows as published for two minutes");
    if (!marker->batch && now >= marker->next_retry && !start_batch(marker, true, now, error))
        return false;
    if (!marker->batch && now >= marker->next_mark && !start_batch(marker, false, now, error))
        return false;
    if (marker->batch)
        *attend_at = now + ANSWER_INTERVAL;
    else
        *attend_at = underway_unmarked(marker->underway) > 0 ? now + MARK_INTERVAL : NEVER;
    return true;
}

static bool await_answer(Marker *marker, GError **error)
{
    if (!marker->batch)
        return true;
    if (!read_answer(marker, marker->db->timeout))
        return FAIL(error, ERROR_FAILED,
                    "PostgreSQL does not answer, so some rows stay unmarked and will be sent again");
    return apply_answer(marker, error);
}

bool marker_finish(Marker *marker, GError **error)
{
    if (!await_answer(marker, error))
        return false;
    guint rounds = underway_unmarked(marker->underway) / MARK_BATCH + 1;
    for (guint i = 0; i < 2 * rounds; i++) {
        if (!start_batch(marker, i >= rounds, 0, error) || !await_answer(marker, error))
            return false;
    }
    return true;
}

const char *marker_problem(const Marker *marker)
{
    return underway_is_refused(marker->underway) ? marker->refusal : NULL;
}

Marker *marker_open(const Db *beside, const Settings *settings, const Table *table, int64_t epoch, Underway *underway,
                    GError **error)
{
    g_autoptr(Db) db = db_connect_beside(settings, beside, false, 5 * SECOND, error);
    // Rows are to be found by their place, whatever the statistics say.
    if (!db || !db_run(db,
                       "SET statement_timeout = 0; SET enable_seqscan = off; SET enable_hashjoin = off;"
                       "SET enable_mergejoin = off; SET enable_material = off; SET enable_memoize = off",
                       NO_PARAMS, error))
        return NULL;
    Marker marker = {
        .table = table,
        .underway = underway,
        .origin = origin_sql(table),
        .assignment = mark_assignment_sql(table),
        .refusal = g_strdup_printf(MARK_DOES_NOT_STICK, table->name),
        .role_path = role_path_sql(db),
        .fence = g_strdup_printf("SELECT outbox.fence('%s'::pg_catalog.text, %" G_GINT64_FORMAT "::pg_catalog.int8)",
                                 settings->slot, epoch),
    };
    marker.db = g_steal_pointer(&db);
    return g_memdup2(&marker, sizeof marker);
}

void marker_close(Marker *marker)
{
    clear_batch(marker);
    db_close(marker->db);
    g_free(marker->origin);
    g_free(marker->assignment);
    g_free(marker->role_path);
    g_free(marker->fence);
    g_free(marker->refusal);
    g_free(marker);
}
