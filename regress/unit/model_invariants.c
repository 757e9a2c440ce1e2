// The guarantees, stated in terms of the world's own books.
#include "model.h"

#define RESEND_WINDOW ((size_t)4 << 20)
#define BASE_BYTES ((size_t)24 << 20)

static const Micros backoffs[] = {50 * MILLISECOND, 100 * MILLISECOND, 200 * MILLISECOND, 400 * MILLISECOND,
                                  800 * MILLISECOND};

static bool any_blocked(void)
{
    return world.was_blocked[0] || world.was_blocked[1];
}

void note_delay(const Fact *fact)
{
    world.facts[fact - world.facts].was_delayed = true;
}

// Under skip an event in back-off is passed only once an earlier one has been skipped.
static bool may_pass(const Fact *fact, const Fact *earlier)
{
    bool retries_aside = world.has_skipped[earlier->aggregate] && (earlier->was_rejected || earlier->defective);
    return earlier->may_be_passed || retries_aside ||
           (earlier->was_delayed && (earlier->topic != fact->topic || fact->was_moved));
}

void check_send(const Copy *copy)
{
    g_assert_cmpint(copy->stage, ==, STAGE_WAITING);
    g_assert_null(copy->event->content.defect);
    if (!copy->event->is_spare)
        g_assert_cmpint(copy->fact->row, ==, copy->is_row ? ROW_RETRYING : ROW_ABSENT);
    else if (world.hold_on_poison)
        g_assert_true(copy->fact->row == ROW_RETRYING || copy->fact->in_kafka);
    g_assert_cmpint(copy->rejections, <=, G_N_ELEMENTS(backoffs));
    // A retry is late only behind another event of its aggregate: one that passed it, or a dead letter.
    int aggregate = copy->fact->aggregate;
    if (copy->rejections > 0) {
        Micros lateness = world.now - copy->rejected_at - backoffs[copy->rejections - 1];
        g_assert_true(lateness == 0 ||
                      (lateness > 0 && (world.was_stuck[aggregate] || world.may_hold[aggregate] || any_blocked())));
    }
    // Poison stops its aggregate on every topic, except for repeats.
    bool may_be_held = world.hold_on_poison && !copy->is_row && !copy->fact->in_kafka;
    for (const Fact *earlier = world.facts; may_be_held && earlier < copy->fact; earlier++)
        g_assert_false(earlier->aggregate == aggregate && earlier->row == ROW_FAILED);
}

// A first copy overtakes no earlier event of its aggregate, and no row overtakes an earlier row.
void check_arrival(const Copy *copy)
{
    const Fact *fact = copy->fact;
    for (const Fact *earlier = world.facts; earlier < fact && !fact->in_kafka; earlier++) {
        if (earlier->aggregate == fact->aggregate)
            g_assert_true(earlier->in_kafka || earlier->row == ROW_DISCARDED || may_pass(fact, earlier));
    }
    for (int i = 0; copy->is_row && i < fact->dlq_id - 1; i++) {
        const Fact *earlier = world.rows[i];
        bool passable = earlier->may_be_passed || (earlier->was_delayed && earlier->topic != fact->topic);
        if (earlier->aggregate == fact->aggregate && is_unresolved(earlier) && !passable)
            g_assert_true(earlier->row == ROW_RETRYING && earlier->in_kafka);
    }
}

void check_settlement(G_GNUC_UNUSED void *context, Event *event)
{
    Copy *copy = copy_of(event);
    g_assert_true(copy->stage == STAGE_STORED || (copy->fact->acknowledged && !copy->is_row) || event->is_spare);
    // Were an earlier row sent again after a crash, this event would have to follow it again.
    for (guint i = 0; i < world.copies->len && world.copies->pdata[i] != copy && copy->stage != STAGE_STORED; i++) {
        const Copy *earlier = world.copies->pdata[i];
        bool unwritten = earlier->is_row && (earlier->stage == STAGE_ACKNOWLEDGED || earlier->stage == STAGE_LETTER);
        g_assert_false(unwritten && earlier->fact->aggregate == copy->fact->aggregate && earlier->acknowledged_at &&
                       earlier->acknowledged_at < copy->acknowledged_at);
    }
    g_ptr_array_remove(world.copies, copy);
}

static void check_failed_letter(const Copy *copy)
{
    const GArray *attempts = copy->event->attempts;
    g_assert_nonnull(attempts);
    // A defective event that is due to be held fails at once, so that it does not go out unattended.
    if (copy->event->content.defect && attempts->len <= G_N_ELEMENTS(backoffs)) {
        g_assert_true(world.may_hold[copy->fact->aggregate]);
        return;
    }
    g_assert_true(copy->event->content.defect || copy->rejections == 6);
    g_assert_cmpuint(attempts->len, ==, 6);
    for (guint i = 1; i < attempts->len; i++) {
        Micros gap = g_array_index(attempts, Attempt, i).at - g_array_index(attempts, Attempt, i - 1).at;
        g_assert_cmpint(gap, >=, backoffs[i - 1]);
    }
}

void check_letters(void)
{
    for (const GList *link = ledger_writes(world.ledger)->head; link; link = link->next) {
        Copy *copy = copy_of(link->data);
        if (copy->stage >= STAGE_LETTER)
            continue;
        Fate fate = copy->event->fate;
        g_assert_cmpint(copy->stage, ==, fate == FATE_DELIVERED ? STAGE_ACKNOWLEDGED : STAGE_WAITING);
        copy->stage = STAGE_LETTER;
        if (fate == FATE_FAILED) {
            check_failed_letter(copy);
            copy->fact->may_be_passed = !world.hold_on_poison;
            world.may_hold[copy->fact->aggregate] |= world.hold_on_poison;
            world.has_skipped[copy->fact->aggregate] |= !world.hold_on_poison;
        } else if (fate == FATE_AWAITS_TOPIC) {
            g_assert_true(world.was_blocked[copy->fact->topic]);
            note_delay(copy->fact);
        } else if (fate == FATE_HELD) {
            bool waits_in_table = world.hold_on_poison && copy->rejections == 1; // for its retries
            world.may_hold[copy->fact->aggregate] |= world.was_blocked[copy->fact->topic] || waits_in_table;
            g_assert_true(world.may_hold[copy->fact->aggregate]);
        }
    }
}

// The position covers only settled events, and covers every marked transaction before the first unsettled one.
static void check_position(LedgerTotals totals)
{
    g_assert_cmpuint(totals.settled, <=, world.marked);
    for (int i = 0; i < world.fact_count && world.facts[i].commit <= totals.settled; i++)
        g_assert_true(world.facts[i].acknowledged || world.facts[i].row != ROW_ABSENT);
    for (guint i = 0; i < world.copies->len; i++) {
        const Copy *oldest = world.copies->pdata[i];
        if (oldest->is_row)
            continue;
        g_assert_cmpuint(totals.settled, <, oldest->fact->commit);
        g_assert_cmpuint(totals.settled, ==, oldest->marked_before);
        g_assert_cmpint(totals.oldest_commit, ==, (Micros)oldest->fact->commit);
        return;
    }
    g_assert_cmpuint(totals.settled, ==, world.marked);
    g_assert_cmpint(totals.oldest_commit, ==, 0);
}

// Dead letters that the worker has fetched are not the ledger's yet, so the books are compared while it is idle.
static void check_memory(LedgerTotals totals)
{
    LedgerTotals counted = {0};
    size_t all = 0;
    for (guint i = 0; i < world.copies->len && !world.worker_is_busy; i++) {
        const Copy *copy = world.copies->pdata[i];
        Standing standing = copy->event->standing;
        counted.bytes[standing] += copy->fact->size + (standing >= STANDING_PARKED ? LEDGER_OVERHEAD : 0);
        *(copy->is_row ? &counted.dead_letters : &counted.source_events) += 1;
        all += copy->fact->size;
        // Trouble leaves the read-ahead to the healthy.
        if (copy->event->back_off || (copy->stuck && copy->stage < STAGE_ACKNOWLEDGED))
            g_assert_cmpint(standing, >=, STANDING_PARKED);
    }
    if (world.worker_is_busy)
        return;
    g_assert_cmpuint(totals.source_events, ==, counted.source_events);
    g_assert_cmpuint(totals.dead_letters, ==, counted.dead_letters);
    g_assert_cmpmem(totals.bytes, sizeof totals.bytes, counted.bytes, sizeof counted.bytes);
    g_assert_cmpuint(counted.bytes[STANDING_MOVING], <, READ_AHEAD + LARGE_EVENT);
    g_assert_cmpuint(counted.bytes[STANDING_RESENT], <, RESEND_WINDOW + (1 + TOPICS) * LARGE_EVENT);
    g_assert_cmpuint(all, <, STUCK_BUFFER + BASE_BYTES + RESEND_WINDOW + (2 + TOPICS) * LARGE_EVENT);
    g_assert_cmpuint(totals.held_aggregates, <=, world.aggregate_count);
}

// An event waits only for its own aggregate, whatever befalls the others: for an event with Kafka, for a retry, or for
// the review that the worker has in hand.
static void check_flow(void)
{
    bool waits[MOST_AGGREGATES] = {0};
    bool has_reason[MOST_AGGREGATES] = {0};
    for (guint i = 0; i < world.copies->len; i++) {
        const Copy *copy = world.copies->pdata[i];
        int aggregate = copy->fact->aggregate;
        waits[aggregate] |= copy->stage == STAGE_WAITING;
        has_reason[aggregate] |= copy->stage == STAGE_SENT || copy->stage == STAGE_WRITTEN || copy->event->back_off;
        has_reason[aggregate] |= world.worker_is_busy && (world.may_hold[aggregate] || any_blocked() || copy->is_row);
        has_reason[aggregate] |= world.next_fact < world.replay_end;
        if (copy->event->back_off)
            g_assert_cmpint(ledger_next_tick(world.ledger), <=, world.now + 800 * MILLISECOND);
    }
    for (int aggregate = 0; aggregate < MOST_AGGREGATES; aggregate++)
        g_assert_true(!waits[aggregate] || has_reason[aggregate]);
}

void check_world(void)
{
    check_letters();
    check_position(ledger_totals(world.ledger));
    check_memory(ledger_totals(world.ledger));
    check_flow();
}

// With every topic usable, the only rows left are failed ones and those behind them.
void check_only_failures_remain(void)
{
    bool failed[MOST_AGGREGATES] = {0};
    for (int i = 0; i < world.row_count; i++) {
        const Fact *fact = world.rows[i];
        failed[fact->aggregate] |= fact->row == ROW_FAILED;
        g_assert_true(!is_unresolved(fact) || fact->row == ROW_FAILED ||
                      (failed[fact->aggregate] && world.hold_on_poison));
    }
    g_assert_cmpuint(world.copies->len, ==, 0);
    g_assert_cmpint(world.next_fact, ==, world.fact_count);
    g_assert_cmpuint(MAX(world.stored, ledger_totals(world.ledger).settled), ==,
                     world.facts[world.fact_count - 1].commit);
}

void check_everything_settled(void)
{
    check_only_failures_remain();
    for (const Fact *fact = world.facts; fact < world.facts + world.fact_count; fact++) {
        g_assert_false(is_unresolved(fact));
        g_assert_true(fact->in_kafka || fact->row == ROW_DISCARDED);
    }
    g_assert_cmpuint(ledger_totals(world.ledger).held_aggregates, ==, 0);
    g_assert_cmpuint(g_hash_table_size(ledger_held_topics(world.ledger)), ==, 0);
}
