// A source yields events and positions, and is told what is settled.
#pragma once

#include "store/lease.h"

typedef enum {
    STEP_EVENT,
    STEP_POSITION, // every event before it has been yielded
    STEP_IDLE,     // nothing until the descriptor is readable or wake_at has come
    STEP_END,
    STEP_FAILED,
} Step;

typedef struct {
    Event *event; // the caller owns it
    Lsn position;
} Item;

typedef struct Source Source;

struct Source {
    Step (*next)(Source *source, Item *item, GError **error);
    // Optional. Call it by wake_at, and whenever the stored position moves, even while not reading. With `last` it
    // leaves nothing for later.
    bool (*confirm)(Source *source, Lsn stored, bool last, Micros now, GError **error);
    // Optional.
    void (*settled)(Source *source, const Event *event);
    void (*close)(Source *source);

    int fd; // negative if there is none to wait for
    Micros wake_at;
    bool in_transaction; // stopping here would repeat events
    int walsender_pid;   // 0 unless it streams
};

static inline void source_close(Source *source)
{
    source->close(source);
}

G_DEFINE_AUTOPTR_CLEANUP_FUNC(Source, source_close)

// A source borrows the settings, the table and the lease that it is opened with.

// Streams a slot from a position, through the plugin or pgoutput. Takes over the replication connection.
Source *stream_open(Db *replication, const Settings *settings, const Table *table, const char *slot, Lsn start,
                    GError **error);

// Where streaming goes on once a scan's events are settled.
typedef struct {
    Lsn position;
    Digits watermark;
    int64_t remaining; // rows still to read
} Handover;

// Replaces the slot, and reads the rows that were committed before the new one and may be unsettled. It blocks until
// open transactions have ended, keeping the lease alive meanwhile. It goes on updating `handover`.
Source *scan_open(Lease *lease, Handover *handover, GError **error);

// Reads unpublished rows, and marks them published once they are settled.
Source *poll_open(Lease *lease, GError **error);
// Reads rows that sort after the last one there is now, and marks nothing. It can miss a late commit.
Source *poll_watch(const Db *beside, const Settings *settings, const Table *table, GError **error);
