// Takes each partition that has events through its lists. When it is due, it goes on to wait for metadata, to sit out a
// pause, to gather more events, or to queue for a connection to its leader. Then it has a round in flight, under the
// rules of round.c, and after that it is due again.
#include "kafka/rounds.h"

#include "kafka/outcome.h"
#include "kafka/placement.h"
#include "kafka/round.h"

#define TICK (20 * MILLISECOND)
#define LOOKUP_PAUSE (100 * MILLISECOND)
#define TOPIC_IDLE_LIMIT (10 * MINUTE)

enum {
    FAILURES_TOLERATED = 3,
    IDLE_TOPICS_TOLERATED = 1000,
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
        .pacing = pacing_initial(),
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
        broker = broker_new(rounds->brokers->len);
        broker_guess_round_trip(broker, rounds->round_trip_guess);
        g_ptr_array_add(rounds->brokers, broker);
        g_hash_table_insert(rounds->brokers_by_id, id, broker);
    }
    return broker;
}

void rounds_guess_round_trip(Rounds *rounds, Micros round_trip)
{
    rounds->round_trip_guess = round_trip;
    for (guint i = 0; i < rounds->brokers->len; i++)
        broker_guess_round_trip(rounds->brokers->pdata[i], round_trip);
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

static void move_all(GQueue *from, GQueue *to, Micros now)
{
    while (from->head)
        move_to(to, from->head->data, now);
}

static guint busy_partitions(const Rounds *rounds)
{
    return rounds->due.length + rounds->gathering.length + rounds->in_flight.length;
}

static bool gathers(const Rounds *rounds, const Partition *partition, Micros now)
{
    return pacing_gathers(&rounds->pacing, partition, busy_partitions(rounds) + !partition->list, now);
}

// Call it whenever a partition may have gained events, or become able to send.
static void wake(Rounds *rounds, Partition *partition, Micros now)
{
    bool has_gathered =
        partition->list == &rounds->gathering && partition->queue.head && !gathers(rounds, partition, now);
    if (has_gathered || (!partition->list && partition->queue.head))
        move_to(&rounds->due, partition, now);
    else if (partition->list && partition->stuck)
        stuck_mark(&rounds->watch, partition);
    if (partition->round.member) {
        Micros extends_at = round_extends_at(partition, now);
        rounds->next_extension = MIN(rounds->next_extension, extends_at);
    }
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
    rounds->pacing.new_arrivals++;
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

static void follow_distance(Rounds *rounds, Micros now)
{
    guint busy = busy_partitions(rounds);
    Micros round_trip = 0;
    for (guint i = 0; i < rounds->brokers->len; i++) {
        const Broker *broker = rounds->brokers->pdata[i];
        if (now - broker->answered_at < SECOND + broker_patience(broker)) {
            round_trip = MAX(round_trip, broker_round_trip(broker));
            busy += broker->waiting.length;
        }
    }
    pacing_follow(&rounds->pacing, round_trip, busy + 1);
}

static void note_delivery(Rounds *rounds, const Round *round, Micros started, Micros now)
{
    broker_note_round(round->broker, now - started - (round->member->kind == CLIENT_BULK ? BULK_LINGER : 0), now);
    stuck_note_answer(&rounds->watch, started, now);
    follow_distance(rounds, now);
    rounds->delivered_at = now;
}

static void end_round(Rounds *rounds, Partition *partition, Micros now)
{
    pool_round_ended(partition, now);
    move_to(NULL, partition, now);
    Round round = round_end(partition);
    Outcome outcome = outcome_judge(partition, &round, now);
    Event *rejected = outcome == OUTCOME_REJECTED ? g_queue_peek_head(&partition->queue) : NULL;
    if (rejected)
        rounds_recall(rejected);
    if (outcome == OUTCOME_RESEND_AFTER_LOOKUP)
        rounds->lookup_by = MIN(rounds->lookup_by, now + LOOKUP_PAUSE);
    if (outcome == OUTCOME_DELIVERED)
        note_delivery(rounds, &round, round.parts[0].started, now);
    if (topic_release_pins(partition))
        wake_topic(rounds, partition->topic, now);
    wake(rounds, partition, now);
    if (rejected)
        rounds->verdicts.rejected(rounds->verdicts.context, rejected, outcome_as_poison(round.error), now);
}

void rounds_report(Rounds *rounds, Event *event, rd_kafka_resp_err_t error, int64_t offset, Micros now)
{
    Partition *partition = event->partition;
    Round *round = &partition->round;
    Micros started = round->parts[0].started;
    if (round_note_report(round, event, error, offset))
        rounds->verdicts.delivered(rounds->verdicts.context, event, now);
    else if (round->member->kind == CLIENT_BULK)
        pool_fail(rounds->pool, round->member, now);

    if (round->unreported == 0) {
        end_round(rounds, partition, now);
    } else if (round_drop_part(round)) {
        pool_part_dropped(partition, now);
        outcome_note_part(partition, now);
        note_delivery(rounds, round, started, now);
        move_to(&rounds->in_flight, partition, round->parts[0].started);
        wake(rounds, partition, now);
    }
}

static void hand_over(Rounds *rounds, Partition *partition, const GList *events, Micros now)
{
    rd_kafka_resp_err_t refusal = RD_KAFKA_RESP_ERR_NO_ERROR;
    pool_part_started(rounds->pool, partition, now);
    guint taken = rounds->produce(rounds->produce_context, partition, events, &refusal);
    round_note_taken(&partition->round, taken, refusal);
    if (refusal == RD_KAFKA_RESP_ERR__FATAL)
        pool_fail(rounds->pool, partition->round.member, now);
    if (partition->round.unreported == 0)
        end_round(rounds, partition, now);
}

static void start_round(Rounds *rounds, Partition *partition, Member *member, Plan plan, Micros now)
{
    Denial *denial = &partition->topic->denial;
    if (denial->failure)
        denial->next_probe = now + (denial->blocks ? 2 * SECOND : SECOND / 2);
    move_to(&rounds->in_flight, partition, now);
    hand_over(rounds, partition, round_start(partition, member, leader_of(rounds, partition), plan, now), now);
}

static void extend_rounds(Rounds *rounds, Micros now)
{
    rounds->next_extension = NEVER;
    for (GList *link = rounds->in_flight.head; link; link = link->next) {
        Partition *partition = link->data;
        Micros due = round_extends_at(partition, now);
        if (now >= due)
            hand_over(rounds, partition, round_extend(partition, now), now);
        else
            rounds->next_extension = MIN(rounds->next_extension, due);
    }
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
    if (needs_metadata)
        return;
    if (is_paused(partition, now))
        move_to(&rounds->delayed, partition, now);
    else if (gathers(rounds, partition, now))
        move_to(&rounds->gathering, partition, now);
    else
        move_to(&leader_of(rounds, partition)->waiting, partition, now);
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
        broker_give_seat(broker, &partition->seat);
        Plan plan = round_plan(partition, broker, pool_has_ready(rounds->pool, CLIENT_BULK));
        Member *member = placement_choose(rounds->pool, partition, broker, plan.need, now);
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
    move_all(&rounds->delayed, &rounds->due, now);
    move_all(&rounds->gathering, &rounds->due, now);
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
    pacing_count_arrivals(&rounds->pacing, now);
    if (now >= rounds->next_tick)
        tick(rounds, now);
    if (now >= pacing_gathers_until(&rounds->pacing))
        move_all(&rounds->gathering, &rounds->due, now);
    while (rounds->due.head)
        direct(rounds, rounds->due.head->data, now);
    bool busy = false;
    for (guint i = 0; i < rounds->brokers->len; i++) {
        Broker *broker = rounds->brokers->pdata[i];
        dispatch(rounds, broker, now);
        busy |= broker->waiting.head != NULL;
    }
    if (now >= rounds->next_extension)
        extend_rounds(rounds, now);
    stuck_report(&rounds->watch, &rounds->verdicts, now);
    if (rounds->due.head)
        return now;
    busy |= rounds->in_flight.head || rounds->delayed.head || rounds->watch.unreported.head;
    Micros due = busy || rounds->gathering.head ? MIN(rounds->next_tick, rounds->next_extension) : NEVER;
    return rounds->gathering.head ? MIN(due, pacing_gathers_until(&rounds->pacing)) : due;
}
