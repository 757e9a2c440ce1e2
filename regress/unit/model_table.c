// Stands in for dlq/store.c and the SQL of outbox_dlq, with an operator who may act between any two statements.
#include "dlq/store.h"
#include "model.h"
#include "observe/log.h"

const char dlq_session_settings[] = "";

// The linker sends calls here. A probe that the ledger refuses is freed without ever being admitted.
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
void __real_event_destroy(Event *event);
void __wrap_event_destroy(Event *event);
void __wrap_log_line(LogLevel level, const char *format, ...);

void __wrap_log_line(G_GNUC_UNUSED LogLevel level, G_GNUC_UNUSED const char *format, ...)
{
}

void __wrap_event_destroy(Event *event)
{
    if (!event->aggregate)
        g_ptr_array_remove(world.copies, copy_of(event));
    __real_event_destroy(event);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

PGnotify *PQnotifies(G_GNUC_UNUSED PGconn *conn)
{
    return g_queue_pop_head(&world.notifications);
}

// One allocation, as libpq makes it.
static void notify(const char *payload)
{
    size_t size = strlen(payload) + 1;
    PGnotify *notification = g_malloc0(sizeof(PGnotify) + size);
    notification->extra = memcpy(notification + 1, payload, size);
    g_queue_push_tail(&world.notifications, notification);
}

static void notify_about(const Fact *fact)
{
    char payload[] = "outbox 3x";
    payload[8] = (char)('0' + fact->aggregate);
    notify(one_in(10) ? "" : payload);
}

static bool follows_failed_row(const Fact *fact)
{
    for (int i = 0; i < fact->dlq_id - 1; i++) {
        if (world.rows[i]->aggregate == fact->aggregate && world.rows[i]->row == ROW_FAILED)
            return true;
    }
    return false;
}

static bool operate_on(Fact *fact)
{
    if (fact->row == ROW_FAILED && !follows_failed_row(fact) && !one_in(3)) {
        if (world.calm || one_in(2)) {
            fact->defective = false;
            fact->rejections_left = 0;
            int topic = roll(TOPICS);
            fact->was_moved |= topic != fact->topic;
            fact->topic = topic;
        }
        fact->row = ROW_RETRYING;
        world.may_hold[fact->aggregate] = true;
    } else if (fact->row == ROW_FAILED || (fact->row == ROW_HELD && !world.calm && one_in(8))) {
        fact->row = ROW_DISCARDED;
    } else {
        return false;
    }
    notify_about(fact);
    return true;
}

bool operator_step(void)
{
    int start = world.row_count ? roll(world.row_count) : 0;
    for (int i = 0; i < world.row_count; i++) {
        if (operate_on(world.rows[(start + i) % world.row_count]))
            return true;
    }
    return false;
}

static bool begin_statement(GError **error)
{
    if (world.calm)
        return true;
    if (one_in(30))
        operator_step();
    return !one_in(20) || FAIL(error, ERROR_FAILED, "the statement timed out");
}

static void store(const Event *event)
{
    static const RowState states[] = {[FATE_DELIVERED] = ROW_DELIVERED,
                                      [FATE_FAILED] = ROW_FAILED,
                                      [FATE_HELD] = ROW_HELD,
                                      [FATE_AWAITS_TOPIC] = ROW_HELD};
    Copy *copy = copy_of(event);
    Fact *fact = copy->fact;
    g_assert_cmpint(fact->row, ==, copy->is_row ? ROW_RETRYING : ROW_ABSENT);
    if (!copy->is_row) {
        world.rows[world.row_count++] = fact;
        fact->dlq_id = world.row_count;
    }
    fact->row = states[event->fate];
    fact->awaits_topic = event->fate == FATE_AWAITS_TOPIC;
    copy->stage = STAGE_STORED;
}

bool dlq_write(G_GNUC_UNUSED Dlq dlq, const GPtrArray *events, GError **error)
{
    if (!begin_statement(error))
        return false;
    for (guint i = 0; i < events->len; i++)
        store(events->pdata[i]);
    return true;
}

static GArray *begin_query(GError **error)
{
    return begin_statement(error) ? g_array_new(FALSE, FALSE, sizeof(DlqRow)) : NULL;
}

static void add_row(GArray *rows, guint index, const Fact *fact)
{
    static char keys[MOST_AGGREGATES][2] = {"0", "1", "2", "3", "4", "5", "6", "7"};
    DlqRow row = {index,
                  fact->dlq_id,
                  fact->row == ROW_FAILED,
                  fact->size,
                  (char *)topic_name(fact->topic),
                  keys[fact->aggregate]};
    g_array_append_val(rows, row);
}

static bool awaits(const Fact *fact, const char *topic)
{
    return is_unresolved(fact) && fact->awaits_topic && g_str_equal(topic_name(fact->topic), topic);
}

GArray *dlq_held_aggregates(G_GNUC_UNUSED Dlq dlq, G_GNUC_UNUSED const char *after_key, G_GNUC_UNUSED guint limit,
                            GError **error)
{
    GArray *rows = begin_query(error);
    for (int aggregate = 0; rows && aggregate < world.aggregate_count; aggregate++) {
        const Fact *sample = NULL; // a failed one only if all are
        for (int i = 0; i < world.row_count; i++) {
            const Fact *fact = world.rows[i];
            if (fact->aggregate == aggregate && is_unresolved(fact) && !fact->awaits_topic &&
                (!sample || sample->row == ROW_FAILED))
                sample = fact;
        }
        if (sample)
            add_row(rows, 0, sample);
    }
    return rows;
}

GArray *dlq_awaited_topics(G_GNUC_UNUSED Dlq dlq, GError **error)
{
    GArray *rows = begin_query(error);
    for (int i = 0; rows && i < world.row_count; i++) {
        if (is_unresolved(world.rows[i]) && world.rows[i]->awaits_topic)
            add_row(rows, 0, world.rows[i]);
    }
    return rows;
}

GArray *dlq_peek(G_GNUC_UNUSED Dlq dlq, const GArray *aggregates, guint per_aggregate, const GPtrArray *blocked_topics,
                 GError **error)
{
    GArray *rows = begin_query(error);
    for (guint index = 0; rows && index < aggregates->len; index++) {
        const DlqRange *range = &g_array_index(aggregates, DlqRange, index);
        guint end = rows->len + per_aggregate;
        for (int64_t i = range->after_id; i < world.row_count && rows->len < end; i++) {
            const Fact *fact = world.rows[i];
            bool blocked =
                fact->awaits_topic && g_ptr_array_find_with_equal_func((GPtrArray *)blocked_topics,
                                                                       topic_name(fact->topic), g_str_equal, NULL);
            if (fact->aggregate == g_ascii_digit_value(*range->name) && is_unresolved(fact) && !blocked)
                add_row(rows, index, fact);
        }
    }
    return rows;
}

GArray *dlq_release(G_GNUC_UNUSED Dlq dlq, const GArray *topics, guint per_topic, GError **error)
{
    GArray *rows = begin_query(error);
    for (guint index = 0; rows && index < topics->len; index++) {
        const DlqRange *range = &g_array_index(topics, DlqRange, index);
        guint count = 0;
        // Sometimes one row fills the page, as thousands would.
        bool fills_page = one_in(2);
        for (int64_t i = range->after_id; i < world.row_count && count < per_topic; i++) {
            Fact *fact = world.rows[i];
            if (!awaits(fact, range->name))
                continue;
            fact->awaits_topic = false;
            world.may_hold[fact->aggregate] = true;
            do
                add_row(rows, index, fact);
            while (++count < per_topic && fills_page);
        }
    }
    return rows;
}

static Fact *row_at(const GArray *ids, guint index)
{
    return world.rows[g_array_index(ids, int64_t, index) - 1];
}

static bool may_claim(const Fact *fact)
{
    return fact->row == ROW_HELD || fact->row == ROW_RETRYING;
}

static void hold_behind(const Fact *obstacle)
{
    for (int64_t i = obstacle->dlq_id; obstacle->row == ROW_FAILED && i < world.row_count; i++) {
        if (world.rows[i]->aggregate == obstacle->aggregate && world.rows[i]->row == ROW_RETRYING)
            world.rows[i]->row = ROW_HELD;
    }
}

GPtrArray *dlq_claim(G_GNUC_UNUSED Dlq dlq, DlqClaim claim, GError **error)
{
    if (!begin_statement(error))
        return NULL;
    for (guint i = 0; i < claim.failed->len; i++)
        hold_behind(row_at(claim.failed, i));
    for (guint i = 0; i < claim.postpone->len; i++) {
        Fact *fact = row_at(claim.postpone, i);
        if (may_claim(fact)) {
            fact->row = ROW_HELD;
            fact->awaits_topic = true;
            note_delay(fact);
        }
    }
    GPtrArray *events = g_ptr_array_new();
    for (guint i = 0; i < claim.send->len; i++) {
        Fact *fact = row_at(claim.send, i);
        if (may_claim(fact)) {
            fact->row = ROW_RETRYING;
            fact->awaits_topic = false;
            world.may_hold[fact->aggregate] = true; // by the next leader
            g_ptr_array_add(events, copy_new(fact, fact->dlq_id));
        }
    }
    return events;
}

static bool may_probe(const Fact *fact)
{
    for (int i = 0; i < fact->dlq_id - 1; i++) {
        const Fact *earlier = world.rows[i];
        if (earlier->aggregate == fact->aggregate && is_unresolved(earlier) &&
            (!earlier->awaits_topic || earlier->topic == fact->topic))
            return false;
    }
    return true;
}

GPtrArray *dlq_claim_probes(G_GNUC_UNUSED Dlq dlq, const GPtrArray *topics, GError **error)
{
    if (!begin_statement(error))
        return NULL;
    GPtrArray *events = g_ptr_array_new();
    for (guint index = 0; index < topics->len; index++) {
        for (int i = 0; i < world.row_count; i++) {
            Fact *fact = world.rows[i];
            if (awaits(fact, topics->pdata[index]) && may_probe(fact)) {
                fact->row = ROW_RETRYING;
                g_ptr_array_add(events, copy_new(fact, fact->dlq_id));
                break;
            }
        }
    }
    return events;
}
