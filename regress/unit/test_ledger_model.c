// Drives the ledger and the dead letters through random histories. LEDGER_SEEDS and LEDGER_FIRST_SEED choose them.
#include <signal.h>
#include <unistd.h>

#include "model.h"
#include "samples.h"

World world;

static Lease lease;
static Metrics *metrics;
static char replay_hint[80];

static void print_seed(G_GNUC_UNUSED int signal_number)
{
    G_GNUC_UNUSED ssize_t written = write(STDERR_FILENO, replay_hint, strlen(replay_hint));
}

static void request_review(G_GNUC_UNUSED void *context, const char *aggregate_key)
{
    reviews_request(&world.reviews, aggregate_key);
}

static void unblock_review(G_GNUC_UNUSED void *context, const char *aggregate_key)
{
    reviews_unblock(&world.reviews, aggregate_key);
}

static void start(void)
{
    world.ledger = ledger_new((LedgerPorts){kafka_send, kafka_recall, check_settlement, request_review, unblock_review},
                              world.hold_on_poison, STUCK_BUFFER);
    reviews_init(&world.reviews);
    world.letters = dead_letters_new(&lease, world.ledger, &world.reviews, NULL, metrics, -1);
    world.copies = g_ptr_array_new_with_free_func(g_free);
    world.sent = g_ptr_array_new();
    source_rewind();
}

static void stop(void)
{
    dead_letters_free(world.letters);
    reviews_clear(&world.reviews);
    ledger_free(world.ledger);
    g_ptr_array_unref(world.copies);
    g_ptr_array_unref(world.sent);
    g_queue_clear_full(&world.notifications, g_free);
}

static bool crash(void)
{
    stop();
    start();
    return true;
}

static bool store_position(void)
{
    Lsn before = world.stored;
    world.stored = MAX(before, ledger_totals(world.ledger).settled);
    return world.stored != before;
}

// The clock stops at each retry, so that the schedule can be checked exactly.
static bool pass_time(void)
{
    Micros retry = ledger_next_tick(world.ledger);
    Micros later = world.now + roll(600) * MILLISECOND;
    world.now = CLAMP(retry, world.now, later);
    ledger_tick(world.ledger, world.now);
    return retry != NEVER;
}

static bool tend_dead_letters(void)
{
    bool resend = world.calm || !one_in(8);
    bool busy = world.worker_is_busy || world.notifications.head || dead_letters_due(world.letters, resend) != NEVER;
    g_assert_true(dead_letters_advance(world.letters, resend, world.now, NULL));
    return busy;
}

static bool change_topic(void)
{
    static const TopicAccess outcomes[] = {TOPIC_OPEN, TOPIC_OPEN, TOPIC_PROBING, TOPIC_BLOCKED, TOPIC_UNKNOWN};
    TopicAccess access = outcomes[roll(G_N_ELEMENTS(outcomes))];
    world.topics[roll(TOPICS)] = access;
    return true;
}

// Each history has odds of its own, so that any one party may be far slower than the rest, or absent.
static void run_storm(void)
{
    static const struct {
        bool (*act)(void);
        int most_weight;
    } parties[] = {{source_step, 64},  {kafka_step, 256}, {pass_time, 128},     {tend_dead_letters, 128},
                   {worker_step, 128}, {kafka_stall, 16}, {store_position, 16}, {operator_step, 16},
                   {change_topic, 16}, {crash, 4}};
    int weights[G_N_ELEMENTS(parties)];
    int total = 0;
    for (size_t i = 0; i < G_N_ELEMENTS(parties); i++)
        total += weights[i] = parties[i].most_weight >> roll(6);
    for (int steps = roll(20 * world.fact_count); steps > 0; steps--) {
        size_t party = 0;
        for (int pick = roll(total); pick >= weights[party]; party++)
            pick -= weights[party];
        parties[party].act();
        check_world();
    }
}

static void run_until_quiet(void)
{
    static bool (*const parties[])(void) = {source_step, kafka_step, pass_time, tend_dead_letters, worker_step};
    bool busy = true;
    for (int rounds = 0; busy; rounds++) {
        g_assert_cmpint(rounds, <, 20000);
        busy = false;
        for (size_t i = 0; i < G_N_ELEMENTS(parties); i++) {
            busy |= parties[i]();
            check_world();
        }
        busy |= world.sent->len > 0;
    }
}

static void run_history(guint32 seed, bool hold_on_poison)
{
    g_snprintf(replay_hint, sizeof replay_hint, "\nto repeat: LEDGER_FIRST_SEED=%u LEDGER_SEEDS=1\n", seed);
    g_autoptr(GRand) dice = g_rand_new_with_seed(seed);
    world = (World){.dice = dice, .hold_on_poison = hold_on_poison, .now = SECOND};
    world.aggregate_count = 1 + roll(one_in(2) ? 2 : MOST_AGGREGATES);
    world.fact_count = 1 + roll(one_in(4) ? MOST_FACTS : 30);
    source_invent_history();
    start();
    run_storm();

    world.calm = true;
    for (int topic = 0; topic < TOPICS; topic++)
        world.topics[topic] = TOPIC_OPEN;
    do {
        run_until_quiet();
        check_only_failures_remain();
    } while (operator_step());
    check_everything_settled();
    stop();
    world.dice = NULL;
}

static guint32 number_from(const char *variable, guint32 fallback)
{
    const char *text = g_getenv(variable);
    return text ? (guint32)g_ascii_strtoull(text, NULL, 10) : fallback;
}

static void test_histories(const void *policy)
{
    g_autoptr(Settings) settings = settings_from(WORDS("--on-poison", policy));
    lease = (Lease){.db = &(Db){0}, .settings = settings};
    guint32 first = number_from("LEDGER_FIRST_SEED", 0);
    for (guint32 i = 0, count = number_from("LEDGER_SEEDS", 5000); i < count; i++)
        run_history(first + i, settings->hold_on_poison);
    lease = (Lease){0};
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    (void)signal(SIGABRT, print_seed);
    metrics = metrics_new("outbox");
    g_test_add_data_func("/ledger/histories/hold", "hold", test_histories);
    g_test_add_data_func("/ledger/histories/skip", "skip", test_histories);
    return g_test_run();
}
