// `run`: waits for the lease, leads until a fault, says what it was, and starts again.
#include <malloc.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "cmd/background.h"
#include "cmd/cluster.h"
#include "cmd/commands.h"
#include "kafka/properties.h"
#include "leader/destination.h"
#include "observe/http.h"
#include "observe/log.h"
#include "pipeline/pipeline.h"

// Short, as these statements hold up the relay's loop.
#define LEADER_STATEMENT_TIMEOUT (5 * SECOND)
#define STANDBY_POLL (250 * MILLISECOND)
// How often a standby compares its options with the slot's.
#define STANDBY_REVIEW (2 * SECOND)

static Stop stop;
static atomic_bool terminating; // otherwise a stop ends only the term
static Background background;
static ClusterWatch cluster_watch;

static void request_stop(void)
{
    stop.requested = true;
    eventfd_write(stop.fd, 1); // NOLINT(bugprone-signal-handler): a plain write
}

static void on_stop_signal(int signal_number)
{
    if (!stop.needs_drain || signal_number == SIGALRM)
        _exit(0);
    if (!atomic_exchange(&terminating, true))
        alarm(DRAIN_LIMIT / SECOND + 1); // in case a server holds up the last steps
    request_stop();
}

static void restore_prefilter(void)
{
    log_line(LOG_INFO, "the stream is past the decoding error; starting it again with the prefilter");
    request_stop();
}

static void forget_stop(void)
{
    eventfd_t count = 0;
    stop.needs_drain = false;
    stop.requested = false;
    eventfd_read(stop.fd, &count);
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

static bool verify_options(Db *db, const Settings *settings, GError **error)
{
    g_autoptr(Table) table = table_describe(db, settings, error);
    g_autoptr(Registration) registration = table ? registration_read(db, settings, table, error) : NULL;
    if (!registration || !lease_verify_options(db, settings, table, registration, error))
        return false;
    if (!*registration->kafka_cluster)
        return true;
    g_autofree char *cluster = cluster_watch_id(&cluster_watch);
    return destination_verify_cluster(registration->kafka_cluster, cluster, settings, error);
}

// An instance that may not lead still serves the slot's metrics if nobody else does.
static void stand_aside(Db *db, const Settings *settings)
{
    bool is_led = false;
    background.keeps_up = false;
    if (db_ask(db, "SELECT outbox.is_led($1)", PARAMS(settings->slot), &is_led, NULL))
        background.reports = !is_led;
}

static bool await_lease(Db *db, const Settings *settings, Metrics *metrics, GError **error)
{
    Micros review_at = 0;
    for (bool waited = false;; waited = true) {
        if (g_get_monotonic_time() >= review_at) {
            if (!verify_options(db, settings, error)) {
                stand_aside(db, settings);
                return false;
            }
            review_at = g_get_monotonic_time() + STANDBY_REVIEW;
        }
        bool locked = false;
        if (!lease_try_lock(db, settings, &locked, error))
            return false;
        background.reports = locked;
        background.keeps_up = locked;
        if (locked)
            return true;
        if (!waited) {
            log_line(LOG_INFO, "another instance leads slot \"%s\"; waiting as a standby", settings->slot);
            metrics_set_problem(metrics, NULL);
        }
        g_usleep(STANDBY_POLL);
    }
}

static bool lead(Lease *lease, Metrics *metrics, GError **error)
{
    metric_set(metrics, METRIC_LEADER, 1);
    if (lease->slot_lost)
        metric_set(metrics, METRIC_SLOT_LOST, 1);
    background.end_term_at = lease->prefilter_from;
    bool stopped = pipeline_run(lease, metrics, &stop, error);
    background.end_term_at = 0;
    if (!stopped)
        lease_note_failure(lease, *error);
    cluster_watch_expire(&cluster_watch);
    metric_set(metrics, METRIC_LEADER, 0);
    metric_set(metrics, METRIC_POSTGRES_CONNECTED, 0);
    metric_set(metrics, METRIC_KAFKA_CONNECTED, 0);
    metric_set(metrics, METRIC_RECOVERY_REMAINING, 0);
    return stopped;
}

// The lock goes with the connection, so whatever fails here frees it.
static bool serve_term(const Settings *settings, Metrics *metrics, GError **error)
{
    g_autoptr(Db) db = command_connect(settings, LEADER_STATEMENT_TIMEOUT, error);
    metric_set(metrics, METRIC_POSTGRES_CONNECTED, db != NULL);
    if (!db)
        return false;
    if (!await_lease(db, settings, metrics, error)) {
        metric_set(metrics, METRIC_POSTGRES_CONNECTED, !db_is_broken(db));
        return false;
    }
    g_autoptr(Table) table = table_describe(db, settings, error);
    Lease lease;
    if (!table || !lease_take(&lease, db, settings, table, error))
        return false;
    return lead(&lease, metrics, error);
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
    background =
        (Background){.settings = settings, .metrics = metrics_new(settings->slot), .end_term = restore_prefilter};
    cluster_watch.settings = settings;
    http_start(settings->listen_host, settings->listen_port, background.metrics);
    background_start(&background);

    for (Micros pause = 0; !terminating;) {
        Micros started = g_get_monotonic_time();
        g_autoptr(GError) fault = NULL;
        bool stopped = serve_term(settings, background.metrics, &fault);
        forget_stop();
        if (stopped)
            continue;
        log_line(LOG_ERROR, "%s", fault->message);
        metrics_set_problem(background.metrics, fault->message);
        pause = g_get_monotonic_time() - started > 5 * SECOND ? 0 : pause;
        pause = CLAMP(2 * pause, 100 * MILLISECOND, 2 * SECOND);
        g_usleep(terminating ? 0 : (gulong)pause);
    }
    log_line(LOG_INFO, "stopped");
    return true;
}
