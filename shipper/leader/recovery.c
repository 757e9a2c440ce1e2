// Problem: the slot is lost, and with it the WAL that held the events which were not yet settled.
//
// Rule: make a new slot, whose snapshot splits history exactly. Whatever committed later is in the new slot. Whatever
// committed earlier is in the table as that snapshot sees it, and is read from there unless its transaction is below
// the watermark. Rows are chosen by their xmin alone, as neither a time nor an id follows the order of commits. Nothing
// is stored until all of them are settled, so after a crash the recovery starts again from the old watermark.
//
// Exception: the snapshot is made from WAL, so it sees commits that still wait for a synchronous standby. The scan
// waits until those are visible to everyone. Only the newest minor releases do that by themselves.
#include "leader/recovery.h"

#include "observe/log.h"
#include "source/slot.h"

// Whether the snapshot sees a transaction that is still running for everyone else.
static const char is_ahead_sql[] =
    "SELECT true FROM pg_current_snapshot() present, LATERAL ("
    "   SELECT pg_snapshot_xip(present) UNION ALL"
    "   SELECT generate_series(pg_snapshot_xmax(present)::text::bigint, pg_snapshot_xmax($1)::text::bigint - 1)::text::xid8"
    " ) running (xid) WHERE pg_visible_in_snapshot(xid, $1) LIMIT 1";

static bool await_visibility(Db *db, const char *exported, GError **error)
{
    g_autofree char *import =
        g_strdup_printf("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '%s';"
                        "SELECT pg_current_snapshot()",
                        exported);
    g_autoptr(PGresult) snapshot = db_query(db, import, NO_PARAMS, error);
    bool is_ahead = true;
    for (int tries = 1; snapshot && db_ask(db, is_ahead_sql, PARAMS(db_text(snapshot, 0, 0)), &is_ahead, error);
         tries++) {
        if (!is_ahead)
            return true;
        if (tries % 100 == 0)
            log_line(LOG_WARNING, AWAITING_STANDBY);
        g_usleep(20 * MILLISECOND);
    }
    return false;
}

static bool drop_old_slot(const Lease *lease, GError **error)
{
    const char *slot = lease->settings->slot;
    if (!lease_may_replace_slot(lease, error))
        return false;
    return db_run(lease->db, "BEGIN", NO_PARAMS, error) &&
           db_run(lease->db, "SELECT outbox.fence($1, $2)", PARAMS(slot, lease->epoch.text), error) &&
           slot_drop(lease->db, slot, error) && db_run(lease->db, "COMMIT", NO_PARAMS, error);
}

Source *recovery_begin(Lease *lease, Handover *handover, GError **error)
{
    const Settings *settings = lease->settings;
    g_autoptr(Db) replication = slot_connect(lease->db, settings, error);
    // The snapshot lives in an idle transaction of that connection.
    if (!replication || !db_run(replication, "SET idle_in_transaction_session_timeout = 0", NO_PARAMS, error))
        return NULL;
    // Whatever has ended by now is visible to the new snapshot, so this is the watermark once the scan is settled.
    g_autoptr(PGresult) watermarks =
        db_query(lease->db, "SELECT outbox.watermark($1) AS before, pg_snapshot_xmin(pg_current_snapshot()) AS after",
                 PARAMS(settings->slot), error);
    if (!watermarks || !drop_old_slot(lease, error))
        return NULL;
    g_autoptr(PGresult) slot = slot_create(replication, lease->db, settings, settings->slot, SLOT_EXPORTING, error);
    if (!slot)
        return NULL;
    *handover = (Handover){
        .position = db_lsn(slot, 0, db_column(slot, "consistent_point")),
        .watermark = integer_digits(db_integer(watermarks, 0, db_column(watermarks, "after"))),
    };
    ScanBounds bounds = {
        .snapshot = db_text(slot, 0, db_column(slot, "snapshot_name")),
        .watermark = db_text(watermarks, 0, db_column(watermarks, "before")),
    };
    if (!await_visibility(lease->db, bounds.snapshot, error))
        return NULL;
    return scan_open(lease->db, settings, lease->table, bounds, &handover->remaining, error);
}
