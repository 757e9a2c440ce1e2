// Keeps the columns that events are made from the same from one leader to the next. Holds and replays depend on it.
#pragma once

#include "record/table.h"

// Fails if one has been renamed since the last leader began, or that leader's --column for it is missing.
bool columns_verify(Db *db, const Settings *settings, const Table *table, GError **error);
bool columns_remember(Db *db, const Settings *settings, const Table *table, const char *epoch, GError **error);
