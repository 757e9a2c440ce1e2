// What the process tells the outside about itself. Any thread may read and write it.
#pragma once

#include <glib.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "clock.h"

typedef enum {
    METRIC_DELIVERED,
    METRIC_RETRIED,
    METRIC_FAILED,
    METRIC_HELD,
    METRIC_RECOVERIES,
    METRIC_OLDEST_COMMIT, // Unix time, or 0; served as an age
    METRIC_AGGREGATES_HELD,
    METRIC_RECOVERY_REMAINING,
    METRIC_STUCK_BYTES,
    METRIC_STUCK_LIMIT,
    METRIC_LEADER,
    METRIC_STALLED,
    METRIC_POSTGRES_CONNECTED,
    METRIC_KAFKA_CONNECTED,
    METRIC_UPKEEP_FAILING,
    // Those from here on are read from the database, and absent until they have been.
    METRIC_DLQ_FAILED,
    METRIC_DLQ_HELD,
    METRIC_DLQ_RETRYING,
    METRIC_WAL_HELD,
    METRIC_WAL_HEADROOM,
    METRIC_SLOT_LOST,
    METRIC_POSSIBLE_LOSS,
    METRIC_LOSS_FROM,
    METRIC_LOSS_UNTIL,
    METRIC_DAYS_AHEAD,
    METRIC_COUNT,
} Metric;

#define METRIC_ABSENT INT64_MIN

enum {
    LATENCY_BUCKETS = 15
};

typedef struct {
    const char *slot;
    _Atomic int64_t values[METRIC_COUNT];
    _Atomic int64_t latency_counts[LATENCY_BUCKETS + 1];
    _Atomic Micros latency_sum;
    GMutex lock;
    char *problem;
} Metrics;

// Lives as long as the process, like the threads that share it.
Metrics *metrics_new(const char *slot);

static inline void metric_set(Metrics *metrics, Metric metric, int64_t value)
{
    atomic_store_explicit(&metrics->values[metric], value, memory_order_relaxed);
}

static inline void metric_add(Metrics *metrics, Metric metric, int64_t amount)
{
    atomic_fetch_add_explicit(&metrics->values[metric], amount, memory_order_relaxed);
}

void metrics_observe_latency(Metrics *metrics, Micros latency);

// Why events are not flowing, or NULL if they are. This decides /readyz. The caller frees what metrics_problem returns.
void metrics_set_problem(Metrics *metrics, const char *problem);
char *metrics_problem(Metrics *metrics);

// Prometheus's text format. The caller frees it.
char *metrics_render(Metrics *metrics);
