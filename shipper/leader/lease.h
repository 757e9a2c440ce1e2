// Leading a slot.
#pragma once

#include "leader/registration.h"

// The server ends a leader's session after this long without a statement.
#define LEASE_TIMEOUT (10 * SECOND)

// The first key of the advisory lock; the second is the hash of the slot's name. See also outbox.is_led.
#define LEADER_LOCK "1869968482"
// The error of a write by a former leader.
#define SQLSTATE_DEPOSED "OB001"

typedef struct {
    Db *db;
    const Settings *settings;
    const Table *table;
    Digits epoch;
    Lsn position;            // as stored
    Lsn screen_until;        // events up to here may already have a dead letter
    char kafka_cluster[128]; // the id of the cluster that the slot has delivered to; empty if any will do
    bool no_prefilter;       // by option, or to get past a decoding error
    Lsn prefilter_from;      // in the second case, the position at which it may come back
    bool has_dead_letters;
    bool recovering;
    bool slot_lost; // the reason for recovering, as opposed to --ship-existing
} Lease;

// Fails if these options are not the ones to ship the slot with. Such an instance must stay off the lock.
bool lease_verify_options(Db *db, const Settings *settings, const Table *table, const Registration *registration,
                          GError **error);

bool lease_try_lock(Db *db, const Settings *settings, bool *locked, GError **error);

// Call with the lock held. Raises the epoch, and marks the slot as recovering if it is lost. Borrows its arguments.
bool lease_take(Lease *lease, Db *db, const Settings *settings, const Table *table, GError **error);

// Call with the error that ended a term. Counts it if it is an internal error of decoding.
void lease_note_failure(const Lease *lease, const GError *failure);

// Call just before dropping the replication slot. Fails if that could lose an event, and nobody has agreed to it.
bool lease_may_replace_slot(const Lease *lease, GError **error);

// Call once everything that the scan found is settled. Transactions below `watermark` ended before its snapshot.
bool lease_finish_recovery(Lease *lease, Lsn position, const char *watermark, GError **error);

// Fails if PostgreSQL would take the shipper for a synchronous standby.
bool refuse_synchronous_role(const char *synchronous_standby_names, GError **error);
