// What init, check and run say about a table beyond table_describe, which refuses whatever cannot be delivered.
#pragma once

#include "record/table.h"

// Fails with ERROR_SETTINGS if reading the table cannot give its rows in order, unless the user has accepted that.
bool judge_order(const Table *table, bool allow_unordered, GError **error);

// Adds a string to `notes` for each thing that works, but could be better.
bool judge_advise(Db *db, const Table *table, GPtrArray *notes, GError **error);

// Whether a polled table has an index of its unpublished rows that starts with this column.
bool judge_has_poll_index(const Table *table, const Column *first);
