#include <string.h>

#include "observe/metrics.h"

static Metrics *metrics;

static bool serves(const char *text)
{
    g_autofree char *page = metrics_render(metrics);
    return strstr(page, text) != NULL;
}

static void test_counters_keep_every_digit(void)
{
    metric_add(metrics, METRIC_DELIVERED, 123456789012345);
    g_assert_true(serves("# TYPE outbox_events_delivered_total counter\n"
                         "outbox_events_delivered_total{slot=\"shop\"} 123456789012345\n"));
}

static void test_what_is_unknown_is_absent(void)
{
    g_assert_false(serves("outbox_dead_letters{"));
    metric_set(metrics, METRIC_DLQ_FAILED, 0);
    metric_set(metrics, METRIC_DLQ_HELD, 2);
    g_assert_true(serves("# TYPE outbox_dead_letters gauge\n"
                         "outbox_dead_letters{slot=\"shop\",state=\"failed\"} 0\n"
                         "outbox_dead_letters{slot=\"shop\",state=\"held\"} 2\n"));
}

static void test_latency_buckets_are_cumulative(void)
{
    const Micros latencies[] = {-SECOND, MILLISECOND, MILLISECOND + 1, HOUR};
    for (size_t i = 0; i < G_N_ELEMENTS(latencies); i++)
        metrics_observe_latency(metrics, latencies[i]);
    g_assert_true(serves("_bucket{slot=\"shop\",le=\"0.001\"} 2\n"));
    g_assert_true(serves("_bucket{slot=\"shop\",le=\"600\"} 3\n"));
    g_assert_true(serves("_bucket{slot=\"shop\",le=\"+Inf\"} 4\n"));
    g_assert_true(serves("_sum{slot=\"shop\"} 3600.002001\n"));
    g_assert_true(serves("_count{slot=\"shop\"} 4\n"));
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    metrics = metrics_new("shop");
    g_test_add_func("/metrics/counters-keep-every-digit", test_counters_keep_every_digit);
    g_test_add_func("/metrics/what-is-unknown-is-absent", test_what_is_unknown_is_absent);
    g_test_add_func("/metrics/latency-buckets-are-cumulative", test_latency_buckets_are_cumulative);
    return g_test_run();
}
