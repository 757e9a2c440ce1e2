// Lets the kernel merge frames into full packets while the walsender works through a backlog. Otherwise each small
// transaction costs a packet and a wake-up of the reader, which is more than decoding it does.
#ifndef OUTBOX_CORK_H
#define OUTBOX_CORK_H

#include "access/xlogdefs.h"

// Makes sure that the socket is uncorked when `stream` goes, even after an error.
void cork_release_with(MemoryContext stream);

// Call before each write, with the position that decoding has reached. Does nothing but in a walsender on TCP.
void cork_while_behind(XLogRecPtr position);

#endif
