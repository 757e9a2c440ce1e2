// Problem: after a crash or a lost slot the source yields events again that are already settled. One that went to Kafka
// is only a repeat. But one that stands in outbox_dlq must not be sent: an operator may have corrected or discarded it.
//
// Rule: such a replay is screened. Each event's identity, a hash of its content, is looked up in outbox_dlq, and an
// event with a row in any state is left out. A stream is screened up to outbox.slots.screen_until, the end of WAL when
// the last dead letter was written. A table gives no positions, so all of it is screened, if the slot has dead letters.
//
// Exception: a key's last record must be its latest event. So a row that has been sent is repeated along with the
// events before it, as it stands in outbox_dlq. A row that is still being sent is repeated only behind itself; see
// ledger_takes_spare. And a repeat from before an unsent row goes ahead of that row; see ledger_begin_replay.
#include "pipeline/reader.h"

#include "dlq/store.h"

// Short enough that verdicts and retries are not kept waiting.
#define BURST_BYTES ((size_t)2 << 20)

enum {
    BURST_ITEMS = 8192
};

// An event, or else a position.
typedef struct {
    Event *event;
    Lsn position;
} Entry;

typedef struct Burst {
    const Lease *lease;
    GArray *entries;
    GPtrArray *events;  // those of the entries
    Screened *outcomes; // one for each of those
} Burst;

static Burst *burst_new(const Lease *lease)
{
    Burst burst = {lease, g_array_new(FALSE, FALSE, sizeof(Entry)),
                   g_ptr_array_new_with_free_func((GDestroyNotify)event_destroy)};
    return g_memdup2(&burst, sizeof burst);
}

static void burst_free(Burst *burst)
{
    g_array_unref(burst->entries);
    g_ptr_array_unref(burst->events);
    g_free(burst->outcomes);
    g_free(burst);
}

G_DEFINE_AUTOPTR_CLEANUP_FUNC(Burst, burst_free)

static bool screen(Db *db, void *data, GError **error)
{
    Burst *burst = data;
    burst->outcomes = g_new0(Screened, burst->events->len);
    return dlq_screen((Dlq){db, burst->lease}, burst->events, burst->outcomes, error);
}

void reader_start(Reader *reader, Source *source, Lsn screen_until, Lsn end_position)
{
    g_assert(!reader->source && !reader->unscreened);
    reader->source = source;
    reader->screen_until = screen_until;
    reader->end_position = end_position;
    reader->has_more = true;
    if (screen_until && screen_until != SCREEN_ALWAYS)
        ledger_begin_replay(reader->ledger);
}

void reader_clear(Reader *reader)
{
    g_clear_pointer(&reader->screener, worker_free);
    g_clear_pointer(&reader->unscreened, burst_free);
    g_clear_pointer(&reader->source, source_close);
}

bool reader_is_screening(const Reader *reader)
{
    return reader->unscreened != NULL;
}

void reader_settled(Reader *reader, const Event *event)
{
    if (reader->source && reader->source->settled && !event->content.dlq_id)
        reader->source->settled(reader->source, event->content.cursor);
}

static void admit(Reader *reader, Entry entry, Micros now)
{
    if (entry.event) {
        ledger_admit(reader->ledger, entry.event, now);
        return;
    }
    ledger_mark(reader->ledger, entry.position);
    if (reader->screen_until && entry.position >= reader->screen_until) {
        reader->screen_until = 0;
        ledger_end_replay(reader->ledger, now);
    }
}

bool reader_collect(Reader *reader, Micros now, GError **error)
{
    if (!reader->unscreened || !worker_is_done(reader->screener))
        return true;
    g_autoptr(Burst) burst = g_steal_pointer(&reader->unscreened);
    if (!worker_finish(reader->screener, error))
        return false;
    g_ptr_array_set_free_func(burst->events, NULL);
    for (guint i = 0, seen = 0; i < burst->entries->len; i++) {
        Entry entry = g_array_index(burst->entries, Entry, i);
        Screened outcome = entry.event ? burst->outcomes[seen] : SCREENED_UNKNOWN;
        if (entry.event)
            entry.event = burst->events->pdata[seen++];
        if (outcome != SCREENED_UNKNOWN) {
            ledger_meet_dead_letter(reader->ledger, entry.event, now);
            // A delivered row was sent before any row that holds its aggregate now.
            entry.event->precedes_hold = outcome == SCREENED_REPEAT;
            entry.event->is_spare = outcome == SCREENED_SPARE;
        }
        if (outcome == SCREENED_LEFT_OUT ||
            (outcome == SCREENED_SPARE && !ledger_takes_spare(reader->ledger, entry.event))) {
            reader_settled(reader, entry.event);
            event_destroy(entry.event);
        } else {
            admit(reader, entry, now);
        }
    }
    return true;
}

// Whatever follows an unscreened event waits with it, so that the order holds.
static void pass_on(Reader *reader, Entry entry, Micros now)
{
    if (entry.event && !reader->unscreened && reader->screen_until && reader->lease->has_dead_letters)
        reader->unscreened = burst_new(reader->lease);
    if (!reader->unscreened) {
        admit(reader, entry, now);
        return;
    }
    g_array_append_val(reader->unscreened->entries, entry);
    if (entry.event)
        g_ptr_array_add(reader->unscreened->events, entry.event);
}

bool reader_read(Reader *reader, size_t read_ahead, bool finishing, Micros now, GError **error)
{
    g_assert(reader->source && !reader->unscreened);
    Source *source = reader->source;
    Step step = STEP_POSITION;
    size_t bytes = 0;
    for (int count = 0; count < BURST_ITEMS && bytes < BURST_BYTES; count++) {
        if (!ledger_has_room(reader->ledger, read_ahead) || (finishing && !source->in_transaction))
            break;
        Item item = {0};
        step = source->next(source, &item, error);
        if (step != STEP_ROW && step != STEP_POSITION)
            break;
        Event *event = step == STEP_ROW ? event_from_row(&item.row) : NULL;
        bytes += event ? event->footprint : 0;
        pass_on(reader, (Entry){event, item.position}, now);
    }
    reader->has_more = step != STEP_IDLE;
    if (step == STEP_END) {
        g_clear_pointer(&reader->source, source_close);
        pass_on(reader, (Entry){.position = reader->end_position}, now);
    } else if (!source->confirm) {
        // Without positions the bursts stand in for transactions, which keeps the age of the oldest event true.
        pass_on(reader, (Entry){0}, now);
    }

    if (reader->unscreened) {
        if (!reader->screener)
            reader->screener =
                worker_new(reader->lease->settings, reader->lease->db, dlq_session_settings, reader->wake_fd);
        worker_start(reader->screener, screen, reader->unscreened);
    } else if (!reader->screen_until) {
        g_clear_pointer(&reader->screener, worker_free);
    }
    return step != STEP_FAILED;
}
