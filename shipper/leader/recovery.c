#include "leader/recovery.h"

#include "source/slot.h"

Source *recovery_begin(Lease *lease, Handover *handover, GError **error)
{
    const Settings *settings = lease->settings;
    g_autoptr(Db) replication = slot_connect(lease->db, settings, error);
    if (!replication)
        return NULL;
    // Whatever has ended by now is visible to the snapshot, so this is the watermark once the scan is settled.
    g_autoptr(PGresult) marks =
        db_query(lease->db, "SELECT outbox.watermark($1), pg_snapshot_xmin(pg_current_snapshot())",
                 PARAMS(settings->slot), error);
    if (!marks || !slot_drop(lease->db, settings->slot, error))
        return NULL;
    g_autoptr(PGresult) slot = slot_create(replication, lease->db, settings, settings->slot, SLOT_EXPORTING, error);
    if (!slot)
        return NULL;
    *handover = (Handover){db_lsn(slot, 0, 1), integer_digits(db_integer(marks, 0, 1)), 0};
    ScanBounds bounds = {db_text(slot, 0, 2), db_text(marks, 0, 0)};
    return scan_open(lease->db, settings, lease->table, bounds, &handover->remaining, error);
}
