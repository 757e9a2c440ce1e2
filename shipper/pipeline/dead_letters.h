// Keeps the ledger and outbox_dlq in step: stores dead letters, learns of holds, and sends the rows that are due.
#pragma once

#include "kafka/producer.h"
#include "leader/lease.h"
#include "observe/metrics.h"
#include "pipeline/ledger.h"

typedef struct Quarantine Quarantine;

// Borrows all four.
Quarantine *quarantine_new(Lease *lease, Ledger *ledger, Producer *producer, Metrics *metrics);
void quarantine_free(Quarantine *quarantine);

// Until then no event may be read, as it could overtake a dead letter.
bool quarantine_knows_holds(const Quarantine *quarantine);

// Without `resend` it only stores. Both need the lease's connection to be free.
Micros quarantine_due(Quarantine *quarantine, bool resend);
// Fails only if the lease is gone. Any other failure is tried again, and is what quarantine_trouble returns meanwhile.
bool quarantine_work(Quarantine *quarantine, bool resend, Micros now, GError **error);
const char *quarantine_trouble(const Quarantine *quarantine);
