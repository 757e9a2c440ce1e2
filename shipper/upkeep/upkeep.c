// Upkeep needs no lease: `maintain` runs it from anywhere, and a former leader's pass is no different from that. An
// advisory lock keeps two passes apart, and the server ends a session that stalls with it. Nothing is removed on the
// strength of what the leader knows. Each removal is decided from what is stored: watermarks, marks, dead letters and
// the slot's consent, which is read again for each batch.
#include "db/migrate.h"
#include "observe/log.h"
#include "upkeep/pass.h"

void keep_first(GError **first, GError *failure)
{
    if (first && !*first)
        *first = failure;
    else
        g_error_free(failure);
}

char *same_event_id_sql(const Table *table)
{
    g_autofree char *id = table_column_sql(table, ROLE_EVENT_ID);
    return g_strdup_printf("coalesce(letter.original_event_id, letter.event_id, '') = concat(source.%s) COLLATE \"C\"",
                           id);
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
    if (!db || !migrations_verify(db, error))
        return false;
    g_autoptr(Table) table = table_describe(db, settings, error);
    if (!table || !take_turn(db, table, error))
        return false;
    g_autofree char *retention = g_strdup_printf("%" G_GINT64_FORMAT " ms", settings->retention / MILLISECOND);
    Pass pass = {db, settings, table, retention};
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
