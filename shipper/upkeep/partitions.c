// Makes the daily partitions of a managed table, from a week back to a month ahead.
#include "observe/log.h"
#include "upkeep/pass.h"

bool partitions_verify_daily(Db *db, const Table *table, GError **error)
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
    if (!partitions_verify_daily(db, table, error) ||
        !db_ask(db, "SELECT true FROM pg_constraint WHERE contype = 'f' AND $1::regclass IN (conrelid, confrelid)",
                PARAMS(table->name), &linked, error))
        return false;
    return !linked || FAIL(error, ERROR_SETTINGS,
                           "the partitions of %s cannot be managed: with its foreign key, making or dropping one would "
                           "lock writers out of the other table",
                           table->name);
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
    if (!days || (PQntuples(days) > 0 && !partitions_verify_daily(db, table, error)))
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
