// librdkafka lets later batches overtake a rejected one. So a partition's events go in rounds, under four rules:
//  - A partition has one round in flight, on one client. The next starts when every event of it has been reported.
//  - A round of several events goes through a bulk client, which dies on a rejection instead of sending the rest.
//  - A broker accepts any sequence number from a producer that it does not know, and so would not refuse the rest.
//    A bulk client therefore sends a single event until that partition has acknowledged it, which primes it.
//  - An event is delivered only if all before it in its round are. From the first doubt on, all are sent again, so
//    that the last record of a key is its latest event.
#include "kafka/rounds.h"

#include "kafka/outcome.h"

#define TICK (20 * MILLISECOND)
#define LOOKUP_PAUSE (100 * MILLISECOND)
#define TOPIC_IDLE_LIMIT (10 * MINUTE)

// The floor is enough for full batches nearby. Reading further ahead only pushes events out of the processor's cache.
#define LEAST_READ_AHEAD ((size_t)2 << 20)
#define MOST_READ_AHEAD ((size_t)32 << 20)
// Three rounds' worth of what the fastest source yields in that time.
#define READ_AHEAD_PER_MICROSECOND ((size_t)1000)
#define READ_AHEAD_PER_PARTITION ((size_t)160 << 10)

enum {
    FAILURES_TOLERATED = 3,
    IDLE_TOPICS_TOLERATED = 1000,
    // Of the suspects, one part in so many goes in the next round.
    SUSPECT_PARTS = 4,
};

Rounds *rounds_new(guint max_connections, Verdicts verdicts, Produce produce, void *context, Micros now)
{
    Rounds *rounds = g_new(Rounds, 1);
    *rounds = (Rounds){
        .verdicts = verdicts,
        .produce = produce,
        .produce_context = context,
        .pool = pool_new(max_connections),
        .watch.silent_since = now,
        .topics = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, (GDestroyNotify)topic_free),
        .brokers = g_ptr_array_new_with_free_func(g_free),
        .brokers_by_id = g_hash_table_new(NULL, NULL),
        .read_ahead = LEAST_READ_AHEAD,
    };
    return rounds;
}

void rounds_free(Rounds *rounds)
{
    pool_free(rounds->pool);
    g_queue_clear(&rounds->watch.unreported);
    g_hash_table_unref(rounds->topics);
    g_hash_table_unref(rounds->brokers_by_id);
    g_ptr_array_unref(rounds->brokers);
    g_free(rounds);
}

Topic *rounds_topic(Rounds *rounds, const char *name, Micros now)
{
    Topic *topic = rounds->latest_topic;
    if (!topic || !g_str_equal(topic->name, name))
        topic = g_hash_table_lookup(rounds->topics, name);
    if (!topic) {
        topic = topic_new(name);
        g_hash_table_insert(rounds->topics, topic->name, topic);
        rounds->lookup_by = now;
    }
    topic->last_used = now;
    return rounds->latest_topic = topic;
}

static gboolean is_idle(G_GNUC_UNUSED void *name, void *value, void *now)
{
    const Topic *topic = value;
    bool in_use = topic->events > 0 || topic->unrouted.list || *(Micros *)now - topic->last_used < TOPIC_IDLE_LIMIT;
    for (guint i = 0; i < topic->partitions->len && !in_use; i++)
        in_use = ((Partition *)topic->partitions->pdata[i])->list != NULL;
    return !in_use;
}

bool rounds_forget_idle_topics(Rounds *rounds, Micros now)
{
    GHashTableIter iterator;
    void *topic = NULL;
    guint idle = 0;
    g_hash_table_iter_init(&iterator, rounds->topics);
    while (g_hash_table_iter_next(&iterator, NULL, &topic))
        idle += is_idle(NULL, topic, &now) != 0;
    if (idle < IDLE_TOPICS_TOLERATED || rounds->watch.unreported.head)
        return false;
    g_hash_table_foreach_remove(rounds->topics, is_idle, &now);
    rounds->latest_topic = NULL;
    pool_renew(rounds->pool); // librdkafka never forgets a topic
    return true;
}

static Broker *leader_of(Rounds *rounds, const Partition *partition)
{
    void *id = GINT_TO_POINTER(partition->leader); // NOLINT(performance-no-int-to-ptr)
    Broker *broker = g_hash_table_lookup(rounds->brokers_by_id, id);
    if (!broker) {
        broker = broker_new(rounds->brokers->len, MIN(rounds->lookup_duration, 100 * MILLISECOND));
        g_ptr_array_add(rounds->brokers, broker);
        g_hash_table_insert(rounds->brokers_by_id, id, broker);
    }
    return broker;
}

// `list` may be NULL.
static void move_to(GQueue *list, Partition *partition, Micros now)
{
    if (partition->list)
        g_queue_unlink(partition->list, &partition->list_link);
    if (list)
        g_queue_push_tail_link(list, &partition->list_link);
    partition->list = list;
    partition->listed_at = now;
    partition->overtaken_at = 0;
}

// Call it whenever a partition may have gained events, or become able to send.
static void wake(Rounds *rounds, Partition *partition, Micros now)
{
    if (!partition->list && partition->queue.head)
        move_to(&rounds->due, partition, now);
    else if (partition->list && partition->stuck)
        stuck_mark(&rounds->watch, partition);
}

static void wake_topic(Rounds *rounds, Topic *topic, Micros now)
{
    wake(rounds, &topic->unrouted, now);
    for (guint i = 0; i < topic->partitions->len; i++)
        wake(rounds, topic->partitions->pdata[i], now);
}

void rounds_send(Rounds *rounds, Event *event, Micros now)
{
    Topic *topic = rounds_topic(rounds, event->record.topic.data, now);
    event->reported_stuck = false;
    wake(rounds, topic_route(topic, event), now);
}

void rounds_recall(Event *event)
{
    topic_remove(&event->partition->queue, event);
}

void rounds_learn(Rounds *rounds, Topic *topic, const rd_kafka_metadata_topic_t *metadata, Micros now)
{
    if (metadata)
        topic_learn(topic, metadata, now);
    else
        topic_learn_absence(topic, now);
    for (guint i = 0; i < topic->partitions->len; i++) {
        Partition *partition = topic->partitions->pdata[i];
        if (partition->round.member) {
            // A client may wait long for a deleted topic, and the events must not wait with it.
            if (topic->denial.blocks && topic->denial.from_metadata)
                pool_fail(rounds->pool, partition->round.member, now);
            if (partition->leader < 0 || topic->denial.failure)
                stuck_mark(&rounds->watch, partition);
        } else if (partition->list) {
            bool can_go = partition->leader >= 0 && !topic->denial.failure;
            if (!can_go || partition->list != &leader_of(rounds, partition)->waiting)
                move_to(NULL, partition, now);
        }
    }
    wake_topic(rounds, topic, now);
}

// It changes only on success, so an outage does not raise it.
static void update_read_ahead(Rounds *rounds, Micros now)
{
    size_t busy_partitions = rounds->in_flight.length + 1;
    Micros round_trip = 0;
    for (guint i = 0; i < rounds->brokers->len; i++) {
        const Broker *broker = rounds->brokers->pdata[i];
        if (now - broker->answered_at < SECOND + broker_patience(broker)) {
            round_trip = MAX(round_trip, broker_round_trip(broker));
            busy_partitions += broker->waiting.length;
        }
    }
    size_t bytes = MAX((size_t)round_trip * READ_AHEAD_PER_MICROSECOND, busy_partitions * READ_AHEAD_PER_PARTITION);
    rounds->read_ahead = CLAMP(bytes, LEAST_READ_AHEAD, MOST_READ_AHEAD);
}

static void end_round(Rounds *rounds, Partition *partition, Micros now)
{
    Micros started = partition->listed_at;
    pool_round_ended(partition, now);
    move_to(NULL, partition, now);
    Round round = partition->round;
    partition->round = (Round){0};
    for (GList *link = NULL; (link = g_queue_pop_tail_link(&round.events));)
        g_queue_push_head_link(&partition->queue, link);

    Outcome outcome = outcome_judge(partition, &round, now);
    Event *rejected = outcome == OUTCOME_REJECTED ? g_queue_peek_head(&partition->queue) : NULL;
    if (rejected)
        rounds_recall(rejected);
    if (outcome == OUTCOME_RESEND_AFTER_LOOKUP)
        rounds->lookup_by = MIN(rounds->lookup_by, now + LOOKUP_PAUSE);
    if (outcome == OUTCOME_DELIVERED) {
        broker_note_round(round.broker, now - started - (round.member->kind == CLIENT_BULK ? BULK_LINGER : 0), now);
        stuck_note_answer(&rounds->watch, started, now);
        update_read_ahead(rounds, now);
        rounds->delivered_at = now;
    }
    if (topic_release_pins(partition))
        wake_topic(rounds, partition->topic, now);
    wake(rounds, partition, now);
    if (rejected)
        rounds->verdicts.rejected(rounds->verdicts.context, rejected, outcome_as_poison(round.error), now);
}

static void note_error(Round *round, rd_kafka_resp_err_t error)
{
    // The bystanders of a rejection carry other codes, and may be reported first.
    if (!round->error || outcome_as_poison(error))
        round->error = error;
}

void rounds_report(Rounds *rounds, Event *event, rd_kafka_resp_err_t error, int64_t offset, Micros now)
{
    Partition *partition = event->partition;
    Round *round = &partition->round;
    g_assert(round->unreported > 0);
    // Without an offset, librdkafka inferred the success from a later batch's, which is wrong if the broker had
    // forgotten us.
    if (!error && offset >= 0 && event == g_queue_peek_head(&round->events)) {
        topic_remove(&round->events, event);
        rounds->verdicts.delivered(rounds->verdicts.context, event, now);
    } else {
        note_error(round, error ? error : RD_KAFKA_RESP_ERR__INCONSISTENT);
        if (round->member->kind == CLIENT_BULK)
            pool_fail(rounds->pool, round->member, now);
    }
    if (--round->unreported == 0)
        end_round(rounds, partition, now);
}

typedef struct {
    Need need;
    guint count;
    bool cut_short;
} Plan;

// An event that has failed before goes alone, since only a failure on its own counts against it.
static Plan plan_round(const Rounds *rounds, const Partition *partition, const Broker *broker)
{
    size_t room = partition->topic->batch_limit.bytes;
    guint most = partition->suspects ? partition->suspects / SUSPECT_PARTS : G_MAXUINT;
    Plan plan = {NEED_BULK};
    for (GList *link = partition->queue.head; link && plan.count < most; link = link->next, plan.count++) {
        const Event *event = link->data;
        plan.cut_short = event->wire_size > room;
        if (event->attempts || plan.cut_short)
            break;
        room -= event->wire_size;
    }
    if (plan.count == 0 || partition->topic->denial.failure)
        return (Plan){NEED_SOLO, 1, plan.cut_short};
    // Near the broker, a few events arrive sooner one by one than after a bulk client's linger.
    if (plan.count == 1 || (plan.count - 1) * MAX(broker->usual, BULK_LINGER / 8) < BULK_LINGER ||
        !pool_has_ready(rounds->pool, CLIENT_BULK))
        return (Plan){partition->suspects ? NEED_SOLO : NEED_ANY, 1, plan.cut_short};
    return plan;
}

static void start_round(Rounds *rounds, Partition *partition, Member *member, Plan plan, Micros now)
{
    Round *round = &partition->round;
    Denial *denial = &partition->topic->denial;
    g_assert(!round->member && partition->id < partition->topic->partition_count);
    g_assert(plan.count == 1 || member->kind == CLIENT_BULK);
    if (plan.count > 1 && !partition_is_primed(partition, member->serial, now))
        plan = (Plan){.count = 1};
    *round = (Round){member, leader_of(rounds, partition), .count = plan.count, .cut_short = plan.cut_short};
    for (guint i = 0; i < plan.count; i++) {
        GList *link = g_queue_pop_head_link(&partition->queue);
        g_queue_push_tail_link(&round->events, link);
        round->bytes += ((Event *)link->data)->wire_size;
    }
    if (denial->failure)
        denial->next_probe = now + (denial->blocks ? 2 * SECOND : SECOND / 2);
    move_to(&rounds->in_flight, partition, now);
    pool_round_started(rounds->pool, partition, now);

    rd_kafka_resp_err_t refusal = RD_KAFKA_RESP_ERR_NO_ERROR;
    round->unreported = rounds->produce(rounds->produce_context, partition, &refusal);
    g_assert((round->unreported < round->count) == (refusal != 0));
    // Here a denial is librdkafka's memory, not the cluster's answer.
    round->error = refusal == RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED ? RD_KAFKA_RESP_ERR__STATE : refusal;
    if (refusal == RD_KAFKA_RESP_ERR__FATAL)
        pool_fail(rounds->pool, member, now);
    if (round->unreported == 0)
        end_round(rounds, partition, now);
}

static bool is_paused(const Partition *partition, Micros now)
{
    return now < MAX(partition->not_before, partition->topic->denial.next_probe);
}

// Takes a partition that is due to where it has to wait.
static void direct(Rounds *rounds, Partition *partition, Micros now)
{
    Topic *topic = partition->topic;
    move_to(NULL, partition, now);
    for (Event *event = NULL; !rounds->watch.silent_since && topic_is_blocked(topic, now) &&
                              (event = g_queue_peek_head(&partition->queue));) {
        rounds_recall(event);
        rounds->verdicts.topic_blocked(rounds->verdicts.context, event, topic->denial.failure, now);
    }
    partition->stuck = false;
    if (!partition->queue.head)
        return;
    bool needs_metadata = partition->leader < 0 || topic->denial.from_metadata;
    if (needs_metadata ? topic->answered : topic->denial.failure || partition->failures >= FAILURES_TOLERATED)
        stuck_mark(&rounds->watch, partition);
    if (!needs_metadata)
        move_to(is_paused(partition, now) ? &rounds->delayed : &leader_of(rounds, partition)->waiting, partition, now);
}

// Starts rounds for the broker's partitions, first come first served, while there are connections for them.
static void dispatch(Rounds *rounds, Broker *broker, Micros now)
{
    for (GList *link = broker->waiting.head, *next = NULL; link; link = next) {
        Partition *partition = link->data;
        next = link->next;
        if (!partition->queue.head || is_paused(partition, now)) {
            move_to(&rounds->delayed, partition, now);
            continue;
        }
        Plan plan = plan_round(rounds, partition, broker);
        Member *member = pool_choose(rounds->pool, partition, broker, plan.need, now);
        if (member)
            start_round(rounds, partition, member, plan, now);
        else if (plan.need != NEED_SOLO)
            break;
    }
}

// The partition has had no answer since it was listed.
static void check_on(Rounds *rounds, Partition *partition, const Broker *broker, Micros now)
{
    Micros patience = broker_patience(broker);
    if (partition->round.overdue || now - partition->listed_at < patience)
        return;
    if (stuck_is_overdue(&rounds->watch, partition, patience, now)) {
        stuck_mark(&rounds->watch, partition);
        if (partition->round.member)
            pool_round_overdue(partition);
    }
    // Its answer is evidence where there is no other, and may name a new leader.
    rounds->lookup_by = MIN(rounds->lookup_by, now + LOOKUP_PAUSE);
}

static void tick(Rounds *rounds, Micros now)
{
    while (rounds->delayed.head)
        move_to(&rounds->due, rounds->delayed.head->data, now);
    for (GList *link = rounds->in_flight.head; link; link = link->next)
        check_on(rounds, link->data, ((Partition *)link->data)->round.broker, now);
    for (guint i = 0; i < rounds->brokers->len; i++) {
        const Broker *broker = rounds->brokers->pdata[i];
        bool silent = now - broker->answered_at > broker_patience(broker);
        for (GList *link = broker->waiting.head; link && silent; link = link->next)
            check_on(rounds, link->data, broker, now);
    }
    rounds->next_tick = now + TICK;
}

Micros rounds_advance(Rounds *rounds, Micros now)
{
    if (now >= rounds->next_tick)
        tick(rounds, now);
    while (rounds->due.head)
        direct(rounds, rounds->due.head->data, now);
    bool busy = false;
    for (guint i = 0; i < rounds->brokers->len; i++) {
        Broker *broker = rounds->brokers->pdata[i];
        dispatch(rounds, broker, now);
        busy |= broker->waiting.head != NULL;
    }
    stuck_report(&rounds->watch, &rounds->verdicts, now);
    if (rounds->due.head)
        return now;
    busy |= rounds->in_flight.head || rounds->delayed.head || rounds->watch.unreported.head;
    return busy ? rounds->next_tick : NEVER;
}
