// The rules of rounds, of the pool and of the stuck verdict, one case each.
#include "rounds_rig.h"

#define TOO_LARGE RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE

enum {
    EVENT_SIZE = 100
};

typedef struct {
    Rounds *rounds;
    Micros now;
    GPtrArray *events;
    GStringChunk *keys;
    int32_t leaders[MOST_PARTITIONS];
    int partition_count;
    guint delivered, rejected, blocked, stuck;
} Scene;

static Scene scene;

static guint take_all(G_GNUC_UNUSED void *context, G_GNUC_UNUSED const Partition *partition, const GList *events,
                      G_GNUC_UNUSED rd_kafka_resp_err_t *refusal)
{
    return g_list_length((GList *)events);
}

static void on_delivered(G_GNUC_UNUSED void *context, G_GNUC_UNUSED Event *event, G_GNUC_UNUSED Micros now)
{
    scene.delivered++;
}

static void on_rejected(G_GNUC_UNUSED void *context, G_GNUC_UNUSED Event *event, G_GNUC_UNUSED const Failure *failure,
                        G_GNUC_UNUSED Micros now)
{
    scene.rejected++;
}

static void on_blocked(G_GNUC_UNUSED void *context, G_GNUC_UNUSED Event *event, G_GNUC_UNUSED const Failure *failure,
                       G_GNUC_UNUSED Micros now)
{
    scene.blocked++;
}

static void on_stuck(G_GNUC_UNUSED void *context, G_GNUC_UNUSED Event *event)
{
    scene.stuck++;
}

static void advance(void)
{
    tend_pool(scene.rounds, scene.now);
    rounds_advance(scene.rounds, scene.now);
}

static void look_up(void)
{
    tell_leaders(scene.rounds, "t", scene.leaders, scene.partition_count, scene.now);
}

// Time passes, and `meanwhile`, if any, happens every 20 ms.
static void pass(Micros duration, void (*meanwhile)(void))
{
    for (Micros end = scene.now + duration; scene.now < end; advance()) {
        scene.now = MIN(end, scene.now + 20 * MILLISECOND);
        if (meanwhile)
            meanwhile();
    }
}

static void begin(int partitions, guint max_connections)
{
    scene = (Scene){.now = HOUR, .partition_count = partitions};
    scene.events = g_ptr_array_new_with_free_func(g_free);
    scene.keys = g_string_chunk_new(1024);
    Verdicts verdicts = {on_delivered, on_rejected, on_blocked, on_stuck};
    scene.rounds = rounds_new(max_connections, verdicts, take_all, NULL, scene.now);
    rounds_guess_round_trip(scene.rounds, 2 * MILLISECOND);
    look_up();
    advance();
}

static void end(void)
{
    rounds_free(scene.rounds);
    g_ptr_array_unref(scene.events);
    g_string_chunk_free(scene.keys);
}

static Partition *partition(int id)
{
    return rounds_topic(scene.rounds, "t", scene.now)->partitions->pdata[id];
}

static Event *send_key(const char *key)
{
    Event *event = g_new(Event, 1);
    init_event(event, "t", key, EVENT_SIZE);
    g_ptr_array_add(scene.events, event);
    rounds_send(scene.rounds, event, scene.now);
    return event;
}

// The first key from `from` on that goes to partition `id` of `count`.
static const char *key_for(int id, int count, int from)
{
    for (char key[16];; from++) {
        g_snprintf(key, sizeof key, "%d", from);
        if (partition_of_key(key, count) == id)
            return g_string_chunk_insert_const(scene.keys, key);
    }
}

static void send_to(int id, int count)
{
    const char *key = key_for(id, scene.partition_count, 0);
    for (int i = 0; i < count; i++)
        send_key(key);
}

static void report(const GQueue *events, guint index, rd_kafka_resp_err_t error, int64_t offset)
{
    rounds_report(scene.rounds, g_queue_peek_nth((GQueue *)events, index), error, offset, scene.now);
}

static void answer(int id, rd_kafka_resp_err_t error)
{
    const Round *round = &partition(id)->round;
    for (guint i = 0, count = round->count; i < count; i++)
        report(&round->events, error ? i : 0, error, 1);
}

// Afterwards partition 0 has a round of `count` events in flight.
static void start_batch(int count)
{
    send_to(0, count + 1);
    advance();
    answer(0, 0);
    advance();
    g_assert_cmpuint(partition(0)->round.count, ==, (guint)count);
    scene.delivered = 0;
}

static void test_a_bulk_client_is_primed_first(void)
{
    begin(1, 64);
    send_to(0, 50);
    advance();
    const Member *member = partition(0)->round.member;
    g_assert_cmpint(member->kind, ==, CLIENT_BULK);
    g_assert_cmpuint(partition(0)->round.count, ==, 1);
    answer(0, 0);
    advance();
    g_assert_true(partition(0)->round.member == member);
    g_assert_cmpuint(partition(0)->round.count, ==, 49);

    answer(0, 0);
    pass(2 * MINUTE, NULL);
    send_to(0, 50);
    advance();
    g_assert_cmpuint(partition(0)->round.count, ==, 1);
    end();
}

static void test_all_from_the_first_doubt_on_are_sent_again(void)
{
    begin(1, 64);
    start_batch(20);
    const GQueue *events = &partition(0)->round.events;
    report(events, 0, 0, 1);
    const Event *doubtful = events->head->data;
    for (guint i = 0; i < 19; i++)
        report(events, i, 0, i == 0 ? RD_KAFKA_OFFSET_INVALID : 2);
    g_assert_cmpuint(scene.delivered, ==, 1);
    g_assert_cmpuint(partition(0)->queue.length, ==, 19);
    g_assert_true(partition(0)->queue.head->data == doubtful);
    end();
}

static void test_only_a_rejection_alone_counts(void)
{
    begin(1, 64);
    start_batch(40);
    guint trials = 0;
    for (; !scene.rejected; trials++) {
        guint count = partition(0)->round.count;
        bool has_culprit = g_queue_find(&partition(0)->round.events, scene.events->pdata[30]);
        answer(0, has_culprit ? RD_KAFKA_RESP_ERR_INVALID_RECORD : 0);
        g_assert_cmpuint(scene.rejected, ==, has_culprit && count == 1);
        pass(SECOND, NULL);
    }
    g_assert_cmpuint(scene.delivered, ==, 29);
    g_assert_cmpuint(trials, <, 20);
    end();
}

static void test_a_small_batch_limit_is_found_with_few_rejections(void)
{
    const size_t limit = 2000;
    guint rejections = 0;
    guint round_count = 0;
    begin(1, 64);
    send_to(0, 50000);
    for (advance(); scene.delivered < 50000; round_count++) {
        bool fits = partition(0)->round.bytes <= limit;
        rejections += !fits;
        answer(0, fits ? 0 : TOO_LARGE);
        pass(10 * MILLISECOND, NULL);
    }
    g_assert_cmpuint(scene.rejected, ==, 0);
    g_assert_cmpuint(rejections, <=, 10);
    g_assert_cmpuint(round_count, <, 50000 / (limit / EVENT_SIZE) * 5 / 4);
    end();
}

static void test_a_new_partition_count_waits_only_for_keys_in_flight(void)
{
    begin(1, 64);
    const char *in_flight = key_for(1, 2, 0);
    send_key(in_flight);
    advance();
    const Event *follower = send_key(in_flight);
    const Event *stranger = send_key(key_for(1, 2, 1000));
    scene.partition_count = 2;
    look_up();
    advance();
    g_assert_true(partition(1)->round.events.head->data == stranger);
    const Event *latecomer = send_key(in_flight);
    g_assert_true(follower->partition == partition(0) && latecomer->partition == partition(0));

    answer(0, 0);
    g_assert_true(partition(1)->queue.head->data == follower && partition(1)->queue.tail->data == latecomer);
    end();
}

static void test_an_unanswered_partition_is_stuck_while_the_cluster_answers(void)
{
    begin(2, 64);
    send_to(0, 10);
    advance();
    pass(100 * MILLISECOND, look_up);
    g_assert_cmpuint(scene.stuck, ==, 0);
    pass(100 * MILLISECOND, look_up);
    g_assert_cmpuint(scene.stuck, ==, 10);
    send_to(0, 5);
    send_to(1, 1);
    advance();
    g_assert_cmpuint(scene.stuck, ==, 15);
    g_assert_true(partition(1)->round.member && partition(1)->round.member != partition(0)->round.member);

    answer(0, 0);
    send_to(0, 5);
    advance();
    g_assert_cmpuint(scene.stuck, ==, 15);
    end();
}

static void test_a_partition_with_no_leader_is_stuck_at_once(void)
{
    begin(2, 64);
    scene.leaders[0] = NO_LEADER;
    look_up();
    send_to(0, 10);
    advance();
    g_assert_cmpuint(scene.stuck, ==, 10);
    g_assert_null(partition(0)->round.member);
    scene.leaders[0] = 1;
    look_up();
    advance();
    g_assert_nonnull(partition(0)->round.member);
    end();
}

static void test_an_outage_makes_nothing_stuck_and_keeps_the_read_ahead(void)
{
    begin(48, 64);
    size_t read_ahead = scene.rounds->pacing.read_ahead;
    Micros began = scene.now;
    for (int id = 0; id < 48; id++)
        send_to(id, 10);
    pass(MINUTE, NULL);
    stuck_note_lookup(&scene.rounds->watch, true, began + SECOND, scene.now);
    pass(SECOND, look_up); // while the other clients reconnect
    g_assert_cmpuint(scene.stuck, ==, 0);
    g_assert_cmpuint(scene.rounds->pacing.read_ahead, ==, read_ahead);
    end();
}

static void deny(void)
{
    tell_missing(scene.rounds, "t", scene.now);
}

static void test_a_missing_topic_is_stuck_and_then_blocked(void)
{
    begin(2, 64);
    deny();
    send_to(0, 10);
    pass(9 * SECOND, deny);
    g_assert_cmpuint(scene.stuck, ==, 10);
    g_assert_cmpuint(scene.blocked, ==, 0);
    pass(2 * SECOND, deny);
    g_assert_cmpuint(scene.blocked, ==, 10);
    end();
}

// Every round takes `round_trip`, and each partition always has more. Returns the largest size of the pool.
static guint keep_busy(Micros round_trip, Micros duration, int partitions)
{
    guint largest = 0;
    for (Micros end = scene.now + duration; scene.now < end;) {
        for (int id = 0; id < partitions; id++)
            send_to(id, 2);
        advance();
        scene.now += round_trip;
        for (int id = 0; id < partitions; id++)
            answer(id, 0);
        largest = MAX(largest, scene.rounds->pool->members->len);
    }
    return largest;
}

static void test_the_pool_and_the_read_ahead_follow_the_distance(void)
{
    begin(12, 64);
    rounds_guess_round_trip(scene.rounds, 0);
    g_assert_cmpuint(keep_busy(300, SECOND, 12), ==, 3);
    g_assert_cmpuint(scene.rounds->pacing.read_ahead, <, 5 << 20);
    g_assert_cmpuint(keep_busy(50 * MILLISECOND, 5 * SECOND, 12), >, 6);
    g_assert_cmpuint(scene.rounds->pacing.read_ahead, ==, 32 << 20);
    keep_busy(800, 15 * SECOND, 1);
    g_assert_cmpuint(scene.rounds->pool->members->len, ==, 3);
    g_assert_cmpuint(scene.rounds->pacing.read_ahead, <, 5 << 20);
    end();
}

static void test_the_pool_stays_within_its_connections(void)
{
    for (guint connections = 8; connections <= 64; connections += 7) {
        begin(64, connections);
        g_assert_cmpuint(keep_busy(50 * MILLISECOND, 5 * SECOND, 64), ==, connections / 2 - 2);
        end();
    }
}

// Events pour in, each this late. Returns the size of the round that has started, if any.
static guint round_in_flood(Micros lateness, int count)
{
    Micros committed_at = scene.now - lateness;
    for (int i = 0; i < count; i++) {
        Event *event = send_key("a");
        event->content.committed_at = committed_at;
        event->footprint = 1000;
        if (i >= 1000)
            advance();
        if (partition(0)->round.member)
            break;
    }
    return partition(0)->round.count;
}

static void test_only_late_events_are_gathered(void)
{
    begin(1, 64);
    start_batch(600);
    answer(0, 0);
    g_assert_cmpuint(round_in_flood(MILLISECOND, 1200), ==, 1001);
    answer(0, 0);
    g_assert_cmpuint(round_in_flood(MINUTE, 1200), ==, 0);
    pass(10 * MILLISECOND, NULL); // the source pauses
    g_assert_cmpuint(partition(0)->round.count, ==, 1200);
    end();
}

static void test_far_away_events_join_a_primed_round(void)
{
    begin(1, 64);
    rounds_guess_round_trip(scene.rounds, 30 * MILLISECOND);
    for (guint primed = 0; primed <= 1; primed++) {
        send_to(0, 1);
        advance();
        send_to(0, 1);
        pass(5 * MILLISECOND, NULL);
        g_assert_cmpuint(partition(0)->round.count, ==, 1);
        pass(25 * MILLISECOND, NULL);
        g_assert_cmpuint(partition(0)->round.count, ==, 1 + primed);
        answer(0, 0);
        if (!primed)
            rounds_recall(g_queue_peek_head(&partition(0)->queue));
    }
    g_assert_cmpuint(scene.delivered, ==, 3);
    end();
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/rounds/a-bulk-client-is-primed-first", test_a_bulk_client_is_primed_first);
    g_test_add_func("/rounds/all-from-the-first-doubt-on-are-sent-again",
                    test_all_from_the_first_doubt_on_are_sent_again);
    g_test_add_func("/rounds/only-a-rejection-alone-counts", test_only_a_rejection_alone_counts);
    g_test_add_func("/rounds/a-small-batch-limit-is-found", test_a_small_batch_limit_is_found_with_few_rejections);
    g_test_add_func("/rounds/a-new-partition-count", test_a_new_partition_count_waits_only_for_keys_in_flight);
    g_test_add_func("/rounds/only-late-events-are-gathered", test_only_late_events_are_gathered);
    g_test_add_func("/rounds/far-away-events-join-a-primed-round", test_far_away_events_join_a_primed_round);
    g_test_add_func("/stuck/unanswered", test_an_unanswered_partition_is_stuck_while_the_cluster_answers);
    g_test_add_func("/stuck/no-leader", test_a_partition_with_no_leader_is_stuck_at_once);
    g_test_add_func("/stuck/not-in-an-outage", test_an_outage_makes_nothing_stuck_and_keeps_the_read_ahead);
    g_test_add_func("/stuck/missing-topic", test_a_missing_topic_is_stuck_and_then_blocked);
    g_test_add_func("/pool/follows-the-distance", test_the_pool_and_the_read_ahead_follow_the_distance);
    g_test_add_func("/pool/stays-within-its-connections", test_the_pool_stays_within_its_connections);
    return g_test_run();
}
