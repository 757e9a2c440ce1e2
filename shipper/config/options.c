#include "config/options.h"

#include <string.h>

#include "config/dsn.h"
#include "config/text.h"

static const char *const source_names[] = {"decoder", "pgoutput", "poll", NULL};

// A role's first column is also its name.
static const char *const role_columns[ROLE_COUNT][3] = {
    [ROLE_EVENT_ID] = {"event_id", "id"},
    [ROLE_AGGREGATE_ID] = {"aggregate_id", "aggregateid"},
    [ROLE_PAYLOAD] = {"payload"},
    [ROLE_AGGREGATE_TYPE] = {"aggregate_type", "aggregatetype"},
    [ROLE_EVENT_TYPE] = {"event_type", "type"},
    [ROLE_TRACEPARENT] = {"traceparent"},
    [ROLE_CREATED_AT] = {"created_at"},
    [ROLE_PUBLISHED_AT] = {"published_at"},
};

const char *source_name(SourceKind source)
{
    return source_names[source];
}

static Field *add_field(GPtrArray *fields, const char *name)
{
    Field *field = g_new0(Field, 1);
    field->name = g_strdup(name);
    field->columns = g_ptr_array_new_with_free_func(g_free);
    g_ptr_array_add(fields, field);
    return field;
}

static void free_field(void *data)
{
    Field *field = data;
    g_free(field->name);
    g_ptr_array_unref(field->columns);
    g_free(field);
}

GPtrArray *default_fields(void)
{
    GPtrArray *fields = g_ptr_array_new_with_free_func(free_field);
    for (Role role = 0; role < ROLE_COUNT; role++) {
        Field *field = add_field(fields, role_columns[role][0]);
        for (const char *const *column = role_columns[role]; *column; column++)
            g_ptr_array_add(field->columns, g_strdup(*column));
    }
    return fields;
}

static Field *find_field(const Settings *settings, const char *name, guint first, guint end)
{
    for (guint i = first; i < end; i++) {
        Field *field = settings->fields->pdata[i];
        if (g_str_equal(field->name, name))
            return field;
    }
    return NULL;
}

static void choose_column(Field *field, const char *column)
{
    g_ptr_array_insert(field->columns, (int)field->chosen_count++, g_strdup(column));
}

static bool keep(char **destination, const char *value)
{
    g_free(*destination);
    *destination = g_strdup(value);
    return true;
}

static bool choose(const char *value, const char *when_false, const char *when_true, bool *chosen, GError **error)
{
    if (!g_str_equal(value, when_false) && !g_str_equal(value, when_true))
        return FAIL(error, ERROR_SETTINGS, "\"%s\" is neither %s nor %s", value, when_false, when_true);
    *chosen = g_str_equal(value, when_true);
    return true;
}

static bool apply_dsn(Settings *settings, const char *value, GError **error)
{
    keep(&settings->dsn, value);
    return dsn_check(chomp_line_breaks(settings->dsn), error);
}

static bool apply_brokers(Settings *settings, const char *value, G_GNUC_UNUSED GError **error)
{
    return keep(&settings->brokers, value);
}

static bool apply_topic(Settings *settings, const char *value, GError **error)
{
    settings->topic = topic_template_parse(value, error);
    return settings->topic != NULL;
}

static bool apply_table(Settings *settings, const char *value, G_GNUC_UNUSED GError **error)
{
    return keep(&settings->table, value);
}

// PostgreSQL's own rule, which also makes the name safe in replication commands and metric labels.
static bool apply_slot(Settings *settings, const char *value, GError **error)
{
    size_t length = strlen(value);
    if (length == 0 || length > 63 || strspn(value, G_CSET_a_2_z G_CSET_DIGITS "_") != length)
        return FAIL(error, ERROR_SETTINGS, "\"%s\" is not 1 to 63 lower-case letters, digits and underscores", value);
    return keep(&settings->slot, value);
}

static bool apply_source(Settings *settings, const char *value, GError **error)
{
    for (SourceKind kind = 0; source_names[kind]; kind++) {
        if (g_str_equal(value, source_names[kind])) {
            settings->source = kind;
            return true;
        }
    }
    return FAIL(error, ERROR_SETTINGS, "\"%s\" is not decoder, pgoutput or poll", value);
}

static bool apply_column(Settings *settings, const char *value, GError **error)
{
    g_auto(GStrv) parts = g_strsplit(value, "=", 2);
    Field *field = parts[0] && parts[1] ? find_field(settings, parts[0], 0, ROLE_COUNT) : NULL;
    if (!field)
        return FAIL(error, ERROR_SETTINGS,
                    "\"%s\" is not ROLE=NAME; the roles are event_id, aggregate_id, payload, aggregate_type, "
                    "event_type, traceparent, created_at and published_at",
                    value);
    if (*parts[1])
        choose_column(field, parts[1]);
    else
        field->may_vanish = true;
    return true;
}

static bool apply_header(Settings *settings, const char *value, GError **error)
{
    g_auto(GStrv) parts = g_strsplit(value, ":", 2);
    if (!parts[0] || !*parts[0] || (parts[1] && (!*parts[1] || !g_str_is_ascii(parts[1]))))
        return FAIL(error, ERROR_SETTINGS, "\"%s\" is not COLUMN or COLUMN:NAME with an ASCII name", value);
    const char *name = parts[1] ? parts[1] : parts[0];
    if (find_field(settings, name, ROLE_EVENT_ID, ROLE_AGGREGATE_ID) ||
        find_field(settings, name, ROLE_AGGREGATE_TYPE, ROLE_PUBLISHED_AT))
        return FAIL(error, ERROR_SETTINGS, "header %s is already sent; choose its column with --column %s=NAME", name,
                    name);
    Field *field = find_field(settings, name, ROLE_COUNT, settings->fields->len);
    choose_column(field ? field : add_field(settings->fields, name), parts[0]);
    return true;
}

static bool apply_on_poison(Settings *settings, const char *value, GError **error)
{
    return choose(value, "skip", "hold", &settings->hold_on_poison, error);
}

static bool apply_key_format(Settings *settings, const char *value, GError **error)
{
    return choose(value, "text", "json", &settings->json_keys, error);
}

static bool apply_log_format(Settings *settings, const char *value, GError **error)
{
    return choose(value, "text", "json", &settings->json_logs, error);
}

static bool apply_retention(Settings *settings, const char *value, GError **error)
{
    return duration_parse(value, &settings->retention, error);
}

static bool apply_timeout(Settings *settings, const char *value, GError **error)
{
    return duration_parse(value, &settings->timeout, error);
}

static bool apply_stuck_buffer(Settings *settings, const char *value, GError **error)
{
    return size_parse(value, &settings->stuck_buffer, error);
}

static bool apply_max_connections(Settings *settings, const char *value, GError **error)
{
    guint64 count = 0;
    if (!g_ascii_string_to_unsigned(value, 10, 8, 1000, &count, NULL))
        return FAIL(error, ERROR_SETTINGS, "\"%s\" is not a number from 8 to 1000", value);
    settings->max_connections = (guint)count;
    return true;
}

static bool apply_listen(Settings *settings, const char *value, GError **error)
{
    return address_parse(value, &settings->listen_host, &settings->listen_port, error);
}

static bool apply_property(Settings *settings, const char *value, GError **error)
{
    if (!strchr(value, '='))
        return FAIL(error, ERROR_SETTINGS, "write a Kafka property as -X NAME=VALUE");
    size_t name_length = strcspn(value, "=");
    guint count = g_strv_length(settings->properties);
    for (guint i = 0; i < count; i++) {
        const char *earlier = settings->properties[i];
        if (strncmp(earlier, value, name_length + 1) == 0 && !g_str_equal(earlier, value))
            return FAIL(error, ERROR_SETTINGS, "%.*s is given twice, with different values; keep one", (int)name_length,
                        value);
    }
    settings->properties = g_renew(char *, settings->properties, count + 2);
    settings->properties[count] = g_strdup(value);
    settings->properties[count + 1] = NULL;
    return true;
}

static bool apply_properties(Settings *settings, const char *value, G_GNUC_UNUSED GError **error)
{
    return keep(&settings->properties_path, value);
}

#define SWITCH(member) .switch_offset = offsetof(Settings, member)

const Option options[] = {
    {"dsn", "DSN", "PostgreSQL connection string or URI; libpq's environment if absent", apply_dsn, .is_secret = true},
    {"brokers", "HOST:PORT,...", "Kafka bootstrap servers", .apply = apply_brokers},
    {"topic", "NAME", "topic, or a template with {aggregate_type} and {event_type}", .apply = apply_topic},
    {"table", "NAME", "the outbox table", apply_table, .fallback = DEFAULT_TABLE},
    {"slot", "NAME", "replication slot, and the name of this relay", apply_slot, .fallback = "outbox"},
    {"source", "KIND", "decoder, pgoutput or poll", apply_source, .fallback = "decoder"},
    {"column", "ROLE=NAME", "try this column first for a role", apply_column, .repeats = true},
    {"header", "COLUMN[:NAME]", "send a column as a header", apply_header, .repeats = true},
    {"on-poison", "POLICY", "hold an aggregate's later events, or skip to let them pass", apply_on_poison,
     .fallback = "hold"},
    {"key-format", "FORMAT", "text, or json for the keys of Kafka Connect's JSON converter", apply_key_format,
     .fallback = "text"},
    {"retention", "DURATION", "how long delivered events stay in the table", apply_retention, .fallback = "7d"},
    {"stuck-buffer", "SIZE", "memory for events that wait for a partition while others flow", apply_stuck_buffer,
     .fallback = "64MB"},
    {"max-connections", "COUNT", "the most connections to one broker", apply_max_connections, .fallback = "64"},
    {"listen", "ADDRESS", "where /metrics, /livez and /readyz are served", apply_listen, .fallback = "127.0.0.1:9745"},
    {"property", "NAME=VALUE", "a librdkafka property", apply_property, .letter = 'X', .repeats = true,
     .is_secret = true},
    {"properties", "FILE", "a file of librdkafka properties", apply_properties, .letter = 'F'},
    {"log-format", "FORMAT", "text or json", apply_log_format, .fallback = "text"},
    {"no-prefilter", NULL, "have the plugin decode other tables too before it drops them", SWITCH(no_prefilter),
     .commands = "run, tail, check, drop"},
    {"no-cork", NULL, "have the plugin send each frame at once, even in a backlog", SWITCH(no_cork),
     .commands = "run, tail, check, drop"},
    {"no-upkeep", NULL, "leave partitions and pruning to the maintain command", SWITCH(no_upkeep),
     .commands = "run, init, check"},
    {"allow-unlimited-wal", NULL, "accept an unlimited max_slot_wal_keep_size", SWITCH(allow_unlimited_wal),
     .commands = "init, check"},
    {"ship-existing", NULL, "have the next run send the rows already in the table", SWITCH(ship_existing),
     .commands = "init"},
    {"skip-existing", NULL, "send only new rows", SWITCH(skip_existing), .commands = "init"},
    {"manage-partitions", NULL, "adopt your daily-partitioned table for upkeep", SWITCH(manage_partitions),
     .commands = "init"},
    {"prune-published", NULL, "let upkeep delete a polled table's published rows", SWITCH(prune_published),
     .commands = "init"},
    {"allow-unordered-recovery", NULL, "accept a table that cannot give the order of its rows",
     SWITCH(allow_unordered_recovery), .commands = "init, check"},
    {"accept-changes", NULL, "accept another cluster, topic, key or headers", SWITCH(accept_changes),
     .commands = "init"},
    {"acknowledge-loss", NULL, "clear a report of possible loss, or give up a stream that cannot be decoded",
     SWITCH(acknowledge_loss), .commands = "init"},
    {"json", NULL, "print JSON", SWITCH(json), .commands = "status, dlq list"},
    {"all", NULL, "retry every failed row; list resolved rows too", SWITCH(all), .commands = "dlq retry, dlq list"},
    {"timeout", "DURATION", "how long to wait without progress", apply_timeout, .commands = "dlq retry",
     .fallback = "60s"},
    {"force", NULL, "even with events undelivered", SWITCH(force), .commands = "drop"},
};

const size_t option_count = G_N_ELEMENTS(options);
