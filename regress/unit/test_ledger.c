// What random histories are too small or too unlikely to show.
#include <malloc.h>

#include "pipeline/checkpoints.h"
#include "pipeline/ledger.h"

static const Failure failure = {"produce", "REFUSED", "refused"};
static Event *last_sent;

static void note_sent(G_GNUC_UNUSED void *context, Event *event)
{
    last_sent = event;
}

static void ignore(G_GNUC_UNUSED void *context, G_GNUC_UNUSED Event *event)
{
}

static Ledger *ledger_with(bool hold_on_poison)
{
    return ledger_new((LedgerPorts){note_sent, ignore, ignore}, hold_on_poison);
}

static Event *admit(Ledger *ledger, const char *aggregate)
{
    Text key = text_of(aggregate);
    Event *event = event_create(&(EventContent){.event_id = text_of("e"), .aggregate_id = key, .aggregate_key = key},
                                &(Record){.key = key, .topic = text_of("t")});
    ledger_admit(ledger, event, SECOND);
    return event;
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
    ledger_request_review(ledger, "a", false);
    ledger_reviewed(ledger, "a", OBSTACLE_TOPIC);
    admit(ledger, "a");
    ledger_topic_held(ledger, first, &failure, SECOND);
    g_assert_cmpuint(ledger_letters(ledger)->length, ==, 2);
    g_assert_true(ledger_letters(ledger)->head->data == first);
    ledger_free(ledger);
}

// Only held aggregates are reviewed when a topic comes back, so the one that leaves them needs a review of its own.
static void test_a_skipped_event_does_not_strand_rows_that_await_their_topic(void)
{
    Ledger *ledger = ledger_with(false);
    Event *event = admit(ledger, "a");
    for (int attempt = 1; attempt < ATTEMPT_LIMIT; attempt++) {
        ledger_rejected(ledger, event, &failure, attempt * SECOND);
        ledger_tick(ledger, (attempt + 1) * SECOND);
    }
    ledger_request_review(ledger, "a", false);
    ledger_reviewed(ledger, "a", OBSTACLE_TOPIC);
    ledger_rejected(ledger, event, &failure, MINUTE);
    ledger_letters_stored(ledger, 1);

    ledger_request_all_reviews(ledger);
    g_assert_true(ledger_has_due_reviews(ledger));
    ledger_free(ledger);
}

static void test_reading_stops_at_the_limit_of_holds(void)
{
    Ledger *ledger = ledger_with(true);
    for (int i = 0; i < 100000; i++) {
        char key[16];
        g_snprintf(key, sizeof key, "%d", i);
        g_assert_true(ledger_has_room(ledger));
        ledger_request_review(ledger, key, true);
    }
    g_assert_false(ledger_has_room(ledger));
    ledger_reviewed(ledger, "7", OBSTACLE_NONE);
    g_assert_true(ledger_has_room(ledger));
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
    g_test_add_func("/ledger/a-skipped-event-does-not-strand-rows-that-await-their-topic",
                    test_a_skipped_event_does_not_strand_rows_that_await_their_topic);
    g_test_add_func("/ledger/reading-stops-at-the-limit-of-holds", test_reading_stops_at_the_limit_of_holds);
    g_test_add_func("/ledger/traffic-behind-a-stuck-event-leaves-nothing-in-memory",
                    test_traffic_behind_a_stuck_event_leaves_nothing_in_memory);
    g_test_add_func("/ledger/checkpoints-settle-in-any-order", test_checkpoints_settle_in_any_order);
    return g_test_run();
}
