// librdkafka sends one request for each partition, and a broker serves a connection one request at a time, holding
// each answer until the replicas have the batch. On a single connection those waits add up. So rounds are spread over
// several clients, each with its own connection to a broker. The pool doubles while rounds find no free connection,
// and clients that go unused are closed. A broker that answers within a millisecond needs no more than the least pool.
//
// A request that is held up also holds up those behind it, and they cannot be taken back. So a round does not join a
// connection that has gone quiet, or that waits for other replicas than its own, unless there is no hope of a better
// one. A client with an overdue round does not count as part of the pool, so another is opened.
#include "kafka/pool.h"

#define NEAR MILLISECOND
#define QUEUEING_TOLERATED 0.02
#define QUEUEING_MEMORY 128 // rounds
#define IDLE_LIMIT (10 * SECOND)
#define CALM_LIMIT (30 * SECOND)
#define LONGEST_WAIT SECOND

// Clients that die at birth, or of a stream of poison, must not be made in a tight loop.
#define REOPENING_PAUSE (200 * MILLISECOND)

enum {
    // To one broker: by its bootstrap address, and by the one that it advertises.
    CONNECTIONS_PER_CLIENT = 2,
    // The one for metadata, and one for a standby or `check`.
    OTHER_CLIENTS = 2,
    REQUESTS_IN_FLIGHT = 5,
};

// What speaks against a client. Priming and fetching metadata each take a round trip, but only once.
enum {
    COST_LINGER = 1,
    COST_ROUND_AHEAD = 2,
    COST_NEW_TOPIC = 3,
    COST_PRIMING = 5,
    COST_RISK = 1000,
    // A client keeps state for every partition of its topics, so a new topic costs more on one that has many.
    PARTITIONS_PER_COST = 16,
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

static Connection *connection_to(Member *member, const Broker *broker)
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

static bool serves(const Member *member, Need need)
{
    return member->state == MEMBER_READY && (need == NEED_ANY || (member->kind == CLIENT_SOLO) == (need == NEED_SOLO));
}

static bool is_risky(const Connection *connection, const Partition *partition, const Broker *broker, Micros now)
{
    if (connection->overdue > 0)
        return true;
    return connection->rounds > 0 &&
           (connection->replicas != partition->replicas || now - connection->busy_since > broker_patience(broker));
}

static void note_queueing(Pool *pool, Need need, bool queued)
{
    bool solo = need == NEED_SOLO || (need == NEED_ANY && pool->targets[CLIENT_SOLO] < kind_limit(pool, CLIENT_SOLO));
    double *share = &pool->queueing[solo ? CLIENT_SOLO : CLIENT_BULK];
    *share += (queued - *share) / QUEUEING_MEMORY;
}

static bool may_find_better(const Pool *pool, const Partition *partition, Need need, Micros now)
{
    ClientKind kind = need == NEED_SOLO ? CLIENT_SOLO : CLIENT_BULK;
    return now - partition->listed_at < LONGEST_WAIT && (has_room(pool, kind) || count_members(pool, kind).opening > 0);
}

Member *pool_choose(Pool *pool, const Partition *partition, const Broker *broker, Need need, Micros now)
{
    Member *best = NULL;
    guint least_cost = G_MAXUINT;
    bool found_free = false;
    for (guint i = 0; i < pool->members->len && least_cost > 0; i++) {
        Member *member = pool->members->pdata[i];
        if (!serves(member, need))
            continue;
        const Connection *connection = connection_to(member, broker);
        // A suspect never waits for room, since the broker's other partitions would wait behind it.
        if (connection->rounds >= REQUESTS_IN_FLIGHT && need != NEED_SOLO)
            continue;
        bool knows_topic = g_hash_table_contains(member->topics, partition->topic);
        guint cost = connection->rounds * COST_ROUND_AHEAD;
        if (is_risky(connection, partition, broker, now))
            cost += COST_RISK;
        if (!knows_topic)
            cost += COST_NEW_TOPIC + MIN(member->partitions / PARTITIONS_PER_COST, COST_RISK / 2);
        if (need == NEED_ANY && member->kind == CLIENT_BULK)
            cost += COST_LINGER;
        if (need == NEED_BULK && !partition_is_primed(partition, member->serial, now))
            cost += COST_PRIMING;
        found_free |= knows_topic && connection->rounds + connection->overdue == 0;
        if (cost < least_cost) {
            best = member;
            least_cost = cost;
        }
    }
    if (!best || (least_cost >= COST_RISK && may_find_better(pool, partition, need, now)))
        return NULL;
    bool waited = connection_to(best, broker)->rounds > 0 ? !found_free : now - partition->listed_at > NEAR;
    note_queueing(pool, need, waited && broker_round_trip(broker) >= NEAR);
    return best;
}

static void add_topic(Member *member, const Topic *topic)
{
    if (g_hash_table_add(member->topics, (void *)topic))
        member->partitions += (guint)topic->partition_count;
}

void pool_round_started(Pool *pool, const Partition *partition, Micros now)
{
    Member *member = partition->round.member;
    Connection *connection = connection_to(member, partition->round.broker);
    g_assert(member->state == MEMBER_READY);
    if (connection->rounds++ == 0)
        connection->busy_since = now;
    connection->replicas = partition->replicas;
    member->rounds++;
    member->last_used = now;
    add_topic(member, partition->topic);
    pool->latest_topic = partition->topic;
}

void pool_round_overdue(Partition *partition)
{
    Round *round = &partition->round;
    Connection *connection = connection_to(round->member, round->broker);
    g_assert(!round->overdue);
    round->overdue = true;
    round->member->overdue++;
    connection->rounds--;
    connection->overdue++;
}

void pool_round_ended(const Partition *partition, Micros now)
{
    const Round *round = &partition->round;
    Connection *connection = connection_to(round->member, round->broker);
    connection->rounds -= !round->overdue;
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
    if (census.opening == 0 && census.sound >= pool->targets[kind])
        pool->targets[kind] = MAX(MIN(2 * pool->targets[kind], kind_limit(pool, kind)), least_targets[kind]);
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

static void open_member(Pool *pool, ClientKind kind, Micros now)
{
    Member *member = g_new(Member, 1);
    *member = (Member){
        .kind = kind,
        .serial = ++pool->serial,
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
    pool->next_opening = now + REOPENING_PAUSE;
    return pool->next_shrink;
}

void pool_remove(Pool *pool, Member *member)
{
    g_assert(member->state == MEMBER_CLOSING && member->rounds == 0);
    g_ptr_array_remove(pool->members, member);
}
