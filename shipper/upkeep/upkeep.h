// Makes and drops daily partitions, and prunes what has outlived --retention. It never blocks writers, is safe from two
// places at once, and finishes a pass that was interrupted.
#pragma once

#include "record/table.h"

// One pass on a connection of its own. A step that fails does not stop the others; the first failure is returned.
bool upkeep_pass(const Settings *settings, GError **error);

// Fails unless upkeep could manage the table's partitions.
bool upkeep_can_manage(Db *db, const Table *table, GError **error);
// Only for a table that init created or adopted; it does nothing to any other.
bool upkeep_create_partitions(Db *db, const Settings *settings, const Table *table, GError **error);
