// Keeps the ledger and outbox_dlq in step: writes dead letters, learns of holds, and fetches the rows that may be sent
// again. The statements run on a worker, so nothing here waits.
#pragma once

#include "kafka/producer.h"
#include "observe/metrics.h"
#include "pipeline/reviews.h"

typedef struct DeadLetters DeadLetters;

// Borrows its arguments. The eventfd `wake_fd` is written when dead_letters_advance has something to collect.
DeadLetters *dead_letters_new(Lease *lease, Ledger *ledger, Reviews *reviews, Producer *producer, Metrics *metrics,
                              int wake_fd);
// Call before freeing the ledger, whose events the worker may be reading.
void dead_letters_free(DeadLetters *letters);

// Until then no event may be read, as it could overtake a dead letter.
bool dead_letters_know_holds(const DeadLetters *letters);

// Reviews wait for all writes. If reading has kept ahead of those for long, it must pause to let them catch up.
bool dead_letters_allow_reading(const DeadLetters *letters, Micros now);

// Collects the worker's last job and starts its next. Without `resend` it only writes. It fails only if the lease or
// the connection is gone. Any other failure is tried again, and is what dead_letters_trouble returns meanwhile.
bool dead_letters_advance(DeadLetters *letters, bool resend, Micros now, GError **error);
// When that is next due, unless the worker wakes the loop first.
Micros dead_letters_due(const DeadLetters *letters, bool resend);
const char *dead_letters_trouble(const DeadLetters *letters);
