#include "db/migrate.h"

static const struct {
    const char *name;
    const char *sql;
} migrations[] = {
#include "migrations.inc"
};

// Creates the default table, so it is for those who use that one.
#define DEFAULT_TABLE_MIGRATION "0003_outbox_events.sql"

static bool read_versions(Db *db, PGresult **versions, GError **error)
{
    bool installed = false;
    if (!db_ask(db, "SELECT to_regclass('outbox.migrations') IS NOT NULL", NO_PARAMS, &installed, error))
        return false;
    *versions =
        db_query(db, installed ? "SELECT version FROM outbox.migrations ORDER BY 1 DESC" : "SELECT 1 WHERE false",
                 NO_PARAMS, error);
    if (*versions && PQntuples(*versions) > 0 && db_integer(*versions, 0, 0) > (int64_t)G_N_ELEMENTS(migrations))
        return FAIL(error, ERROR_SETTINGS,
                    "schema outbox is from a later release than " VERSION "; upgrade the shipper");
    return *versions != NULL;
}

static bool installed_versions(Db *db, PGresult **versions, GError **error)
{
    g_autoptr(GError) cause = NULL;
    if (read_versions(db, versions, &cause))
        return true;
    const char *user = PQuser(db->conn);
    char *role = db_error_is(cause, "42501") ? PQescapeIdentifier(db->conn, user, strlen(user)) : NULL;
    if (role)
        g_set_error(error, SHIPPER_ERROR, ERROR_SETTINGS,
                    "%s; run: GRANT USAGE ON SCHEMA outbox TO %s; GRANT SELECT ON ALL TABLES IN SCHEMA outbox TO %s",
                    cause->message, role, role);
    else
        g_propagate_error(error, g_steal_pointer(&cause));
    PQfreemem(role);
    return false;
}

static bool lists(const PGresult *versions, size_t version)
{
    for (int row = 0; row < PQntuples(versions); row++) {
        if (db_integer(versions, row, 0) == (int64_t)version)
            return true;
    }
    return false;
}

bool migrations_apply(Db *db, const Settings *settings, GError **error)
{
    g_autoptr(PGresult) versions = NULL;
    if (!db_run(db, "SELECT pg_advisory_lock(1869968484, 0)", NO_PARAMS, error) ||
        !db_run(db, "BEGIN", NO_PARAMS, error) || !installed_versions(db, &versions, error))
        return false;
    bool default_table = g_str_equal(settings->table, DEFAULT_TABLE) || g_str_equal(settings->table, "outbox_events");
    for (size_t i = 0; i < G_N_ELEMENTS(migrations); i++) {
        if (lists(versions, i + 1) || (!default_table && g_str_equal(migrations[i].name, DEFAULT_TABLE_MIGRATION)))
            continue;
        if (!db_run(db, migrations[i].sql, NO_PARAMS, error)) {
            g_prefix_error(error, "cannot apply %s, which needs CREATE on the database and on schema public: ",
                           migrations[i].name);
            return false;
        }
    }
    return db_run(db, "COMMIT", NO_PARAMS, error);
}

bool migrations_verify(Db *db, GError **error)
{
    g_autoptr(PGresult) versions = NULL;
    if (!installed_versions(db, &versions, error))
        return false;
    if (PQntuples(versions) == 0)
        return FAIL(error, ERROR_SETTINGS, "database %s is not set up; run outbox-shipper init", PQdb(db->conn));
    if (!lists(versions, G_N_ELEMENTS(migrations)))
        return FAIL(error, ERROR_SETTINGS, "schema outbox is from an earlier release; run outbox-shipper init");
    return true;
}

bool migrations_are_behind(Db *db)
{
    g_autoptr(PGresult) versions = NULL;
    return read_versions(db, &versions, NULL) && PQntuples(versions) > 0 && !lists(versions, G_N_ELEMENTS(migrations));
}
