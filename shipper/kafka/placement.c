// A round takes the connection with the least ahead of it. Far from the broker, though, a change of client costs a
// long round trip for priming, so there the broker's partitions are dealt out evenly, and each keeps to its home. That
// does not hold for hundreds of partitions, since every client would then have to follow every topic.
//
// A request that is held up also holds up those behind it, and they cannot be taken back. So a round does not join a
// connection that has gone quiet, or that waits for other replicas than its own, unless there is no hope of a better
// one.
#include "kafka/placement.h"

// A broker that answers sooner needs no more than the least pool.
#define NEAR MILLISECOND
#define LONGEST_WAIT SECOND

enum {
    HOMES_PER_CLIENT = 4
};

// What speaks against a client. Priming and fetching metadata each take a round trip, but only once.
enum {
    COST_LINGER = 1,
    COST_REQUEST_AHEAD = 2,
    COST_NEW_TOPIC = 3,
    COST_PRIMING = 5,
    COST_LINGER_NEARBY = 15, // there it lasts as long as many requests
    COST_RISK = 1000,
    // A client keeps state for every partition of its topics, so a new topic costs more on one that has many.
    PARTITIONS_PER_COST = 16,
};

static bool serves(const Member *member, Need need)
{
    return member->state == MEMBER_READY && (need == NEED_ANY || (member->kind == CLIENT_SOLO) == (need == NEED_SOLO));
}

static bool is_risky(const Connection *connection, const Partition *partition, const Broker *broker, Micros now)
{
    if (connection->overdue > 0)
        return true;
    return connection->requests > 0 &&
           (connection->replicas != partition->replicas || now - connection->busy_since > broker_patience(broker));
}

static bool may_find_better(const Pool *pool, const Partition *partition, Need need, Micros now)
{
    return now - partition->listed_at < LONGEST_WAIT &&
           pool_may_gain(pool, need == NEED_SOLO ? CLIENT_SOLO : CLIENT_BULK);
}

// NULL if the partition has none, or cannot use it now.
static Member *find_home(const Pool *pool, const Partition *partition, const Broker *broker, Micros now)
{
    guint place = partition->seat.number % pool->targets[CLIENT_BULK];
    for (guint i = 0; i < pool->members->len; i++) {
        Member *member = pool->members->pdata[i];
        if (serves(member, NEED_BULK) && member->place == place &&
            !is_risky(member_connection(member, broker), partition, broker, now))
            return member;
    }
    return NULL;
}

// Sets `found_free` if some client could have sent the round at once.
static Member *find_cheapest(const Pool *pool, const Partition *partition, const Broker *broker, Need need,
                             bool *found_free, Micros now)
{
    Member *best = NULL;
    guint least_cost = G_MAXUINT;
    for (guint i = 0; i < pool->members->len && least_cost > 0; i++) {
        Member *member = pool->members->pdata[i];
        if (!serves(member, need))
            continue;
        const Connection *connection = member_connection(member, broker);
        bool knows_topic = g_hash_table_contains(member->topics, partition->topic);
        guint cost = connection->requests * COST_REQUEST_AHEAD;
        if (is_risky(connection, partition, broker, now))
            cost += COST_RISK;
        if (!knows_topic)
            cost += COST_NEW_TOPIC + MIN(member->partitions / PARTITIONS_PER_COST, COST_RISK / 2);
        if (need == NEED_ANY && member->kind == CLIENT_BULK)
            cost += broker_round_trip(broker) < NEAR ? COST_LINGER_NEARBY : COST_LINGER;
        if (need == NEED_BULK && !partition_is_primed(partition, member->serial, now))
            cost += COST_PRIMING;
        *found_free |= knows_topic && connection->requests + connection->overdue == 0;
        if (cost < least_cost) {
            best = member;
            least_cost = cost;
        }
    }
    return best;
}

Member *placement_choose(Pool *pool, const Partition *partition, const Broker *broker, Need need, Micros now)
{
    bool has_home = need != NEED_SOLO && broker_is_far(broker) && broker->seats_taken <= HOMES_PER_CLIENT * pool->limit;
    Member *member = has_home ? find_home(pool, partition, broker, now) : NULL;
    bool found_free = false;
    if (!member)
        member = find_cheapest(pool, partition, broker, need, &found_free, now);
    if (!member)
        return NULL;
    const Connection *connection = member_connection(member, broker);
    bool can_queue = broker_round_trip(broker) >= NEAR;
    bool is_full = can_queue && connection->requests >= REQUESTS_IN_FLIGHT;
    if ((is_full || is_risky(connection, partition, broker, now)) && may_find_better(pool, partition, need, now))
        return NULL;
    bool queued = connection->requests > 0 ? !found_free : now - partition->listed_at > NEAR;
    pool_note_round(pool, broker, has_home ? NEED_BULK : need, can_queue && queued);
    return member;
}
