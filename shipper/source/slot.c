#include "source/slot.h"

#include "observe/log.h"

Db *slot_connect(Db *db, const Settings *settings, GError **error)
{
    g_autoptr(GError) cause = NULL;
    Db *replication = db_connect_beside(settings, db, true, 30 * SECOND, &cause);
    if (replication)
        return replication;
    // Managed servers grant this in their own ways, so the attribute is looked at only after a refusal.
    bool lacks_attribute = false;
    db_ask(db, "SELECT NOT (rolreplication OR rolsuper) FROM pg_roles WHERE rolname = session_user", NO_PARAMS,
           &lacks_attribute, NULL);
    char *role = lacks_attribute ? PQescapeIdentifier(db->conn, PQuser(db->conn), strlen(PQuser(db->conn))) : NULL;
    if (role)
        g_set_error(error, SHIPPER_ERROR, ERROR_SETTINGS,
                    "%s; run: ALTER ROLE %s REPLICATION (it is not inherited from a group; on RDS, GRANT "
                    "rds_replication)",
                    cause->message, role);
    else
        g_propagate_error(error, g_steal_pointer(&cause));
    PQfreemem(role);
    return NULL;
}

const char *slot_plugin(const Settings *settings)
{
    return settings->source == SOURCE_PGOUTPUT ? "pgoutput" : "outbox_decoder";
}

bool slot_verify_server(const Db *db, const Settings *settings, GError **error)
{
    // As in the plugin's compat.h. Earlier ones decode with stale catalog caches, or stall on TOAST chunks.
    static const int oldest_releases[] = {150014, 160010, 170006};
    int running = PQserverVersion(db->conn);
    for (size_t i = 0; settings->source == SOURCE_DECODER && i < G_N_ELEMENTS(oldest_releases); i++) {
        int major = oldest_releases[i] / 10000;
        if (running / 10000 == major && running < oldest_releases[i])
            return FAIL(error, ERROR_SETTINGS,
                        "PostgreSQL %d.%d has faults of logical decoding under which outbox_decoder can lose events "
                        "or stall; upgrade the server to %d.%d or later, or " USE_PGOUTPUT,
                        major, running % 10000, major, oldest_releases[i] % 10000);
    }
    return true;
}

void slot_explain(GError **error)
{
    static const struct {
        const char *sqlstate;
        const char *subject; // which the message must name; it stands untranslated in any language
        const char *remedy;
    } remedies[] = {
        {"58P01", "outbox_decoder", "install the plugin on the database server (make install), or " USE_PGOUTPUT},
        {"42501", "outbox_decoder",
         "add outbox_decoder to output_plugin_libraries, keeping the entries that SHOW output_plugin_libraries "
         "lists: ALTER SYSTEM SET output_plugin_libraries = pgoutput, test_decoding, outbox_decoder; SELECT "
         "pg_reload_conf(). On a managed server, " USE_PGOUTPUT},
        {"22023", "outbox_decoder has no option",
         "the plugin is older than this shipper; install the plugin of release " VERSION " on the database server, "
         "which needs no restart"},
        {"53400", "", "drop a slot that nobody uses, or raise max_replication_slots and restart"},
    };
    for (size_t i = 0; error && i < G_N_ELEMENTS(remedies); i++) {
        if (db_error_is(*error, remedies[i].sqlstate) && strstr((*error)->message, remedies[i].subject)) {
            g_autoptr(GError) cause = g_steal_pointer(error);
            g_set_error(error, SHIPPER_ERROR, ERROR_SETTINGS, "%s; %s", cause->message, remedies[i].remedy);
        }
    }
}

PGresult *slot_create(Db *replication, Db *db, const Settings *settings, const char *name, SlotKind kind,
                      GError **error)
{
    bool failover = kind != SLOT_TEMPORARY && PQserverVersion(replication->conn) >= 170000;
    g_autofree char *command =
        g_strdup_printf("CREATE_REPLICATION_SLOT \"%s\" %s LOGICAL %s (SNAPSHOT '%s'%s)", name,
                        kind == SLOT_TEMPORARY ? "TEMPORARY" : "", slot_plugin(settings),
                        kind == SLOT_EXPORTING ? "export" : "nothing", failover ? ", FAILOVER" : "");
    if (!db_send(replication, command, NO_PARAMS, error))
        return NULL;
    while (!db_wait(replication, 2 * SECOND)) {
        log_line(LOG_WARNING, "creating slot \"%s\" waits for open and prepared transactions to end", name);
        if (!db_run(db, "SELECT", NO_PARAMS, error))
            return NULL;
    }
    PGresult *created = db_finish(replication, error);
    if (!created)
        slot_explain(error);
    return created;
}

bool slot_drop(Db *db, const char *name, GError **error)
{
    return db_run(db,
                  "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots"
                  " WHERE slot_name = $1 AND database = current_database()",
                  PARAMS(name), error);
}

static char *requested_columns(const Settings *settings)
{
    GString *list = g_string_new(NULL);
    for (guint i = 0; i < settings->fields->len; i++) {
        const Field *field = settings->fields->pdata[i];
        for (guint j = 0; i != ROLE_PUBLISHED_AT && j < field->columns->len; j++) {
            g_autofree char *quoted = quote_identifier(field->columns->pdata[j]);
            g_string_append_printf(list, "%s%s", list->len ? "," : "", quoted);
        }
    }
    return g_string_free(list, FALSE);
}

static void add_option(GPtrArray *options, const char *name, char *value)
{
    g_ptr_array_add(options, g_strdup(name));
    g_ptr_array_add(options, value);
}

GPtrArray *slot_options(const Settings *settings, const Table *table, bool no_prefilter)
{
    GPtrArray *options = g_ptr_array_new_with_free_func(g_free);
    if (settings->source == SOURCE_PGOUTPUT) {
        add_option(options, "proto_version", g_strdup("1"));
        add_option(options, "publication_names", quote_identifier(settings->slot));
        return options;
    }
    add_option(options, "version", g_strdup("1"));
    add_option(options, "table", g_strdup(table->name));
    add_option(options, "columns", requested_columns(settings));
    add_option(options, "cork", g_strdup(settings->no_cork ? "off" : "on"));
    if (no_prefilter)
        add_option(options, "prefilter", g_strdup("off"));
    return options;
}
