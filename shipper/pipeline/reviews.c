#include "pipeline/reviews.h"

enum {
    REVIEWS_PER_JOB = 1000
};

typedef struct {
    GList link; // in the queue of due reviews if its data is set
    // A long review goes on from here. Starting over each time would walk the index entries of all the rows that it has
    // resolved, for as long as someone's snapshot keeps those.
    int64_t after_id;
    char key[];
} Review;

void reviews_init(Reviews *reviews)
{
    *reviews = (Reviews){.wanted = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, g_free)};
}

void reviews_clear(Reviews *reviews)
{
    g_hash_table_unref(reviews->wanted);
}

static void make_due(Reviews *reviews, Review *review)
{
    if (review && !review->link.data) {
        review->link.data = review;
        g_queue_push_tail_link(&reviews->due, &review->link);
    }
}

// Of two requests, the one that starts earlier stands.
static void request_from(Reviews *reviews, const char *key, int64_t after_id)
{
    Review *review = g_hash_table_lookup(reviews->wanted, key);
    if (!review) {
        size_t size = strlen(key) + 1;
        review = g_malloc(sizeof(Review) + size);
        *review = (Review){.after_id = after_id};
        memcpy(review->key, key, size);
        g_hash_table_insert(reviews->wanted, review->key, review);
    }
    review->after_id = MIN(review->after_id, after_id);
    make_due(reviews, review);
}

void reviews_request(Reviews *reviews, const char *aggregate_key)
{
    request_from(reviews, aggregate_key, 0);
}

void reviews_unblock(Reviews *reviews, const char *aggregate_key)
{
    make_due(reviews, g_hash_table_lookup(reviews->wanted, aggregate_key));
}

void reviews_rewind(Reviews *reviews)
{
    GHashTableIter iterator;
    Review *review = NULL;
    g_hash_table_iter_init(&iterator, reviews->wanted);
    while (g_hash_table_iter_next(&iterator, NULL, (void **)&review))
        review->after_id = 0;
}

void reviews_begin(Reviews *reviews, Ledger *ledger, DlqJob *job)
{
    while (reviews->due.head && job->reviews->len < REVIEWS_PER_JOB) {
        Review *review = g_queue_pop_head_link(&reviews->due)->data;
        review->link.data = NULL;
        if (!ledger_begin_review(ledger, review->key))
            continue; // until reviews_unblock
        DlqRange range = {g_strdup(review->key), review->after_id};
        g_array_append_val(job->reviews, range);
        g_hash_table_remove(reviews->wanted, review->key);
    }
}

void reviews_end(Reviews *reviews, Ledger *ledger, DlqJob *job, Micros now)
{
    bool succeeded = job->claimed != NULL;
    g_autoptr(GHashTable) claimed =
        g_hash_table_new_full(g_str_hash, g_str_equal, NULL, (GDestroyNotify)g_ptr_array_unref);
    g_autoptr(GPtrArray) events = g_steal_pointer(&job->claimed);
    for (guint i = 0; succeeded && i < events->len; i++) {
        const char *key = ((Event *)events->pdata[i])->content.aggregate_key.data;
        if (!g_hash_table_contains(claimed, key))
            g_hash_table_insert(claimed, (char *)key, g_ptr_array_new());
        g_ptr_array_add(g_hash_table_lookup(claimed, key), events->pdata[i]);
    }
    for (guint i = 0; i < job->reviews->len; i++) {
        const DlqRange *range = &g_array_index(job->reviews, DlqRange, i);
        ReviewEnd end = succeeded ? job->ends[i] : REVIEW_UNFINISHED;
        const GPtrArray *own = g_hash_table_lookup(claimed, range->name);
        ledger_end_review(ledger, range->name, own ? (Event **)own->pdata : NULL, own ? own->len : 0, end, now);
        if (end == REVIEW_UNFINISHED)
            request_from(reviews, range->name, succeeded ? range->after_id : 0);
    }
    // A probe leaves its aggregate's hold as it is. One that is refused is sent by the next probe or review.
    for (guint i = job->probes ? job->probes->len : 0; i-- > 0;) {
        const char *key = ((Event *)job->probes->pdata[i])->content.aggregate_key.data;
        if (!ledger_begin_review(ledger, key))
            continue;
        Event *probe = g_ptr_array_steal_index(job->probes, i);
        ledger_end_review(ledger, key, &probe, 1, REVIEW_UNFINISHED, now);
    }
}
