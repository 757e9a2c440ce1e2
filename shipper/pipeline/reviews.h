// The aggregates whose dead letters are to be looked at, in the order in which that was asked for.
#pragma once

#include "dlq/job.h"
#include "pipeline/ledger.h"

typedef struct {
    GHashTable *wanted; // by aggregate key
    GQueue due;         // those of them that do not wait for dead letters under way
} Reviews;

void reviews_init(Reviews *reviews);
void reviews_clear(Reviews *reviews);

// Asks for a review from the aggregate's first row on.
void reviews_request(Reviews *reviews, const char *aggregate_key);
// The aggregate has no more dead letters under way, so a review that waited for that is due.
void reviews_unblock(Reviews *reviews, const char *aggregate_key);
// Makes unfinished reviews start over, as rows that they passed over may now go.
void reviews_rewind(Reviews *reviews);

// Puts due reviews into a job, and later gives the ledger their outcome, also if the job has failed.
void reviews_begin(Reviews *reviews, Ledger *ledger, DlqJob *job);
void reviews_end(Reviews *reviews, Ledger *ledger, DlqJob *job, Micros now);
