// Other spellings of an event's bytes.
#pragma once

#include "record/event.h"

// Appends the bytes that pairs of hex digits stand for, and the reverse.
void append_unhexed(GString *bytes, Text hex);
void append_hex(GString *hex, Text bytes);

// Appends the key that Kafka Connect's JSON converter makes of a string.
void append_json_key(GString *key, Text aggregate_id);

// "2027-01-02 03:04:05.678+00" as "2027-01-02T03:04:05.678000Z", in the empty string `out`. What RFC 3339 cannot
// express, such as infinity, is returned as it was printed.
Text rfc3339(Text printed, GString *out);
