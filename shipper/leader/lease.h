// Leading a slot. The leader holds a session lock, which the server frees when the session dies or falls silent, and
// an epoch, which every write checks: a former leader can change nothing.
#pragma once

#include "leader/registration.h"

// The server ends a leader's session after this long without a statement.
#define LEASE_TIMEOUT (10 * SECOND)

// The first key of the advisory lock; the second is the hash of the slot's name.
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
    bool has_dead_letters;
    bool recovering;
    bool slot_lost; // the reason for recovering, as opposed to --ship-existing
} Lease;

bool lease_try_lock(Db *db, const Settings *settings, bool *locked, GError **error);

// Call with the lock held. Raises the epoch, and marks the slot as recovering if it is lost. Borrows its arguments.
bool lease_take(Lease *lease, Db *db, const Settings *settings, const Table *table, GError **error);

// Records that the source may have missed inserts, so that the table is scanned once that is mended.
void lease_note_coverage_gap(Db *db, const Settings *settings, const Table *table);

// Call once everything that the scan found is settled. Transactions below `watermark` ended before its snapshot.
bool lease_finish_recovery(Lease *lease, Lsn position, const char *watermark, GError **error);

// Fails if PostgreSQL would take the shipper for a synchronous standby.
bool refuse_synchronous_role(const char *synchronous_standby_names, GError **error);
