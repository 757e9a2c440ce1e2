#include "observe/metrics.h"

// A row without help continues the family of the row before it.
static const struct {
    const char *name;
    const char *help;
    const char *label;
} series[METRIC_COUNT] = {
    [METRIC_DELIVERED] = {"events_delivered_total", "Events that Kafka acknowledged.", ""},
    [METRIC_RETRIED] = {"events_retried_total", "Attempts made after an event failed on its own.", ""},
    [METRIC_FAILED] = {"events_failed_total", "Events written to outbox_dlq as failed.", ""},
    [METRIC_HELD] = {"events_held_total", "Events written to outbox_dlq as held.", ""},
    [METRIC_RECOVERIES] = {"slot_recoveries_total", "Recoveries from the table that were started.", ""},
    [METRIC_OLDEST_COMMIT] = {"oldest_undelivered_age_seconds", "Age of the oldest event read and not settled.", ""},
    [METRIC_AGGREGATES_HELD] = {"aggregates_held", "Aggregates whose events go to outbox_dlq.", ""},
    [METRIC_RECOVERY_REMAINING] = {"recovery_events_remaining", "Events that the running recovery has yet to read.",
                                   ""},
    [METRIC_STUCK_BYTES] = {"stuck_buffer_bytes", "Memory of the events that wait for a partition or a topic.", ""},
    [METRIC_STUCK_LIMIT] = {"stuck_buffer_limit_bytes", "The size of that buffer, at which reading pauses.", ""},
    [METRIC_LEADER] = {"leader", "1 on the instance that ships.", ""},
    [METRIC_STALLED] = {"stream_stalled", "1 while events cannot flow; /readyz says why.", ""},
    [METRIC_POSTGRES_CONNECTED] = {"connected", "1 while the server answers.", ",server=\"postgres\""},
    [METRIC_KAFKA_CONNECTED] = {"connected", NULL, ",server=\"kafka\""},
    [METRIC_UPKEEP_FAILING] = {"upkeep_failing", "1 if the last pass of upkeep failed.", ""},
    [METRIC_DLQ_FAILED] = {"dead_letters", "Unresolved rows in outbox_dlq.", ",state=\"failed\""},
    [METRIC_DLQ_HELD] = {"dead_letters", NULL, ",state=\"held\""},
    [METRIC_DLQ_RETRYING] = {"dead_letters", NULL, ",state=\"retrying\""},
    [METRIC_WAL_HELD] = {"slot_wal_held_bytes", "WAL that the slot keeps on disk.", ""},
    [METRIC_WAL_HEADROOM] = {"slot_wal_headroom_bytes", "WAL that may be written before the slot is lost.", ""},
    [METRIC_SLOT_LOST] = {"slot_lost", "1 from the loss of the slot until recovery has finished.", ""},
    [METRIC_POSSIBLE_LOSS] = {"possible_loss", "1 from when events may have been lost until that is acknowledged.", ""},
    [METRIC_LOSS_FROM] = {"possible_loss_time_seconds", "Unix times between which those events were committed.",
                          ",edge=\"from\""},
    [METRIC_LOSS_UNTIL] = {"possible_loss_time_seconds", NULL, ",edge=\"until\""},
    [METRIC_DAYS_AHEAD] = {"partitions_ahead", "Whole days until inserts fail for want of a partition.", ""},
};

static const Micros latency_bounds[LATENCY_BUCKETS] = {
    1000,   2500,   5000,    10000,      25000,       50000,  100000,      250000,
    500000, SECOND, 2500000, 5 * SECOND, 10 * SECOND, MINUTE, 10 * MINUTE,
};

Metrics *metrics_new(const char *slot)
{
    Metrics *metrics = g_new0(Metrics, 1);
    metrics->slot = g_strdup(slot);
    for (Metric metric = METRIC_DLQ_FAILED; metric < METRIC_COUNT; metric++)
        metric_set(metrics, metric, METRIC_ABSENT);
    metrics->problem = g_strdup("starting");
    return metrics;
}

void metrics_observe_latency(Metrics *metrics, Micros latency)
{
    size_t bucket = 0;
    while (bucket < LATENCY_BUCKETS && latency > latency_bounds[bucket])
        bucket++;
    atomic_fetch_add_explicit(&metrics->latency_counts[bucket], 1, memory_order_relaxed);
    atomic_fetch_add_explicit(&metrics->latency_sum, MAX(latency, 0), memory_order_relaxed);
}

void metrics_set_problem(Metrics *metrics, const char *problem)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&metrics->lock);
    g_free(metrics->problem);
    metrics->problem = g_strdup(problem);
    metric_set(metrics, METRIC_STALLED, problem != NULL);
}

char *metrics_problem(Metrics *metrics)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&metrics->lock);
    return g_strdup(metrics->problem);
}

static void describe(GString *out, const char *name, const char *type, const char *help)
{
    g_string_append_printf(out, "# HELP outbox_%s %s\n# TYPE outbox_%s %s\n", name, help, name, type);
}

static void sample(GString *out, const Metrics *metrics, const char *name, const char *label, double value)
{
    g_string_append_printf(out, "outbox_%s{slot=\"%s\"%s} %.15g\n", name, metrics->slot, label, value);
}

static void render_latency(GString *out, Metrics *metrics)
{
    describe(out, "delivery_latency_seconds", "histogram", "Time from commit to Kafka's acknowledgement.");
    int64_t count = 0;
    for (size_t bucket = 0; bucket <= LATENCY_BUCKETS; bucket++) {
        g_autofree char *label = bucket < LATENCY_BUCKETS
                                     ? g_strdup_printf(",le=\"%g\"", (double)latency_bounds[bucket] / SECOND)
                                     : g_strdup(",le=\"+Inf\"");
        count += metrics->latency_counts[bucket];
        sample(out, metrics, "delivery_latency_seconds_bucket", label, (double)count);
    }
    sample(out, metrics, "delivery_latency_seconds_sum", "", (double)metrics->latency_sum / SECOND);
    sample(out, metrics, "delivery_latency_seconds_count", "", (double)count);
}

char *metrics_render(Metrics *metrics)
{
    GString *out = g_string_new(NULL);
    for (Metric metric = 0; metric < METRIC_COUNT; metric++) {
        const char *name = series[metric].name;
        if (series[metric].help)
            describe(out, name, g_str_has_suffix(name, "_total") ? "counter" : "gauge", series[metric].help);
        int64_t value = metrics->values[metric];
        if (metric == METRIC_OLDEST_COMMIT && value)
            sample(out, metrics, name, "", (double)MAX(g_get_real_time() - value, 0) / SECOND);
        else if (value != METRIC_ABSENT)
            sample(out, metrics, name, series[metric].label, (double)value);
    }
    render_latency(out, metrics);
    describe(out, "build_info", "gauge", "The version of the shipper.");
    sample(out, metrics, "build_info", ",version=\"" VERSION "\"", 1);
    return g_string_free(out, FALSE);
}
