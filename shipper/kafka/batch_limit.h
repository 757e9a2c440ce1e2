// How many bytes a topic takes in one batch.
#pragma once

#include <stddef.h>

#include "clock.h"

typedef struct {
    size_t bytes;     // for the next round
    size_t fits;      // the most that was accepted
    size_t too_large; // the least that was rejected
    Micros changed_at;
} BatchLimit;

BatchLimit batch_limit_initial(void);
void batch_limit_rejected(BatchLimit *limit, size_t bytes, Micros now);
void batch_limit_accepted(BatchLimit *limit, size_t bytes);
// Call it when a round that the limit cut short has been accepted.
void batch_limit_try_more(BatchLimit *limit, Micros now);
