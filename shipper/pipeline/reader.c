#include "pipeline/reader.h"

#include "dlq/store.h"
#include "observe/log.h"
#include "source/slot.h"

// Short enough that reports and retries are not kept waiting.
#define BURST_BYTES ((size_t)2 << 20)

enum {
    BURST_ITEMS = 8192
};

typedef struct {
    Event *event;
    Lsn position;
} Entry;

bool intake_can_open(const Intake *intake, bool kafka_connected)
{
    if (intake->source)
        return false;
    if (intake->scanned)
        return ledger_totals(intake->ledger).source_events == 0;
    return !intake->lease->recovering || (kafka_connected && ledger_has_room(intake->ledger));
}

static Source *open_stream(Lease *lease, int *walsender_pid, GError **error)
{
    const Settings *settings = lease->settings;
    Db *replication = slot_connect(lease->db, settings, error);
    *walsender_pid = replication ? PQbackendPID(replication->conn) : 0;
    g_autoptr(Source) source =
        replication ? stream_resume(replication, settings, lease->table, lease->position, lease->no_prefilter, error)
                    : NULL;
    // Asked only now that the slot is ours: the server silently starts from the slot's position if that is later.
    bool intact = false;
    if (!source || !db_ask(lease->db, "SELECT confirmed_flush_lsn <= $2 FROM pg_replication_slots WHERE slot_name = $1",
                           PARAMS(settings->slot, lsn_digits(lease->position).text), &intact, error))
        return NULL;
    if (!intact)
        return FAIL_NULL(error, ERROR_FAILED, "slot \"%s\" is ahead of the stored position", settings->slot);
    log_line(LOG_INFO, "streaming %s through slot \"%s\" from %s", lease->table->name, settings->slot,
             lsn_digits(lease->position).text);
    return g_steal_pointer(&source);
}

bool intake_finish_scan(Intake *intake, GError **error)
{
    if (!intake->scanned || ledger_totals(intake->ledger).source_events > 0)
        return true;
    if (!lease_finish_recovery(intake->lease, intake->handover.position, intake->handover.watermark.text, error))
        return false;
    intake->scanned = false;
    log_line(LOG_INFO, "recovery finished: every event from the table is settled");
    return true;
}

bool intake_open(Intake *intake, GError **error)
{
    Lease *lease = intake->lease;
    if (!intake_finish_scan(intake, error))
        return false;
    intake->has_more = true;
    if (lease->settings->source == SOURCE_POLL) {
        intake->screening = true;
        intake->source =
            poll_open(lease->db, lease->settings, lease->table, g_ascii_strtoll(lease->epoch.text, NULL, 10), error);
        if (intake->source)
            log_line(LOG_INFO, "streaming %s by polling", lease->table->name);
    } else if (lease->recovering) {
        intake->screening = lease->has_dead_letters;
        intake->source = recovery_begin(lease, &intake->handover, error);
        metric_add(intake->metrics, METRIC_RECOVERIES, intake->source && lease->slot_lost);
    } else {
        intake->screening = lease->position < lease->screen_until;
        intake->source = open_stream(lease, &intake->walsender_pid, error);
    }
    return intake->source != NULL;
}

void intake_settled(Intake *intake, const Event *event)
{
    if (intake->source && intake->source->settled && !event->content.dlq_id)
        intake->source->settled(intake->source, event->content.cursor);
}

static void admit(Intake *intake, Entry item, Micros now)
{
    if (item.event)
        ledger_admit(intake->ledger, item.event, now);
    else
        ledger_mark(intake->ledger, item.position);
}

// A replayed event with a row in any state is settled already; sending it could bring a discarded event back.
static bool admit_screened(Intake *intake, const GArray *items, Micros now, GError **error)
{
    g_autoptr(GPtrArray) events = g_ptr_array_new();
    for (guint i = 0; i < items->len; i++) {
        if (g_array_index(items, Entry, i).event)
            g_ptr_array_add(events, g_array_index(items, Entry, i).event);
    }
    g_autofree bool *known = g_new0(bool, events->len + 1);
    if (events->len > 0 && !letters_find(intake->lease, events, known, error)) {
        g_ptr_array_set_free_func(events, (GDestroyNotify)event_destroy);
        return false;
    }
    for (guint i = 0, seen = 0; i < items->len; i++) {
        Entry item = g_array_index(items, Entry, i);
        if (item.event && known[seen++]) {
            intake_settled(intake, item.event);
            event_destroy(item.event);
            continue;
        }
        admit(intake, item, now);
        if (!item.event && item.position >= intake->lease->screen_until)
            intake->screening = false;
    }
    return true;
}

bool intake_read(Intake *intake, bool finishing, Micros now, GError **error)
{
    Source *source = intake->source;
    g_autoptr(GArray) unscreened = intake->screening ? g_array_new(FALSE, FALSE, sizeof(Entry)) : NULL;
    Step step = STEP_POSITION;
    size_t bytes = 0;
    for (int count = 0; count < BURST_ITEMS && bytes < BURST_BYTES; count++) {
        if (!ledger_has_room(intake->ledger) || (finishing && !source->in_transaction))
            break;
        Item yielded = {0};
        step = source->next(source, &yielded, error);
        if (step != STEP_ROW && step != STEP_POSITION)
            break;
        Entry item = {step == STEP_ROW ? event_from_row(&yielded.row) : NULL, yielded.position};
        bytes += item.event ? item.event->footprint : 0;
        if (unscreened)
            g_array_append_val(unscreened, item);
        else
            admit(intake, item, now);
    }
    intake->has_more = step != STEP_IDLE;
    // What came before a failure is sound, and is still delivered.
    if ((unscreened && !admit_screened(intake, unscreened, now, step == STEP_FAILED ? NULL : error)) ||
        step == STEP_FAILED)
        return false;
    // A table has no positions, but a mark keeps the age of the oldest event true.
    if (!intake->walsender_pid)
        ledger_mark(intake->ledger, 1);
    if (step == STEP_END) {
        g_clear_pointer(&intake->source, source_close);
        intake->scanned = true;
    }
    return true;
}
