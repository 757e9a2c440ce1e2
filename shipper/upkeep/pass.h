// What the steps of upkeep share.
#pragma once

#include "upkeep/upkeep.h"

typedef struct {
    Db *db;
    const Settings *settings;
    const Table *table;
    const char *retention; // an interval
} Pass;

// Fails unless the table is partitioned into UTC days.
bool partitions_verify_daily(Db *db, const Table *table, GError **error);

bool drop_expired_partitions(const Pass *pass, GError **error);
bool prune_published_rows(const Pass *pass, GError **error);
bool prune_dead_letters(const Pass *pass, GError **error);

// SQL: the dead letter `letter` has the event id of the row `source`, whatever an operator has made of it since. The
// ids are compared as text, since another table's may be of another type. The caller frees it.
char *same_event_id_sql(const Table *table);
// SQL: the dead letter `letter` still needs its row, which has the only copy of its payload.
#define OMITS_PAYLOAD "letter.resolved_at IS NULL AND letter.payload_omitted"

// Takes over the failure. One on one day or in one step must not cost those after it.
void keep_first(GError **first, GError *failure);
