// What is wrong with the server or the role, all at once. Each finding is a sentence with its fix.
#pragma once

#include "record/table.h"

// Each adds strings that the array frees, and fails only if it could not look.
bool preflight_server(Db *db, const Settings *settings, GPtrArray *findings, GError **error);
bool preflight_rights(Db *db, const Settings *settings, const Table *table, GPtrArray *findings, GError **error);
// Not faults, but worth knowing.
bool preflight_advice(Db *db, const Table *table, GPtrArray *findings, GError **error);
