// Drops the daily partitions that are past retention, unless a slot or a dead letter still needs one of their rows.
//
// A partition is first detached, concurrently, so that writers are not blocked. It can take a backdated row until then,
// so it is looked at again afterwards, and attached again if need be. outbox.retiring lists it meanwhile: a recovery
// must still read it, and a pass that was interrupted must be finished.
#include "observe/log.h"
#include "record/mark.h"
#include "upkeep/pass.h"

#define KEPT "partition %s is past retention, but is kept: "

// Left-overs of an interrupted pass come first: only one partition can be detaching at a time.
static const char expired_sql[] =
    "SELECT c.oid::regclass::text AS partition, day, coalesce(i.inhdetachpending, false) AS detaching,"
    "       c.relispartition AS attached, resumed"
    " FROM (SELECT partition, day, true FROM outbox.retiring WHERE outbox_table = $1::regclass"
    "       UNION ALL"
    "       SELECT partition, day, false FROM outbox.partitions($1::regclass)"
    "       WHERE day IS NOT NULL AND upper(span) <= now() - $2::interval"
    "         AND partition NOT IN (SELECT partition FROM outbox.retiring)) expired (partition, day, resumed)"
    " JOIN pg_class c ON c.oid = expired.partition LEFT JOIN pg_inherits i ON i.inhrelid = c.oid"
    " WHERE $1::regclass IN (SELECT outbox_table FROM outbox.managed_tables)"
    " ORDER BY detaching DESC, resumed DESC, day";

// A slot that polls by a column that the table no longer has may need any row.
static char *unsettled_sql(const Table *table, const char *mark)
{
    if (!mark)
        return g_strdup("outbox.may_be_unsettled(source.xmin, (SELECT outbox.watermark($1)))");
    int index = layout_find(table->layout, mark);
    g_autofree char *unpublished = index < 0 ? NULL : mark_unpublished_by_sql(table, &table->layout.columns[index]);
    return g_strdup_printf("%s AND $1::text IS NOT NULL", unpublished ? unpublished : "true");
}

static bool find_slot_in_need(const Pass *pass, const char *partition, bool *needed, GError **error)
{
    g_autoptr(PGresult) slots = db_query(pass->db,
                                         "SELECT slot, outbox.mark_column(slot) AS mark FROM outbox.slots"
                                         " WHERE outbox_table = $1::regclass OR table_name = $2",
                                         PARAMS(pass->table->name, pass->table->name), error);
    for (int row = 0; slots && row < PQntuples(slots) && !*needed; row++) {
        const char *slot = db_text(slots, row, db_column(slots, "slot"));
        g_autofree char *unsettled = unsettled_sql(pass->table, db_text(slots, row, db_column(slots, "mark")));
        g_autofree char *sql = g_strdup_printf("SELECT EXISTS (SELECT FROM %s source WHERE %s)", partition, unsettled);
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
    g_autofree char *same_id = same_event_id_sql(pass->table);
    g_autofree char *sql =
        g_strdup_printf("SELECT min(letter.id) FROM public.outbox_dlq letter JOIN %s source ON %s WHERE " OMITS_PAYLOAD,
                        partition, same_id);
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
    const char *partition = db_text(expired, row, db_column(expired, "partition"));
    const char *day = db_text(expired, row, db_column(expired, "day"));
    bool needed = false;
    if (!db_bool(expired, row, db_column(expired, "resumed")) && !find_need(pass, partition, &needed, error))
        return false;
    if (needed)
        return true;
    if (db_bool(expired, row, db_column(expired, "attached")) &&
        !detach(pass, partition, day, db_bool(expired, row, db_column(expired, "detaching")), error))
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

bool drop_expired_partitions(const Pass *pass, GError **error)
{
    if (!review_retiring(pass, error))
        return false;
    g_autoptr(PGresult) expired = db_query(pass->db, expired_sql, PARAMS(pass->table->name, pass->retention), error);
    bool succeeded = expired != NULL;
    for (int row = 0; expired && row < PQntuples(expired) && !db_is_broken(pass->db); row++) {
        log_progress("partition %d of %d", row + 1, PQntuples(expired));
        GError *failure = NULL;
        if (retire_partition(pass, expired, row, &failure))
            continue;
        bool locked_out = db_error_is(failure, SQLSTATE_LOCK_TIMEOUT);
        g_prefix_error(&failure,
                       "cannot drop partition %s for now: ", db_text(expired, row, db_column(expired, "partition")));
        keep_first(error, failure);
        succeeded = false;
        if (locked_out)
            break;
    }
    return succeeded;
}
