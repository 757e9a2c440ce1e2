// A slot's row in outbox.slots, compared with the options in force and with the replication slot itself.
#pragma once

#include "record/table.h"

#define SLOT_NOT_SET_UP "slot \"%s\" is not set up, or was dropped; run outbox-shipper init"

typedef struct {
    const char *source;         // that init set up
    const char *other_table;    // set if the slot ships a table other than ours
    const char *coverage_gap;   // why the source would miss inserts now; NULL if it would not
    const char *loss;           // why the stream cannot go on from the stored position; NULL if it can
    const char *question;       // what an operator must decide before a new leader can ship; NULL if nothing
    const char *kafka_cluster;  // that the slot is bound to; empty if any will do
    const char *slot_plugin;    // NULL if there is no replication slot of this name
    const char *slot_elsewhere; // set if that slot is not one of this database
    Lsn position;
    int decoding_errors;   // at this position
    bool may_decode_again; // they are all that is wrong, and the last was a while ago
    bool exists;
    bool slot_active;
    bool table_replaced; // our table has taken the name of the one that the slot knew
    bool recovering;     // also set until the rows of --ship-existing are sent
    bool is_copy;        // the database was restored or upgraded, and nobody has said what to send
    bool allows_unordered_recovery;
    bool shipped_existing;
    PGresult *result; // owns the strings
} Registration;

Registration *registration_read(Db *db, const Settings *settings, const Table *table, GError **error);
void registration_free(Registration *registration);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Registration, registration_free)

// Fails if the slot's name belongs to another database or another table.
bool registration_is_ours(const Registration *registration, const Settings *settings, GError **error);
// Also fails unless the slot is set up, and for this source.
bool registration_matches(const Registration *registration, const Settings *settings, GError **error);
// Also fails if the source would miss inserts. A lost slot is no failure, as it is recovered.
bool registration_is_usable(const Registration *registration, const Settings *settings, GError **error);
