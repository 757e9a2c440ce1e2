// What is wrong with the server or the role, all at once. Each finding is a sentence with its fix.
#pragma once

#include "record/table.h"

// Each adds strings that the array frees, and fails only if it could not look.
bool preflight_server(Db *db, const Settings *settings, GPtrArray *findings, GError **error);
bool preflight_rights(Db *db, const Settings *settings, const Table *table, GPtrArray *findings, GError **error);
// What would stop the stream once the schema of an earlier release is upgraded.
bool preflight_upgrade(Db *db, const Settings *settings, const Table *table, GPtrArray *findings, GError **error);
// No fault, but worth knowing: that rows leave the table before a recovery or a poll could read them.
bool preflight_removals(Db *db, const Settings *settings, const Table *table, GPtrArray *notes, GError **error);
