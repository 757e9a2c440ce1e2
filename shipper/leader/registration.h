// A slot's row in outbox.slots, compared with the options in force and with the replication slot itself.
#pragma once

#include "record/table.h"

#define SLOT_NOT_SET_UP "slot \"%s\" is not set up, or was dropped; run outbox-shipper init"

typedef struct {
    bool exists;
    const char *source;       // that init set up
    const char *other_table;  // set if the slot ships a table other than ours
    const char *coverage_gap; // why the source would miss inserts now; NULL if it would not
    bool coverage_lapsed;     // it may have missed some since the last run
    const char *loss;         // why the replication slot is lost; NULL if it is not
    bool recovering;          // also set until the rows of --ship-existing are sent
    Lsn position;
    const char *slot_plugin;    // NULL if there is no replication slot of this name
    const char *slot_elsewhere; // set if that slot is not one of this database
    bool slot_active;
    PGresult *result; // owns the strings
} Registration;

Registration *registration_read(Db *db, const Settings *settings, const Table *table, GError **error);
void registration_free(Registration *registration);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Registration, registration_free)

// Fails if the slot's name belongs to another database or another table.
bool registration_is_ours(const Registration *registration, const Settings *settings, GError **error);
// Fails unless a shipper with these options can run. A lost slot is no failure, as it is recovered.
bool registration_is_usable(const Registration *registration, const Settings *settings, GError **error);
