#include "config/settings.h"

#include <libpq-fe.h>
#include <string.h>

#include "config/text.h"

typedef bool (*Apply)(Settings *settings, const char *value, GError **error);

// One row feeds the parser, the environment and the help. A switch has an offset, any other option a function.
typedef struct {
    const char *name;
    const char *placeholder;
    const char *help;
    Apply apply;
    const char *fallback;
    size_t switch_offset;
    char letter;
    bool repeats;
} Option;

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

static Field *add_field(Settings *settings, const char *name)
{
    Field *field = g_new0(Field, 1);
    field->name = g_strdup(name);
    field->columns = g_ptr_array_new_with_free_func(g_free);
    g_ptr_array_add(settings->fields, field);
    return field;
}

static void free_field(void *data)
{
    Field *field = data;
    g_free(field->name);
    g_ptr_array_unref(field->columns);
    g_free(field);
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
    *chosen = g_str_equal(value, when_true);
    return *chosen || g_str_equal(value, when_false) ||
           FAIL(error, ERROR_SETTINGS, "\"%s\" is neither %s nor %s", value, when_false, when_true);
}

static bool apply_dsn(Settings *settings, const char *value, GError **error)
{
    // libpq's own message may quote a password. A bare word is a database name.
    PQconninfoOption *parsed = PQconninfoParse(value, NULL);
    bool valid = parsed || !strpbrk(value, "=/");
    PQconninfoFree(parsed);
    if (!valid)
        return FAIL(error, ERROR_SETTINGS,
                    "not a connection string; write it like \"host=db dbname=shop user=me\" or "
                    "postgresql://me@db/shop, with special characters percent-encoded");
    return keep(&settings->dsn, value);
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
    choose_column(field ? field : add_field(settings, name), parts[0]);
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
    if (!g_ascii_string_to_unsigned(value, 10, 3, 1000, &count, NULL))
        return FAIL(error, ERROR_SETTINGS, "\"%s\" is not a number from 3 to 1000", value);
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
    guint count = g_strv_length(settings->properties);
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

static const Option options[] = {
    {"dsn", "DSN", "PostgreSQL connection string or URI; libpq's environment if absent", .apply = apply_dsn},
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
    {"property", "NAME=VALUE", "a librdkafka property", apply_property, .letter = 'X', .repeats = true},
    {"properties", "FILE", "a file of librdkafka properties", apply_properties, .letter = 'F'},
    {"log-format", "FORMAT", "text or json", apply_log_format, .fallback = "text"},
    {"no-prefilter", NULL, "run, tail: have the plugin decode other tables too before it drops them",
     SWITCH(no_prefilter)},
    {"no-cork", NULL, "run, tail: have the plugin send each frame at once, even in a backlog", SWITCH(no_cork)},
    {"no-upkeep", NULL, "run: leave partitions and pruning to the maintain command", SWITCH(no_upkeep)},
    {"allow-unlimited-wal", NULL, "init, check: accept an unlimited max_slot_wal_keep_size",
     SWITCH(allow_unlimited_wal)},
    {"ship-existing", NULL, "init: have the next run send the rows already in the table", SWITCH(ship_existing)},
    {"skip-existing", NULL, "init: send only new rows", SWITCH(skip_existing)},
    {"manage-partitions", NULL, "init: adopt your daily-partitioned table for upkeep", SWITCH(manage_partitions)},
    {"prune-published", NULL, "init: let upkeep delete a polled table's published rows", SWITCH(prune_published)},
    {"allow-unordered-recovery", NULL, "init: accept a table that cannot give the order of its rows",
     SWITCH(allow_unordered_recovery)},
    {"accept-changes", NULL, "init: accept another cluster, topic, key or headers", SWITCH(accept_changes)},
    {"acknowledge-loss", NULL, "init: clear a report of possible loss, or give up a stream that cannot be decoded",
     SWITCH(acknowledge_loss)},
    {"json", NULL, "status, dlq list: print JSON", SWITCH(json)},
    {"all", NULL, "dlq retry: every failed row; dlq list: resolved rows too", SWITCH(all)},
    {"timeout", "DURATION", "dlq retry: how long to wait without progress", apply_timeout, .fallback = "60s"},
    {"force", NULL, "drop: even with events undelivered", SWITCH(force)},
};

#define OPTION_COUNT G_N_ELEMENTS(options)

static bool apply_value(Settings *settings, const Option *option, const char *value, GError **error)
{
    if (option->apply)
        return option->apply(settings, value, error);
    static const char *const yes[] = {"true", "1", "yes", "on", NULL};
    static const char *const no[] = {"false", "0", "no", "off", NULL};
    g_autofree char *word = g_ascii_strdown(value, -1);
    G_STRUCT_MEMBER(gboolean, settings, option->switch_offset) = g_strv_contains(yes, word);
    return g_strv_contains(yes, word) || g_strv_contains(no, word) ||
           FAIL(error, ERROR_SETTINGS, "\"%s\" is neither true nor false", value);
}

static bool apply_values(Settings *settings, const Option *option, char **values, const char *origin, GError **error)
{
    for (char **value = values; *value; value++) {
        if ((option->repeats || !value[1]) && !apply_value(settings, option, *value, error)) {
            g_prefix_error(error, "%s: ", origin);
            return false;
        }
    }
    return true;
}

static bool apply_option(Settings *settings, const Option *option, char **given, GError **error)
{
    if (given) {
        g_autofree char *flag = g_strconcat("--", option->name, NULL);
        return apply_values(settings, option, given, flag, error);
    }
    if (!option->apply && G_STRUCT_MEMBER(gboolean, settings, option->switch_offset))
        return true;

    g_autofree char *upper = g_strdelimit(g_ascii_strup(option->name, -1), "-", '_');
    g_autofree char *variable = g_strconcat("OUTBOX_", upper, NULL);
    g_autofree char *value = NULL;
    if (!environment_read(variable, &value, error))
        return false;
    if (!value)
        return !option->fallback || apply_value(settings, option, option->fallback, error);

    g_auto(GStrv) values = g_strsplit(value, ",", option->repeats ? -1 : 1);
    for (char **item = values; *item; item++)
        g_strstrip(*item);
    bool applied = apply_values(settings, option, values, variable, error);
    if (option->apply == apply_dsn)
        g_clear_pointer(&settings->dsn, g_free); // read again at each connection
    return applied;
}

static bool parse_flags(Settings *settings, const char *summary, char ***given, GError **error)
{
    GOptionEntry entries[OPTION_COUNT + 2] = {0};
    g_autoptr(GStringChunk) helps = g_string_chunk_new(1024);
    for (size_t i = 0; i < OPTION_COUNT; i++) {
        const Option *option = &options[i];
        g_autofree char *help =
            option->fallback ? g_strdup_printf("%s (default %s)", option->help, option->fallback) : NULL;
        // File names are the one kind of argument that GLib passes through whatever the locale.
        entries[i] = (GOptionEntry){
            .long_name = option->name,
            .short_name = option->letter,
            .arg = option->apply ? G_OPTION_ARG_FILENAME_ARRAY : G_OPTION_ARG_NONE,
            .arg_data = option->apply ? (void *)&given[i] : G_STRUCT_MEMBER_P(settings, option->switch_offset),
            .description = help ? g_string_chunk_insert(helps, help) : option->help,
            .arg_description = option->placeholder,
        };
    }
    entries[OPTION_COUNT] =
        (GOptionEntry){"version", 0, 0, G_OPTION_ARG_NONE, &settings->version, "print the version", NULL};

    g_autoptr(GOptionContext) context = g_option_context_new("COMMAND");
    g_option_context_set_summary(context, summary);
    g_option_context_set_description(
        context, "Each option is also a variable, such as OUTBOX_BROKERS, and each Kafka property too, such as\n"
                 "OUTBOX_KAFKA_SASL_PASSWORD. Add _FILE to a variable's name to read its value from a file.");
    g_option_context_add_main_entries(context, entries, NULL);
    g_autoptr(GError) cause = NULL;
    if (g_option_context_parse_strv(context, &settings->arguments, &cause))
        return true;
    // What follows the sign in a mistyped option may be a secret.
    return FAIL(error, ERROR_SETTINGS, "%.*s; see outbox-shipper --help", (int)strcspn(cause->message, "="),
                cause->message);
}

Settings *settings_parse(char **argv, const char *summary, GError **error)
{
    g_autoptr(Settings) settings = g_new0(Settings, 1);
    settings->arguments = g_strdupv(argv);
    settings->properties = g_new0(char *, 1);
    settings->fields = g_ptr_array_new_with_free_func(free_field);
    for (Role role = 0; role < ROLE_COUNT; role++) {
        Field *field = add_field(settings, role_columns[role][0]);
        for (const char *const *column = role_columns[role]; *column; column++)
            g_ptr_array_add(field->columns, g_strdup(*column));
    }

    char **given[OPTION_COUNT] = {0};
    bool valid = parse_flags(settings, summary, given, error);
    for (size_t i = 0; i < OPTION_COUNT; i++) {
        valid = valid && apply_option(settings, &options[i], given[i], error);
        g_strfreev(given[i]);
    }
    if (!valid)
        return NULL;
    if (settings->ship_existing && settings->skip_existing)
        return FAIL_NULL(error, ERROR_SETTINGS, "--ship-existing and --skip-existing exclude each other; keep one");

    char **with_program = settings->arguments;
    settings->arguments = g_strdupv(with_program + 1);
    g_strfreev(with_program);
    return g_steal_pointer(&settings);
}

void settings_free(Settings *settings)
{
    g_strfreev(settings->arguments);
    g_strfreev(settings->properties);
    g_ptr_array_unref(settings->fields);
    g_clear_pointer(&settings->topic, topic_template_free);
    g_free(settings->dsn);
    g_free(settings->brokers);
    g_free(settings->table);
    g_free(settings->slot);
    g_free(settings->listen_host);
    g_free(settings->properties_path);
    g_free(settings);
}

char *settings_dsn(const Settings *settings, GError **error)
{
    char *dsn = g_strdup(settings->dsn);
    if (!dsn && !environment_read("OUTBOX_DSN", &dsn, error))
        return NULL;
    return dsn ? dsn : g_strdup("");
}
