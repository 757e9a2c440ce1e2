// The guarantees, stated in terms of the world's own books.
#include "model.h"

#define SOURCE_WINDOW ((size_t)12 << 20)
#define RESEND_WINDOW ((size_t)4 << 20)

static const Micros backoffs[] = {50 * MILLISECOND, 100 * MILLISECOND, 200 * MILLISECOND, 400 * MILLISECOND,
                                  800 * MILLISECOND};

void check_send(const Copy *copy)
{
    g_assert_cmpint(copy->stage, ==, STAGE_WAITING);
    g_assert_null(copy->event->content.defect);
    g_assert_cmpint(copy->fact->row, ==, copy->is_row ? ROW_RETRYING : ROW_ABSENT);
    g_assert_cmpint(copy->rejections, <=, G_N_ELEMENTS(backoffs));
    if (copy->rejections > 0)
        g_assert_cmpint(world.now - copy->rejected_at, ==, backoffs[copy->rejections - 1]);
}

// A first copy overtakes no earlier event of its aggregate, and no row overtakes an earlier row.
void check_arrival(const Copy *copy)
{
    const Fact *fact = copy->fact;
    for (const Fact *earlier = world.facts; earlier < fact && !fact->in_kafka; earlier++) {
        if (earlier->aggregate == fact->aggregate)
            g_assert_true(earlier->in_kafka || earlier->row == ROW_DISCARDED || earlier->may_be_passed);
    }
    for (int i = 0; copy->is_row && i < fact->dlq_id - 1; i++) {
        const Fact *earlier = world.rows[i];
        if (earlier->aggregate == fact->aggregate && is_unresolved(earlier))
            g_assert_true(earlier->row == ROW_RETRYING && earlier->in_kafka);
    }
}

void check_settlement(G_GNUC_UNUSED void *context, Event *event)
{
    Copy *copy = copy_of(event);
    g_assert_true(copy->stage == STAGE_STORED || (copy->stage == STAGE_ACKNOWLEDGED && !copy->is_row));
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

// Under skip, later events pass a failed one, and with it the dead letters that have to wait for it.
static void allow_passing(void)
{
    bool behind_failure[MOST_AGGREGATES] = {0};
    for (int i = 0; i < world.row_count; i++) {
        Fact *fact = world.rows[i];
        if (is_unresolved(fact))
            fact->may_be_passed = behind_failure[fact->aggregate] |= fact->may_be_passed;
    }
    for (const GList *link = ledger_letters(world.ledger)->head; link; link = link->next) {
        const Copy *copy = copy_of(link->data);
        if (!copy->is_row)
            copy->fact->may_be_passed = behind_failure[copy->fact->aggregate] |= copy->fact->may_be_passed;
    }
}

void check_letters(void)
{
    for (const GList *link = ledger_letters(world.ledger)->head; link; link = link->next) {
        Copy *copy = copy_of(link->data);
        if (copy->stage == STAGE_LETTER)
            continue;
        Fate fate = copy->event->fate;
        g_assert_cmpint(copy->stage, ==, fate == FATE_DELIVERED ? STAGE_ACKNOWLEDGED : STAGE_WAITING);
        copy->stage = STAGE_LETTER;
        if (fate == FATE_FAILED) {
            check_failed_letter(copy);
            copy->fact->may_be_passed = !world.hold_on_poison;
            world.may_hold[copy->fact->aggregate] |= world.hold_on_poison;
        } else if (fate == FATE_HELD) {
            g_assert_true(world.may_hold[copy->fact->aggregate]);
        }
    }
    if (!world.hold_on_poison)
        allow_passing();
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

static void check_memory(LedgerTotals totals)
{
    LedgerTotals counted = {0};
    for (guint i = 0; i < world.copies->len; i++) {
        const Copy *copy = world.copies->pdata[i];
        *(copy->is_row ? &counted.row_bytes : &counted.source_bytes) += copy->fact->size;
        counted.source_events += !copy->is_row;
    }
    g_assert_cmpuint(totals.source_events, ==, counted.source_events);
    g_assert_cmpuint(totals.source_bytes, ==, counted.source_bytes);
    g_assert_cmpuint(totals.row_bytes, ==, counted.row_bytes);
    g_assert_cmpuint(counted.source_bytes, <, SOURCE_WINDOW + LARGE_EVENT);
    g_assert_cmpuint(counted.row_bytes, <, RESEND_WINDOW + LARGE_EVENT);
    g_assert_cmpuint(totals.held_aggregates, <=, world.aggregate_count);
}

// An aggregate's first event waits for nothing but its own retry, whatever befalls the others.
static void check_flow(void)
{
    bool seen[MOST_AGGREGATES] = {0};
    for (guint i = 0; i < world.copies->len; i++) {
        const Copy *copy = world.copies->pdata[i];
        if (copy->stage >= STAGE_ACKNOWLEDGED || seen[copy->fact->aggregate])
            continue;
        seen[copy->fact->aggregate] = true;
        if (copy->stage != STAGE_WAITING)
            continue;
        g_assert_true(copy->rejections > 0 || copy->event->content.defect);
        g_assert_cmpint(ledger_next_retry(world.ledger), <=, world.now + 800 * MILLISECOND);
    }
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
        g_assert_true(!is_unresolved(fact) || failed[fact->aggregate]);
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
}
