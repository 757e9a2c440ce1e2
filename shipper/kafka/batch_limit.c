// A topic's max.message.bytes bounds a whole batch, and a producer needs no right to read that setting, so it is found
// by trial. A rejection costs a client, so trials are few: the limit falls to a quarter of what was rejected, then
// rises by bisection to within an eighth of it. It stays there for a minute, after which the setting may have changed.
#include "kafka/batch_limit.h"

#include <glib.h>

// Under both librdkafka's batch.size and the broker's default limit.
#define MOST_BYTES ((size_t)990000)
#define TRIAL_INTERVAL (200 * MILLISECOND)

BatchLimit batch_limit_initial(void)
{
    return (BatchLimit){.bytes = MOST_BYTES, .too_large = 2 * MOST_BYTES};
}

void batch_limit_rejected(BatchLimit *limit, size_t bytes, Micros now)
{
    if (bytes > limit->too_large)
        return;
    limit->too_large = bytes;
    if (limit->fits >= bytes)
        limit->fits = 0; // the setting was lowered, or that batch compressed better
    if (limit->bytes >= bytes)
        limit->bytes = MAX(limit->fits, bytes / 4);
    limit->changed_at = now;
}

void batch_limit_accepted(BatchLimit *limit, size_t bytes)
{
    limit->fits = MAX(limit->fits, MIN(bytes, MOST_BYTES));
    if (limit->fits >= limit->too_large)
        *limit = batch_limit_initial();
}

void batch_limit_try_more(BatchLimit *limit, Micros now)
{
    if (limit->bytes == MOST_BYTES || now - limit->changed_at < TRIAL_INTERVAL)
        return;
    if (limit->too_large - limit->bytes <= limit->bytes / 8) {
        if (now - limit->changed_at < MINUTE)
            return;
        limit->too_large *= 2;
    }
    limit->bytes = MIN((limit->bytes + limit->too_large) / 2, MOST_BYTES);
    limit->changed_at = now;
}
