// A flag wins over its variable, and that over the default. Nothing that the user gave is dropped in silence: a flag
// that contradicts itself or a misspelt variable is an error, and a flag that the command has no use for is a warning.
#include "config/settings.h"

#include <string.h>

#include "config/dsn.h"
#include "config/options.h"
#include "config/spelling.h"
#include "config/text.h"
#include "observe/log.h"

// What the command line has for one option.
typedef struct {
    char **values;
    gboolean is_on;
} Flag;

static const char *const yes[] = {"true", "1", "yes", "on", NULL};
static const char *const no[] = {"false", "0", "no", "off", NULL};

static bool is_given(const Flag *flag)
{
    return flag->values || flag->is_on;
}

// The caller frees it.
static char *variable_of(const Option *option)
{
    g_autofree char *capitals = g_strdelimit(g_ascii_strup(option->name, -1), "-", '_');
    return g_strconcat("OUTBOX_", capitals, NULL);
}

static bool is_one_of(const char *value, const char *const *words)
{
    g_autofree char *word = g_ascii_strdown(value, -1);
    return g_strv_contains(words, word);
}

static bool apply_switch(Settings *settings, const Option *option, const char *value, GError **error)
{
    if (!is_one_of(value, yes) && !is_one_of(value, no))
        return FAIL(error, ERROR_SETTINGS, "\"%s\" is neither true nor false", value);
    G_STRUCT_MEMBER(gboolean, settings, option->switch_offset) = is_one_of(value, yes);
    return true;
}

static bool apply_value(Settings *settings, const Option *option, const char *value, GError **error)
{
    // As `--topic $UNSET --dsn=...` leaves it.
    if (g_str_has_prefix(value, "--"))
        return FAIL(error, ERROR_SETTINGS, "another option stands in the place of its value; give it a value");
    if (!option->is_secret && dsn_resembles(value))
        return FAIL(error, ERROR_SETTINGS, "its value looks like a connection string; give that as --dsn");
    return option->apply ? option->apply(settings, value, error) : apply_switch(settings, option, value, error);
}

static bool apply_values(Settings *settings, const Option *option, char **values, GError **error)
{
    for (char **value = values; *value; value++) {
        if (option->repeats || value == values) {
            if (!apply_value(settings, option, *value, error))
                return false;
        } else if (!g_str_equal(*value, values[0])) {
            return FAIL(error, ERROR_SETTINGS, "given twice, with different values; keep one");
        }
    }
    return true;
}

static bool apply_flag(Settings *settings, const Option *option, const Flag *flag, GError **error)
{
    if (apply_values(settings, option, flag->is_on ? (char *[]){"on", NULL} : flag->values, error))
        return true;
    g_prefix_error(error, "--%s: ", option->name);
    return false;
}

static bool apply_variable(Settings *settings, const Option *option, const char *text, GError **error)
{
    g_auto(GStrv) values = g_strsplit(text, ",", option->repeats ? -1 : 1);
    for (char **value = values; *value; value++)
        g_strstrip(*value);
    if (apply_values(settings, option, values, error))
        return true;
    g_autofree char *variable = variable_of(option);
    g_prefix_error(error, "%s: ", variable);
    return false;
}

// Sets `is_set` to whether the user gave the option in either way.
static bool apply_option(Settings *settings, const Option *option, const Flag *flag, bool *is_set, GError **error)
{
    *is_set = true;
    if (is_given(flag))
        return apply_flag(settings, option, flag, error);

    g_autofree char *variable = variable_of(option);
    g_autofree char *text = NULL;
    if (!environment_read(variable, &text, error))
        return false;
    if (!text) {
        *is_set = false;
        return !option->fallback || apply_value(settings, option, option->fallback, error);
    }
    if (!apply_variable(settings, option, text, error))
        return false;
    if (g_str_equal(option->name, "dsn"))
        g_clear_pointer(&settings->dsn, g_free); // read again at each connection
    return true;
}

static bool apply_options(Settings *settings, const Flag *flags, GError **error)
{
    g_autoptr(GPtrArray) known = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GPtrArray) unset = g_ptr_array_new_with_free_func(g_free);
    for (size_t i = 0; i < option_count; i++) {
        bool is_set = false;
        if (!apply_option(settings, &options[i], &flags[i], &is_set, error))
            return false;
        g_ptr_array_add(known, variable_of(&options[i]));
        if (options[i].apply && !is_set)
            g_ptr_array_add(unset, variable_of(&options[i]));
    }
    if (settings->ship_existing && settings->skip_existing)
        return FAIL(error, ERROR_SETTINGS, "--ship-existing and --skip-existing exclude each other; keep one");
    g_ptr_array_add(known, NULL);
    g_ptr_array_add(unset, NULL);
    return spelling_check_environment((const char *const *)known->pdata, (const char *const *)unset->pdata, error);
}

static const char *help_of(const Option *option, GStringChunk *storage)
{
    g_autoptr(GString) help = g_string_new(NULL);
    if (option->commands)
        g_string_append_printf(help, "%s: ", option->commands);
    g_string_append(help, option->help);
    if (option->fallback)
        g_string_append_printf(help, " (default %s)", option->fallback);
    return g_string_chunk_insert(storage, help->str);
}

// Leaves the command and its operands in the settings.
static bool parse_flags(Settings *settings, char **argv, const char *summary, Flag *flags, GError **error)
{
    g_autofree GOptionEntry *entries = g_new0(GOptionEntry, option_count + 2);
    g_autoptr(GStringChunk) helps = g_string_chunk_new(1024);
    for (size_t i = 0; i < option_count; i++) {
        const Option *option = &options[i];
        // File names are the one kind of argument that GLib passes through whatever the locale.
        entries[i] = (GOptionEntry){
            .long_name = option->name,
            .short_name = option->letter,
            .arg = option->apply ? G_OPTION_ARG_FILENAME_ARRAY : G_OPTION_ARG_NONE,
            .arg_data = option->apply ? (void *)&flags[i].values : &flags[i].is_on,
            .description = help_of(option, helps),
            .arg_description = option->placeholder,
        };
    }
    entries[option_count] =
        (GOptionEntry){"version", 0, 0, G_OPTION_ARG_NONE, &settings->version, "print the version", NULL};

    g_autoptr(GOptionContext) context = g_option_context_new("COMMAND");
    g_option_context_set_summary(context, summary);
    g_option_context_set_description(
        context, "Each option is also a variable, such as OUTBOX_BROKERS, and each Kafka property too, such as\n"
                 "OUTBOX_KAFKA_SASL_PASSWORD. Add _FILE to a variable's name to read its value from a file.");
    g_option_context_add_main_entries(context, entries, NULL);
    g_auto(GStrv) arguments = g_strdupv(argv);
    g_autoptr(GError) cause = NULL;
    // What follows the sign or a colon in a mistyped option may be a secret.
    if (!g_option_context_parse_strv(context, &arguments, &cause))
        return FAIL(error, ERROR_SETTINGS, "%.*s; see outbox-shipper --help", (int)strcspn(cause->message, "=:"),
                    cause->message);
    settings->arguments = g_strdupv(arguments + 1);
    return true;
}

// GLib would take --force=false for --force.
static bool check_switches(char **argv, GError **error)
{
    for (char **argument = argv + 1; *argument; argument++) {
        for (size_t i = 0; i < option_count; i++) {
            g_autofree char *with_value = g_strconcat("--", options[i].name, "=", NULL);
            if (options[i].apply || !g_str_has_prefix(*argument, with_value))
                continue;
            if (!is_one_of(*argument + strlen(with_value), yes))
                return FAIL(error, ERROR_SETTINGS, "--%s takes no value; give it alone, or leave it out",
                            options[i].name);
        }
    }
    return true;
}

// Commands repeat an operand that they do not understand, and this one may be the rest of an unquoted --dsn.
static bool check_operands(char **arguments, GError **error)
{
    for (char **argument = arguments; *argument; argument++) {
        if (strpbrk(*argument, "=@") || dsn_resembles(*argument))
            return FAIL(error, ERROR_SETTINGS,
                        "part of a connection string stands outside --dsn; quote any value that has spaces");
    }
    return true;
}

static bool affects(const Option *option, char **arguments)
{
    g_auto(GStrv) commands = g_strsplit(option->commands, ", ", -1);
    g_autofree char *two_words = g_strjoin(" ", arguments[0], arguments[1], NULL);
    return g_strv_contains((const char *const *)commands, arguments[0]) ||
           g_strv_contains((const char *const *)commands, two_words);
}

// Variables get no warning, as one environment serves every command.
static void warn_of_idle_flags(const Settings *settings, const Flag *flags)
{
    log_use_json(settings->json_logs);
    for (size_t i = 0; i < option_count && settings->arguments[0]; i++) {
        const Option *option = &options[i];
        if (option->commands && is_given(&flags[i]) && !affects(option, settings->arguments))
            log_line(LOG_WARNING, "--%s does nothing here; it is for %s", option->name, option->commands);
    }
}

static bool read_settings(Settings *settings, char **argv, const char *summary, Flag *flags, GError **error)
{
    if (!check_switches(argv, error) || !parse_flags(settings, argv, summary, flags, error))
        return false;
    // An option that has swallowed the next one leaves a stray operand, and is the better thing to report.
    if (!apply_options(settings, flags, error) || !check_operands(settings->arguments, error))
        return false;
    warn_of_idle_flags(settings, flags);
    return true;
}

Settings *settings_parse(char **argv, const char *summary, GError **error)
{
    g_autoptr(Settings) settings = g_new0(Settings, 1);
    settings->properties = g_new0(char *, 1);
    settings->fields = default_fields();

    g_autofree Flag *flags = g_new0(Flag, option_count);
    bool valid = read_settings(settings, argv, summary, flags, error);
    for (size_t i = 0; i < option_count; i++)
        g_strfreev(flags[i].values);
    return valid ? g_steal_pointer(&settings) : NULL;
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
    return dsn ? g_strstrip(dsn) : g_strdup("");
}
