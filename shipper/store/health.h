// The state of a slot as the database shows it, for the status command and for the metrics.
#pragma once

#include "event/event_json.h"
#include "store/db.h"

// The object that `status --json` prints; docs/operations.md lists its members. The caller releases it.
json_t *health_read(Db *db, const Settings *settings, GError **error);
