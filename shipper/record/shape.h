// How records are made from a table, in words that a slot stores and compares. Their form must never change.
#pragma once

#include "record/table.h"

// Such as "column aggregate_id as text". The forms are text, a JSON string, bytes and base64 in JSON. The caller frees
// it.
char *shape_key(const Settings *settings, const Table *table);
bool shape_key_is_bytea(const Table *table);

// A string for each header, such as "event_id from column id", sorted. The caller releases the array.
GPtrArray *shape_headers(const Settings *settings, const Table *table);
