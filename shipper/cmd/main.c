#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

#include "cmd/commands.h"
#include "config/text.h"
#include "db/migrate.h"
#include "observe/log.h"

typedef struct {
    const char *name;
    const char *operands; // NULL if it takes none
    const char *help;
    bool (*run)(const Settings *settings, GError **error);
} Command;

static const Command commands[] = {
    {"init", NULL, "create or upgrade the tables, the partitions and the slot", command_init},
    {"run", NULL, "ship events until stopped", command_run},
    {"check", NULL, "test the settings, the rights, the slot, the brokers and the topic", command_check},
    {"status", NULL, "show lag, WAL held, dead letters and partitions ahead", command_status},
    {"tail", NULL, "print new events as JSON lines, without Kafka", command_tail},
    {"dlq", DLQ_OPERANDS, "work the dead letters", command_dlq},
    {"maintain", NULL, "do one pass of upkeep", command_maintain},
    {"drop", NULL, "remove the slot for good", command_drop},
};

static bool names_source;

bool command_names_source(void)
{
    return names_source;
}

static bool mentions_source(char **argv)
{
    for (char **argument = argv; *argument; argument++) {
        if (g_str_equal(*argument, "--source") || g_str_has_prefix(*argument, "--source="))
            return true;
    }
    g_autofree char *variable = NULL;
    return environment_read("OUTBOX_SOURCE", &variable, NULL) && variable;
}

Db *command_connect(const Settings *settings, Micros timeout, GError **error)
{
    g_autoptr(Db) db = db_connect(settings, timeout, error);
    return db && migrations_verify(db, error) ? g_steal_pointer(&db) : NULL;
}

static char *describe_commands(void)
{
    GString *summary = g_string_new("Relays a PostgreSQL outbox table to Kafka.\n\nCommands:");
    for (size_t i = 0; i < G_N_ELEMENTS(commands); i++)
        g_string_append_printf(summary, "\n  %-10s%s%s%s", commands[i].name, commands[i].help,
                               commands[i].operands ? ": " : "", commands[i].operands ? commands[i].operands : "");
    return g_string_free(summary, FALSE);
}

static bool dispatch(const Settings *settings, GError **error)
{
    char **arguments = settings->arguments;
    log_use_json(settings->json_logs);
    if (settings->version)
        return puts("outbox-shipper " VERSION) >= 0;
    if (!arguments[0])
        return FAIL(error, ERROR_SETTINGS, "give a command; see outbox-shipper --help");
    for (size_t i = 0; i < G_N_ELEMENTS(commands); i++) {
        if (!g_str_equal(arguments[0], commands[i].name))
            continue;
        if (arguments[1] && !commands[i].operands)
            return FAIL(error, ERROR_SETTINGS, "%s takes only options; quote any value that has spaces", arguments[0]);
        return commands[i].run(settings, error);
    }
    return FAIL(error, ERROR_SETTINGS, "there is no command \"%.*s\"; see outbox-shipper --help",
                (int)strcspn(arguments[0], "=:"), arguments[0]);
}

int main(G_GNUC_UNUSED int argc, char **argv)
{
    g_set_prgname("outbox-shipper");
    names_source = mentions_source(argv);
    char *summary = describe_commands();
    GError *error = NULL;
    const Settings *settings = settings_parse(argv, summary, &error);
    g_free(summary);
    int status = 0;
    if (!settings || !dispatch(settings, &error)) {
        if (error)
            log_line(LOG_ERROR, "%s", error->message);
        status = g_error_matches(error, SHIPPER_ERROR, ERROR_SETTINGS) ? 2 : 1;
    }
    g_clear_error(&error);
#ifdef __SANITIZE_ADDRESS__
    __lsan_ignore_object(settings);
    __lsan_do_leak_check();
#endif
    // Other threads may still be using the settings and the libraries, so nothing is torn down.
    _exit(fflush(stdout) == 0 ? status : 1);
}
