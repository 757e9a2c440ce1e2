#include "leader/health.h"

#include "leader/lease.h"

static const char health_sql[] =
    "SELECT json_build_object("
    "   'slot', s.slot, 'source', s.source, 'table', s.table_name,"
    "   'running', running,"
    "   'slot_lost', outbox.slot_loss(s.slot), 'recovering', s.recovering,"
    "   'lag_bytes', CASE WHEN s.source <> 'poll' AND NOT s.recovering THEN greatest(wal.lsn - s.position, 0) END,"
    "   'lag_seconds', CASE WHEN running AND NOT s.recovering AND (r.active OR s.source = 'poll')"
    "                       THEN coalesce(round(extract(epoch FROM now() - s.waiting_since)), 0) END,"
    "   'wal_held_bytes', wal.lsn - r.restart_lsn,"
    "   'wal_headroom_bytes', r.safe_wal_size,"
    "   'wal_bytes_per_second', round(wal.rate),"
    "   'seconds_until_wal_limit', round(greatest(r.safe_wal_size, 0 * r.safe_wal_size) / nullif(wal.rate, 0)),"
    "   'dead_letters', (SELECT json_build_object('failed', count(*) FILTER (WHERE state = 'failed'),"
    "                                             'held', count(*) FILTER (WHERE state = 'held'),"
    "                                             'retrying', count(*) FILTER (WHERE state = 'retrying'))"
    "                    FROM public.outbox_dlq WHERE slot = s.slot AND resolved_at IS NULL),"
    "   'partition_days_ahead', floor(extract(epoch FROM outbox.partitions_end(to_regclass(s.table_name)) - now()) / 86400))"
    " FROM outbox.slots s"
    " LEFT JOIN pg_replication_slots r ON r.slot_name = s.slot::name AND s.source <> 'poll',"
    " LATERAL (SELECT lsn, greatest(lsn - s.older_wal, 0)"
    "                           / greatest(extract(epoch FROM now() - s.older_wal_at), 1) AS rate"
    "          FROM pg_current_wal_lsn() lsn) wal,"
    " LATERAL (SELECT count(*) > 0 AS running FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 2"
    "            AND classid = " LEADER_LOCK " AND objid = hashtext(s.slot)::oid"
    "            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())) leader"
    " WHERE s.slot = $1";

json_t *health_read(Db *db, const Settings *settings, GError **error)
{
    g_autoptr(PGresult) result = db_query(db, health_sql, PARAMS(settings->slot), error);
    if (!result)
        return NULL;
    if (PQntuples(result) == 0)
        return FAIL_NULL(error, ERROR_SETTINGS, SLOT_NOT_SET_UP, settings->slot);
    g_autofree char *text = g_utf8_make_valid(db_text(result, 0, 0), -1);
    return json_loads(text, 0, NULL);
}
