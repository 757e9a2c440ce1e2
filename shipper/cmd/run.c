// `run`: waits for the lease, leads until a fault, says what it was, and starts again.
#include <malloc.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "cmd/background.h"
#include "cmd/commands.h"
#include "kafka/properties.h"
#include "observe/http.h"
#include "observe/log.h"
#include "pipeline/pipeline.h"

// Short, as these statements hold up the relay's loop.
#define LEADER_STATEMENT_TIMEOUT (5 * SECOND)
#define STANDBY_POLL (250 * MILLISECOND)

static Stop stop;
static Background background;

static void on_stop_signal(int signal_number)
{
    if (!stop.needs_drain || signal_number == SIGALRM)
        _exit(0);
    if (!atomic_exchange(&stop.requested, true))
        alarm(DRAIN_LIMIT / SECOND + 1); // in case a server holds up the last steps
    eventfd_write(stop.fd, 1);           // NOLINT(bugprone-signal-handler): a plain write
}

static void handle_signals(void)
{
    stop.fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    struct sigaction action = {.sa_handler = on_stop_signal, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGALRM, &action, NULL);
    sigaction(SIGPIPE, &(struct sigaction){.sa_handler = SIG_IGN}, NULL);
}

static bool await_lease(Db *db, const Settings *settings, Metrics *metrics, GError **error)
{
    bool locked = false;
    for (bool waited = false; lease_try_lock(db, settings, &locked, error); waited = true) {
        background.on_duty = locked;
        if (locked)
            return true;
        if (!waited) {
            log_line(LOG_INFO, "another instance leads slot \"%s\"; waiting as a standby", settings->slot);
            metrics_set_problem(metrics, NULL);
        }
        g_usleep(STANDBY_POLL);
    }
    return false;
}

static bool serve_term(const Settings *settings, Metrics *metrics, GError **error)
{
    g_autoptr(Db) db = command_connect(settings, LEADER_STATEMENT_TIMEOUT, error);
    metric_set(metrics, METRIC_POSTGRES_CONNECTED, db != NULL);
    if (!db || !await_lease(db, settings, metrics, error)) {
        metric_set(metrics, METRIC_POSTGRES_CONNECTED, 0);
        return false;
    }
    g_autoptr(Table) table = table_describe(db, settings, error);
    Lease lease;
    if (!table || !lease_take(&lease, db, settings, table, error))
        return false;
    metric_set(metrics, METRIC_LEADER, 1);
    if (lease.slot_lost)
        metric_set(metrics, METRIC_SLOT_LOST, 1);
    bool stopped = pipeline_run(&lease, metrics, &stop, error);
    metric_set(metrics, METRIC_LEADER, 0);
    metric_set(metrics, METRIC_POSTGRES_CONNECTED, 0);
    metric_set(metrics, METRIC_KAFKA_CONNECTED, 0);
    metric_set(metrics, METRIC_RECOVERY_REMAINING, 0);
    return stopped;
}

static bool check_options(const Settings *settings, GError **error)
{
    g_autoptr(rd_kafka_conf_t) properties = properties_load(settings, error);
    if (!properties)
        return false;
    g_autofree char *caveat = properties_caveat(properties);
    if (caveat)
        log_line(LOG_WARNING, "%s", caveat);
    return settings->topic || FAIL(error, ERROR_SETTINGS, NO_TOPIC);
}

bool command_run(const Settings *settings, GError **error)
{
    if (!check_options(settings, error))
        return false;
    // Each of librdkafka's threads would otherwise grow a heap of its own.
    mallopt(M_ARENA_MAX, 2);
    handle_signals();
    background = (Background){settings, metrics_new(settings->slot), false};
    http_start(settings->listen_host, settings->listen_port, background.metrics);
    background_start(&background);

    for (Micros pause = 0; !stop.requested;) {
        Micros started = g_get_monotonic_time();
        g_autoptr(GError) fault = NULL;
        if (serve_term(settings, background.metrics, &fault))
            break;
        stop.needs_drain = false;
        log_line(LOG_ERROR, "%s", fault->message);
        metrics_set_problem(background.metrics, fault->message);
        pause = g_get_monotonic_time() - started > 5 * SECOND ? 0 : pause;
        pause = CLAMP(2 * pause, 100 * MILLISECOND, 2 * SECOND);
        g_usleep(stop.requested ? 0 : (gulong)pause);
    }
    log_line(LOG_INFO, "stopped");
    return true;
}
