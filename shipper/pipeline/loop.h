// Waits for a few descriptors and a deadline. It has no callbacks, so that its user reads from top to bottom.
#pragma once

#include <stdbool.h>

#include "clock.h"

enum {
    LOOP_WATCHES = 4
};

typedef struct Loop Loop;

Loop *loop_new(void);
void loop_free(Loop *loop);

// A negative descriptor ends the watch. End it before the descriptor's number is used again.
void loop_watch(Loop *loop, int watch, int fd);

// May return early.
void loop_wait(Loop *loop, Micros deadline);
// Whether the descriptor was readable when the last wait ended.
bool loop_fired(const Loop *loop, int watch);
