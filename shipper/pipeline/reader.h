// Moves a source's rows into the ledger as events, less those that already have a dead letter.
#pragma once

#include "db/worker.h"
#include "leader/lease.h"
#include "pipeline/ledger.h"
#include "source/source.h"

// For a source that has neither positions nor an end.
#define SCREEN_ALWAYS UINT64_MAX

typedef struct {
    const Lease *lease;
    Ledger *ledger;
    int wake_fd; // written when reader_collect has something to collect

    Source *source;   // NULL while none is open, and after the end of one that has an end
    Lsn end_position; // the position that such an end stands for
    Lsn screen_until; // events before this position may have a dead letter
    bool has_more;    // the last read stopped before the source ran dry

    Worker *screener;
    struct Burst *unscreened; // with the screener
} Reader;

// Takes over the source.
void reader_start(Reader *reader, Source *source, Lsn screen_until, Lsn end_position);
void reader_clear(Reader *reader);

// Whether events are read but not yet in the ledger. No more can be read meanwhile.
bool reader_is_screening(const Reader *reader);
// Admits them, once they are screened.
bool reader_collect(Reader *reader, Micros now, GError **error);

// Reads a burst, as far as the ledger has room. With `finishing` it stops at the end of the current transaction. What
// came before a failure is sound, and is admitted all the same.
bool reader_read(Reader *reader, size_t read_ahead, bool finishing, Micros now, GError **error);

// Tells the source.
void reader_settled(Reader *reader, const Event *event);
