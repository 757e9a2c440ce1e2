// Prints a numeric exactly as numeric_out does, but the common ones without allocating.
#ifndef OUTBOX_NUMERIC_TEXT_H
#define OUTBOX_NUMERIC_TEXT_H

#include "text.h"

// `number` is not toasted.
void numeric_print(Text *text, const struct varlena *number);

#endif
