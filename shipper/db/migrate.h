// The files of sql/, compiled in.
#pragma once

#include "db/db.h"

// Applies those that outbox.migrations does not list, all or nothing. Any other caller waits until this session ends.
bool migrations_apply(Db *db, const Settings *settings, GError **error);

// Fails unless the schema is there and is not from a later release.
bool migrations_verify(Db *db, GError **error);

// Whether the schema is that of an earlier release. False if it cannot be read.
bool migrations_are_behind(Db *db);
