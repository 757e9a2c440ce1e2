#include "pipeline/report.h"

#include "observe/log.h"

// A wait for Kafka or a standby counts against readiness only once it has lasted this long.
#define STALLED_AFTER (15 * SECOND)

// Trouble that takes an operator to end; NULL if there is none. The caller frees it.
static char *find_stoppage(const Reporter *reporter, Reading reading)
{
    if (reading.pause)
        return g_strconcat("the stream is paused at a change of the table: ", reading.pause->message, NULL);
    if (reading.source && reading.source->problem)
        return g_strdup(reading.source->problem);
    if (ledger_has_too_many_holds(reporter->ledger))
        return g_strdup_printf("reading has stopped, as %d aggregates are held; it resumes when dead letters are "
                               "retried or discarded",
                               HOLD_LIMIT);
    return g_strdup(dead_letters_trouble(reporter->letters));
}

// Why events are not moving; NULL if they are. `stalled` tells whether that counts against readiness.
static char *find_trouble(const Reporter *reporter, Reading reading, bool *stalled, Micros now)
{
    char *stoppage = find_stoppage(reporter, reading);
    *stalled = true;
    if (stoppage)
        return stoppage;

    LedgerTotals totals = ledger_totals(reporter->ledger);
    g_autofree char *kafka = producer_trouble(reporter->producer, now);
    if (totals.bytes[STANDING_STUCK] >= reporter->stuck_buffer)
        return g_strdup_printf("reading has paused, as the stuck events fill --stuck-buffer: %s",
                               kafka ? kafka : "a partition does not answer");
    if (kafka) {
        Micros waited = totals.oldest_commit ? now + reporter->to_unix - totals.oldest_commit : 0;
        *stalled = reading.awaits_kafka || waited > STALLED_AFTER;
        return g_steal_pointer(&kafka);
    }
    Micros since = reading.source ? reading.source->awaits_standby_since : 0;
    *stalled = since && now - since > STALLED_AFTER;
    return since && now - since > 2 * SECOND ? g_strdup(AWAITING_STANDBY) : NULL;
}

static void report_trouble(Reporter *reporter, Reading reading, Micros now)
{
    bool stalled = false;
    char *trouble = find_trouble(reporter, reading, &stalled, now);
    if (trouble)
        log_line(stalled ? LOG_ERROR : LOG_WARNING, "%s", trouble);
    else if (reporter->trouble)
        log_line(LOG_INFO, "events are flowing again");
    g_free(reporter->trouble);
    reporter->trouble = trouble;
    // Until a source is open, whatever ended the last term is still the best explanation.
    if (stalled && trouble)
        metrics_set_problem(reporter->metrics, trouble);
    else if (reading.source)
        metrics_set_problem(reporter->metrics, NULL);
}

void reporter_report(Reporter *reporter, Reading reading, Micros now)
{
    reporter->to_unix = g_get_real_time() - g_get_monotonic_time();
    reporter->due = now + SECOND / 2;
    report_trouble(reporter, reading, now);

    Metrics *metrics = reporter->metrics;
    LedgerTotals totals = ledger_totals(reporter->ledger);
    metric_set(metrics, METRIC_AGGREGATES_HELD, (int64_t)totals.held_aggregates);
    metric_set(metrics, METRIC_STUCK_BYTES, (int64_t)totals.bytes[STANDING_STUCK]);
    metric_set(metrics, METRIC_STUCK_LIMIT, (int64_t)reporter->stuck_buffer);
    metric_set(metrics, METRIC_KAFKA_CONNECTED, producer_is_connected(reporter->producer));
    metric_set(metrics, METRIC_RECOVERY_REMAINING, reading.rows_to_scan);
    metric_add(metrics, METRIC_RETRIED, (int64_t)(totals.retries - reporter->retries_counted));
    reporter->retries_counted = totals.retries;
    if (reading.rows_to_scan > 0 && now >= reporter->next_progress_line) {
        log_line(LOG_INFO, "%" G_GINT64_FORMAT " events are still to be read from the table", reading.rows_to_scan);
        reporter->next_progress_line = now + 5 * SECOND;
    }
}
