#include "pipeline/ledger.h"

#include "pipeline/checkpoints.h"

// Holds ten seconds of the reference load, which is how long events wait for a missing topic.
#define WINDOW_BYTES ((size_t)12 << 20)
#define FIRST_BACKOFF (50 * MILLISECOND)

// Exists while the aggregate has events here, is held, or awaits a review.
typedef struct Aggregate {
    GQueue sent;     // with the producer
    GQueue waiting;  // behind those
    Micros retry_at; // nonzero while it is parked
    guint letters;   // events in the queue of letters
    guint rows;      // dead letters admitted and not yet settled
    bool held;       // events from the source go to outbox_dlq
    bool wants_review;
    GList review_link; // in the queue of due reviews if its data is set
    char key[];
} Aggregate;

struct Ledger {
    LedgerPorts ports;
    bool hold_on_poison;
    GHashTable *aggregates;
    GSequence *parked; // of Aggregate, by retry_at
    GQueue letters;
    GQueue due_reviews;
    Checkpoints checkpoints;
    LedgerTotals totals;
};

static Event *first_of(const GQueue *events)
{
    return events->head ? events->head->data : NULL;
}

static Event *take_first(GQueue *events)
{
    GList *link = g_queue_pop_head_link(events);
    return link ? link->data : NULL;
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
    g_free(aggregate);
}

Ledger *ledger_new(LedgerPorts ports, bool hold_on_poison)
{
    Ledger *ledger = g_new0(Ledger, 1);
    ledger->ports = ports;
    ledger->hold_on_poison = hold_on_poison;
    ledger->aggregates = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, free_aggregate);
    ledger->parked = g_sequence_new(NULL);
    return ledger;
}

void ledger_free(Ledger *ledger)
{
    free_events(&ledger->letters);
    g_sequence_free(ledger->parked);
    g_hash_table_unref(ledger->aggregates);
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

// Queues the aggregate's review once none of its rows is under way, and frees it once nothing refers to it.
static void tidy(Ledger *ledger, Aggregate *aggregate)
{
    if (aggregate->wants_review && aggregate->rows == 0 && !aggregate->review_link.data) {
        aggregate->review_link.data = aggregate;
        g_queue_push_tail_link(&ledger->due_reviews, &aggregate->review_link);
    }
    if (!aggregate->wants_review && !aggregate->held && !aggregate->letters && !aggregate->sent.head &&
        !aggregate->waiting.head)
        g_hash_table_remove(ledger->aggregates, aggregate->key);
}

static void set_held(Ledger *ledger, Aggregate *aggregate, bool held)
{
    ledger->totals.held_aggregates += (size_t)held - (size_t)aggregate->held;
    aggregate->held = held;
}

static void settle(Ledger *ledger, Event *event)
{
    if (event->content.dlq_id) {
        event->aggregate->rows--;
        ledger->totals.row_bytes -= event->footprint;
    } else {
        checkpoints_settle(&ledger->checkpoints, event->checkpoint);
        ledger->totals.source_events--;
        ledger->totals.source_bytes -= event->footprint;
    }
    ledger->ports.settled(ledger->ports.context, event);
    event_destroy(event);
}

static guint attempt_count(const Event *event)
{
    return event->attempts ? event->attempts->len : 0;
}

static void record_attempt(Event *event, const Failure *failure, Micros now)
{
    if (!event->attempts)
        event->attempts = g_array_new(FALSE, FALSE, sizeof(Attempt));
    Attempt attempt = {failure, now};
    g_array_append_val(event->attempts, attempt);
}

static void write_letter(Ledger *ledger, Event *event, Fate fate)
{
    event->fate = fate;
    event->aggregate->letters++;
    g_queue_push_tail_link(&ledger->letters, &event->ledger_link);
}

// A held row goes out unattended, so one that could not be stored faithfully has to be a failed one.
static void divert(Ledger *ledger, Event *event, Micros now)
{
    if (event->content.defect)
        record_attempt(event, event->content.defect, now);
    write_letter(ledger, event, event->content.defect ? FATE_FAILED : FATE_HELD);
}

// Dead-letters the aggregate's first event. Rows behind it never overtake it; other events do unless it is held.
static void give_up(Ledger *ledger, Aggregate *aggregate, Fate fate, Micros now)
{
    write_letter(ledger, take_first(&aggregate->waiting), fate);
    aggregate->wants_review |= aggregate->held; // nothing else would look at its rows once the hold is gone
    set_held(ledger, aggregate, ledger->hold_on_poison || fate == FATE_HELD);
    aggregate->wants_review |= aggregate->held || aggregate->rows > 0;
    for (GList *link = aggregate->waiting.head, *next; link && (aggregate->held || aggregate->rows); link = next) {
        Event *event = link->data;
        next = link->next;
        if (aggregate->held || event->content.dlq_id) {
            g_queue_unlink(&aggregate->waiting, link);
            divert(ledger, event, now);
        }
    }
}

static int compare_retry_times(const void *a, const void *b, G_GNUC_UNUSED void *data)
{
    Micros left = ((const Aggregate *)a)->retry_at;
    Micros right = ((const Aggregate *)b)->retry_at;
    return (left > right) - (left < right);
}

static void fail_first(Ledger *ledger, Aggregate *aggregate, const Failure *failure, Micros now)
{
    Event *event = first_of(&aggregate->waiting);
    guint earlier_attempts = attempt_count(event);
    record_attempt(event, failure, now);
    if (earlier_attempts + 1 >= ATTEMPT_LIMIT) {
        give_up(ledger, aggregate, FATE_FAILED, now);
        return;
    }
    aggregate->retry_at = now + (FIRST_BACKOFF << earlier_attempts);
    g_sequence_insert_sorted(ledger->parked, aggregate, compare_retry_times, NULL);
}

// Only one partition's log can keep two events in order, and one that has failed before goes alone.
static bool may_follow(const Event *previous, const Event *event)
{
    return !previous->attempts && !event->content.defect &&
           g_str_equal(previous->record.topic.data, event->record.topic.data) &&
           g_str_equal(previous->record.key.data, event->record.key.data);
}

// Moves the aggregate's events along as far as they may go. The aggregate may be gone afterwards.
static void advance(Ledger *ledger, Aggregate *aggregate, Micros now)
{
    Event *event = NULL;
    while (!aggregate->retry_at && (event = first_of(&aggregate->waiting))) {
        bool diverted = aggregate->held && !event->content.dlq_id;
        if (aggregate->sent.tail && (diverted || !may_follow(aggregate->sent.tail->data, event)))
            break;
        if (diverted) {
            divert(ledger, take_first(&aggregate->waiting), now);
        } else if (event->content.defect) {
            fail_first(ledger, aggregate, event->content.defect, now);
        } else {
            g_queue_push_tail_link(&aggregate->sent, g_queue_pop_head_link(&aggregate->waiting));
            ledger->ports.send(ledger->ports.context, event);
        }
    }
    tidy(ledger, aggregate);
}

bool ledger_has_room(const Ledger *ledger)
{
    return ledger->totals.source_bytes < WINDOW_BYTES && ledger->totals.held_aggregates < HELD_AGGREGATE_LIMIT;
}

void ledger_admit(Ledger *ledger, Event *event, Micros now)
{
    Aggregate *aggregate = aggregate_for(ledger, event->content.aggregate_key.data);
    event->aggregate = aggregate;
    if (event->content.dlq_id) {
        aggregate->rows++;
        ledger->totals.row_bytes += event->footprint;
    } else {
        event->checkpoint = checkpoints_add(&ledger->checkpoints, event->content.committed_at);
        ledger->totals.source_events++;
        ledger->totals.source_bytes += event->footprint;
    }
    g_queue_push_tail_link(&aggregate->waiting, &event->ledger_link);
    advance(ledger, aggregate, now);
}

void ledger_mark(Ledger *ledger, Lsn position)
{
    checkpoints_mark(&ledger->checkpoints, position);
}

void ledger_delivered(Ledger *ledger, Event *event, Micros now)
{
    Aggregate *aggregate = event->aggregate;
    g_queue_unlink(&aggregate->sent, &event->ledger_link);
    if (event->content.dlq_id)
        write_letter(ledger, event, FATE_DELIVERED);
    else
        settle(ledger, event);
    advance(ledger, aggregate, now);
}

// Puts a failed event, and those sent behind it, back in front of the waiting ones.
static Aggregate *take_back(Ledger *ledger, Event *failed)
{
    Aggregate *aggregate = failed->aggregate;
    g_assert(first_of(&aggregate->sent) == failed);
    GList *link = NULL;
    while ((link = g_queue_pop_tail_link(&aggregate->sent))) {
        if (link->data != failed)
            ledger->ports.recall(ledger->ports.context, link->data);
        g_queue_push_head_link(&aggregate->waiting, link);
    }
    return aggregate;
}

void ledger_rejected(Ledger *ledger, Event *event, const Failure *failure, Micros now)
{
    Aggregate *aggregate = take_back(ledger, event);
    fail_first(ledger, aggregate, failure, now);
    advance(ledger, aggregate, now);
}

void ledger_topic_held(Ledger *ledger, Event *event, const Failure *failure, Micros now)
{
    Aggregate *aggregate = take_back(ledger, event);
    // A row that only probed its topic must not grow a little each time.
    if (!event->content.dlq_id)
        record_attempt(event, failure, now);
    give_up(ledger, aggregate, FATE_HELD, now);
    advance(ledger, aggregate, now);
}

Micros ledger_next_retry(const Ledger *ledger)
{
    if (g_sequence_is_empty(ledger->parked))
        return NEVER;
    return ((Aggregate *)g_sequence_get(g_sequence_get_begin_iter(ledger->parked)))->retry_at;
}

void ledger_tick(Ledger *ledger, Micros now)
{
    while (ledger_next_retry(ledger) <= now) {
        GSequenceIter *earliest = g_sequence_get_begin_iter(ledger->parked);
        Aggregate *aggregate = g_sequence_get(earliest);
        g_sequence_remove(earliest);
        aggregate->retry_at = 0;
        ledger->totals.retries++;
        advance(ledger, aggregate, now);
    }
}

const GQueue *ledger_letters(const Ledger *ledger)
{
    return &ledger->letters;
}

void ledger_letters_stored(Ledger *ledger, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        Event *event = take_first(&ledger->letters);
        Aggregate *aggregate = event->aggregate;
        aggregate->letters--;
        settle(ledger, event);
        tidy(ledger, aggregate);
    }
}

void ledger_request_review(Ledger *ledger, const char *aggregate_key, bool hold)
{
    Aggregate *aggregate = aggregate_for(ledger, aggregate_key);
    // An aggregate with events under way is already known as well as the table knows it.
    if (hold && !aggregate->sent.head && !aggregate->waiting.head && !aggregate->letters)
        set_held(ledger, aggregate, true);
    aggregate->wants_review = true;
    tidy(ledger, aggregate);
}

void ledger_request_all_reviews(Ledger *ledger)
{
    GHashTableIter iterator;
    Aggregate *aggregate = NULL;
    g_hash_table_iter_init(&iterator, ledger->aggregates);
    while (g_hash_table_iter_next(&iterator, NULL, (void **)&aggregate)) {
        if (aggregate->held)
            ledger_request_review(ledger, aggregate->key, false);
    }
}

bool ledger_has_due_reviews(const Ledger *ledger)
{
    return ledger->due_reviews.head != NULL;
}

void ledger_due_reviews(const Ledger *ledger, GPtrArray *aggregate_keys, size_t limit)
{
    for (GList *link = ledger->due_reviews.head; link && aggregate_keys->len < limit; link = link->next)
        g_ptr_array_add(aggregate_keys, ((Aggregate *)link->data)->key);
}

void ledger_reviewed(Ledger *ledger, const char *aggregate_key, Obstacle obstacle)
{
    Aggregate *aggregate = g_hash_table_lookup(ledger->aggregates, aggregate_key);
    g_queue_unlink(&ledger->due_reviews, &aggregate->review_link);
    aggregate->review_link.data = NULL;
    aggregate->wants_review = obstacle == OBSTACLE_BUDGET;
    // With the last rows admitted the hold can lift at once: new events queue behind them.
    if (obstacle != OBSTACLE_BUDGET)
        set_held(ledger, aggregate,
                 obstacle == OBSTACLE_TOPIC || (obstacle == OBSTACLE_FAILED && ledger->hold_on_poison));
    tidy(ledger, aggregate);
}
