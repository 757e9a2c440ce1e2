#include "upkeep/upkeep.h"

#include "db/migrate.h"
#include "observe/log.h"

#define KEPT "partition %s is past retention, but is kept: "

typedef struct {
    Db *db;
    const Settings *settings;
    const Table *table;
    const char *retention; // an interval
    const char *omitted;   // SQL: the unresolved dead letter `letter` omits the payload of the row `source`
} Pass;

// Left-overs of an interrupted pass come first: only one partition can be detaching at a time.
static const char expired_sql[] =
    "SELECT c.oid::regclass::text, day, coalesce(i.inhdetachpending, false), c.relispartition, resumed"
    " FROM (SELECT partition, day, true FROM outbox.retiring WHERE outbox_table = $1::regclass"
    "       UNION ALL"
    "       SELECT partition, day, false FROM outbox.partitions($1::regclass)"
    "       WHERE day IS NOT NULL AND upper(span) <= now() - $2::interval"
    "         AND partition NOT IN (SELECT partition FROM outbox.retiring)) expired (partition, day, resumed)"
    " JOIN pg_class c ON c.oid = expired.partition LEFT JOIN pg_inherits i ON i.inhrelid = c.oid"
    " WHERE $1::regclass IN (SELECT outbox_table FROM outbox.managed_tables)"
    " ORDER BY 3 DESC, resumed DESC, day";

enum {
    EXPIRED_NAME,
    EXPIRED_DAY,
    EXPIRED_DETACHING,
    EXPIRED_ATTACHED,
    EXPIRED_RESUMED,
};

static bool check_daily(Db *db, const Table *table, GError **error)
{
    bool suitable = false;
    if (!db_ask(
            db,
            "SELECT p.partstrat = 'r' AND p.partnatts = 1 AND p.partdefid = 0"
            "   AND a.atttypid IN ('timestamptz'::regtype, 'timestamp'::regtype, 'date'::regtype)"
            "   AND coalesce((SELECT bool_or(day IS NOT NULL) FROM outbox.partitions($1::regclass)), true)"
            " FROM pg_partitioned_table p JOIN pg_attribute a ON a.attrelid = p.partrelid AND a.attnum = p.partattrs[0]"
            " WHERE p.partrelid = $1::regclass",
            PARAMS(table->name), &suitable, error))
        return false;
    return suitable ||
           FAIL(error, ERROR_SETTINGS,
                "the partitions of %s cannot be managed: it must be partitioned by range on one time column, "
                "into UTC days, with no default partition",
                table->name);
}

bool upkeep_can_manage(Db *db, const Table *table, GError **error)
{
    bool linked = false;
    if (!check_daily(db, table, error) ||
        !db_ask(db, "SELECT true FROM pg_constraint WHERE contype = 'f' AND $1::regclass IN (conrelid, confrelid)",
                PARAMS(table->name), &linked, error))
        return false;
    return !linked || FAIL(error, ERROR_SETTINGS,
                           "the partitions of %s cannot be managed: with its foreign key, making or dropping one would "
                           "lock writers out of the other table",
                           table->name);
}

// A failure on one day must not cost the days after it.
static void keep_first(GError **first, GError *failure)
{
    if (first && !*first)
        *first = failure;
    else
        g_error_free(failure);
}

bool upkeep_create_partitions(Db *db, const Settings *settings, const Table *table, GError **error)
{
    g_autoptr(PGresult) days =
        db_query(db,
                 "SELECT d::date FROM outbox.managed_tables,"
                 "   generate_series(date_trunc('day', now() - least($2 * interval '1 ms', '7 days')),"
                 "                   now() + interval '30 days', '1 day') d"
                 " WHERE outbox_table = $1::regclass ORDER BY d < current_date, d",
                 PARAMS(table->name, integer_digits(settings->retention / MILLISECOND).text), error);
    if (!days || (PQntuples(days) > 0 && !check_daily(db, table, error)))
        return false;
    int64_t made = 0;
    bool succeeded = true;
    for (int row = 0; row < PQntuples(days) && !db_is_broken(db); row++) {
        GError *failure = NULL;
        const char *day = db_text(days, row, 0);
        g_autoptr(PGresult) count =
            db_query(db, "SELECT outbox.create_partitions($1, $2, $2)", PARAMS(table->name, day), &failure);
        made += count ? db_integer(count, 0, 0) : 0;
        if (failure) {
            bool locked_out = db_error_is(failure, SQLSTATE_LOCK_TIMEOUT);
            g_prefix_error(&failure, "cannot create the partition of %s for %s: ", table->name, day);
            keep_first(error, failure);
            succeeded = false;
            if (locked_out)
                break;
        }
    }
    if (made > 0)
        log_line(LOG_INFO, "created %" G_GINT64_FORMAT " partitions of %s", made, table->name);
    return succeeded;
}

static char *published_at_sql(const Table *table)
{
    char *column = table_column_sql(table, ROLE_PUBLISHED_AT);
    return column ? column : g_strdup("published_at");
}

// By the id alone, as text: an operator may have edited the headers, and another table's ids may be of another type.
static char *omitted_sql(const Table *table)
{
    g_autofree char *id = table_column_sql(table, ROLE_EVENT_ID);
    return g_strdup_printf(
        "letter.resolved_at IS NULL AND letter.payload_omitted AND coalesce(letter.event_id, '') = concat(source.%s)",
        id);
}

static bool find_slot_in_need(const Pass *pass, const char *partition, bool *needed, GError **error)
{
    g_autoptr(PGresult) slots = db_query(
        pass->db, "SELECT slot, source = 'poll' FROM outbox.slots WHERE outbox_table = $1::regclass OR table_name = $2",
        PARAMS(pass->table->name, pass->table->name), error);
    g_autofree char *published_at = published_at_sql(pass->table);
    g_autofree char *unpublished = g_strconcat(published_at, " IS NULL", NULL);
    for (int row = 0; slots && row < PQntuples(slots) && !*needed; row++) {
        const char *slot = db_text(slots, row, 0);
        g_autofree char *sql = g_strdup_printf(
            "SELECT EXISTS (SELECT FROM %s source WHERE %s) FROM (SELECT outbox.watermark($1) OFFSET 0) slot",
            partition, db_bool(slots, row, 1) ? unpublished : "outbox.may_be_unsettled(source.xmin, slot.watermark)");
        if (!db_ask(pass->db, sql, PARAMS(slot), needed, error))
            return false;
        if (*needed)
            log_line(LOG_WARNING, KEPT "slot \"%s\" has not settled all its events", partition, slot);
    }
    return slots != NULL;
}

// Sets `needed`, and says why, if a slot or a dead letter still needs a row of the partition. Slots come first: by the
// time one has settled an event, its dead letter is there to be found.
static bool find_need(const Pass *pass, const char *partition, bool *needed, GError **error)
{
    *needed = false;
    if (!find_slot_in_need(pass, partition, needed, error))
        return false;
    if (*needed)
        return true;
    g_autofree char *sql = g_strdup_printf("SELECT min(letter.id) FROM public.outbox_dlq letter JOIN %s source ON %s",
                                           partition, pass->omitted);
    g_autoptr(PGresult) letter = db_query(pass->db, sql, NO_PARAMS, error);
    *needed = letter && db_text(letter, 0, 0);
    if (*needed)
        log_line(LOG_WARNING, KEPT "it has the payload that dead letter %s omits", partition, db_text(letter, 0, 0));
    return letter != NULL;
}

static bool review_retiring(const Pass *pass, GError **error)
{
    g_autoptr(PGresult) rewound =
        db_query(pass->db, "SELECT outbox.review_retiring($1)", PARAMS(pass->table->name), error);
    for (int row = 0; rewound && row < PQntuples(rewound); row++)
        log_line(LOG_WARNING,
                 "a partition took a backdated row while it was being detached, which pgoutput may have left out; "
                 "slot \"%s\" will recover from the table",
                 db_text(rewound, row, 0));
    return rewound != NULL;
}

static bool detach(const Pass *pass, const char *partition, const char *day, bool pending, GError **error)
{
    g_autofree char *sql = g_strdup_printf("ALTER TABLE %s DETACH PARTITION %s %s", pass->table->name, partition,
                                           pending ? "FINALIZE" : "CONCURRENTLY");
    return db_run(pass->db, "SELECT outbox.begin_retiring($1, $2, $3)", PARAMS(pass->table->name, partition, day),
                  error) &&
           db_run(pass->db, sql, NO_PARAMS, error) && review_retiring(pass, error);
}

static bool retire_partition(const Pass *pass, const PGresult *expired, int row, GError **error)
{
    const char *partition = db_text(expired, row, EXPIRED_NAME);
    const char *day = db_text(expired, row, EXPIRED_DAY);
    bool needed = false;
    if (!db_bool(expired, row, EXPIRED_RESUMED) && !find_need(pass, partition, &needed, error))
        return false;
    if (needed)
        return true;
    if (db_bool(expired, row, EXPIRED_ATTACHED) &&
        !detach(pass, partition, day, db_bool(expired, row, EXPIRED_DETACHING), error))
        return false;
    // A backdated row can arrive until the partition is detached, so only the second look is final.
    if (!find_need(pass, partition, &needed, error))
        return false;
    g_autofree char *drop = g_strconcat("DROP TABLE ", partition, NULL);
    bool retired = needed ? db_run(pass->db, "SELECT outbox.attach_partition($1, $2, $3)",
                                   PARAMS(pass->table->name, partition, day), error)
                          : db_run(pass->db, drop, NO_PARAMS, error);
    if (retired && !needed)
        log_line(LOG_INFO, "dropped partition %s", partition);
    return retired && review_retiring(pass, error);
}

static bool drop_expired_partitions(const Pass *pass, GError **error)
{
    g_autoptr(PGresult) expired =
        review_retiring(pass, error)
            ? db_query(pass->db, expired_sql, PARAMS(pass->table->name, pass->retention), error)
            : NULL;
    bool succeeded = expired != NULL;
    for (int row = 0; expired && row < PQntuples(expired) && !db_is_broken(pass->db); row++) {
        log_progress("partition %d of %d", row + 1, PQntuples(expired));
        GError *failure = NULL;
        if (retire_partition(pass, expired, row, &failure))
            continue;
        bool locked_out = db_error_is(failure, SQLSTATE_LOCK_TIMEOUT);
        g_prefix_error(&failure, "cannot drop partition %s for now: ", db_text(expired, row, EXPIRED_NAME));
        keep_first(error, failure);
        succeeded = false;
        if (locked_out)
            break;
    }
    return succeeded;
}

// Finds the rows in one scan and deletes them in short transactions, testing each again as it goes.
static bool delete_in_batches(const Pass *pass, const char *table, const char *condition, GError **error)
{
    g_autofree char *find =
        g_strdup_printf("DECLARE doomed CURSOR WITH HOLD FOR SELECT ctid FROM %s WHERE %s", table, condition);
    g_autofree char *delete = g_strdup_printf("DELETE FROM %s WHERE ctid = ANY ($3::tid[]) AND %s", table, condition);
    const char *slot = pass->settings->slot;
    if (!db_run(pass->db, "CLOSE ALL", NO_PARAMS, error) ||
        !db_run(pass->db, find, PARAMS(slot, pass->retention), error))
        return false;
    for (int64_t done = 0;;) {
        g_autoptr(PGresult) rows = db_query(pass->db, "FETCH 1000 FROM doomed", NO_PARAMS, error);
        if (!rows || PQntuples(rows) == 0)
            return rows != NULL;
        g_autoptr(GPtrArray) places = g_ptr_array_new();
        for (int row = 0; row < PQntuples(rows); row++)
            g_ptr_array_add(places, PQgetvalue(rows, row, 0));
        g_autofree char *array = array_literal(places);
        if (!db_run(pass->db, delete, PARAMS(slot, pass->retention, array), error))
            return false;
        done += places->len;
        log_progress("pruned %" G_GINT64_FORMAT " rows", done);
    }
}

static bool prune_published_rows(const Pass *pass, GError **error)
{
    if (pass->settings->source != SOURCE_POLL)
        return true;
    g_autofree char *published_at = published_at_sql(pass->table);
    g_autofree char *table = g_strconcat(pass->table->name, " source", NULL);
    g_autofree char *condition = g_strdup_printf(
        "source.%s < now() - $2::interval"
        " AND EXISTS (SELECT FROM outbox.slots WHERE slot = $1 AND source = 'poll' AND outbox_table = %u)"
        " AND NOT EXISTS (SELECT FROM public.outbox_dlq letter WHERE %s)"
        " AND NOT EXISTS (SELECT FROM outbox.slots s WHERE s.outbox_table = %u AND s.source <> 'poll'"
        "                   AND outbox.may_be_unsettled(source.xmin, outbox.watermark(s.slot)))",
        published_at, pass->table->oid, pass->omitted, pass->table->oid);
    return delete_in_batches(pass, table, condition, error);
}

// A resolved row is what keeps a replay from sending its event, so it stays while WAL or the table could replay it.
// A retiring partition hides its rows from the table, but not from a recovery.
static bool prune_dead_letters(const Pass *pass, GError **error)
{
    g_autofree char *origin = table_origin_sql(pass->table);
    g_autofree char *condition = g_strdup_printf(
        "letter.slot = $1 AND letter.resolved_at < now() - $2::interval"
        " AND EXISTS (SELECT FROM outbox.slots s WHERE s.slot = $1 AND s.outbox_table = %u AND NOT s.recovering"
        "   AND (s.source = 'poll' OR s.position >= s.screen_until"
        "        OR NOT outbox.may_be_unsettled(letter.xmin, outbox.watermark($1))))"
        " AND NOT EXISTS (SELECT FROM outbox.retiring WHERE outbox_table = %u)"
        " AND NOT EXISTS (SELECT FROM %s source WHERE %s)",
        pass->table->oid, pass->table->oid, pass->table->name, origin);
    return delete_in_batches(pass, "public.outbox_dlq letter", condition, error);
}

static bool create_partitions(const Pass *pass, GError **error)
{
    return upkeep_create_partitions(pass->db, pass->settings, pass->table, error);
}

// Polled, since a session that waited in a statement would hold a snapshot, and the other's detach waits for those.
static bool take_turn(Db *db, const Table *table, GError **error)
{
    bool locked = false;
    while (db_ask(db, "SELECT pg_try_advisory_lock(1869968483, $1::regclass::oid::integer)", PARAMS(table->name),
                  &locked, error)) {
        // No lock that we wait for is one that writers need, but a migration of theirs might queue behind ours.
        if (locked)
            return db_run(db, "SET lock_timeout = '2s'; SET idle_session_timeout = '1min'", NO_PARAMS, error);
        g_usleep(200 * MILLISECOND);
    }
    return false;
}

bool upkeep_pass(const Settings *settings, GError **error)
{
    static bool (*const steps[])(const Pass *, GError **) = {create_partitions, drop_expired_partitions,
                                                             prune_published_rows, prune_dead_letters};
    g_autoptr(Db) db = db_connect(settings, HOUR, error);
    g_autoptr(Table) table = db && migrations_verify(db, error) ? table_describe(db, settings, error) : NULL;
    if (!table || !take_turn(db, table, error))
        return false;
    g_autofree char *retention = g_strdup_printf("%" G_GINT64_FORMAT " ms", settings->retention / MILLISECOND);
    g_autofree char *omitted = omitted_sql(table);
    Pass pass = {db, settings, table, retention, omitted};
    bool succeeded = true;
    for (size_t i = 0; i < G_N_ELEMENTS(steps); i++) {
        GError *failure = NULL;
        if (!steps[i](&pass, &failure)) {
            if (db_error_is(failure, "42501"))
                g_prefix_error(&failure,
                               "upkeep needs the tables' owner; use --no-upkeep, and run maintain as that role: ");
            keep_first(error, failure);
            succeeded = false;
        }
    }
    log_progress(NULL);
    return succeeded;
}
