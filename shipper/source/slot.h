// Replication slots and the connections that use them.
#pragma once

#include "record/table.h"

// Opens a replication connection to the server of `db`. If the role's rights are to blame, the error says so.
Db *slot_connect(Db *db, const Settings *settings, GError **error);

typedef enum {
    SLOT_PERMANENT,
    SLOT_EXPORTING, // permanent, with a snapshot that lives until the connection's next command
    SLOT_TEMPORARY,
} SlotKind;

// Waits for as long as transactions that were open stay open, and keeps `db` from going idle meanwhile. The result's
// columns are the name, the position and the snapshot; the caller clears it.
PGresult *slot_create(Db *replication, Db *db, const Settings *settings, const char *name, SlotKind kind,
                      GError **error);

// Succeeds if there is no such slot.
bool slot_drop(Db *db, const char *name, GError **error);

// The way out wherever the plugin cannot be used.
#define USE_PGOUTPUT "run outbox-shipper init --source pgoutput, and give every command that option"

const char *slot_plugin(const Settings *settings);

// What to pass the plugin: names and values by turns. The caller frees the array.
GPtrArray *slot_options(const Settings *settings, const Table *table, bool no_prefilter);

// Fails if the plugin is to be used, and the running server is of a minor release that it refuses.
bool slot_verify_server(const Db *db, const Settings *settings, GError **error);

// Adds the remedy to an error from creating or reading a slot.
void slot_explain(GError **error);
