// One turn of the worker on outbox_dlq: what the loop asks of it, and what it finds. The steps run in the order below,
// and stop at the first that fails, so each result may be missing.
#pragma once

#include "dlq/review_end.h"
#include "dlq/store.h"

enum {
    DLQ_AGGREGATES_PER_PAGE = 5000,
};

typedef struct {
    const Lease *lease;

    // Write these fates. The events stay the ledger's.
    GPtrArray *writes;
    size_t writes_taken; // from the ledger's queue, with those that need no statement
    bool written;

    // List a page of held aggregates from after this key, unless it is NULL.
    char *list_after;
    GArray *listed;

    // Release rows of these draining topics, an array of DlqRange. One with fewer than `per_topic` has no more.
    GArray *releases;
    guint per_topic;
    GArray *released;

    // Review these aggregates, an array of DlqRange, and claim a probe for each of these topics. Each review's
    // `after_id` moves past the rows that it has dealt with.
    GArray *reviews;
    GPtrArray *blocked_topics;
    GPtrArray *probe_topics;
    ReviewEnd *ends;    // one per review
    GPtrArray *claimed; // the reviews' events, in order; whoever uses them takes them out
    GPtrArray *probes;  // likewise

    // List the topics that rows await.
    bool list_topics;
    GArray *topics;
} DlqJob;

DlqJob *dlq_job_new(const Lease *lease);
void dlq_job_free(DlqJob *job);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(DlqJob, dlq_job_free)

// A Job for a worker.
bool dlq_job_run(Db *db, void *job, GError **error);
