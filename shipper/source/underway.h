// The rows that a poll has read and that are not yet known to be marked. It does no I/O.
#pragma once

#include "bytes.h"

#include <stdbool.h>

// An origin names one version of a row: "CTID TABLEOID XMIN AGGREGATE HASH". The last two are hashes: of its aggregate
// id, and of that with its event id.
enum {
    ORIGIN_SIZE = 80
};

typedef enum {
    FLIGHT_SENDING,
    FLIGHT_SETTLED, // and waits to be marked
    FLIGHT_MARKING,
    FLIGHT_MARKED, // kept until a listing shows that the mark has held
} FlightState;

typedef struct {
    guint64 number; // in the order of reading
    char cursor[24];
    char origin[ORIGIN_SIZE];
    FlightState state;
    guint attempts;     // to mark it
    guint refusals;     // attempts that failed for another reason than a lock or an update
    char marked_by[12]; // the xmin of the marked version
    guint64 marked_in;  // the number of listings that had begun by then
    guint64 listed_in;  // the last listing that had it
    GList link;         // in the queue of settled rows
} Flight;

typedef struct Underway Underway;

Underway *underway_new(void);
void underway_free(Underway *underway);

// The row has been read. The result lives until it is marked or gone.
const Flight *underway_add(Underway *underway, const char *origin);
void underway_settle(Underway *underway, const char *cursor);

// How many rows wait to be marked, and whether one of them has been refused again and again.
guint underway_unmarked(const Underway *underway);
bool underway_is_refused(const Underway *underway);

// Takes up to `limit` settled rows: those that have not been tried, or those that have. The caller owns the array, and
// hands each row back to one of the next two.
GPtrArray *underway_take(Underway *underway, bool retries, guint limit);
void underway_marked(Underway *underway, Flight *flight, const char *xmin);
void underway_not_marked(Underway *underway, Flight *flight, bool refused);

// Call this before asking the server for the origins of the unpublished rows. Returns how many may be known ones.
guint underway_begin_listing(Underway *underway);
// Takes those origins, in order; `complete` says that no limit cut them short. Returns the indexes, as guint, of the
// rows to read.
GArray *underway_sift(Underway *underway, const char *const *origins, guint count, bool complete);
