#include "pipeline/dead_letters.h"

#include "dlq/store.h"
#include "observe/log.h"
#include "record/escape.h"

// A trickle of work is gathered for this long, because each statement holds up every other event.
#define GATHERING (50 * MILLISECOND)
#define RESEND_BYTES ((size_t)4 << 20)

enum {
    AGGREGATES_PER_PAGE = 5000,
    AGGREGATES_PER_REVIEW = 1000,
    ROWS_PER_REVIEW = 3000,
    ROW_OVERHEAD = 600,
    FULL_BATCH = 1000,
};

struct Quarantine {
    Lease *lease;
    Ledger *ledger;
    Producer *producer;
    Metrics *metrics;
    bool knows_holds;
    char *listed_through;       // the hex key to go on from; NULL unless the table's aggregates are being listed
    GHashTable *awaited_topics; // each with the key of an aggregate whose row can probe it, or NULL while one does
    Micros next_topic_check;
    Micros not_before;
    char *trouble;
};

Quarantine *quarantine_new(Lease *lease, Ledger *ledger, Producer *producer, Metrics *metrics)
{
    Quarantine quarantine = {lease,
                             ledger,
                             producer,
                             metrics,
                             .listed_through = g_strdup(""),
                             .awaited_topics = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free)};
    return g_memdup2(&quarantine, sizeof quarantine);
}

void quarantine_free(Quarantine *quarantine)
{
    g_hash_table_unref(quarantine->awaited_topics);
    g_free(quarantine->listed_through);
    g_free(quarantine->trouble);
    g_free(quarantine);
}

bool quarantine_knows_holds(const Quarantine *quarantine)
{
    return quarantine->knows_holds;
}

const char *quarantine_trouble(const Quarantine *quarantine)
{
    return quarantine->trouble;
}

static void announce(Quarantine *quarantine, size_t count)
{
    int64_t totals[] = {[FATE_DELIVERED] = 0, [FATE_FAILED] = 0, [FATE_HELD] = 0};
    const Event *example = NULL;
    const GList *link = ledger_letters(quarantine->ledger)->head;
    for (size_t i = 0; i < count; i++, link = link->next) {
        const Event *event = link->data;
        if (event->content.dlq_id && event->fate != FATE_FAILED)
            continue;
        totals[event->fate]++;
        example = example && example->attempts ? example : event;
    }
    if (!example)
        return;
    metric_add(quarantine->metrics, METRIC_FAILED, totals[FATE_FAILED]);
    metric_add(quarantine->metrics, METRIC_HELD, totals[FATE_HELD]);
    const GArray *attempts = example->attempts;
    const char *id = example->content.event_id.data;
    log_line(LOG_ERROR,
             "dead letters in outbox_dlq: %" G_GINT64_FORMAT " failed, %" G_GINT64_FORMAT
             " held; event %.64s for topic %.249s: %s; see outbox-shipper dlq list",
             totals[FATE_FAILED], totals[FATE_HELD], id ? id : "NULL", example->record.topic.data,
             attempts ? g_array_index(attempts, Attempt, attempts->len - 1).failure->text
                      : "an earlier one of its aggregate is unresolved");
}

static bool store_letters(Quarantine *quarantine, GError **error)
{
    const GQueue *letters = ledger_letters(quarantine->ledger);
    while (letters->head) {
        size_t written = 0;
        if (!letters_write(quarantine->lease, letters, &written, error))
            return false;
        announce(quarantine, written);
        ledger_letters_stored(quarantine->ledger, written);
    }
    return true;
}

static void request_review(Quarantine *quarantine, const char *hex_key, bool hold)
{
    g_autoptr(GString) key = g_string_new(NULL);
    append_unhexed(key, text_of(hex_key));
    ledger_request_review(quarantine->ledger, key->str, hold);
}

static bool list_aggregates(Quarantine *quarantine, GError **error)
{
    g_autoptr(PGresult) page =
        letters_list_aggregates(quarantine->lease, quarantine->listed_through, AGGREGATES_PER_PAGE, error);
    if (!page)
        return false;
    bool hold_on_poison = quarantine->lease->settings->hold_on_poison;
    int count = PQntuples(page);
    for (int row = 0; row < count; row++) {
        // A retrying row may be a held one that a former leader had claimed, so under skip it holds too.
        if (hold_on_poison || !g_str_equal(db_text(page, row, 1), "failed"))
            request_review(quarantine, db_text(page, row, 0), true);
    }
    g_free(quarantine->listed_through);
    quarantine->listed_through = count < AGGREGATES_PER_PAGE ? NULL : g_strdup(db_text(page, count - 1, 0));
    quarantine->knows_holds |= !quarantine->listed_through;
    return true;
}

// What operators have changed. A notification cannot be missed, as the lease ends with the connection.
static void take_notifications(Quarantine *quarantine)
{
    PGnotify *notification = NULL;
    while ((notification = PQnotifies(quarantine->lease->db->conn))) {
        g_auto(GStrv) words = g_strsplit(notification->extra, " ", 2);
        if (!words[0]) {
            ledger_request_all_reviews(quarantine->ledger);
            g_free(quarantine->listed_through);
            quarantine->listed_through = g_strdup("");
        } else if (words[1] && g_str_equal(words[0], quarantine->lease->settings->slot)) {
            request_review(quarantine, words[1], false);
        }
        PQfreemem(notification);
    }
}

static void check_awaited_topics(Quarantine *quarantine, Micros now)
{
    GHashTableIter iterator;
    char *topic = NULL;
    char *prober = NULL;
    bool any_open = false;
    g_hash_table_iter_init(&iterator, quarantine->awaited_topics);
    while (g_hash_table_iter_next(&iterator, (void **)&topic, (void **)&prober)) {
        TopicAccess access = producer_topic_access(quarantine->producer, topic, now);
        if (access == TOPIC_PROBING && prober) {
            ledger_request_review(quarantine->ledger, prober, false);
            g_hash_table_iter_replace(&iterator, NULL);
        } else if (access != TOPIC_BLOCKED) {
            g_hash_table_iter_remove(&iterator);
            any_open = true;
        }
    }
    if (any_open)
        ledger_request_all_reviews(quarantine->ledger);
    quarantine->next_topic_check = now + SECOND / 2;
}

typedef struct {
    GPtrArray *keys;
    Obstacle *obstacles; // per key
    GPtrArray *ids;      // of the rows to send
    GPtrArray *blockers; // of the rows that stop the rest
} Review;

// Takes each aggregate's rows up to the first that cannot go. One is enough to probe a held topic.
static void choose_rows(Quarantine *quarantine, const GArray *stubs, guint per_aggregate, Review *review, Micros now)
{
    size_t bytes = ledger_totals(quarantine->ledger).row_bytes;
    guint taken = 0;
    for (guint i = 0; i < stubs->len; i++) {
        const LetterStub *stub = &g_array_index(stubs, LetterStub, i);
        Obstacle *obstacle = &review->obstacles[stub->aggregate];
        taken = i > 0 && stub[-1].aggregate == stub->aggregate ? taken : 0;
        if (*obstacle != OBSTACLE_NONE)
            continue;
        TopicAccess access = producer_topic_access(quarantine->producer, stub->topic, now);
        if (stub->failed || access == TOPIC_BLOCKED) {
            *obstacle = stub->failed ? OBSTACLE_FAILED : OBSTACLE_TOPIC;
            g_ptr_array_add(review->blockers, g_strdup(integer_digits(stub->id).text));
            if (!stub->failed)
                g_hash_table_replace(quarantine->awaited_topics, g_strdup(stub->topic),
                                     g_strdup(review->keys->pdata[stub->aggregate]));
        } else if (bytes >= RESEND_BYTES || ++taken == per_aggregate || (access == TOPIC_PROBING && taken > 1)) {
            *obstacle = OBSTACLE_BUDGET;
        } else {
            bytes += stub->size + ROW_OVERHEAD;
            g_ptr_array_add(review->ids, g_strdup(integer_digits(stub->id).text));
        }
    }
}

static bool review_aggregates(Quarantine *quarantine, Micros now, GError **error)
{
    g_autoptr(GPtrArray) keys = g_ptr_array_new();
    ledger_due_reviews(quarantine->ledger, keys, AGGREGATES_PER_REVIEW);
    guint per_aggregate = ROWS_PER_REVIEW / keys->len + 1; // the last only shows that there are more
    g_autoptr(GArray) stubs = letters_peek(quarantine->lease, keys, per_aggregate, error);
    if (!stubs)
        return false;

    g_autofree Obstacle *obstacles = g_new0(Obstacle, keys->len);
    g_autoptr(GPtrArray) ids = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GPtrArray) blockers = g_ptr_array_new_with_free_func(g_free);
    choose_rows(quarantine, stubs, per_aggregate, &(Review){keys, obstacles, ids, blockers}, now);
    g_autoptr(GPtrArray) events = letters_claim(quarantine->lease, ids, blockers, error);
    if (!events)
        return false;
    for (guint i = 0; i < events->len; i++)
        ledger_admit(quarantine->ledger, events->pdata[i], now);
    for (guint i = 0; i < keys->len; i++)
        ledger_reviewed(quarantine->ledger, keys->pdata[i], obstacles[i]);
    return true;
}

static bool may_review(const Quarantine *quarantine)
{
    return ledger_has_due_reviews(quarantine->ledger) && ledger_totals(quarantine->ledger).row_bytes < RESEND_BYTES / 2;
}

Micros quarantine_due(Quarantine *quarantine, bool resend)
{
    take_notifications(quarantine);
    guint letters = ledger_letters(quarantine->ledger)->length;
    if (!quarantine->trouble && letters > 0 && (letters >= FULL_BATCH || !ledger_has_room(quarantine->ledger)))
        return 0;
    if (letters > 0 || quarantine->listed_through || (resend && may_review(quarantine)))
        return quarantine->not_before;
    return resend && g_hash_table_size(quarantine->awaited_topics) > 0
               ? MAX(quarantine->next_topic_check, quarantine->not_before)
               : NEVER;
}

static bool take_turn(Quarantine *quarantine, bool resend, Micros now, GError **error)
{
    if (now >= quarantine->next_topic_check)
        check_awaited_topics(quarantine, now);
    return store_letters(quarantine, error) && (!quarantine->listed_through || list_aggregates(quarantine, error)) &&
           (!resend || !may_review(quarantine) || review_aggregates(quarantine, now, error));
}

bool quarantine_work(Quarantine *quarantine, bool resend, Micros now, GError **error)
{
    g_autoptr(GError) cause = NULL;
    g_clear_pointer(&quarantine->trouble, g_free);
    if (take_turn(quarantine, resend, now, &cause)) {
        // Even a long queue of reviews leaves the stream a share of the time.
        bool backlog = quarantine->listed_through || (resend && may_review(quarantine));
        quarantine->not_before = g_get_monotonic_time() + (backlog ? MILLISECOND : GATHERING);
        return true;
    }
    if (db_is_broken(quarantine->lease->db) || db_error_is(cause, SQLSTATE_DEPOSED)) {
        g_propagate_error(error, g_steal_pointer(&cause));
        return false;
    }
    const char *remedy = db_error_is(cause, SQLSTATE_LOCK_TIMEOUT) ? "end the open transaction that has changed it"
                                                                   : "outbox-shipper check names any missing grant";
    quarantine->trouble =
        g_strdup_printf("cannot read or write outbox_dlq, so dead letters and the slot behind them wait: %s; %s",
                        cause->message, remedy);
    quarantine->not_before = g_get_monotonic_time() + SECOND;
    return true;
}
