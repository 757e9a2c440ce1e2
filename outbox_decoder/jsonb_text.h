// Prints jsonb exactly as jsonb_out does, but within a bound, and several times as fast.
#ifndef OUTBOX_JSONB_TEXT_H
#define OUTBOX_JSONB_TEXT_H

#include "utils/jsonb.h"

#include "text.h"

// No jsonb is stored in more than this many bytes per byte of its text. The worst is "1": 16 bytes with its headers.
// In bulk the worst is "1, ", in 12.
#define JSONB_STORED_PER_PRINTED 4
#define JSONB_STORED_OVERHEAD 16

// Stops as soon as `text` overflows. May leave garbage in the current memory context.
void jsonb_print(Text *text, const Jsonb *jsonb);

#endif
