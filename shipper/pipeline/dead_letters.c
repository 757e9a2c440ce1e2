// Problem: rows of outbox_dlq are sent again while new events of their aggregates and topics keep arriving, and
// operators change the rows at any time.
//
// Rule: the table alone says what may be resent. A review reads an aggregate's unresolved rows in order, claims those
// before the first failed one, and gives them to the ledger ahead of the aggregate's new events. A review is asked for
// whenever something may have changed: the term starts, an event fails, an operator's trigger notifies us, or a topic
// is usable again. It runs only after every fate that the ledger has decided is written, so it misses no row.
//
// A held topic first waits until the producer finds it usable. It then drains: its rows are released to their
// aggregates a page at a time, and each of those is held and reviewed. When no row awaits the topic, its hold lifts.
//
// Exception: a topic that may be seen but not written looks usable. The producer then asks for one row as a probe.
#include "pipeline/dead_letters.h"

#include "db/worker.h"
#include "observe/log.h"
#include "record/escape.h"

// A trickle of work is gathered for this long, so that it costs the database few commits.
#define GATHERING (20 * MILLISECOND)
#define TOPIC_CHECK_INTERVAL (SECOND / 2)
#define LONGEST_STARVATION (30 * SECOND)
#define BYTES_PER_WRITE ((size_t)1 << 20)

enum {
    TOPICS_PER_JOB = 1000,
    REVIEW_BACKLOG = 3000, // no more rows are released while this many reviews are due
};

struct DeadLetters {
    Lease *lease;
    Ledger *ledger;
    Reviews *reviews;
    Producer *producer;
    Metrics *metrics;
    Worker *worker;
    DlqJob *job; // the one under way, if any

    char *list_after; // the key after which held aggregates are still to be listed; NULL if they are not
    bool list_topics;
    bool knows_aggregates, knows_topics;
    bool some_topic_drains;
    Micros next_topic_check;
    Micros not_before;
    Micros written_at; // when a job last took every write that was due
    Micros reading_paused_until;
    char *trouble;
};

DeadLetters *dead_letters_new(Lease *lease, Ledger *ledger, Reviews *reviews, Producer *producer, Metrics *metrics,
                              int wake_fd)
{
    DeadLetters letters = {
        lease,
        ledger,
        reviews,
        producer,
        metrics,
        worker_new(lease->settings, lease->db, dlq_session_settings, wake_fd),
        .list_after = g_strdup(""),
        .list_topics = true,
        .written_at = g_get_monotonic_time(),
    };
    return g_memdup2(&letters, sizeof letters);
}

void dead_letters_free(DeadLetters *letters)
{
    worker_free(letters->worker);
    g_clear_pointer(&letters->job, dlq_job_free);
    g_free(letters->list_after);
    g_free(letters->trouble);
    g_free(letters);
}

bool dead_letters_know_holds(const DeadLetters *letters)
{
    return letters->knows_aggregates && letters->knows_topics;
}

bool dead_letters_allow_reading(const DeadLetters *letters, Micros now)
{
    return now >= letters->reading_paused_until;
}

const char *dead_letters_trouble(const DeadLetters *letters)
{
    return letters->trouble;
}

// What operators have changed: "SLOT KEY" for one aggregate, or "" for anything. A notification cannot be missed, as it
// comes over the lease's connection, and the term ends with that.
static void take_notifications(DeadLetters *letters)
{
    PGnotify *notification = NULL;
    while ((notification = PQnotifies(letters->lease->db->conn))) {
        g_auto(GStrv) words = g_strsplit(notification->extra, " ", 2);
        if (!words[0]) {
            ledger_review_all_holds(letters->ledger);
            g_free(letters->list_after);
            letters->list_after = g_strdup("");
            letters->list_topics = true;
        } else if (words[1] && g_str_equal(words[0], letters->lease->settings->slot)) {
            g_autoptr(GString) key = g_string_new(NULL);
            append_unhexed(key, text_of(words[1]));
            reviews_request(letters->reviews, key->str);
            letters->list_topics |= g_hash_table_size(ledger_held_topics(letters->ledger)) > 0;
        }
        PQfreemem(notification);
    }
}

// Lets usable topics start to drain, and tells the job about each held topic.
static void plan_topics(DeadLetters *letters, DlqJob *job, Micros now)
{
    bool checking = now >= letters->next_topic_check;
    bool may_release = letters->reviews->due.length < REVIEW_BACKLOG;
    bool any_opened = false;
    letters->some_topic_drains = false;
    GHashTableIter iterator;
    HeldTopic *topic = NULL;
    g_hash_table_iter_init(&iterator, ledger_held_topics(letters->ledger));
    while (g_hash_table_iter_next(&iterator, NULL, (void **)&topic)) {
        if (checking && !topic->draining) {
            // An operator may have given the rows a name that is invalid. They then fail by themselves.
            TopicAccess access = topic_name_is_valid(topic->name)
                                     ? producer_topic_access(letters->producer, topic->name, now)
                                     : TOPIC_OPEN;
            topic->draining = access == TOPIC_OPEN;
            any_opened |= topic->draining;
            if (access == TOPIC_PROBING && job->probe_topics->len < TOPICS_PER_JOB)
                g_ptr_array_add(job->probe_topics, g_strdup(topic->name));
        }
        letters->some_topic_drains |= topic->draining;
        if (!topic->draining && letters->reviews->due.head) {
            g_ptr_array_add(job->blocked_topics, g_strdup(topic->name));
        } else if (topic->draining && may_release && job->releases->len < TOPICS_PER_JOB) {
            DlqRange range = {g_strdup(topic->name), topic->released};
            g_array_append_val(job->releases, range);
        }
    }
    if (any_opened)
        reviews_rewind(letters->reviews);
    if (checking)
        letters->next_topic_check = now + TOPIC_CHECK_INTERVAL;
}

static bool may_resend(const DeadLetters *letters, bool resend)
{
    return resend && dead_letters_know_holds(letters) && ledger_has_room_to_resend(letters->ledger);
}

static void start_job(DeadLetters *letters, bool resend, Micros now)
{
    g_autoptr(DlqJob) job = dlq_job_new(letters->lease);
    const GList *unwritten = ledger_writes(letters->ledger)->head;
    for (size_t bytes = 0; unwritten && bytes < BYTES_PER_WRITE; unwritten = unwritten->next) {
        const Event *event = unwritten->data;
        bytes += event->content.dlq_id ? sizeof(Event) : event->footprint;
        job->writes_taken++;
        if (event->content.dlq_id || (event->fate != FATE_DELIVERED && !event->is_spare))
            g_ptr_array_add(job->writes, unwritten->data);
    }
    bool resending_waits = letters->reviews->due.head || g_hash_table_size(ledger_held_topics(letters->ledger)) > 0;
    if (unwritten && resending_waits && !letters->trouble && now - letters->written_at > LONGEST_STARVATION)
        letters->reading_paused_until = now + SECOND;
    if (!unwritten) {
        letters->written_at = now;
        letters->reading_paused_until = 0;
        job->list_after = g_steal_pointer(&letters->list_after);
        job->list_topics = letters->list_topics;
        letters->list_topics = false;
    }
    if (!unwritten && may_resend(letters, resend)) {
        plan_topics(letters, job, now);
        reviews_begin(letters->reviews, letters->ledger, job);
    }
    if (job->writes_taken || job->list_after || job->list_topics || job->releases->len || job->reviews->len ||
        job->probe_topics->len) {
        letters->job = g_steal_pointer(&job);
        worker_start(letters->worker, dlq_job_run, letters->job);
    }
}

static void announce(DeadLetters *letters, const GPtrArray *written)
{
    int64_t failed = 0;
    int64_t held = 0;
    const Event *example = NULL;
    for (guint i = 0; i < written->len; i++) {
        const Event *event = written->pdata[i];
        if (event->content.dlq_id && event->fate != FATE_FAILED)
            continue;
        *(event->fate == FATE_FAILED ? &failed : &held) += 1;
        if (!example || !example->attempts)
            example = event;
    }
    if (!example)
        return;
    letters->lease->has_dead_letters = true;
    metric_add(letters->metrics, METRIC_FAILED, failed);
    metric_add(letters->metrics, METRIC_HELD, held);
    const GArray *attempts = example->attempts;
    const char *id = example->content.event_id.data;
    log_line(LOG_ERROR,
             "dead letters in outbox_dlq: %" G_GINT64_FORMAT " failed, %" G_GINT64_FORMAT
             " held; event %.64s for topic %.249s: %s; see outbox-shipper dlq list",
             failed, held, id ? id : "NULL", example->record.topic.data,
             attempts ? g_array_index(attempts, Attempt, attempts->len - 1).failure->text
                      : "an earlier one of its aggregate or topic is unresolved");
}

static void learn_aggregates(DeadLetters *letters, DlqJob *job)
{
    const GArray *page = job->listed;
    for (guint i = 0; page && i < page->len; i++) {
        const DlqRow *rows = &g_array_index(page, DlqRow, i);
        if (letters->lease->settings->hold_on_poison || !rows->failed)
            ledger_hold(letters->ledger, rows->aggregate_key);
    }
    if (letters->list_after)
        return; // a notification has started the listing anew
    if (!page)
        letters->list_after = g_steal_pointer(&job->list_after);
    else if (page->len == DLQ_AGGREGATES_PER_PAGE)
        letters->list_after = g_strdup(g_array_index(page, DlqRow, page->len - 1).aggregate_key);
    else
        letters->knows_aggregates = true;
}

static void drain_topics(DeadLetters *letters, const DlqJob *job)
{
    GHashTable *held_topics = ledger_held_topics(letters->ledger);
    g_autofree guint *counts = g_new0(guint, job->releases->len);
    g_autofree int64_t *last_ids = g_new0(int64_t, job->releases->len);
    for (guint i = 0; i < job->released->len; i++) {
        const DlqRow *row = &g_array_index(job->released, DlqRow, i);
        ledger_hold(letters->ledger, row->aggregate_key);
        counts[row->index]++;
        last_ids[row->index] = MAX(last_ids[row->index], row->id);
    }
    for (guint i = 0; i < job->releases->len; i++) {
        HeldTopic *topic = g_hash_table_lookup(held_topics, g_array_index(job->releases, DlqRange, i).name);
        if (!topic->draining)
            continue; // it was blocked again meanwhile
        topic->released = last_ids[i];
        if (counts[i] < job->per_topic)
            g_hash_table_remove(held_topics, topic->name);
    }
}

static void learn_topics(DeadLetters *letters, const GArray *topics)
{
    // A hold whose rows have all been discarded can go, unless a row for it may still be on its way to the table.
    if (!ledger_writes(letters->ledger)->head)
        g_hash_table_remove_all(ledger_held_topics(letters->ledger));
    for (guint i = 0; i < topics->len; i++)
        ledger_hold_topic(letters->ledger, g_array_index(topics, DlqRow, i).topic);
    letters->knows_topics = true;
}

// Holds are taken before reviews end, since the end of a review lets events move.
static void apply_job(DeadLetters *letters, DlqJob *job, Micros now)
{
    if (job->written) {
        announce(letters, job->writes);
        ledger_written(letters->ledger, job->writes_taken);
    }
    if (job->list_after)
        learn_aggregates(letters, job);
    if (job->released)
        drain_topics(letters, job);
    if (job->topics)
        learn_topics(letters, job->topics);
    letters->list_topics |= job->list_topics && !job->topics;
    reviews_end(letters->reviews, letters->ledger, job, now);
}

static bool collect_job(DeadLetters *letters, Micros now, GError **error)
{
    g_autoptr(GError) cause = NULL;
    g_autoptr(DlqJob) job = g_steal_pointer(&letters->job);
    bool succeeded = worker_finish(letters->worker, &cause);
    if (!succeeded && (worker_is_broken(letters->worker) || db_error_is(cause, SQLSTATE_DEPOSED))) {
        g_propagate_error(error, g_steal_pointer(&cause));
        return false;
    }
    bool was_trickle = job->writes->len < 100 && !job->listed && !job->released && !(job->claimed && job->claimed->len);
    apply_job(letters, job, now);
    g_clear_pointer(&letters->trouble, g_free);
    if (succeeded) {
        letters->not_before = was_trickle && !ledger_writes(letters->ledger)->head ? now + GATHERING : now;
        return true;
    }
    const char *remedy = db_error_is(cause, SQLSTATE_LOCK_TIMEOUT) ? "end the open transaction that has changed it"
                                                                   : "outbox-shipper check names any missing grant";
    letters->trouble =
        g_strdup_printf("cannot read or write outbox_dlq, so dead letters and the slot behind them wait: %s; %s",
                        cause->message, remedy);
    letters->not_before = now + SECOND;
    return true;
}

Micros dead_letters_due(const DeadLetters *letters, bool resend)
{
    if (letters->job)
        return NEVER;
    if (ledger_writes(letters->ledger)->head || letters->list_after || letters->list_topics)
        return letters->not_before;
    if (!may_resend(letters, resend))
        return NEVER;
    if (letters->reviews->due.head || letters->some_topic_drains)
        return letters->not_before;
    bool holds_topics = g_hash_table_size(ledger_held_topics(letters->ledger)) > 0;
    return holds_topics ? MAX(letters->next_topic_check, letters->not_before) : NEVER;
}

bool dead_letters_advance(DeadLetters *letters, bool resend, Micros now, GError **error)
{
    if (worker_is_done(letters->worker) && !collect_job(letters, now, error))
        return false;
    take_notifications(letters);
    if (!letters->job && !ledger_writes(letters->ledger)->head)
        letters->written_at = now;
    if (now >= dead_letters_due(letters, resend))
        start_job(letters, resend, now);
    return true;
}
