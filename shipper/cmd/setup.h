// The parts of `init`.
#pragma once

#include "leader/registration.h"

typedef struct {
    Db *db;
    Db *replication; // NULL for the poll source
    const Settings *settings;
    const Table *table;
} Setup;

// Registers and creates a new slot.
bool setup_add_slot(const Setup *setup, const Registration *registration, GError **error);
// Brings an existing one in line with the options, and answers the question about a restored database.
bool setup_revise_slot(const Setup *setup, const Registration *registration, GError **error);

// Makes the publication anew.
bool setup_publish(const Setup *setup, GError **error);
// Whether every event in a pgoutput slot has its row in the table that has replaced the one it came from. Any doubt
// is a no. The slot must be idle.
bool setup_events_were_copied(const Setup *setup);
