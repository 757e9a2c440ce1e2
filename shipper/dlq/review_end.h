// Why a review went no further through an aggregate's dead letters.
#pragma once

typedef enum {
    REVIEW_EXHAUSTED,  // there are no more that may go
    REVIEW_UNFINISHED, // the rest did not fit, or the review failed
    REVIEW_MET_FAILED, // a row that holds the rest needs an operator
} ReviewEnd;
