// Converts from the server's encoding to UTF-8 without ever raising an error.
#ifndef OUTBOX_UTF8_H
#define OUTBOX_UTF8_H

#include "text.h"

// Converts, in place, what was printed into `text` from `start` on; that may overflow it. Returns false, changing
// nothing, if there is no UTF-8 form. Leaves garbage in the current memory context.
bool utf8_convert(Text *text, char *start);

// A name in UTF-8, in the current memory context. If it has no such form, '?' stands for each byte beyond ASCII.
char *utf8_name(const char *name);

#endif
