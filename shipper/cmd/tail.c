// `tail`: the configured source on a temporary slot, printed instead of shipped.
#include <poll.h>
#include <signal.h>
#include <stdio.h>

#include "cmd/commands.h"
#include "leader/lease.h"
#include "observe/log.h"
#include "source/slot.h"
#include "source/source.h"

static volatile sig_atomic_t interrupted;

static void on_interrupt(G_GNUC_UNUSED int signal_number)
{
    interrupted = true;
}

static void print_event(const Settings *settings, const Event *event)
{
    const EventContent *content = &event->content;
    g_autoptr(json_t) line = event_to_json(event);
    if (!content->payload_is_binary)
        json_object_del(line, "payload_format");
    if (!content->payload_omitted)
        json_object_del(line, "payload_omitted");
    if (!settings->topic)
        json_object_del(line, "topic");
    else if (content->defect)
        json_object_set_new(line, "error", json_string(content->defect->text));
    print_json(line, JSON_COMPACT);
}

static Source *open_temporary_stream(Db *db, const Settings *settings, const Table *table, GError **error)
{
    if (settings->source == SOURCE_PGOUTPUT) {
        g_autoptr(Registration) registration = registration_read(db, settings, table, error);
        if (!registration || !registration_is_usable(registration, settings, error))
            return NULL;
    }
    g_autoptr(Db) replication = slot_connect(db, settings, error);
    if (!replication)
        return NULL;
    g_autofree char *name = g_strdup_printf("outbox_tail_%d", PQbackendPID(replication->conn));
    g_autoptr(PGresult) slot = slot_create(replication, db, settings, name, SLOT_TEMPORARY, error);
    if (!slot)
        return NULL;
    StreamStart start = {name, db_lsn(slot, 0, db_column(slot, "consistent_point")), settings->no_prefilter};
    return stream_open(g_steal_pointer(&replication), settings, table, start, error);
}

static bool follow(Source *source, const Settings *settings, GError **error)
{
    Lsn seen = 0;
    while (!interrupted) {
        Item item = {0};
        Step step = source->next(source, &item, error);
        if (step == STEP_FAILED)
            return false;
        if (step == STEP_ROW) {
            Event *event = event_from_row(&item.row);
            print_event(settings, event);
            event_destroy(event);
        }
        seen = step == STEP_POSITION ? MAX(seen, item.position) : seen;
        Micros now = g_get_monotonic_time();
        // Confirming everything at once when asked is what lets the server shut down.
        if (source->confirm && now >= source->attend_at)
            source->confirm(source, seen);
        if (source->attend && !source->attend(source, now, error))
            return false;
        if (step == STEP_IDLE && fflush(stdout) == 0)
            poll(&(struct pollfd){source->fd, POLLIN, 0}, 1,
                 (int)CLAMP((MIN(source->read_at, source->attend_at) - now) / MILLISECOND + 1, 0, 500));
    }
    return true;
}

bool command_tail(const Settings *settings, GError **error)
{
    g_autoptr(Db) db = db_connect(settings, MINUTE, error);
    g_autoptr(Table) table = db ? table_describe(db, settings, error) : NULL;
    g_autoptr(PGresult) standbys = table ? db_query(db, "SHOW synchronous_standby_names", NO_PARAMS, error) : NULL;
    bool polls = settings->source == SOURCE_POLL;
    if (!standbys || (!polls && !refuse_synchronous_role(db_text(standbys, 0, 0), error)))
        return false;
    g_autoptr(Source) source =
        polls ? poll_watch(db, settings, table, error) : open_temporary_stream(db, settings, table, error);
    if (!source)
        return false;
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt}, NULL);
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = on_interrupt}, NULL);
    log_line(LOG_INFO, "listening for new events in %s", table->name);
    return follow(source, settings, error);
}
