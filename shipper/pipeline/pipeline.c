// The loop runs on one thread and waits in one place. Each turn takes in what has happened, moves the phase on, reads,
// sends, and stores its progress. Every statement but the heartbeat runs on a worker or on a source's own connection.
#include "pipeline/pipeline.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "leader/heartbeat.h"
#include "observe/log.h"
#include "pipeline/opener.h"
#include "pipeline/reader.h"
#include "pipeline/report.h"

// After the source fails, what is already under way gets this long to settle, which spares repeats.
#define FAULT_DRAIN (2 * SECOND)

typedef enum {
    PHASE_LOADING_HOLDS, // from outbox_dlq, before any event could overtake a dead letter

    // These four only in a recovery.
    PHASE_AWAITING_KAFKA, // a scan holds back vacuum, so it starts only when its events have somewhere to go
    PHASE_REPLACING_SLOT,
    PHASE_SCANNING,
    PHASE_SETTLING_SCAN,

    PHASE_CONNECTING,
    PHASE_STREAMING, // or polling
    PHASE_PAUSED,    // at a change of the table that the options do not fit; all but reading goes on

    // The term ends after either of these.
    PHASE_STOPPING, // reads to the end of the transaction, and lets the events settle
    PHASE_FAILING,  // the source has failed; lets the events settle
} Phase;

enum {
    WATCH_LEASE,
    WATCH_KAFKA,
    WATCH_WORKERS,
    WATCH_SOURCE,
    WATCH_STOP,
    WATCH_COUNT,
};

typedef struct {
    Lease *lease;
    Metrics *metrics;
    Stop *stop;

    Phase phase;
    Micros deadline;      // of the last two phases
    GError *source_fault; // why reading has stopped for the rest of the term
    int walsender_pid;    // 0 unless streaming
    bool has_delivered;

    Opener opener;
    Reader reader;
    Ledger *ledger;
    Producer *producer;
    Reviews reviews;
    DeadLetters *letters;
    Heartbeat heartbeat;
    Reporter reporter;
    struct pollfd watches[WATCH_COUNT];
} Term;

// What the ledger asks for.

static void send_event(void *term, Event *event)
{
    producer_send(((Term *)term)->producer, event);
}

static void recall_event(G_GNUC_UNUSED void *term, Event *event)
{
    producer_recall(event);
}

static void on_settled(void *context, Event *event)
{
    Term *term = context;
    term->heartbeat.position.events_settled |= !event->content.dlq_id;
    reader_settled(&term->reader, event);
}

static void request_review(void *term, const char *aggregate_key)
{
    reviews_request(&((Term *)term)->reviews, aggregate_key);
}

static void unblock_review(void *term, const char *aggregate_key)
{
    reviews_unblock(&((Term *)term)->reviews, aggregate_key);
}

// The producer's verdicts.

static void on_delivered(void *context, Event *event, Micros now)
{
    Term *term = context;
    term->has_delivered = true;
    metric_add(term->metrics, METRIC_DELIVERED, 1);
    if (event->content.committed_at)
        metrics_observe_latency(term->metrics, now + term->reporter.to_unix - event->content.committed_at);
    ledger_delivered(term->ledger, event, now);
}

static void on_rejected(void *term, Event *event, const Failure *failure, Micros now)
{
    ledger_rejected(((Term *)term)->ledger, event, failure, now);
}

static void on_topic_blocked(void *term, Event *event, const Failure *failure, Micros now)
{
    ledger_topic_blocked(((Term *)term)->ledger, event, failure, now);
}

static void on_stuck(void *term, Event *event)
{
    ledger_stuck(((Term *)term)->ledger, event);
}

static bool is_ending(const Term *term)
{
    return term->phase == PHASE_STOPPING || term->phase == PHASE_FAILING;
}

// The source, unless its connection can no longer be relied on.
static Source *live_source(const Term *term)
{
    return term->phase == PHASE_FAILING ? NULL : term->reader.source;
}

static void enter(Term *term, Phase phase)
{
    term->phase = phase;
    term->reporter.due = 0;
}

static void note_source_fault(Term *term, GError *fault, Micros now)
{
    g_clear_error(&term->source_fault);
    term->source_fault = fault;
    if (!term->reader.source || !g_error_matches(fault, SHIPPER_ERROR, ERROR_SCHEMA_CHANGED)) {
        term->deadline = is_ending(term) ? term->deadline : now + FAULT_DRAIN;
        enter(term, PHASE_FAILING);
    } else if (!is_ending(term)) {
        enter(term, PHASE_PAUSED);
    }
}

static bool check_lease(const Term *term, Micros now, GError **error)
{
    // Also how a frozen leader learns, before it sends anything, that another may have taken over.
    if (now - term->heartbeat.confirmed_at > LEASE_TIMEOUT)
        return FAIL(error, ERROR_FAILED,
                    "lost the connection to PostgreSQL: no answer for 10 s, so the lease has lapsed");
    // The producer sends nothing to another cluster, but an instance that has the right one should get the lease.
    const char *required = term->lease->kafka_cluster;
    const char *found = producer_cluster_id(term->producer);
    if (*required && found && !g_str_equal(required, found))
        return FAIL(error, ERROR_SETTINGS, "the brokers are Kafka cluster %s, not %s", found, required);
    return true;
}

// Takes in the answers of PostgreSQL, Kafka and the workers.
static bool take_in(Term *term, Micros now, GError **error)
{
    eventfd_t wakes = 0;
    if (term->watches[WATCH_WORKERS].revents)
        eventfd_read(term->watches[WATCH_WORKERS].fd, &wakes);
    if (term->watches[WATCH_LEASE].revents && !heartbeat_receive(&term->heartbeat, error))
        return false;
    if (term->watches[WATCH_KAFKA].revents)
        producer_receive(term->producer, now);
    ledger_tick(term->ledger, now);
    GError *fault = NULL;
    if (!reader_collect(&term->reader, now, &fault) || !opener_collect(&term->opener, &fault))
        note_source_fault(term, fault, now);
    // The ledger must learn of a burst before it gets rows that were claimed after the burst was screened.
    return reader_is_screening(&term->reader) || dead_letters_advance(term->letters, !is_ending(term), now, error);
}

static void connect_source(Term *term)
{
    if (term->lease->settings->source == SOURCE_POLL)
        opener_open_poll(&term->opener);
    else
        opener_open_stream(&term->opener);
    enter(term, PHASE_CONNECTING);
}

static void start_streaming(Term *term)
{
    const Lease *lease = term->lease;
    Opener *opener = &term->opener;
    if (lease->settings->source == SOURCE_POLL) {
        reader_start(&term->reader, g_steal_pointer(&opener->source), SCREEN_ALWAYS, 0);
        log_line(LOG_INFO, "streaming %s by polling", lease->table->name);
    } else {
        bool replays = !lease->recovering && opener->start < lease->screen_until;
        reader_start(&term->reader, g_steal_pointer(&opener->source), replays ? lease->screen_until : 0, 0);
        term->walsender_pid = opener->walsender_pid;
        log_line(LOG_INFO, "streaming %s through slot \"%s\" from %s", lease->table->name, lease->settings->slot,
                 lsn_digits(opener->start).text);
    }
    enter(term, PHASE_STREAMING);
}

static void start_scanning(Term *term)
{
    Opener *opener = &term->opener;
    Lsn screen_until = term->lease->has_dead_letters ? opener->handover.position : 0;
    reader_start(&term->reader, g_steal_pointer(&opener->source), screen_until, opener->handover.position);
    metric_add(term->metrics, METRIC_RECOVERIES, term->lease->slot_lost);
    enter(term, PHASE_SCANNING);
}

// The end of the scan marks the new slot's position, so that is settled once all of the scan's events are.
static bool recovery_is_settled(const Term *term)
{
    return term->lease->recovering && ledger_totals(term->ledger).settled > 0;
}

// The stream need not wait for events that are stuck on a dead partition, as the ledger keeps their aggregates in
// order. Its positions are not stored until the recovery has ended.
static bool only_stuck_events_remain(const Term *term)
{
    const size_t *bytes = ledger_totals(term->ledger).bytes;
    return bytes[STANDING_STUCK] > 0 && bytes[STANDING_MOVING] == 0 && bytes[STANDING_PARKED] == 0;
}

static void advance_phase(Term *term, Micros now)
{
    if (term->stop->requested && !is_ending(term)) {
        log_line(LOG_INFO, "stopping once the events under way are settled");
        term->deadline = now + DRAIN_LIMIT;
        enter(term, PHASE_STOPPING);
    }
    if (opener_is_busy(&term->opener))
        return;
    if (recovery_is_settled(term) && !term->opener.source && term->phase != PHASE_FAILING) {
        opener_end_recovery(&term->opener);
        return;
    }
    switch (term->phase) {
    case PHASE_LOADING_HOLDS:
        if (dead_letters_know_holds(term->letters) && term->lease->recovering)
            enter(term, PHASE_AWAITING_KAFKA);
        else if (dead_letters_know_holds(term->letters))
            connect_source(term);
        break;
    case PHASE_AWAITING_KAFKA:
        if (producer_is_connected(term->producer) && !ledger_has_too_many_holds(term->ledger)) {
            opener_open_scan(&term->opener);
            enter(term, PHASE_REPLACING_SLOT);
        }
        break;
    case PHASE_REPLACING_SLOT:
        start_scanning(term);
        break;
    case PHASE_SCANNING:
        if (!term->reader.source && !reader_is_screening(&term->reader))
            enter(term, PHASE_SETTLING_SCAN);
        break;
    case PHASE_SETTLING_SCAN:
        if (!term->lease->recovering || only_stuck_events_remain(term))
            connect_source(term);
        break;
    case PHASE_CONNECTING:
        start_streaming(term);
        break;
    default:
        break;
    }
}

static bool may_read(const Term *term, size_t read_ahead, Micros now)
{
    const Source *source = term->reader.source;
    if (!source || term->source_fault || reader_is_screening(&term->reader))
        return false;
    if (term->phase == PHASE_STOPPING && !source->in_transaction && !ledger_awaits_replay(term->ledger))
        return false;
    return ledger_has_room(term->ledger, read_ahead) && dead_letters_allow_reading(term->letters, now);
}

static void read_source(Term *term, Micros now)
{
    Reader *reader = &term->reader;
    size_t read_ahead = producer_read_ahead(term->producer, now);
    if (!may_read(term, read_ahead, now))
        return;
    GError *fault = NULL;
    bool has_news = term->watches[WATCH_SOURCE].revents || reader->has_more || now >= reader->source->read_at;
    bool finishing = term->phase == PHASE_STOPPING && !ledger_awaits_replay(term->ledger);
    if (has_news && !reader_read(reader, read_ahead, finishing, now, &fault))
        note_source_fault(term, fault, now);
}

static Progress progress_of(const Term *term)
{
    LedgerTotals totals = ledger_totals(term->ledger);
    return (Progress){
        .settled = term->lease->recovering ? 0 : totals.settled,
        .oldest_commit = totals.oldest_commit,
        .walsender_pid = live_source(term) ? term->walsender_pid : 0,
        .cluster = term->has_delivered ? producer_cluster_id(term->producer) : NULL,
        .trouble = term->reporter.trouble,
    };
}

// Only a position that is stored is confirmed, so a slot that is ahead of the stored one was moved by someone else.
static void confirm_stored_position(const Term *term, Source *source)
{
    if (source->confirm && !term->lease->recovering)
        source->confirm(source, term->lease->position);
}

static bool store_progress(Term *term, Micros now, GError **error)
{
    Progress progress = progress_of(term);
    if (now >= heartbeat_due(&term->heartbeat, &progress) &&
        !heartbeat_send(&term->heartbeat, &progress, false, now, error))
        return false;
    Source *source = live_source(term);
    if (!source)
        return true;
    confirm_stored_position(term, source);
    GError *fault = NULL;
    if (source->attend && !source->attend(source, now, &fault))
        note_source_fault(term, fault, now);
    return true;
}

static void report(Term *term, Micros now)
{
    metric_set(term->metrics, METRIC_OLDEST_COMMIT, ledger_totals(term->ledger).oldest_commit);
    if (now < term->reporter.due)
        return;
    Reading reading = {
        .source = term->reader.source,
        .awaits_kafka = term->phase == PHASE_AWAITING_KAFKA,
        .pause = term->phase == PHASE_PAUSED ? term->source_fault : NULL,
        .rows_to_scan =
            term->phase == PHASE_REPLACING_SLOT || !term->reader.source ? 0 : term->opener.handover.remaining,
    };
    reporter_report(&term->reporter, reading, now);
}

static bool has_ended(const Term *term, Micros now)
{
    if (!is_ending(term))
        return false;
    LedgerTotals totals = ledger_totals(term->ledger);
    bool unsettled = totals.source_events || totals.dead_letters || reader_is_screening(&term->reader);
    bool ends_recovery = term->phase == PHASE_STOPPING && recovery_is_settled(term) && !term->opener.source;
    return now >= term->deadline || !(unsettled || ends_recovery || may_read(term, SIZE_MAX, now));
}

// `wake_at` is the producer's wish.
static void wait_for_work(Term *term, Micros wake_at, Micros now)
{
    const Source *source = live_source(term);
    bool reading = may_read(term, producer_read_ahead(term->producer, now), now);
    Progress progress = progress_of(term);
    Micros deadlines[] = {
        ledger_next_tick(term->ledger),
        reader_is_screening(&term->reader) ? NEVER : dead_letters_due(term->letters, !is_ending(term)),
        heartbeat_due(&term->heartbeat, &progress),
        term->reporter.due,
        source ? source->attend_at : NEVER,
        reading ? source->read_at : NEVER,
        reading && term->reader.has_more ? now : NEVER,
    };
    for (size_t i = 0; i < G_N_ELEMENTS(deadlines); i++)
        wake_at = MIN(wake_at, deadlines[i]);
    term->watches[WATCH_SOURCE].fd = reading ? source->fd : -1;
    term->watches[WATCH_STOP].fd = is_ending(term) ? -1 : term->stop->fd;
    Micros delay = MAX(wake_at - g_get_monotonic_time(), 0);
    ppoll(term->watches, WATCH_COUNT, &(struct timespec){delay / SECOND, delay % SECOND * 1000}, NULL);
}

static bool run_until_ended(Term *term, GError **error)
{
    for (;;) {
        Micros now = g_get_monotonic_time();
        if (!check_lease(term, now, error) || !take_in(term, now, error))
            return false;
        read_source(term, now);
        Micros wake_at = producer_advance(term->producer, now);
        Phase before = term->phase;
        advance_phase(term, now);
        if (!store_progress(term, now, error))
            return false;
        report(term, now);
        if (has_ended(term, now))
            return true;
        wait_for_work(term, term->phase == before ? wake_at : now, now);
    }
}

// With nothing left to keep waiting, these steps may block.
static bool store_last_progress(Term *term, GError **error)
{
    Progress progress = progress_of(term);
    progress.trouble = NULL;
    if (!heartbeat_await(&term->heartbeat, error) ||
        !heartbeat_send(&term->heartbeat, &progress, true, g_get_monotonic_time(), error) ||
        !heartbeat_await(&term->heartbeat, error))
        return false;
    Source *source = live_source(term);
    if (source) {
        confirm_stored_position(term, source);
        if (source->finish && !source->finish(source, error))
            return false;
    }
    size_t unsettled = ledger_totals(term->ledger).source_events;
    if (unsettled > 0)
        log_line(LOG_WARNING, "%zu events did not settle in time; they are not confirmed, and will be sent again",
                 unsettled);
    return true;
}

static void begin_term(Term *term)
{
    Lease *lease = term->lease;
    const Settings *settings = lease->settings;
    int wake_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    term->ledger = ledger_new((LedgerPorts){send_event, recall_event, on_settled, request_review, unblock_review, term},
                              settings->hold_on_poison, settings->stuck_buffer);
    term->producer = producer_new(settings, (Verdicts){on_delivered, on_rejected, on_topic_blocked, on_stuck, term});
    producer_require_cluster(term->producer, lease->kafka_cluster);
    reviews_init(&term->reviews);
    term->letters = dead_letters_new(lease, term->ledger, &term->reviews, term->producer, term->metrics, wake_fd);
    term->opener = (Opener){lease, wake_fd};
    term->reader = (Reader){lease, term->ledger, wake_fd};
    term->reporter = (Reporter){term->metrics, term->ledger, term->producer, term->letters, settings->stuck_buffer};
    heartbeat_init(&term->heartbeat, lease, g_get_monotonic_time());
    for (int watch = 0; watch < WATCH_COUNT; watch++)
        term->watches[watch].events = POLLIN;
    term->watches[WATCH_LEASE].fd = PQsocket(lease->db->conn);
    term->watches[WATCH_KAFKA].fd = producer_fd(term->producer);
    term->watches[WATCH_WORKERS].fd = wake_fd;
}

static void end_term(Term *term)
{
    producer_free(term->producer);
    reader_clear(&term->reader);
    opener_clear(&term->opener);
    dead_letters_free(term->letters);
    reviews_clear(&term->reviews);
    ledger_free(term->ledger);
    close(term->watches[WATCH_WORKERS].fd);
    g_free(term->reporter.trouble);
    g_clear_error(&term->source_fault);
    metric_set(term->metrics, METRIC_STUCK_BYTES, 0);
}

bool pipeline_run(Lease *lease, Metrics *metrics, Stop *stop, GError **error)
{
    Term term = {.lease = lease, .metrics = metrics, .stop = stop};
    begin_term(&term);
    stop->needs_drain = true;
    bool stopped = run_until_ended(&term, error) && store_last_progress(&term, error);
    if (stopped && term.phase == PHASE_FAILING) {
        g_propagate_error(error, g_steal_pointer(&term.source_fault));
        stopped = false;
    }
    end_term(&term);
    return stopped;
}
