// The state of a slot as the database shows it, for the status command and for the metrics.
#pragma once

#include "db/db.h"
#include "record/event_json.h"

// The object that `status --json` prints; docs/operations.md lists its members. The caller releases it.
json_t *health_read(Db *db, const Settings *settings, GError **error);
