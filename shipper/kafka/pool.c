// librdkafka sends one request for each partition, and a broker serves a connection one request at a time, holding
// each answer until the replicas have the batch. On a single connection those waits add up. So rounds are spread over
// several clients, each with its own connection to a broker. The pool doubles while rounds find no free connection,
// and clients that go unused are closed.
// A client with an overdue round does not count as part of the pool, so another is opened.
#include "kafka/pool.h"

#define QUEUEING_TOLERATED 0.02
#define QUEUEING_MEMORY 128 // rounds
#define IDLE_LIMIT (10 * SECOND)
#define CALM_LIMIT (30 * SECOND)

// Clients that die at birth, or of a stream of poison, must not be made in a tight loop.
#define REOPENING_PAUSE (200 * MILLISECOND)

enum {
    // To one broker: by its bootstrap address, and by the one that it advertises.
    CONNECTIONS_PER_CLIENT = 2,
    // The one for metadata, and one for a standby or `check`.
    OTHER_CLIENTS = 2,
};

// The second bulk client takes over at once when a rejection kills the first.
static const guint least_targets[] = {[CLIENT_SOLO] = 1, [CLIENT_BULK] = 2};

static void free_member(void *data)
{
    Member *member = data;
    g_array_unref(member->connections);
    g_hash_table_unref(member->topics);
    g_free(member->first_topic);
    g_free(member);
}

Pool *pool_new(guint max_connections)
{
    Pool *pool = g_new0(Pool, 1);
    pool->members = g_ptr_array_new_with_free_func(free_member);
    pool->limit = MAX(max_connections / CONNECTIONS_PER_CLIENT, OTHER_CLIENTS + 2) - OTHER_CLIENTS;
    pool->targets[CLIENT_SOLO] = least_targets[CLIENT_SOLO];
    pool->targets[CLIENT_BULK] = least_targets[CLIENT_BULK];
    return pool;
}

void pool_free(Pool *pool)
{
    g_ptr_array_unref(pool->members);
    g_free(pool);
}

Connection *member_connection(Member *member, const Broker *broker)
{
    if (broker->index >= member->connections->len)
        g_array_set_size(member->connections, broker->index + 1);
    return &g_array_index(member->connections, Connection, broker->index);
}

typedef struct {
    guint all, opening, ready;
    guint sound; // opening or ready, and with no overdue round
} Census;

static Census count_members(const Pool *pool, ClientKind kind)
{
    Census census = {0};
    for (guint i = 0; i < pool->members->len; i++) {
        const Member *member = pool->members->pdata[i];
        if (member->kind != kind)
            continue;
        census.all++;
        census.opening += member->state == MEMBER_OPENING;
        census.ready += member->state == MEMBER_READY;
        census.sound += member->state <= MEMBER_READY && member->overdue == 0;
    }
    return census;
}

// Neither kind can crowd out the other.
static guint kind_limit(const Pool *pool, ClientKind kind)
{
    return kind == CLIENT_SOLO ? pool->limit / 2 : pool->limit - 1;
}

static bool has_room(const Pool *pool, ClientKind kind)
{
    return pool->members->len < pool->limit && count_members(pool, kind).all < kind_limit(pool, kind);
}

bool pool_has_ready(const Pool *pool, ClientKind kind)
{
    return count_members(pool, kind).ready > 0;
}

bool pool_may_gain(const Pool *pool, ClientKind kind)
{
    return has_room(pool, kind) || count_members(pool, kind).opening > 0;
}

void pool_note_round(Pool *pool, const Broker *broker, Need need, bool queued)
{
    bool solo = need == NEED_SOLO || (need == NEED_ANY && pool->targets[CLIENT_SOLO] < kind_limit(pool, CLIENT_SOLO));
    double *share = &pool->queueing[solo ? CLIENT_SOLO : CLIENT_BULK];
    *share += (queued - *share) / QUEUEING_MEMORY;
    if (queued)
        pool->queued_at = broker;
}

static void add_topic(Member *member, const Topic *topic)
{
    if (g_hash_table_add(member->topics, (void *)topic))
        member->partitions += (guint)topic->partition_count;
}

void pool_part_started(Pool *pool, const Partition *partition, Micros now)
{
    Member *member = partition->round.member;
    Connection *connection = member_connection(member, partition->round.broker);
    g_assert(member->state == MEMBER_READY);
    if (connection->requests++ == 0)
        connection->busy_since = now;
    connection->replicas = partition->replicas;
    member->rounds += partition->round.part_count == 1;
    member->last_used = now;
    add_topic(member, partition->topic);
    pool->latest_topic = partition->topic;
}

void pool_part_dropped(const Partition *partition, Micros now)
{
    Connection *connection = member_connection(partition->round.member, partition->round.broker);
    connection->requests--;
    connection->busy_since = now;
}

void pool_round_overdue(Partition *partition)
{
    Round *round = &partition->round;
    Connection *connection = member_connection(round->member, round->broker);
    g_assert(!round->overdue);
    round->overdue = true;
    round->member->overdue++;
    connection->requests -= round->part_count;
    connection->overdue++;
}

void pool_round_ended(const Partition *partition, Micros now)
{
    const Round *round = &partition->round;
    Connection *connection = member_connection(round->member, round->broker);
    connection->requests -= round->overdue ? 0 : round->part_count;
    connection->overdue -= round->overdue;
    connection->busy_since = now;
    round->member->overdue -= round->overdue;
    round->member->rounds--;
    round->member->last_used = now;
}

void pool_fail(Pool *pool, Member *member, Micros now)
{
    if (member->state >= MEMBER_FAILED)
        return;
    if (member->state == MEMBER_OPENING)
        pool->next_opening = now + SECOND;
    else
        pool->next_opening = MAX(pool->next_opening, pool->opened_at + REOPENING_PAUSE);
    member->state = MEMBER_FAILED;
}

void pool_renew(Pool *pool)
{
    for (guint i = 0; i < pool->members->len; i++) {
        Member *member = pool->members->pdata[i];
        member->state = MAX(member->state, MEMBER_DRAINING);
    }
    pool->latest_topic = NULL;
}

static void grow(Pool *pool, ClientKind kind, Micros now)
{
    if (pool->queueing[kind] <= QUEUEING_TOLERATED)
        return;
    Census census = count_members(pool, kind);
    guint wanted = MAX(2 * pool->targets[kind], pool->queued_at->waiting.length / REQUESTS_IN_FLIGHT);
    // A client for each of the broker's partitions is all that can help.
    guint useful = MIN(pool->queued_at->seats_taken, kind_limit(pool, kind));
    if (census.opening == 0 && census.sound >= pool->targets[kind])
        pool->targets[kind] = MAX(pool->targets[kind], MIN(wanted, useful));
    pool->queueing[kind] = 0;
    pool->grew_at = now;
}

// Rounds prefer the oldest members, so the newest are the ones that fall idle. A partition stays with a client that it
// has acknowledged, though, so after a long calm even a busy member goes.
static void shrink(Pool *pool, ClientKind kind, Micros now)
{
    guint sound = count_members(pool, kind).sound;
    bool calm = now - pool->grew_at > CALM_LIMIT;
    if (now - pool->grew_at > IDLE_LIMIT)
        pool->targets[kind] = MAX(MIN(pool->targets[kind], sound), least_targets[kind]);
    for (guint i = pool->members->len; i-- > 0 && sound > least_targets[kind];) {
        Member *member = pool->members->pdata[i];
        bool idle = member->rounds == 0 && now - member->last_used > IDLE_LIMIT;
        if (member->kind != kind || member->state != MEMBER_READY || member->overdue > 0 || !(idle || calm))
            continue;
        member->state = MEMBER_DRAINING;
        calm = false;
        sound--;
        pool->targets[kind] = MIN(pool->targets[kind], sound);
    }
}

static guint first_free_place(const Pool *pool, ClientKind kind)
{
    g_autofree bool *taken = g_new0(bool, pool->limit + 1);
    for (guint i = 0; i < pool->members->len; i++) {
        const Member *member = pool->members->pdata[i];
        taken[member->place] |= member->kind == kind && member->state <= MEMBER_READY && member->overdue == 0;
    }
    guint place = 0;
    while (taken[place])
        place++;
    return place;
}

static void open_member(Pool *pool, ClientKind kind, Micros now)
{
    Member *member = g_new(Member, 1);
    *member = (Member){
        .kind = kind,
        .serial = ++pool->serial,
        .place = first_free_place(pool, kind),
        .connections = g_array_new(FALSE, TRUE, sizeof(Connection)),
        .topics = g_hash_table_new(NULL, NULL),
        .last_used = now,
    };
    if (pool->latest_topic && !pool->latest_topic->denial.failure) {
        member->first_topic = g_strdup(pool->latest_topic->name);
        add_topic(member, pool->latest_topic);
    }
    g_ptr_array_add(pool->members, member);
}

static bool lacks(const Pool *pool, ClientKind kind)
{
    return count_members(pool, kind).sound < pool->targets[kind] && has_room(pool, kind);
}

Micros pool_adjust(Pool *pool, bool may_open, Micros now)
{
    grow(pool, CLIENT_SOLO, now);
    grow(pool, CLIENT_BULK, now);
    if (now >= pool->next_shrink) {
        shrink(pool, CLIENT_SOLO, now);
        shrink(pool, CLIENT_BULK, now);
        pool->next_shrink = now + SECOND;
    }
    for (guint i = 0; i < pool->members->len; i++) {
        Member *member = pool->members->pdata[i];
        if (member->state > MEMBER_READY && member->rounds == 0)
            member->state = MEMBER_CLOSING;
    }
    if (!may_open || !(lacks(pool, CLIENT_SOLO) || lacks(pool, CLIENT_BULK)))
        return pool->next_shrink;
    if (now < pool->next_opening)
        return MIN(pool->next_shrink, pool->next_opening);
    while (lacks(pool, CLIENT_SOLO))
        open_member(pool, CLIENT_SOLO, now);
    while (lacks(pool, CLIENT_BULK))
        open_member(pool, CLIENT_BULK, now);
    pool->opened_at = now;
    return pool->next_shrink;
}

void pool_remove(Pool *pool, Member *member)
{
    g_assert(member->state == MEMBER_CLOSING && member->rounds == 0);
    g_ptr_array_remove(pool->members, member);
}
