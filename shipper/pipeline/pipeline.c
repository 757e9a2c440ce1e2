#include "pipeline/pipeline.h"

#include "leader/heartbeat.h"
#include "observe/log.h"
#include "pipeline/loop.h"
#include "pipeline/report.h"

// After the source fails, what is already under way gets this long to settle, which spares duplicates.
#define FAULT_DRAIN (2 * SECOND)

enum {
    WATCH_KAFKA,
    WATCH_DATABASE,
    WATCH_SOURCE,
    WATCH_STOP,
};

typedef struct {
    Lease *lease;
    Metrics *metrics;
    Stop *stop;
    Ledger *ledger;
    Producer *producer;
    Quarantine *quarantine;
    Intake intake;
    Pulse pulse;
    Reporter reporter;
    GError *source_fault; // reading has stopped for the rest of the term
    Micros drain_until;   // nonzero once the term is ending
    Loop *loop;
} Relay;

static void send_event(void *relay, Event *event)
{
    producer_send(((Relay *)relay)->producer, event);
}

static void recall_event(G_GNUC_UNUSED void *relay, Event *event)
{
    producer_recall(event);
}

static void on_settled(void *context, Event *event)
{
    Relay *relay = context;
    relay->pulse.events_settled |= !event->content.dlq_id;
    intake_settled(&relay->intake, event);
}

static void on_delivered(void *context, Event *event, Micros now)
{
    Relay *relay = context;
    metric_add(relay->metrics, METRIC_DELIVERED, 1);
    if (event->content.committed_at)
        metrics_observe_latency(relay->metrics, now + relay->reporter.to_unix - event->content.committed_at);
    ledger_delivered(relay->ledger, event, now);
}

static void on_rejected(void *relay, Event *event, const Failure *failure, Micros now)
{
    ledger_rejected(((Relay *)relay)->ledger, event, failure, now);
}

static void on_topic_held(void *relay, Event *event, const Failure *failure, Micros now)
{
    ledger_topic_held(((Relay *)relay)->ledger, event, failure, now);
}

static void on_stuck(G_GNUC_UNUSED void *relay, G_GNUC_UNUSED Event *event)
{
}

static bool is_paused(const Relay *relay)
{
    return g_error_matches(relay->source_fault, SHIPPER_ERROR, ERROR_SCHEMA_CHANGED);
}

// The source, unless its connection can no longer be relied on.
static Source *live_source(const Relay *relay)
{
    return !relay->source_fault || is_paused(relay) ? relay->intake.source : NULL;
}

static Progress progress(const Relay *relay)
{
    LedgerTotals totals = ledger_totals(relay->ledger);
    bool streams = relay->intake.source && relay->intake.walsender_pid;
    return (Progress){streams ? totals.settled : 0, totals.oldest_commit,
                      live_source(relay) ? relay->intake.walsender_pid : 0};
}

static bool may_read(const Relay *relay, Micros now)
{
    const Source *source = relay->intake.source;
    return source && !relay->source_fault && ledger_has_room(relay->ledger) &&
           ledger_totals(relay->ledger).source_bytes < producer_read_ahead(relay->producer, now) &&
           (!relay->drain_until || source->in_transaction) && !(relay->intake.screening && relay->pulse.in_flight);
}

static bool may_open_source(const Relay *relay)
{
    return !relay->pulse.in_flight && !relay->drain_until && quarantine_knows_holds(relay->quarantine) &&
           intake_can_open(&relay->intake, producer_is_connected(relay->producer));
}

// Without room a scan does not open, and only resending can make room.
static bool may_resend(const Relay *relay)
{
    return (relay->intake.source || !ledger_has_room(relay->ledger)) && !relay->drain_until;
}

static bool open_source(Relay *relay, GError **error)
{
    relay->stop->needs_drain = false; // this can wait for as long as someone's transaction stays open
    if (!intake_open(&relay->intake, error))
        return false;
    relay->stop->needs_drain = true;
    relay->pulse.confirmed_at = g_get_monotonic_time();
    relay->reporter.due = 0;
    return true;
}

static void note_source_fault(Relay *relay, GError *fault, Micros now)
{
    g_clear_error(&relay->source_fault);
    relay->source_fault = fault;
    relay->reporter.due = 0;
    if (!is_paused(relay) && !relay->drain_until)
        relay->drain_until = now + FAULT_DRAIN;
}

static void read_source(Relay *relay, Micros now)
{
    Intake *intake = &relay->intake;
    GError *fault = NULL;
    if (may_read(relay, now) &&
        (loop_fired(relay->loop, WATCH_SOURCE) || intake->has_more || now >= intake->source->read_at)) {
        if (!intake_read(intake, relay->drain_until != 0, now, &fault))
            note_source_fault(relay, fault, now);
        if (!intake->source)
            loop_watch(relay->loop, WATCH_SOURCE, -1);
    }
}

static void confirm_to_source(Relay *relay, bool last, Micros now)
{
    Source *source = live_source(relay);
    GError *fault = NULL;
    if (source && source->confirm)
        source->confirm(source, relay->lease->position);
    if (source && (last ? source->finish && !source->finish(source, &fault) : !source->attend(source, now, &fault)))
        note_source_fault(relay, fault, now);
}

// The lease's connection does one thing at a time. The pulse goes last, as it alone does not wait for its answer.
static bool use_database(Relay *relay, GError **error)
{
    Micros now = g_get_monotonic_time();
    if (relay->pulse.in_flight)
        return true;
    if (now >= quarantine_due(relay->quarantine, may_resend(relay)) &&
        !quarantine_work(relay->quarantine, may_resend(relay), now, error))
        return false;
    if (may_open_source(relay) && !open_source(relay, error))
        return false;
    now = g_get_monotonic_time();
    return now < pulse_due(&relay->pulse, progress(relay)) ||
           pulse_send(&relay->pulse, progress(relay), false, now, error);
}

static void wait_for_work(Relay *relay, Micros wake_at, Micros now)
{
    const Source *source = live_source(relay);
    bool reading = may_read(relay, now);
    Micros deadlines[] = {
        ledger_next_retry(relay->ledger),
        pulse_due(&relay->pulse, progress(relay)),
        relay->pulse.in_flight ? NEVER : quarantine_due(relay->quarantine, may_resend(relay)),
        relay->reporter.due,
        source ? source->attend_at : NEVER,
        reading ? source->read_at : NEVER,
        (reading && relay->intake.has_more) || may_open_source(relay) ? 0 : NEVER,
    };
    for (size_t i = 0; i < G_N_ELEMENTS(deadlines); i++)
        wake_at = MIN(wake_at, deadlines[i]);
    metric_set(relay->metrics, METRIC_OLDEST_COMMIT, ledger_totals(relay->ledger).oldest_commit);
    loop_watch(relay->loop, WATCH_SOURCE, reading ? source->fd : -1);
    loop_watch(relay->loop, WATCH_STOP, relay->stop->requested ? -1 : relay->stop->fd);
    loop_wait(relay->loop, wake_at);
}

static bool has_drained(const Relay *relay, Micros now)
{
    LedgerTotals totals = ledger_totals(relay->ledger);
    const Source *source = relay->intake.source;
    bool mid_transaction = source && source->in_transaction && !relay->source_fault && ledger_has_room(relay->ledger);
    return relay->drain_until &&
           (now >= relay->drain_until || (!totals.source_events && !totals.row_bytes && !mid_transaction));
}

static bool relay_until_drained(Relay *relay, GError **error)
{
    for (;;) {
        Micros now = g_get_monotonic_time();
        // Also how a frozen leader learns, before it sends anything, that another may have taken over.
        if (now - relay->pulse.confirmed_at > LEASE_TIMEOUT)
            return FAIL(error, ERROR_FAILED,
                        "lost the connection to PostgreSQL: no answer for 10 s, so the lease has lapsed");
        if (relay->stop->requested && !relay->drain_until) {
            log_line(LOG_INFO, "stopping once the events under way are settled");
            relay->drain_until = now + DRAIN_LIMIT;
        }
        if (loop_fired(relay->loop, WATCH_DATABASE) && !pulse_receive(&relay->pulse, error))
            return false;
        if (loop_fired(relay->loop, WATCH_KAFKA))
            producer_receive(relay->producer, now);
        ledger_tick(relay->ledger, now);
        read_source(relay, now);
        producer_advance(relay->producer, now);
        if (!use_database(relay, error))
            return false;

        now = g_get_monotonic_time();
        confirm_to_source(relay, false, now);
        if (now >= relay->reporter.due)
            reporter_report(&relay->reporter, is_paused(relay) ? relay->source_fault : NULL, now);
        if (has_drained(relay, now))
            return true;
        wait_for_work(relay, producer_advance(relay->producer, now), now);
    }
}

static bool store_and_confirm(Relay *relay, GError **error)
{
    if (!pulse_finish(&relay->pulse, error) || !intake_finish_scan(&relay->intake, error) ||
        !pulse_send(&relay->pulse, progress(relay), true, g_get_monotonic_time(), error) ||
        !pulse_finish(&relay->pulse, error))
        return false;
    confirm_to_source(relay, true, g_get_monotonic_time());
    size_t unsettled = ledger_totals(relay->ledger).source_events;
    if (unsettled > 0)
        log_line(LOG_WARNING, "%zu events did not settle in time; they are not confirmed, and will be sent again",
                 unsettled);
    return true;
}

bool pipeline_run(Lease *lease, Metrics *metrics, Stop *stop, GError **error)
{
    Relay relay = {.lease = lease, .metrics = metrics, .stop = stop, .loop = loop_new()};
    relay.ledger =
        ledger_new((LedgerPorts){send_event, recall_event, on_settled, &relay}, lease->settings->hold_on_poison);
    relay.producer =
        producer_new(lease->settings, (Verdicts){on_delivered, on_rejected, on_topic_held, on_stuck, &relay});
    relay.quarantine = quarantine_new(lease, relay.ledger, relay.producer, metrics);
    relay.intake = (Intake){.lease = lease, .ledger = relay.ledger, .metrics = metrics};
    relay.reporter = (Reporter){metrics, &relay.intake, relay.producer, relay.quarantine};
    pulse_init(&relay.pulse, lease, g_get_monotonic_time());
    loop_watch(relay.loop, WATCH_KAFKA, producer_fd(relay.producer));
    loop_watch(relay.loop, WATCH_DATABASE, PQsocket(lease->db->conn));

    stop->needs_drain = true;
    bool stopped = relay_until_drained(&relay, error) && store_and_confirm(&relay, error);
    if (stopped && relay.source_fault && !is_paused(&relay)) {
        g_propagate_error(error, g_steal_pointer(&relay.source_fault));
        stopped = false;
    }

    loop_free(relay.loop);
    g_clear_pointer(&relay.intake.source, source_close);
    quarantine_free(relay.quarantine);
    producer_free(relay.producer);
    ledger_free(relay.ledger);
    g_clear_error(&relay.source_fault);
    return stopped;
}
