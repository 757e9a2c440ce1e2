// When the position and the watermark are stored, against a simulated server.
#include <glib.h>

#include "leader/position.h"

enum {
    MOST_TRANSACTIONS = 400,
    FIRST_XID = 1000,
    RECORD_BYTES = 100,
};

typedef struct {
    Lsn commit; // 0 while it is open
    bool has_event;
} Transaction;

typedef struct {
    Transaction transactions[MOST_TRANSACTIONS]; // by id
    int begun;
    Lsn wal_end;
    Micros now;

    Position position;
    Lsn settled, stored;
    uint64_t watermark; // as stored
    int stores;
} World;

static int begin(World *world, bool has_event)
{
    g_assert_cmpint(world->begun, <, MOST_TRANSACTIONS);
    world->transactions[world->begun] = (Transaction){.has_event = has_event};
    return world->begun++;
}

static void commit(World *world, int index)
{
    world->transactions[index].commit = world->wal_end += RECORD_BYTES;
}

static void settle(World *world, Lsn position)
{
    for (int i = 0; i < world->begun; i++) {
        const Transaction *one = &world->transactions[i];
        world->position.events_settled |= one->has_event && one->commit > world->settled && one->commit <= position;
    }
    world->settled = MAX(world->settled, position);
}

static Sample sample_of(const World *world)
{
    int oldest = 0;
    while (oldest < world->begun && world->transactions[oldest].commit)
        oldest++;
    return (Sample){FIRST_XID + (uint64_t)oldest, FIRST_XID + (uint64_t)world->begun, world->wal_end, world->now};
}

// A store is a transaction itself, which is still open when it takes its sample.
static void store_if_due(World *world)
{
    if (world->now < position_due(&world->position, world->stored, world->settled))
        return;
    Store store = position_begin_store(&world->position, world->stored, world->settled, world->now);
    int own = begin(world, false);
    Sample sample = sample_of(world);
    sample.xmax--;
    commit(world, own);
    position_end_store(&world->position, store, sample);
    world->stored = store.position ? store.position : world->stored;
    world->watermark = store.watermark.xmin ? store.watermark.xmin : world->watermark;
    world->stores++;

    g_assert_cmpuint(world->stored, <=, world->settled);
    for (int i = 0; FIRST_XID + (uint64_t)i < world->watermark; i++)
        g_assert_true(world->transactions[i].commit && world->transactions[i].commit <= world->stored);
}

// Nothing happens but what the shipper does, and the stream keeps up with that.
static void rest(World *world, Micros duration)
{
    for (Micros end = world->now + duration; world->now < end; world->now += SECOND / 4) {
        settle(world, world->wal_end);
        store_if_due(world);
    }
}

static void test_the_watermark_is_safe_and_catches_up(void)
{
    for (guint32 seed = 0; seed < 2000; seed++) {
        g_autoptr(GRand) dice = g_rand_new_with_seed(seed);
        World world = {.wal_end = RECORD_BYTES, .now = MINUTE};
        for (int step = 0; step < 200; step++) {
            int some = g_rand_int_range(dice, 0, world.begun + 1);
            if (some == world.begun || g_rand_int_range(dice, 0, 4) == 0)
                begin(&world, g_rand_boolean(dice));
            else if (!world.transactions[some].commit)
                commit(&world, some);
            else
                settle(&world, (Lsn)g_rand_int_range(dice, 0, (gint32)world.wal_end + 1));
            world.now += g_rand_int_range(dice, 0, 400) * MILLISECOND;
            store_if_due(&world);
        }
        for (int i = 0; i < world.begun; i++) {
            if (!world.transactions[i].commit)
                commit(&world, i);
        }
        rest(&world, 10 * SECOND);
        for (int i = 0; i < world.begun; i++)
            g_assert_true(!world.transactions[i].has_event || FIRST_XID + (uint64_t)i < world.watermark);
        int stores = world.stores;
        rest(&world, MINUTE);
        g_assert_cmpint(world.stores, ==, stores);
    }
}

static void test_busy_traffic_is_stored_once_a_second(void)
{
    World world = {.now = MINUTE};
    for (int i = 0; i < 40; i++) {
        commit(&world, begin(&world, true));
        rest(&world, SECOND / 4);
    }
    g_assert_cmpint(world.stores, ==, 10);
}

static void test_an_open_transaction_slows_the_stores_down(void)
{
    World world = {.now = MINUTE};
    begin(&world, true);
    commit(&world, begin(&world, true));
    rest(&world, MINUTE);
    g_assert_cmpuint(world.watermark, <=, FIRST_XID);
    g_assert_cmpint(world.stores, <=, 13);
}

static void test_a_quiet_outbox_stores_only_to_free_wal(void)
{
    World world = {.now = MINUTE, .wal_end = (Lsn)15 << 20};
    rest(&world, MINUTE);
    g_assert_cmpint(world.stores, ==, 0);
    world.wal_end = (Lsn)17 << 20;
    rest(&world, MINUTE);
    g_assert_cmpint(world.stores, ==, 1);
    world.position.restart_lsn = 1;
    rest(&world, SECOND);
    g_assert_cmpint(world.stores, ==, 2);
}

static void test_nothing_moves_without_a_position_of_the_slot(void)
{
    Position position = {.events_settled = true, .candidate = {.xmin = 5, .wal_end = 1}};
    g_assert_cmpint(position_due(&position, 100, 0), ==, NEVER);
    Store store = position_begin_store(&position, 100, 0, SECOND);
    g_assert_cmpuint(store.position, ==, 0);
    g_assert_cmpuint(store.watermark.xmin, ==, 0);
    g_assert_true(position.events_settled);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/position/the-watermark-is-safe-and-catches-up", test_the_watermark_is_safe_and_catches_up);
    g_test_add_func("/position/busy-traffic-is-stored-once-a-second", test_busy_traffic_is_stored_once_a_second);
    g_test_add_func("/position/an-open-transaction-slows-the-stores-down",
                    test_an_open_transaction_slows_the_stores_down);
    g_test_add_func("/position/a-quiet-outbox-stores-only-to-free-wal", test_a_quiet_outbox_stores_only_to_free_wal);
    g_test_add_func("/position/nothing-moves-without-a-position-of-the-slot",
                    test_nothing_moves_without_a_position_of_the_slot);
    return g_test_run();
}
