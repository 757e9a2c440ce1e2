// Decides how many clients there are. It does no I/O and is given the time: the owner makes each member's client follow
// the member's state.
#pragma once

#include "kafka/broker.h"
#include "kafka/client.h"
#include "kafka/topic.h"

enum {
    REQUESTS_IN_FLIGHT = 5 // on a connection
};

typedef enum {
    MEMBER_OPENING,  // the owner makes it ready once its client can send
    MEMBER_READY,    // takes rounds
    MEMBER_DRAINING, // finishes the rounds that it has
    MEMBER_FAILED,   // the owner has its client give its rounds back
    MEMBER_CLOSING,  // the owner removes it once its connections are closed
} MemberState;

// What a member has under way to one broker.
typedef struct {
    guint requests;    // one for each part of a round, less the overdue ones
    guint overdue;     // rounds
    uint64_t replicas; // of the latest round's partition
    Micros busy_since; // or when it last had an answer
} Connection;

typedef struct Member {
    ClientKind kind;
    MemberState state;
    guint serial;        // never 0, and never the same for two
    guint place;         // the lowest number that no other member of its kind had when it was opened
    GArray *connections; // by the broker's index
    GHashTable *topics;  // those whose metadata its client has
    guint partitions;    // of those topics
    guint rounds, overdue;
    Micros last_used;
    char *first_topic;   // to look up while opening; may be NULL
    bool needs_metadata; // its client knows something outdated; the owner refreshes it and clears this

    // The owner's.
    struct AsyncClient *client;
    guint lookups;
} Member;

typedef enum {
    NEED_SOLO, // one event that may well be rejected
    NEED_ANY,  // one event
    NEED_BULK, // several
} Need;

typedef struct {
    GPtrArray *members; // the oldest first
    guint limit;
    guint targets[2];        // by ClientKind
    double queueing[2];      // the share of recent rounds that found no free connection
    const Broker *queued_at; // where a round last found no free connection
    guint serial;
    const Topic *latest_topic;
    Micros grew_at, opened_at, next_shrink, next_opening;
} Pool;

Pool *pool_new(guint max_connections);
void pool_free(Pool *pool);

bool pool_has_ready(const Pool *pool, ClientKind kind);
bool pool_may_gain(const Pool *pool, ClientKind kind);
Connection *member_connection(Member *member, const Broker *broker);

// A round is about to start. It has queued if it found no free connection.
void pool_note_round(Pool *pool, const Broker *broker, Need need, bool queued);

// Each is about the partition's round.
void pool_part_started(Pool *pool, const Partition *partition, Micros now);
void pool_part_dropped(const Partition *partition, Micros now);
void pool_round_overdue(Partition *partition);
void pool_round_ended(const Partition *partition, Micros now);

// Harmless if the member is out of use already.
void pool_fail(Pool *pool, Member *member, Micros now);
// Replaces all members, each once it has finished its rounds.
void pool_renew(Pool *pool);

// Grows and shrinks the pool, and returns when to be called again at the latest. It opens nothing unless `may_open`.
Micros pool_adjust(Pool *pool, bool may_open, Micros now);
void pool_remove(Pool *pool, Member *member);
