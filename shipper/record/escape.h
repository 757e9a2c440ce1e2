// Other spellings of an event's bytes.
#pragma once

#include "record/event.h"

// Appends the bytes that pairs of hex digits stand for, and the reverse.
void append_unhexed(GString *bytes, Text hex);
void append_hex(GString *hex, Text bytes);

// Appends the key that Kafka Connect's JSON converter makes of a string.
void append_json_key(GString *key, Text aggregate_id);
