// Sends frames in batches while the walsender works through a backlog. Otherwise each small transaction costs a system
// call, a packet and a wake-up of the reader, which is more than decoding it does.
#ifndef OUTBOX_CORK_H
#define OUTBOX_CORK_H

#include "access/xlogdefs.h"

// Makes sure that the connection is uncorked when `stream` goes, even after an error.
void cork_release_with(MemoryContext stream);

// Call before writing a frame of `size` bytes, with the position that decoding has reached.
void cork_while_behind(XLogRecPtr position, size_t size);

// Call often during work that may be long, as the walsender flushes only between WAL records.
void cork_flush_if_due(void);

#endif
