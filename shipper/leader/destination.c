// Consumers depend on where records go, so a typo or a half-finished rollout must not change it. Each leader stores its
// topic, key and headers. They bind from the first delivery, which also stores the cluster's id; from then on an
// instance that differs may not lead, until `init --accept-changes` stores the new ones. Those bind at once, or the old
// leader would come back with its own.
//
// Some differences change nothing for consumers and need no consent: an added header, and a key or header that is now
// taken from another column because its own was renamed or dropped.
#include "leader/destination.h"

#include "observe/log.h"
#include "record/event_json.h"
#include "record/shape.h"

#define ACCEPT_CHANGES "correct this shipper's options, or run outbox-shipper init --accept-changes with those options"

// See record/shape.h.
#define KEY_PREFIX "column "
#define KEY_FORM " as "
#define HEADER_SOURCE " from column "

static json_t *describe(const Settings *settings, const Table *table)
{
    g_autoptr(GPtrArray) shapes = shape_headers(settings, table);
    json_t *headers = json_array();
    for (guint i = 0; i < shapes->len; i++)
        json_array_append_new(headers, json_taking(g_utf8_make_valid(shapes->pdata[i], -1)));
    g_autofree char *key = shape_key(settings, table);
    return json_pack("{ss* so so}", "topic", settings->topic ? settings->topic->text : NULL, "key",
                     json_taking(g_utf8_make_valid(key, -1)), "headers", headers);
}

static const char *member(const json_t *destination, const char *name)
{
    return json_string_value(json_object_get(destination, name));
}

static bool keeps_key(const char *stored, const char *wanted, const Table *table)
{
    const char *form = g_strrstr(stored, KEY_FORM);
    if (!form || !g_str_has_prefix(stored, KEY_PREFIX) || g_str_equal(stored, wanted))
        return g_str_equal(stored, wanted);
    const char *start = stored + strlen(KEY_PREFIX);
    g_autofree char *column = g_strndup(start, (gsize)MAX(form - start, 0));
    return layout_find(table->layout, column) < 0 && g_str_has_suffix(wanted, form);
}

static bool keeps_header(const char *stored, const json_t *wanted, const Settings *settings, const Table *table)
{
    for (size_t i = 0; i < json_array_size(wanted); i++) {
        if (g_str_equal(stored, json_string_value(json_array_get(wanted, i))))
            return true;
    }
    const char *source = strstr(stored, HEADER_SOURCE);
    if (!source || layout_find(table->layout, source + strlen(HEADER_SOURCE)) >= 0)
        return false;
    g_autofree char *name = g_strndup(stored, (gsize)(source - stored));
    for (guint i = 0; i < settings->fields->len; i++) {
        if (g_str_equal(name, ((const Field *)settings->fields->pdata[i])->name))
            return true;
    }
    return false;
}

static void compare(const json_t *stored, const json_t *wanted, const Settings *settings, const Table *table,
                    GPtrArray *changes)
{
    const char *topic = member(stored, "topic");
    if (topic && member(wanted, "topic") && !g_str_equal(topic, member(wanted, "topic")))
        g_ptr_array_add(changes, g_strdup_printf("the topic changes from %s to %s", topic, member(wanted, "topic")));
    const char *key = member(stored, "key");
    if (key && !keeps_key(key, member(wanted, "key"), table))
        g_ptr_array_add(changes, g_strdup_printf("the key changes from %s to %s", key, member(wanted, "key")));
    const json_t *headers = json_object_get(stored, "headers");
    for (size_t i = 0; i < json_array_size(headers); i++) {
        const char *header = json_string_value(json_array_get(headers, i));
        if (header && !keeps_header(header, json_object_get(wanted, "headers"), settings, table))
            g_ptr_array_add(changes, g_strdup_printf("header %s is no longer sent", header));
    }
}

typedef struct {
    json_t *destination; // NULL if there is none
    char *cluster;       // likewise
    bool binds;
} Stored;

static void stored_clear(Stored *stored)
{
    json_decref(stored->destination);
    g_free(stored->cluster);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Stored, stored_clear)

static bool read_stored(Db *db, const Settings *settings, const Table *table, Stored *stored, GError **error)
{
    g_autoptr(PGresult) row = db_query(db,
                                       "SELECT destination, kafka_cluster, kafka_cluster IS NOT NULL OR"
                                       " destination_accepted AS binds FROM outbox.slots WHERE slot = $1",
                                       PARAMS(settings->slot), error);
    if (!row || PQntuples(row) == 0)
        return row != NULL;
    const char *text = db_text(row, 0, db_column(row, "destination"));
    stored->destination = text ? json_loads(text, 0, NULL) : NULL;
    stored->cluster = g_strdup(db_text(row, 0, db_column(row, "kafka_cluster")));
    stored->binds = db_bool(row, 0, db_column(row, "binds"));
    // A slot that has shipped without storing its key sent a bytea as hex.
    if (stored->destination && !member(stored->destination, "key") && shape_key_is_bytea(table)) {
        json_object_set_new(stored->destination, "key", json_string("a bytea as hex text"));
        stored->binds = true;
    }
    return true;
}

static bool refuse(const Settings *settings, const char *changes, GError **error)
{
    return FAIL(error, ERROR_SETTINGS, "slot \"%s\" is bound to other options, and with these %s; " ACCEPT_CHANGES,
                settings->slot, changes);
}

bool destination_verify(Db *db, const Settings *settings, const Table *table, GError **error)
{
    g_auto(Stored) stored = {0};
    if (!read_stored(db, settings, table, &stored, error))
        return false;
    if (!stored.binds)
        return true;
    g_autoptr(json_t) wanted = describe(settings, table);
    g_autoptr(GPtrArray) changes = g_ptr_array_new_with_free_func(g_free);
    compare(stored.destination, wanted, settings, table, changes);
    if (changes->len == 0)
        return true;
    g_ptr_array_add(changes, NULL);
    g_autofree char *all = g_strjoinv(", and ", (char **)changes->pdata);
    return refuse(settings, all, error);
}

static char *describe_cluster_change(const char *bound, const char *ours)
{
    if (!bound || !*bound || !ours || g_str_equal(bound, ours))
        return NULL;
    return g_strdup_printf("the Kafka cluster changes from %s to %s", bound, *ours ? ours : "one with no id");
}

bool destination_verify_cluster(const char *bound, const char *ours, const Settings *settings, GError **error)
{
    g_autofree char *change = describe_cluster_change(bound, ours);
    return change ? refuse(settings, change, error) : true;
}

// Call in a transaction. There may be millions of dead letters to move, so the connection's timeout does not apply.
static bool store(Db *db, const Settings *settings, const json_t *destination, GError **error)
{
    if (!db_run(db, "SET LOCAL statement_timeout = 0", NO_PARAMS, error))
        return false;
    g_autofree char *text = json_dumps(destination, JSON_COMPACT);
    Micros timeout = db->timeout;
    db->timeout = HOUR;
    g_autoptr(PGresult) moved =
        db_query(db, "SELECT outbox.set_destination($1, $2)", PARAMS(settings->slot, text), error);
    db->timeout = timeout;
    if (moved && db_integer(moved, 0, 0) > 0)
        log_line(LOG_INFO, "%s dead letters follow the new topic", db_text(moved, 0, 0));
    return moved != NULL;
}

bool destination_remember(Db *db, const Settings *settings, const Table *table, const char *epoch, GError **error)
{
    g_autoptr(json_t) wanted = describe(settings, table);
    return db_run(db, "BEGIN", NO_PARAMS, error) &&
           db_run(db, "SELECT outbox.fence($1, $2)", PARAMS(settings->slot, epoch), error) &&
           store(db, settings, wanted, error) && db_run(db, "COMMIT", NO_PARAMS, error);
}

bool destination_accept(Db *db, const Settings *settings, const Table *table, const char *cluster, GPtrArray *changes,
                        GError **error)
{
    g_auto(Stored) stored = {0};
    if (!db_run(db, "BEGIN", NO_PARAMS, error) ||
        !db_run(db, "SELECT FROM outbox.slots WHERE slot = $1 FOR UPDATE", PARAMS(settings->slot), error) ||
        !read_stored(db, settings, table, &stored, error))
        return false;
    g_autoptr(json_t) wanted = describe(settings, table);
    if (!settings->topic && member(stored.destination, "topic"))
        json_object_set(wanted, "topic", json_object_get(stored.destination, "topic"));
    compare(stored.destination, wanted, settings, table, changes);
    char *cluster_change = describe_cluster_change(stored.cluster, cluster);
    if (cluster_change)
        g_ptr_array_add(changes, cluster_change);
    if (changes->len == 0)
        return db_run(db, "ROLLBACK", NO_PARAMS, error);
    return db_run(db,
                  "UPDATE outbox.slots SET epoch = epoch + 1, destination_accepted = true,"
                  " kafka_cluster = coalesce($2, kafka_cluster) WHERE slot = $1",
                  PARAMS(settings->slot, cluster_change ? cluster : NULL), error) &&
           store(db, settings, wanted, error) && db_run(db, "COMMIT", NO_PARAMS, error);
}
