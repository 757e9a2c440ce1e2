// Prints one value as its type's output function would under fixed settings, in the server's encoding.
#ifndef OUTBOX_PRINTER_H
#define OUTBOX_PRINTER_H

#include "fmgr.h"

#include "text.h"

typedef struct Printer Printer;
struct Printer {
    // Overflows `text` rather than do unbounded work. Leaves garbage in the current memory context.
    void (*print)(Printer *printer, Text *text, Datum value);
    FmgrInfo output;
};

// Fills in the printer of a type that is not a domain, with memory from the current context. Returns false if the
// type's text cannot be bounded before it is printed.
bool printer_init(Printer *printer, Oid type);

#endif
