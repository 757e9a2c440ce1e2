// Problem: an aggregate's events must reach each topic in order, although any of them may be rejected, and trouble
// with one aggregate, topic or partition must not delay the others.
//
// Rule: an aggregate's events pass through one queue, and only the first in it moves. It goes to the producer if the
// events sent before it are acknowledged or share its partition, whose log then keeps the order. A rejected event goes
// back to the front, and is tried again alone after a back-off. After its last attempt it goes to outbox_dlq as failed,
// and the aggregate is held: its later events follow into outbox_dlq. A topic that Kafka lacks or forbids is held in
// the same way, for all aggregates at once. A hold lifts only when the rows behind it are back in these queues.
//
// Exceptions:
//  - Kafka has no order across topics. So an event passes earlier ones of another topic that are stuck or held.
//  - While parked events take half of all the room, a rejected event does not wait here for its retries. It goes to
//    outbox_dlq as held, and gets them when it is resent from there.
//  - Under --on-poison skip a failed event holds nothing. Once one has been skipped the aggregate's order is given up,
//    so further rejected events serve their retries aside, and side by side, until the aggregate has none left.
//
// Each event counts against one budget, its standing. Those that wait for something slow leave the read-ahead to the
// healthy ones.
#include "pipeline/ledger.h"

#include "pipeline/checkpoints.h"

#define FIRST_BACKOFF (50 * MILLISECOND)
// All events together may take this much beyond the stuck buffer. Parked ones have what the others leave.
#define BASE_BYTES ((size_t)24 << 20)
#define RESEND_BYTES ((size_t)2 << 20)

// Exists while the aggregate has events here, is held, or is under review.
typedef struct Aggregate {
    GQueue sent;        // with the producer
    GQueue waiting;     // behind those
    GQueue aside;       // serving their retries out of order
    guint writes;       // events in the ledger's queue of writes
    guint dead_letters; // admitted and not yet settled
    bool held;
    bool skipping;
    bool under_review;
    bool review_is_stale; // there is a newer reason to hold than the review can know
    char key[];
} Aggregate;

struct Ledger {
    LedgerPorts ports;
    bool hold_on_poison;
    bool replaying;
    size_t stuck_buffer;
    GHashTable *aggregates;
    GHashTable *held_topics;
    GSequence *back_offs;  // of Event, by the time of its retry
    GPtrArray *overtakers; // keys of aggregates that have events waiting behind a newly stuck one
    GQueue writes;
    Checkpoints checkpoints;
    LedgerTotals totals;
};

static Event *event_at(const GList *link)
{
    return link ? link->data : NULL;
}

static Event *take_first(GQueue *events)
{
    return event_at(g_queue_pop_head_link(events));
}

static void free_events(GQueue *events)
{
    while (events->head)
        event_destroy(take_first(events));
}

static void free_aggregate(void *data)
{
    Aggregate *aggregate = data;
    free_events(&aggregate->sent);
    free_events(&aggregate->waiting);
    free_events(&aggregate->aside);
    g_free(aggregate);
}

Ledger *ledger_new(LedgerPorts ports, bool hold_on_poison, size_t stuck_buffer)
{
    Ledger ledger = {
        .ports = ports,
        .hold_on_poison = hold_on_poison,
        .stuck_buffer = stuck_buffer,
        .aggregates = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, free_aggregate),
        .held_topics = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, g_free),
        .back_offs = g_sequence_new(NULL),
        .overtakers = g_ptr_array_new_with_free_func(g_free),
    };
    return g_memdup2(&ledger, sizeof ledger);
}

void ledger_free(Ledger *ledger)
{
    free_events(&ledger->writes);
    g_sequence_free(ledger->back_offs);
    g_ptr_array_unref(ledger->overtakers);
    g_hash_table_unref(ledger->aggregates);
    g_hash_table_unref(ledger->held_topics);
    checkpoints_clear(&ledger->checkpoints);
    g_free(ledger);
}

LedgerTotals ledger_totals(const Ledger *ledger)
{
    LedgerTotals totals = ledger->totals;
    totals.settled = ledger->checkpoints.settled;
    totals.oldest_commit = checkpoints_oldest(&ledger->checkpoints);
    return totals;
}

static bool is_delayed(const Event *event)
{
    return event->standing == STANDING_PARKED || event->standing == STANDING_STUCK;
}

static size_t cost_of(const Event *event)
{
    return event->footprint + (is_delayed(event) ? LEDGER_OVERHEAD : 0);
}

static void set_standing(Ledger *ledger, Event *event, Standing standing)
{
    ledger->totals.bytes[event->standing] -= cost_of(event);
    event->standing = standing;
    ledger->totals.bytes[event->standing] += cost_of(event);
}

static bool is_within_budget(const Ledger *ledger)
{
    size_t total = 0;
    for (Standing standing = 0; standing < STANDING_COUNT; standing++)
        total += ledger->totals.bytes[standing];
    return total < ledger->stuck_buffer + BASE_BYTES;
}

static bool parking_is_full(const Ledger *ledger)
{
    return ledger->totals.bytes[STANDING_PARKED] >= (ledger->stuck_buffer + BASE_BYTES) / 2;
}

bool ledger_has_too_many_holds(const Ledger *ledger)
{
    return ledger->totals.held_aggregates + g_hash_table_size(ledger->held_topics) >= HOLD_LIMIT;
}

bool ledger_has_room(const Ledger *ledger, size_t read_ahead)
{
    const size_t *bytes = ledger->totals.bytes;
    return bytes[STANDING_MOVING] < read_ahead && bytes[STANDING_STUCK] < ledger->stuck_buffer &&
           is_within_budget(ledger) && !ledger_has_too_many_holds(ledger);
}

bool ledger_has_room_to_resend(const Ledger *ledger)
{
    return ledger->totals.bytes[STANDING_RESENT] < RESEND_BYTES && !parking_is_full(ledger) && is_within_budget(ledger);
}

static Aggregate *aggregate_for(Ledger *ledger, const char *key)
{
    Aggregate *aggregate = g_hash_table_lookup(ledger->aggregates, key);
    if (!aggregate) {
        size_t size = strlen(key) + 1;
        aggregate = g_malloc(sizeof(Aggregate) + size);
        *aggregate = (Aggregate){0};
        memcpy(aggregate->key, key, size);
        g_hash_table_insert(ledger->aggregates, aggregate->key, aggregate);
    }
    return aggregate;
}

static void forget_if_idle(Ledger *ledger, Aggregate *aggregate)
{
    bool has_events = aggregate->sent.head || aggregate->waiting.head || aggregate->aside.head || aggregate->writes;
    if (!has_events && !aggregate->held && !aggregate->under_review)
        g_hash_table_remove(ledger->aggregates, aggregate->key);
}

static void set_held(Ledger *ledger, Aggregate *aggregate, bool held)
{
    ledger->totals.held_aggregates += (size_t)held - (size_t)aggregate->held;
    aggregate->held = held;
}

static void hold(Ledger *ledger, Aggregate *aggregate)
{
    set_held(ledger, aggregate, true);
    aggregate->review_is_stale = true;
    ledger->ports.needs_review(ledger->ports.context, aggregate->key);
}

static void settle(Ledger *ledger, Event *event)
{
    ledger->totals.bytes[event->standing] -= cost_of(event);
    if (event->content.dlq_id) {
        ledger->totals.dead_letters--;
        if (--event->aggregate->dead_letters == 0)
            ledger->ports.resent_all(ledger->ports.context, event->aggregate->key);
    } else {
        ledger->totals.source_events--;
        checkpoints_settle(&ledger->checkpoints, event->checkpoint);
    }
    ledger->ports.settled(ledger->ports.context, event);
    event_destroy(event);
}

static void record_attempt(Event *event, const Failure *failure, Micros now)
{
    if (!event->attempts)
        event->attempts = g_array_new(FALSE, FALSE, sizeof(Attempt));
    Attempt attempt = {failure, now};
    g_array_append_val(event->attempts, attempt);
}

static Micros retry_time(const Event *event)
{
    guint last = event->attempts->len - 1;
    return g_array_index(event->attempts, Attempt, last).at + (FIRST_BACKOFF << last);
}

static int compare_retry_times(const void *a, const void *b, G_GNUC_UNUSED void *data)
{
    return (retry_time(a) > retry_time(b)) - (retry_time(a) < retry_time(b));
}

// The event must be in none of its aggregate's queues.
static void queue_write(Ledger *ledger, Event *event, Fate fate)
{
    g_assert(!event->ledger_link.next && !event->ledger_link.prev);
    g_clear_pointer(&event->back_off, g_sequence_remove);
    if (!event->content.dlq_id)
        set_standing(ledger, event, STANDING_PARKED);
    event->fate = fate;
    event->aggregate->writes++;
    g_queue_push_tail_link(&ledger->writes, &event->ledger_link);
}

static bool same_topic(const Event *one, const Event *other)
{
    return g_str_equal(one->record.topic.data, other->record.topic.data);
}

static bool same_partition(const Event *one, const Event *other)
{
    Text key = one->record.key;
    Text other_key = other->record.key;
    return same_topic(one, other) && key.length == other_key.length &&
           (key.length == 0 || memcmp(key.data, other_key.data, key.length) == 0);
}

// Writes off the first waiting event. If that is a dead letter, the later ones that may not pass it go back to the
// table too: all of them behind poison, and those of its topic behind a blocked topic.
static void give_up(Ledger *ledger, Aggregate *aggregate, Fate fate)
{
    Event *first = take_first(&aggregate->waiting);
    queue_write(ledger, first, fate);
    if (fate == FATE_FAILED && !ledger->hold_on_poison) {
        aggregate->skipping = true;
        return;
    }
    for (GList *link = aggregate->waiting.head, *next; link && first->content.dlq_id; link = next) {
        Event *event = link->data;
        next = link->next;
        bool is_later_row = event->is_spare || event->content.dlq_id > first->content.dlq_id;
        if (is_later_row && (fate == FATE_FAILED || same_topic(first, event))) {
            g_queue_unlink(&aggregate->waiting, link);
            queue_write(ledger, event, fate == FATE_FAILED ? FATE_HELD : fate);
        }
    }
    if (fate != FATE_AWAITS_TOPIC)
        hold(ledger, aggregate);
}

// Returns whether the event has attempts left, and then starts its back-off.
static bool count_failure(Ledger *ledger, Event *event, const Failure *failure, Micros now)
{
    record_attempt(event, failure, now);
    if (event->attempts->len >= ATTEMPT_LIMIT)
        return false;
    set_standing(ledger, event, STANDING_PARKED);
    event->back_off = g_sequence_insert_sorted(ledger->back_offs, event, compare_retry_times, NULL);
    return true;
}

// Returns whether the event is now among those that serve their retries aside. It has to be in `queue`.
static bool step_aside(Event *event, GQueue *queue)
{
    if (!event->is_aside && event->aggregate->skipping && !event->content.dlq_id) {
        g_queue_unlink(queue, &event->ledger_link);
        g_queue_push_tail_link(&event->aggregate->aside, &event->ledger_link);
        event->is_aside = true;
    }
    return event->is_aside;
}

static void fail_aside(Ledger *ledger, Event *event, const Failure *failure, Micros now)
{
    if (!count_failure(ledger, event, failure, now))
        event->fate = FATE_FAILED;
}

static void fail_first(Ledger *ledger, Aggregate *aggregate, const Failure *failure, Micros now)
{
    Event *event = event_at(aggregate->waiting.head);
    if (step_aside(event, &aggregate->waiting))
        fail_aside(ledger, event, failure, now);
    else if (!count_failure(ledger, event, failure, now))
        give_up(ledger, aggregate, FATE_FAILED);
}

// The hold on the event's topic, if that applies to the event. One with a defect is poison whatever its topic.
static const HeldTopic *topic_hold_of(const Ledger *ledger, const Event *event)
{
    if (g_hash_table_size(ledger->held_topics) == 0 || event->content.defect)
        return NULL;
    return g_hash_table_lookup(ledger->held_topics, event->record.topic.data);
}

static bool goes_to_dlq(const Ledger *ledger, const Event *event)
{
    bool held = event->aggregate->held && !event->precedes_hold;
    return !event->content.dlq_id && (held || topic_hold_of(ledger, event));
}

// Sends the first waiting event after the earlier ones of its aggregate or topic that stand in outbox_dlq.
static void divert_first(Ledger *ledger, Aggregate *aggregate, Micros now)
{
    Event *event = take_first(&aggregate->waiting);
    const HeldTopic *topic = topic_hold_of(ledger, event);
    if (event->content.defect) {
        // Held rows are resent automatically. An event with a defect is stored in altered form, so mark it failed: an
        // operator must look first.
        if (!event->attempts)
            record_attempt(event, event->content.defect, now);
        queue_write(ledger, event, FATE_FAILED);
    } else if (aggregate->held) {
        queue_write(ledger, event, FATE_HELD);
    } else if (topic->draining) {
        // The topic's hold must be able to lift under traffic, so from here on each aggregate guards its own order.
        queue_write(ledger, event, FATE_HELD);
        hold(ledger, aggregate);
    } else {
        queue_write(ledger, event, FATE_AWAITS_TOPIC);
    }
}

// An event that has failed before goes alone, as only a failure on its own counts against it.
static bool may_follow(const Event *previous, const Event *event)
{
    if (previous->attempts || event->content.defect)
        return false;
    return same_partition(previous, event) || (previous->is_stuck && !same_topic(previous, event));
}

// Moves the first waiting event on, and returns whether it could.
static bool move_first(Ledger *ledger, Aggregate *aggregate, Micros now)
{
    Event *event = event_at(aggregate->waiting.head);
    const Event *previous = event_at(aggregate->sent.tail);
    if (goes_to_dlq(ledger, event)) {
        // Rows are resent in the order in which they were written, so an earlier event that may yet fail comes first.
        // And a review can lift the hold only if no row is added behind its back.
        if (previous || aggregate->aside.head || aggregate->under_review || (ledger->replaying && aggregate->held))
            return false;
        divert_first(ledger, aggregate, now);
    } else if (event->back_off || (previous && !may_follow(previous, event))) {
        return false;
    } else if (event->content.defect) {
        fail_first(ledger, aggregate, event->content.defect, now);
    } else {
        g_queue_push_tail_link(&aggregate->sent, g_queue_pop_head_link(&aggregate->waiting));
        event->is_stuck = false;
        ledger->ports.send(ledger->ports.context, event);
    }
    return true;
}

// Events that wait behind a delayed one are delayed too. Those nearer the front have been marked by earlier calls.
static void share_delay(Ledger *ledger, Aggregate *aggregate)
{
    const Event *previous = event_at(aggregate->sent.tail);
    bool stuck = previous && previous->is_stuck;
    if (previous && !stuck && !previous->attempts)
        return;
    for (GList *link = aggregate->waiting.tail; link && !is_delayed(link->data); link = link->prev)
        set_standing(ledger, link->data, stuck ? STANDING_STUCK : STANDING_PARKED);
}

// Events that failed aside are written in their own order, so that a retry of them all keeps it.
static void write_off_aside(Ledger *ledger, Aggregate *aggregate)
{
    while (aggregate->aside.head && event_at(aggregate->aside.head)->fate != FATE_OPEN) {
        Event *event = take_first(&aggregate->aside);
        queue_write(ledger, event, event->fate);
        if (event->fate == FATE_AWAITS_TOPIC)
            ledger_hold_topic(ledger, event->record.topic.data);
    }
}

// Moves the aggregate's events along as far as they may go. The aggregate may be gone afterwards.
static void advance(Ledger *ledger, Aggregate *aggregate, Micros now)
{
    do
        write_off_aside(ledger, aggregate);
    while (aggregate->waiting.head && move_first(ledger, aggregate, now));
    share_delay(ledger, aggregate);
    forget_if_idle(ledger, aggregate);
}

static void enter(Ledger *ledger, Aggregate *aggregate, Event *event, Standing standing)
{
    event->aggregate = aggregate;
    event->standing = standing;
    ledger->totals.bytes[standing] += cost_of(event);
}

void ledger_admit(Ledger *ledger, Event *event, Micros now)
{
    g_assert(!event->content.dlq_id);
    Aggregate *aggregate = aggregate_for(ledger, event->content.aggregate_key.data);
    enter(ledger, aggregate, event, STANDING_MOVING);
    event->checkpoint = checkpoints_add(&ledger->checkpoints, event->content.committed_at);
    ledger->totals.source_events++;
    g_queue_push_tail_link(&aggregate->waiting, &event->ledger_link);
    advance(ledger, aggregate, now);
    if (ledger->replaying && parking_is_full(ledger))
        ledger_end_replay(ledger, now);
}

void ledger_begin_replay(Ledger *ledger)
{
    ledger->replaying = true;
}

// A row is written only once the earlier events of its aggregate and topic are settled. That says nothing of other
// topics. Their events are passed over, up to a limit that keeps a long run of rows from walking them again and again.
// An event beyond that limit becomes a late repeat.
void ledger_meet_dead_letter(Ledger *ledger, const Event *replayed, Micros now)
{
    Aggregate *aggregate = aggregate_for(ledger, replayed->content.aggregate_key.data);
    int passed_over = 0;
    for (GList *link = aggregate->waiting.tail; link && passed_over < 1000; link = link->prev) {
        Event *event = link->data;
        if (event->content.dlq_id || event->is_spare || !same_topic(event, replayed))
            passed_over++;
        else if (event->precedes_hold)
            break;
        else
            event->precedes_hold = true;
    }
    advance(ledger, aggregate, now);
}

bool ledger_takes_spare(const Ledger *ledger, const Event *spare)
{
    const Aggregate *aggregate = g_hash_table_lookup(ledger->aggregates, spare->content.aggregate_key.data);
    return !(aggregate && (aggregate->held || aggregate->under_review)) && !topic_hold_of(ledger, spare);
}

bool ledger_awaits_replay(const Ledger *ledger)
{
    return ledger->replaying && ledger->totals.bytes[STANDING_PARKED] > 0;
}

void ledger_end_replay(Ledger *ledger, Micros now)
{
    if (!ledger->replaying)
        return;
    ledger->replaying = false;
    g_autoptr(GList) aggregates = g_hash_table_get_values(ledger->aggregates);
    for (const GList *link = aggregates; link; link = link->next)
        advance(ledger, link->data, now);
}

void ledger_mark(Ledger *ledger, Lsn position)
{
    checkpoints_mark(&ledger->checkpoints, position);
}

void ledger_delivered(Ledger *ledger, Event *event, Micros now)
{
    Aggregate *aggregate = event->aggregate;
    g_queue_unlink(event->is_aside ? &aggregate->aside : &aggregate->sent, &event->ledger_link);
    // A crash resends a dead letter whose delivery is not yet written, and must then repeat the later events too. So
    // those settle behind that write.
    if (aggregate->dead_letters > 0)
        queue_write(ledger, event, FATE_DELIVERED);
    else
        settle(ledger, event);
    advance(ledger, aggregate, now);
}

// Puts a failed event, and those sent behind it on its partition, back in front of the waiting ones.
static void take_back(Ledger *ledger, Event *failed)
{
    Aggregate *aggregate = failed->aggregate;
    for (GList *link = aggregate->sent.tail, *previous;; link = previous) {
        g_assert(link);
        Event *event = link->data;
        previous = link->prev;
        if (!same_partition(failed, event))
            continue;
        g_queue_unlink(&aggregate->sent, link);
        g_queue_push_head_link(&aggregate->waiting, link);
        set_standing(ledger, event, STANDING_PARKED);
        if (event == failed)
            return;
        ledger->ports.recall(ledger->ports.context, event);
    }
}

void ledger_rejected(Ledger *ledger, Event *event, const Failure *failure, Micros now)
{
    Aggregate *aggregate = event->aggregate;
    if (step_aside(event, &aggregate->sent)) {
        fail_aside(ledger, event, failure, now);
    } else if (ledger->hold_on_poison && !event->attempts && !event->content.dlq_id && parking_is_full(ledger)) {
        take_back(ledger, event);
        record_attempt(event, failure, now);
        give_up(ledger, aggregate, FATE_HELD);
    } else {
        take_back(ledger, event);
        fail_first(ledger, aggregate, failure, now);
    }
    advance(ledger, aggregate, now);
}

void ledger_topic_blocked(Ledger *ledger, Event *event, const Failure *failure, Micros now)
{
    Aggregate *aggregate = event->aggregate;
    ledger_hold_topic(ledger, event->record.topic.data);
    // A dead letter may come here again and again as a probe of its topic, and its row must not grow each time.
    if (!event->content.dlq_id)
        record_attempt(event, failure, now);
    if (event->is_aside) {
        event->fate = FATE_AWAITS_TOPIC;
    } else {
        take_back(ledger, event);
        give_up(ledger, aggregate, FATE_AWAITS_TOPIC);
    }
    advance(ledger, aggregate, now);
}

void ledger_stuck(Ledger *ledger, Event *event)
{
    Aggregate *aggregate = event->aggregate;
    event->is_stuck = true;
    set_standing(ledger, event, STANDING_STUCK);
    // The producer is not to be called now, so the waiting events get their turn at the next tick.
    if (aggregate->waiting.head && event == event_at(aggregate->sent.tail))
        g_ptr_array_add(ledger->overtakers, g_strdup(aggregate->key));
}

static Event *next_retry(const Ledger *ledger)
{
    return g_sequence_is_empty(ledger->back_offs) ? NULL : g_sequence_get(g_sequence_get_begin_iter(ledger->back_offs));
}

Micros ledger_next_tick(const Ledger *ledger)
{
    if (ledger->overtakers->len > 0)
        return 0;
    return next_retry(ledger) ? retry_time(next_retry(ledger)) : NEVER;
}

void ledger_tick(Ledger *ledger, Micros now)
{
    for (guint i = 0; i < ledger->overtakers->len; i++)
        advance(ledger, aggregate_for(ledger, ledger->overtakers->pdata[i]), now);
    g_ptr_array_set_size(ledger->overtakers, 0);

    while (ledger_next_tick(ledger) <= now) {
        Event *event = next_retry(ledger);
        g_clear_pointer(&event->back_off, g_sequence_remove);
        ledger->totals.retries++;
        if (event->is_aside && event->content.defect)
            fail_aside(ledger, event, event->content.defect, now);
        else if (event->is_aside)
            ledger->ports.send(ledger->ports.context, event);
        advance(ledger, event->aggregate, now);
    }
}

const GQueue *ledger_writes(const Ledger *ledger)
{
    return &ledger->writes;
}

void ledger_written(Ledger *ledger, size_t count)
{
    g_assert(count <= ledger->writes.length);
    for (size_t i = 0; i < count; i++) {
        Event *event = take_first(&ledger->writes);
        Aggregate *aggregate = event->aggregate;
        aggregate->writes--;
        settle(ledger, event);
        forget_if_idle(ledger, aggregate);
    }
}

void ledger_hold_topic(Ledger *ledger, const char *name)
{
    HeldTopic *topic = g_hash_table_lookup(ledger->held_topics, name);
    if (!topic) {
        size_t size = strlen(name) + 1;
        topic = g_malloc(sizeof(HeldTopic) + size);
        memcpy(topic->name, name, size);
        g_hash_table_insert(ledger->held_topics, topic->name, topic);
    }
    topic->draining = false;
    topic->released = 0;
}

GHashTable *ledger_held_topics(const Ledger *ledger)
{
    return ledger->held_topics;
}

void ledger_hold(Ledger *ledger, const char *aggregate_key)
{
    hold(ledger, aggregate_for(ledger, aggregate_key));
}

void ledger_review_all_holds(Ledger *ledger)
{
    GHashTableIter iterator;
    Aggregate *aggregate = NULL;
    g_hash_table_iter_init(&iterator, ledger->aggregates);
    while (g_hash_table_iter_next(&iterator, NULL, (void **)&aggregate)) {
        if (aggregate->held)
            ledger->ports.needs_review(ledger->ports.context, aggregate->key);
    }
}

bool ledger_begin_review(Ledger *ledger, const char *aggregate_key)
{
    Aggregate *aggregate = aggregate_for(ledger, aggregate_key);
    if (aggregate->dead_letters > 0 || aggregate->under_review)
        return false;
    aggregate->under_review = true;
    aggregate->review_is_stale = false;
    return true;
}

void ledger_end_review(Ledger *ledger, const char *aggregate_key, Event **dead_letters, size_t count, ReviewEnd end,
                       Micros now)
{
    Aggregate *aggregate = g_hash_table_lookup(ledger->aggregates, aggregate_key);
    g_assert(aggregate && aggregate->under_review && aggregate->dead_letters == 0);
    aggregate->under_review = false;
    aggregate->dead_letters = (guint)count;
    ledger->totals.dead_letters += count;
    GList *later = aggregate->waiting.head;
    while (later && event_at(later)->precedes_hold)
        later = later->next;
    for (size_t i = 0; i < count; i++) {
        enter(ledger, aggregate, dead_letters[i], STANDING_RESENT);
        g_queue_insert_before_link(&aggregate->waiting, later, &dead_letters[i]->ledger_link);
    }
    // With the last rows admitted the hold can lift at once, since new events queue behind them.
    if (end != REVIEW_UNFINISHED && !aggregate->review_is_stale)
        set_held(ledger, aggregate, end == REVIEW_MET_FAILED);
    advance(ledger, aggregate, now);
}
