// Random histories against a model of librdkafka and Kafka at their worst: a round is cut into any batches, a batch
// behind a rejected one is written unless the client is gapless and the partition knows it, reports are doubtful or
// fail after the write, brokers go silent, and the partition count changes.
#include <signal.h>
#include <unistd.h>

#include "rounds_rig.h"

enum {
    KEYS = 8,
    EVENTS = 300,
    BROKERS = 3,
    PARTITIONS = 6,
    TRIES = 2,
    SIZE_LIMIT = 5000,
};

static const char *const key_names[KEYS] = {"a", "b", "c", "d", "e", "f", "g", "h"};

typedef struct {
    Event event;
    int key;
    rd_kafka_resp_err_t poison;
    int rejections;
    bool with_producer, in_flight, told_stuck, written, delivered;
} Fact;

// A round in a client's hands.
typedef struct {
    const Partition *partition;
    Member *member;
    GQueue unsent; // of Fact
    bool spoiled;  // an earlier batch was not written
} Flight;

static struct {
    GRand *dice;
    Micros now;
    Rounds *rounds;
    guint max_connections;
    Fact facts[EVENTS];
    int sent;
    int burstiness;
    const Fact *last_written[KEYS];
    GPtrArray *flights;
    GHashTable *known; // the pairs of client and partition that have had a write
    GArray *no_attempts;
    int32_t leaders[PARTITIONS];
    int partition_count;
    bool silent[BROKERS];
    bool calm;
} world;

static char replay_hint[80];

static void print_seed(G_GNUC_UNUSED int signal_number)
{
    G_GNUC_UNUSED ssize_t written = write(STDERR_FILENO, replay_hint, strlen(replay_hint));
}

static int roll(int sides)
{
    return g_rand_int_range(world.dice, 0, sides);
}

static bool mishap(int one_in)
{
    return !world.calm && roll(one_in) == 0;
}

static bool is_settled(const Fact *fact)
{
    return fact->delivered || fact->rejections == TRIES;
}

static void hand_over(Fact *fact)
{
    fact->with_producer = true;
    fact->told_stuck = false;
    rounds_send(world.rounds, &fact->event, world.now);
}

static void assert_is_next_of_its_key(const Fact *fact)
{
    g_assert_true(fact->with_producer && !fact->in_flight);
    for (const Fact *earlier = world.facts; earlier < fact; earlier++)
        g_assert_true(earlier->key != fact->key || is_settled(earlier));
}

static void on_delivered(G_GNUC_UNUSED void *context, Event *event, G_GNUC_UNUSED Micros now)
{
    Fact *fact = (Fact *)event;
    assert_is_next_of_its_key(fact);
    g_assert_true(fact->written);
    fact->with_producer = false;
    fact->delivered = true;
}

// As the ledger does: the key's later events are taken back, and follow the next attempt.
static void on_rejected(G_GNUC_UNUSED void *context, Event *event, G_GNUC_UNUSED const Failure *failure,
                        G_GNUC_UNUSED Micros now)
{
    Fact *fact = (Fact *)event;
    assert_is_next_of_its_key(fact);
    g_assert_cmpint(fact->poison, !=, 0);
    fact->with_producer = false;
    event->attempts = world.no_attempts;
    if (++fact->rejections < TRIES)
        hand_over(fact);
    for (Fact *later = fact + 1; later < world.facts + world.sent; later++) {
        if (later->key != fact->key)
            continue;
        g_assert_false(later->in_flight);
        rounds_recall(&later->event);
        hand_over(later);
    }
}

static void on_stuck(G_GNUC_UNUSED void *context, Event *event)
{
    Fact *fact = (Fact *)event;
    g_assert_true(fact->with_producer && !fact->told_stuck);
    fact->told_stuck = true;
}

static Flight *flight_of(const Partition *partition)
{
    for (guint i = 0; i < world.flights->len; i++) {
        Flight *flight = world.flights->pdata[i];
        if (flight->partition == partition)
            return flight;
    }
    Flight *flight = g_new(Flight, 1);
    *flight = (Flight){partition, partition->round.member};
    g_ptr_array_add(world.flights, flight);
    return flight;
}

static guint produce(G_GNUC_UNUSED void *context, const Partition *partition, const GList *events,
                     rd_kafka_resp_err_t *refusal)
{
    guint taken = 0;
    for (const GList *link = events; link; link = link->next, taken++) {
        if (mishap(200)) {
            *refusal = RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION;
            break;
        }
        Fact *fact = link->data;
        Flight *flight = flight_of(partition);
        g_assert_true(flight->member == partition->round.member);
        fact->in_flight = true;
        g_queue_push_tail(&flight->unsent, fact);
    }
    return taken;
}

static void append(Fact *fact)
{
    for (const Fact *earlier = world.facts; earlier < fact; earlier++)
        g_assert_true(earlier->key != fact->key || earlier->written || is_settled(earlier));
    fact->written = true;
    world.last_written[fact->key] = fact;
}

static rd_kafka_resp_err_t judge_batch(const Flight *flight, guint count)
{
    size_t bytes = 0;
    for (const GList *link = flight->unsent.head; count-- > 0; link = link->next) {
        const Fact *fact = link->data;
        bytes += fact->event.wire_size;
        if (fact->poison)
            return fact->poison;
    }
    return bytes > SIZE_LIMIT ? RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE : mishap(40) ? RD_KAFKA_RESP_ERR_UNKNOWN : 0;
}

// A silent broker holds its requests, but a purge ends them.
static bool can_move(const Flight *flight)
{
    return flight->member->state == MEMBER_FAILED || !world.silent[world.leaders[flight->partition->id]];
}

static void answer_batch(Flight *flight)
{
    void *pair = GUINT_TO_POINTER(flight->member->serial * PARTITIONS + (guint)flight->partition->id); // NOLINT
    guint count = roll(2) ? flight->unsent.length : 1 + (guint)roll((int)flight->unsent.length);
    rd_kafka_resp_err_t error = judge_batch(flight, count);
    if (flight->spoiled && flight->member->kind == CLIENT_BULK && g_hash_table_contains(world.known, pair))
        error = RD_KAFKA_RESP_ERR_OUT_OF_ORDER_SEQUENCE_NUMBER;
    else if (flight->member->state == MEMBER_FAILED && roll(2))
        error = RD_KAFKA_RESP_ERR__PURGE_QUEUE;
    bool writes = !error;
    flight->spoiled |= !writes;
    if (writes)
        g_hash_table_add(world.known, pair);
    if (writes && mishap(40))
        error = RD_KAFKA_RESP_ERR__TIMED_OUT;
    int64_t offset = mishap(30) ? RD_KAFKA_OFFSET_INVALID : 1;

    if (count == flight->unsent.length)
        g_ptr_array_remove(world.flights, flight);
    GList *link = flight->unsent.head;
    for (guint i = 0; i < count && writes; i++, link = link->next)
        append(link->data);
    while (count-- > 0) {
        Fact *fact = g_queue_pop_head(&flight->unsent);
        fact->in_flight = false;
        rounds_report(world.rounds, &fact->event, error, offset, world.now);
    }
    if (!flight->unsent.head)
        g_free(flight);
}

static void step(void)
{
    Pool *pool = world.rounds->pool;
    world.now += roll(4) ? roll(2000) : roll(100) * MILLISECOND;
    for (int burst = roll(world.burstiness) ? 0 : roll(4 * world.burstiness); burst > 0 && world.sent < EVENTS; burst--)
        hand_over(&world.facts[world.sent++]);
    if (mishap(50))
        world.silent[roll(BROKERS)] ^= true;
    if (mishap(50))
        world.leaders[roll(PARTITIONS)] = roll(BROKERS);
    if (mishap(60))
        world.partition_count = 1 + roll(PARTITIONS);
    if (mishap(100) && pool->members->len > 0)
        pool_fail(pool, pool->members->pdata[roll((int)pool->members->len)], world.now);
    if (roll(5) == 0) {
        int32_t told[PARTITIONS];
        for (int id = 0; id < PARTITIONS; id++)
            told[id] = mishap(30) ? NO_LEADER : world.leaders[id];
        tell_leaders(world.rounds, "t", told, world.partition_count, world.now);
    }
    for (int answers = roll(3); answers > 0 && world.flights->len > 0; answers--) {
        Flight *flight = world.flights->pdata[roll((int)world.flights->len)];
        if (can_move(flight))
            answer_batch(flight);
    }
    tend_pool(world.rounds, world.now);
    rounds_advance(world.rounds, world.now);
    g_assert_cmpuint(pool->members->len + 2, <=, world.max_connections / 2);
}

// Whether every event is settled, or waits for a silent broker and is known to.
static bool is_at_rest(void)
{
    for (int i = 0; i < EVENTS; i++) {
        const Fact *fact = &world.facts[i];
        bool excused = fact->told_stuck && fact->event.partition->id >= 0 &&
                       world.silent[world.leaders[fact->event.partition->id]];
        if (!is_settled(fact) && !excused)
            return false;
    }
    return true;
}

static void run_until_at_rest(void)
{
    for (int steps = 0; !is_at_rest(); steps++) {
        g_assert_cmpint(steps, <, 20000);
        step();
    }
}

static void invent_events(void)
{
    for (int i = 0, keys = 1 + roll(KEYS), rarity = 10 << roll(6); i < EVENTS; i++) {
        Fact *fact = &world.facts[i];
        fact->key = roll(keys);
        if (roll(rarity) == 0)
            fact->poison = roll(2) ? RD_KAFKA_RESP_ERR_INVALID_RECORD : RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE;
        bool large = fact->poison == RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE;
        init_event(&fact->event, "t", key_names[fact->key], (large ? SIZE_LIMIT : 0) + 50 + (size_t)roll(300));
    }
}

static void run_history(guint32 seed)
{
    g_snprintf(replay_hint, sizeof replay_hint, "\nto repeat: ROUNDS_FIRST_SEED=%u ROUNDS_SEEDS=1\n", seed);
    g_autoptr(GRand) dice = g_rand_new_with_seed(seed);
    g_autoptr(GPtrArray) flights = g_ptr_array_new();
    g_autoptr(GHashTable) known = g_hash_table_new(NULL, NULL);
    g_autoptr(GArray) no_attempts = g_array_new(FALSE, FALSE, sizeof(Attempt));
    world = (typeof(world)){dice, HOUR, .flights = flights, .known = known, .no_attempts = no_attempts};
    world.max_connections = 8U << roll(4);
    world.burstiness = 1 + roll(8);
    world.partition_count = 1 + roll(PARTITIONS);
    world.rounds = rounds_new(world.max_connections, (Verdicts){on_delivered, on_rejected, .stuck = on_stuck}, produce,
                              NULL, world.now);
    invent_events();
    for (int steps = roll(600); steps > 0; steps--)
        step();

    world.calm = true;
    run_until_at_rest();
    for (int broker = 0; broker < BROKERS; broker++)
        world.silent[broker] = false;
    run_until_at_rest();

    const Fact *latest[KEYS] = {0};
    for (const Fact *fact = world.facts; fact < world.facts + EVENTS; fact++) {
        g_assert_true(fact->delivered == !fact->poison);
        if (fact->delivered)
            latest[fact->key] = fact;
    }
    g_assert_cmpmem(world.last_written, sizeof latest, latest, sizeof latest);
    g_assert_cmpuint(rounds_topic(world.rounds, "t", world.now)->events, ==, 0);
    rounds_free(world.rounds);
    world = (typeof(world)){0};
}

static guint32 number_from(const char *variable, guint32 fallback)
{
    const char *text = g_getenv(variable);
    return text ? (guint32)g_ascii_strtoull(text, NULL, 10) : fallback;
}

static void test_histories(void)
{
    guint32 first = number_from("ROUNDS_FIRST_SEED", 0);
    for (guint32 i = 0, count = number_from("ROUNDS_SEEDS", 2000); i < count; i++)
        run_history(first + i);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    (void)signal(SIGABRT, print_seed);
    g_test_add_func("/rounds/histories", test_histories);
    return g_test_run();
}
