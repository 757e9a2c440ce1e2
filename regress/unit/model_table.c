// Stands in for store/letters.c and the SQL of outbox_dlq, with an operator who may act between any two statements.
#include "dlq/store.h"
#include "model.h"
#include "observe/log.h"

ConnStatusType PQstatus(G_GNUC_UNUSED const PGconn *conn)
{
    return CONNECTION_OK;
}

PGnotify *PQnotifies(G_GNUC_UNUSED PGconn *conn)
{
    return g_queue_pop_head(&world.notifications);
}

void log_line(G_GNUC_UNUSED LogLevel level, G_GNUC_UNUSED const char *format, ...)
{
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

// The nth unresolved row of an aggregate; NULL if it has fewer.
static Fact *unresolved_row(int aggregate, guint nth)
{
    for (int i = 0; i < world.row_count; i++) {
        if (world.rows[i]->aggregate == aggregate && is_unresolved(world.rows[i]) && nth-- == 0)
            return world.rows[i];
    }
    return NULL;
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
            fact->topic = roll(TOPICS);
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
    static const RowState states[] = {
        [FATE_DELIVERED] = ROW_DELIVERED, [FATE_FAILED] = ROW_FAILED, [FATE_HELD] = ROW_HELD};
    Copy *copy = copy_of(event);
    Fact *fact = copy->fact;
    g_assert_cmpint(fact->row, ==, copy->is_row ? ROW_RETRYING : ROW_ABSENT);
    if (!copy->is_row) {
        world.rows[world.row_count++] = fact;
        fact->dlq_id = world.row_count;
    }
    fact->row = states[event->fate];
    copy->stage = STAGE_STORED;
}

bool letters_write(G_GNUC_UNUSED Lease *lease, const GQueue *events, size_t *written, GError **error)
{
    check_letters();
    if (!begin_statement(error))
        return false;
    *written = 0;
    for (GList *link = events->head; link && (*written == 0 || !one_in(4)); link = link->next, ++*written)
        store(link->data);
    return true;
}

PGresult *letters_list_aggregates(G_GNUC_UNUSED Lease *lease, G_GNUC_UNUSED const char *after_hex_key,
                                  G_GNUC_UNUSED int limit, GError **error)
{
    static char *const names[] = {[ROW_FAILED] = "failed", [ROW_HELD] = "held", [ROW_RETRYING] = "retrying"};
    if (!begin_statement(error))
        return NULL;
    PGresult *page = PQmakeEmptyPGresult(NULL, PGRES_TUPLES_OK);
    PQsetResultAttrs(page, 2, (PGresAttDesc[]){{"key"}, {"state"}});
    for (int aggregate = 0; aggregate < world.aggregate_count; aggregate++) {
        const Fact *first = unresolved_row(aggregate, 0);
        if (!first)
            continue;
        int row = PQntuples(page);
        PQsetvalue(page, row, 0, (char[]){'3', (char)('0' + aggregate)}, 2);
        PQsetvalue(page, row, 1, names[first->row], (int)strlen(names[first->row]));
    }
    return page;
}

GArray *letters_peek(G_GNUC_UNUSED Lease *lease, const GPtrArray *aggregate_keys, guint per_aggregate, GError **error)
{
    if (!begin_statement(error))
        return NULL;
    GArray *stubs = g_array_new(FALSE, FALSE, sizeof(LetterStub));
    for (guint i = 0; i < aggregate_keys->len; i++) {
        int aggregate = g_ascii_digit_value(*(const char *)aggregate_keys->pdata[i]);
        const Fact *fact = NULL;
        for (guint nth = 0; nth < per_aggregate && (fact = unresolved_row(aggregate, nth)); nth++) {
            LetterStub stub = {i, fact->dlq_id, fact->row == ROW_FAILED, fact->size, (char *)topic_name(fact->topic)};
            g_array_append_val(stubs, stub);
        }
    }
    return stubs;
}

static Fact *row_named(const char *id)
{
    return world.rows[g_ascii_strtoll(id, NULL, 10) - 1];
}

static void hold_from(const Fact *obstacle)
{
    for (int64_t i = obstacle->dlq_id - 1; i < world.row_count; i++) {
        if (world.rows[i]->aggregate == obstacle->aggregate && world.rows[i]->row == ROW_RETRYING)
            world.rows[i]->row = ROW_HELD;
    }
}

GPtrArray *letters_claim(G_GNUC_UNUSED Lease *lease, const GPtrArray *ids, const GPtrArray *obstacles, GError **error)
{
    if (!begin_statement(error))
        return NULL;
    bool wanted[MOST_FACTS] = {0};
    for (guint i = 0; i < ids->len; i++)
        wanted[row_named(ids->pdata[i])->dlq_id - 1] = true;
    for (guint i = 0; i < obstacles->len; i++)
        hold_from(row_named(obstacles->pdata[i]));
    GPtrArray *events = g_ptr_array_new();
    for (int i = 0; i < world.row_count; i++) {
        Fact *fact = world.rows[i];
        if (wanted[i] && (fact->row == ROW_HELD || fact->row == ROW_RETRYING)) {
            fact->row = ROW_RETRYING;
            g_ptr_array_add(events, copy_new(fact, fact->dlq_id));
        }
    }
    return events;
}
