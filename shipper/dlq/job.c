#include "dlq/job.h"

#define BYTES_PER_JOB ((size_t)2 << 20)

enum {
    ROWS_PER_JOB = 3000,
    ROW_OVERHEAD = 600, // bytes of an event beside its payload and headers
};

static void clear_range(void *range)
{
    g_free(((DlqRange *)range)->name);
}

static GArray *ranges_new(void)
{
    GArray *ranges = g_array_new(FALSE, FALSE, sizeof(DlqRange));
    g_array_set_clear_func(ranges, clear_range);
    return ranges;
}

static GArray *ids_new(void)
{
    return g_array_new(FALSE, FALSE, sizeof(int64_t));
}

DlqJob *dlq_job_new(const Lease *lease)
{
    DlqJob job = {
        .lease = lease,
        .writes = g_ptr_array_new(),
        .releases = ranges_new(),
        .reviews = ranges_new(),
        .blocked_topics = g_ptr_array_new_with_free_func(g_free),
        .probe_topics = g_ptr_array_new_with_free_func(g_free),
    };
    return g_memdup2(&job, sizeof job);
}

static void free_events(GPtrArray *events)
{
    g_ptr_array_set_free_func(events, (GDestroyNotify)event_destroy);
    g_ptr_array_unref(events);
}

void dlq_job_free(DlqJob *job)
{
    g_ptr_array_unref(job->writes);
    g_free(job->list_after);
    g_clear_pointer(&job->listed, g_array_unref);
    g_array_unref(job->releases);
    g_clear_pointer(&job->released, g_array_unref);
    g_array_unref(job->reviews);
    g_ptr_array_unref(job->blocked_topics);
    g_ptr_array_unref(job->probe_topics);
    g_free(job->ends);
    g_clear_pointer(&job->claimed, free_events);
    g_clear_pointer(&job->probes, free_events);
    g_clear_pointer(&job->topics, g_array_unref);
    g_free(job);
}

// Takes each aggregate's rows up to the first failed one, as far as they fit. Those of a blocked topic are passed over,
// and under --on-poison skip so are the failed ones.
static void choose_rows(DlqJob *job, const GArray *rows, guint per_aggregate, DlqClaim claim)
{
    g_autoptr(GHashTable) blocked = g_hash_table_new(g_str_hash, g_str_equal);
    for (guint i = 0; i < job->blocked_topics->len; i++)
        g_hash_table_add(blocked, job->blocked_topics->pdata[i]);
    size_t bytes = 0;
    guint seen = 0;
    for (guint i = 0; i < rows->len; i++) {
        const DlqRow *row = &g_array_index(rows, DlqRow, i);
        ReviewEnd *end = &job->ends[row->index];
        seen = i > 0 && row[-1].index == row->index ? seen + 1 : 1;
        if (*end != REVIEW_EXHAUSTED)
            continue;
        if (row->failed && job->lease->settings->hold_on_poison) {
            *end = REVIEW_MET_FAILED;
            g_array_append_val(claim.failed, row->id);
        } else if (seen == per_aggregate || bytes >= BYTES_PER_JOB) {
            *end = REVIEW_UNFINISHED;
        } else {
            bool postponed = g_hash_table_contains(blocked, row->topic);
            bytes += postponed || row->failed ? 0 : row->size + ROW_OVERHEAD;
            if (!row->failed)
                g_array_append_val(postponed ? claim.postpone : claim.send, row->id);
            g_array_index(job->reviews, DlqRange, row->index).after_id = row->id;
        }
    }
}

static bool review(Dlq dlq, DlqJob *job, GError **error)
{
    guint per_aggregate = ROWS_PER_JOB / job->reviews->len + 1; // the last only shows that there are more
    g_autoptr(GArray) rows = dlq_peek(dlq, job->reviews, per_aggregate, job->blocked_topics, error);
    if (!rows)
        return false;
    g_autoptr(GArray) send = ids_new();
    g_autoptr(GArray) postpone = ids_new();
    g_autoptr(GArray) failed = ids_new();
    DlqClaim claim = {send, postpone, failed};
    job->ends = g_new0(ReviewEnd, job->reviews->len);
    choose_rows(job, rows, per_aggregate, claim);
    job->claimed = dlq_claim(dlq, claim, error);
    return job->claimed != NULL;
}

bool dlq_job_run(Db *db, void *data, GError **error)
{
    DlqJob *job = data;
    Dlq dlq = {db, job->lease};
    if (job->writes->len > 0 && !dlq_write(dlq, job->writes, error))
        return false;
    job->written = true;
    if (job->list_after && !(job->listed = dlq_held_aggregates(dlq, job->list_after, DLQ_AGGREGATES_PER_PAGE, error)))
        return false;
    if (job->releases->len > 0) {
        job->per_topic = ROWS_PER_JOB / job->releases->len + 1;
        if (!(job->released = dlq_release(dlq, job->releases, job->per_topic, error)))
            return false;
    }
    if (job->reviews->len > 0 && !review(dlq, job, error))
        return false;
    if (job->probe_topics->len > 0 && !(job->probes = dlq_claim_probes(dlq, job->probe_topics, error)))
        return false;
    return !job->list_topics || (job->topics = dlq_awaited_topics(dlq, error)) != NULL;
}
