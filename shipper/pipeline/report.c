#include "pipeline/report.h"

#include "observe/log.h"

#define STUCK_AFTER (15 * SECOND)

// Why events are not moving; NULL if they are. `stuck` tells whether that should count against readiness.
static char *find_trouble(const Reporter *reporter, const GError *pause, bool *stuck, Micros now)
{
    const Intake *intake = reporter->intake;
    LedgerTotals totals = ledger_totals(intake->ledger);
    *stuck = true;
    if (pause)
        return g_strconcat("the stream is paused at a change of the table: ", pause->message, NULL);
    if (totals.held_aggregates >= HELD_AGGREGATE_LIMIT)
        return g_strdup_printf(
            "reading has stopped, as %d aggregates are held; it resumes when dead letters are retried or discarded",
            HELD_AGGREGATE_LIMIT);
    if (quarantine_trouble(reporter->quarantine))
        return g_strdup(quarantine_trouble(reporter->quarantine));
    *stuck = (!intake->source && !intake->scanned) ||
             (totals.oldest_commit && now + reporter->to_unix - totals.oldest_commit > STUCK_AFTER);
    return producer_trouble(reporter->producer, now);
}

static void report_trouble(Reporter *reporter, const GError *pause, Micros now)
{
    bool stuck = false;
    g_autofree char *trouble = find_trouble(reporter, pause, &stuck, now);
    if (trouble)
        log_line(stuck ? LOG_ERROR : LOG_WARNING, "%s", trouble);
    else if (reporter->troubled)
        log_line(LOG_INFO, "events are flowing again");
    reporter->troubled = trouble != NULL;
    if (trouble || reporter->intake->source)
        metrics_set_problem(reporter->metrics, stuck ? trouble : NULL);
}

void reporter_report(Reporter *reporter, const GError *pause, Micros now)
{
    report_trouble(reporter, pause, now);
    Metrics *metrics = reporter->metrics;
    LedgerTotals totals = ledger_totals(reporter->intake->ledger);
    int64_t remaining = reporter->intake->handover.remaining;
    metric_set(metrics, METRIC_AGGREGATES_HELD, (int64_t)totals.held_aggregates);
    metric_set(metrics, METRIC_KAFKA_CONNECTED, producer_is_connected(reporter->producer));
    metric_set(metrics, METRIC_RECOVERY_REMAINING, remaining);
    metric_add(metrics, METRIC_RETRIED, (int64_t)(totals.retries - reporter->retries_counted));
    reporter->retries_counted = totals.retries;
    if (remaining > 0 && now >= reporter->next_progress_line) {
        log_line(LOG_INFO, "%" G_GINT64_FORMAT " events are still to be read from the table", remaining);
        reporter->next_progress_line = now + 5 * SECOND;
    }
    reporter->to_unix = g_get_real_time() - g_get_monotonic_time();
    reporter->due = now + SECOND / 2;
}
