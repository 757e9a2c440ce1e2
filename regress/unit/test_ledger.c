// What random histories are too small or too unlikely to show.
#include <malloc.h>

#include "pipeline/checkpoints.h"
#include "pipeline/ledger.h"

#define READ_AHEAD ((size_t)1 << 20)
#define STUCK_BUFFER ((size_t)4 << 20)

static const Failure failure = {"produce", "REFUSED", "refused"};
static Event *last_sent;

static void note_sent(G_GNUC_UNUSED void *context, Event *event)
{
    last_sent = event;
}

static void ignore(G_GNUC_UNUSED void *context, G_GNUC_UNUSED Event *event)
{
}

static void ignore_key(G_GNUC_UNUSED void *context, G_GNUC_UNUSED const char *key)
{
}

static Ledger *ledger_with(bool hold_on_poison)
{
    return ledger_new((LedgerPorts){note_sent, ignore, ignore, ignore_key, ignore_key}, hold_on_poison, STUCK_BUFFER);
}

static Event *admit_to(Ledger *ledger, const char *aggregate, const char *topic)
{
    Text key = text_of(aggregate);
    Event *event = event_create(&(EventContent){.event_id = text_of("e"), .aggregate_id = key, .aggregate_key = key},
                                &(Record){.key = key, .topic = text_of(topic)});
    ledger_admit(ledger, event, SECOND);
    return event;
}

static Event *admit(Ledger *ledger, const char *aggregate)
{
    return admit_to(ledger, aggregate, "t");
}

static Event *admit_numbered(Ledger *ledger, int number)
{
    char key[16];
    g_snprintf(key, sizeof key, "%d", number);
    return admit(ledger, key);
}

static void fail_for_good(Ledger *ledger, Event *event)
{
    for (int attempt = 1; attempt <= ATTEMPT_LIMIT; attempt++) {
        ledger_tick(ledger, attempt * SECOND);
        ledger_rejected(ledger, event, &failure, attempt * SECOND);
    }
}

static void test_events_of_one_partition_go_together(void)
{
    Ledger *ledger = ledger_with(true);
    admit(ledger, "a");
    const Event *second = admit(ledger, "a");
    g_assert_true(last_sent == second);
    ledger_free(ledger);
}

static void test_a_retry_goes_alone(void)
{
    Ledger *ledger = ledger_with(true);
    Event *first = admit(ledger, "a");
    const Event *second = admit(ledger, "a");
    ledger_rejected(ledger, first, &failure, SECOND);
    ledger_tick(ledger, 2 * SECOND);
    g_assert_true(last_sent == first);
    ledger_delivered(ledger, first, 2 * SECOND);
    g_assert_true(last_sent == second);
    ledger_free(ledger);
}

// Were the first event then to fail, its row would come after the second's.
static void test_an_event_is_not_held_ahead_of_one_under_way(void)
{
    Ledger *ledger = ledger_with(false);
    Event *first = admit(ledger, "a");
    ledger_hold(ledger, "a");
    admit(ledger, "a");
    g_assert_cmpuint(ledger_writes(ledger)->length, ==, 0);
    ledger_topic_blocked(ledger, first, &failure, SECOND);
    g_assert_cmpuint(ledger_writes(ledger)->length, ==, 2);
    g_assert_true(ledger_writes(ledger)->head->data == first);
    ledger_free(ledger);
}

static void test_reading_stops_at_the_limit_of_holds(void)
{
    Ledger *ledger = ledger_with(true);
    for (int i = 0; i < 100000; i++) {
        char key[16];
        g_snprintf(key, sizeof key, "%d", i);
        g_assert_true(ledger_has_room(ledger, READ_AHEAD));
        ledger_hold(ledger, key);
    }
    g_assert_false(ledger_has_room(ledger, READ_AHEAD));
    g_assert_true(ledger_begin_review(ledger, "7"));
    ledger_end_review(ledger, "7", NULL, 0, REVIEW_EXHAUSTED, SECOND);
    g_assert_true(ledger_has_room(ledger, READ_AHEAD));
    ledger_free(ledger);
}

static void test_a_held_topic_holds_no_aggregate(void)
{
    Ledger *ledger = ledger_with(true);
    ledger_topic_blocked(ledger, admit(ledger, "a"), &failure, SECOND);
    ledger_written(ledger, 1);
    size_t before = mallinfo2().uordblks;
    for (int i = 0; i < 2 * HOLD_LIMIT; i++) {
        g_assert_cmpint(admit_numbered(ledger, i)->fate, ==, FATE_AWAITS_TOPIC);
        ledger_written(ledger, 1);
    }
    g_assert_cmpuint(mallinfo2().uordblks, <, before + 65536);
    g_assert_true(ledger_has_room(ledger, READ_AHEAD));
    const Event *elsewhere = admit_to(ledger, "a", "other");
    g_assert_true(last_sent == elsewhere);
    ledger_free(ledger);
}

static void test_stuck_events_fill_their_own_buffer(void)
{
    Ledger *ledger = ledger_with(true);
    size_t before = mallinfo2().uordblks;
    Event *event = NULL;
    for (int i = 1; ledger_has_room(ledger, READ_AHEAD); i++) {
        ledger_stuck(ledger, event = admit_numbered(ledger, i));
        ledger_mark(ledger, (Lsn)i);
    }
    g_assert_cmpuint(ledger_totals(ledger).bytes[STANDING_STUCK], >=, STUCK_BUFFER);
    g_assert_cmpuint(mallinfo2().uordblks, <, before + STUCK_BUFFER * 11 / 10);
    ledger_delivered(ledger, event, SECOND);
    g_assert_true(ledger_has_room(ledger, READ_AHEAD));
    ledger_free(ledger);
}

static void test_a_stuck_event_lets_other_topics_pass(void)
{
    Ledger *ledger = ledger_with(true);
    Event *first = admit(ledger, "a");
    const Event *second = admit_to(ledger, "a", "other");
    g_assert_true(last_sent == first);
    ledger_stuck(ledger, first);
    ledger_tick(ledger, ledger_next_tick(ledger));
    g_assert_true(last_sent == second);
    ledger_free(ledger);
}

static void test_events_behind_a_back_off_leave_the_read_ahead(void)
{
    Ledger *ledger = ledger_with(true);
    Event *first = admit(ledger, "a");
    admit(ledger, "a");
    ledger_rejected(ledger, first, &failure, SECOND);
    admit(ledger, "a");
    g_assert_cmpuint(ledger_totals(ledger).bytes[STANDING_MOVING], ==, 0);
    ledger_free(ledger);
}

static void test_under_skip_retries_are_served_side_by_side(void)
{
    Ledger *ledger = ledger_with(false);
    fail_for_good(ledger, admit(ledger, "a"));
    Event *poison[] = {admit(ledger, "a"), admit(ledger, "a")};
    for (int attempt = 1; attempt <= ATTEMPT_LIMIT; attempt++) {
        ledger_tick(ledger, MINUTE + attempt * SECOND);
        g_assert_true(last_sent == poison[1]);
        ledger_rejected(ledger, poison[0], &failure, MINUTE + attempt * SECOND);
        ledger_rejected(ledger, poison[1], &failure, MINUTE + attempt * SECOND);
    }
    g_assert_cmpuint(ledger_writes(ledger)->length, ==, 3);
    g_assert_true(ledger_writes(ledger)->tail->data == poison[1]);
    ledger_free(ledger);
}

static void test_traffic_behind_a_stuck_event_leaves_nothing_in_memory(void)
{
    Ledger *ledger = ledger_with(true);
    Event *stuck = admit(ledger, "stuck");
    size_t before = mallinfo2().uordblks;
    for (Lsn position = 1; position <= 50000; position++) {
        char key[24];
        g_snprintf(key, sizeof key, "%" G_GUINT64_FORMAT, position);
        Event *event = admit(ledger, key);
        ledger_mark(ledger, position);
        ledger_delivered(ledger, event, SECOND);
    }
    g_assert_cmpuint(mallinfo2().uordblks, <, before + 65536);
    g_assert_cmpuint(ledger_totals(ledger).settled, ==, 0);
    ledger_delivered(ledger, stuck, SECOND);
    g_assert_cmpuint(ledger_totals(ledger).settled, ==, 50000);
    ledger_free(ledger);
}

static void test_checkpoints_settle_in_any_order(void)
{
    Checkpoints checkpoints = {0};
    Checkpoint *first = checkpoints_add(&checkpoints, 100);
    checkpoints_mark(&checkpoints, 10);
    Checkpoint *second = checkpoints_add(&checkpoints, 200);
    checkpoints_mark(&checkpoints, 20);
    checkpoints_mark(&checkpoints, 15);
    Checkpoint *unmarked = checkpoints_add(&checkpoints, 300);

    checkpoints_settle(&checkpoints, second);
    g_assert_cmpuint(checkpoints.settled, ==, 0);
    g_assert_cmpint(checkpoints_oldest(&checkpoints), ==, 100);
    checkpoints_settle(&checkpoints, first);
    g_assert_cmpuint(checkpoints.settled, ==, 20);
    g_assert_cmpint(checkpoints_oldest(&checkpoints), ==, 300);
    checkpoints_settle(&checkpoints, unmarked);
    g_assert_cmpuint(checkpoints.settled, ==, 20);
    checkpoints_mark(&checkpoints, 30);
    g_assert_cmpuint(checkpoints.settled, ==, 30);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/ledger/events-of-one-partition-go-together", test_events_of_one_partition_go_together);
    g_test_add_func("/ledger/a-retry-goes-alone", test_a_retry_goes_alone);
    g_test_add_func("/ledger/an-event-is-not-held-ahead-of-one-under-way",
                    test_an_event_is_not_held_ahead_of_one_under_way);
    g_test_add_func("/ledger/a-held-topic-holds-no-aggregate", test_a_held_topic_holds_no_aggregate);
    g_test_add_func("/ledger/stuck-events-fill-their-own-buffer", test_stuck_events_fill_their_own_buffer);
    g_test_add_func("/ledger/a-stuck-event-lets-other-topics-pass", test_a_stuck_event_lets_other_topics_pass);
    g_test_add_func("/ledger/events-behind-a-back-off-leave-the-read-ahead",
                    test_events_behind_a_back_off_leave_the_read_ahead);
    g_test_add_func("/ledger/under-skip-retries-are-served-side-by-side",
                    test_under_skip_retries_are_served_side_by_side);
    g_test_add_func("/ledger/reading-stops-at-the-limit-of-holds", test_reading_stops_at_the_limit_of_holds);
    g_test_add_func("/ledger/traffic-behind-a-stuck-event-leaves-nothing-in-memory",
                    test_traffic_behind_a_stuck_event_leaves_nothing_in_memory);
    g_test_add_func("/ledger/checkpoints-settle-in-any-order", test_checkpoints_settle_in_any_order);
    return g_test_run();
}
