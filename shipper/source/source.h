// A source yields rows, and is told which of them are settled. It knows nothing of leading, so any command can use one.
#pragma once

#include "record/table.h"

typedef enum {
    STEP_ROW,
    STEP_POSITION, // every row before it has been yielded
    STEP_IDLE,     // nothing until `fd` is readable or `read_at` has come
    STEP_END,
    STEP_FAILED,
} Step;

typedef struct {
    Row row;
    Lsn position;
} Item;

typedef struct Source Source;

// Only `finish` may wait for a server. All but `next` and `close` are optional.
struct Source {
    Step (*next)(Source *source, Item *item, GError **error);
    // The row with this cursor is settled.
    void (*settled)(Source *source, Text cursor);
    // Everything up to this position is settled, and that is stored.
    void (*confirm)(Source *source, Lsn position);
    // Tends the connection, whether or not rows are being read. Call it at each turn of a loop, and by `attend_at`.
    bool (*attend)(Source *source, Micros now, GError **error);
    // Tells the server all that is settled. Call it once, before closing.
    bool (*finish)(Source *source, GError **error);
    void (*close)(Source *source);

    int fd; // negative if there is none to wait for
    Micros read_at;
    Micros attend_at;
    bool in_transaction;         // stopping here would repeat events
    const char *problem;         // why it cannot go on for now, though it stays open; NULL if nothing is wrong
    Micros awaits_standby_since; // 0 unless its next row is of a commit that is not yet visible
};

#define AWAITING_STANDBY "waiting for a commit that a synchronous standby has not confirmed; see pg_stat_replication"

static inline void source_close(Source *source)
{
    source->close(source);
}

G_DEFINE_AUTOPTR_CLEANUP_FUNC(Source, source_close)

// A source borrows the settings and the table. It connects to the same server as `beside`.

typedef struct {
    const char *slot;
    Lsn position;
    bool no_prefilter;
} StreamStart;

// Streams a slot through the plugin or pgoutput. Takes over the replication connection.
Source *stream_open(Db *replication, const Settings *settings, const Table *table, StreamStart start, GError **error);

// Which rows a scan yields.
typedef struct {
    const char *snapshot;  // those that this exported snapshot sees; it need only outlive scan_open
    const char *watermark; // and whose transaction is not below this one; NULL for all
} ScanBounds;

// Reads the table once, in order. Keeps `remaining` at the number of rows that are still to be yielded.
Source *scan_open(const Db *beside, const Settings *settings, const Table *table, ScanBounds bounds, int64_t *remaining,
                  GError **error);

// Reads unpublished rows, and marks them published once they are settled, for as long as the slot has this epoch.
Source *poll_open(const Db *beside, const Settings *settings, const Table *table, int64_t epoch, GError **error);
// Reads rows that sort after the last one there is now, and marks nothing. It can miss a late commit.
Source *poll_watch(const Db *beside, const Settings *settings, const Table *table, GError **error);
