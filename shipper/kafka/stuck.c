// Events for a dead partition must not use up the read-ahead of the others. In an outage of the whole cluster, though,
// reading further helps nobody. A partition is therefore stuck only on evidence: the cluster has answered something
// that was asked well after the partition's request, and some time later that request is still unanswered. When an
// outage ends, the clients reconnect one by one, so the evidence does not count for a while.
#include "kafka/stuck.h"

#define LEAST_WAIT (150 * MILLISECOND)
#define SHORTEST_OUTAGE (500 * MILLISECOND)
#define RECONNECTING (2 * SECOND)

void stuck_note_answer(StuckWatch *watch, Micros asked, Micros now)
{
    if (watch->silent_since && watch->answered_at)
        watch->resumed_at = now;
    watch->silent_since = 0;
    watch->answered_at = now;
    watch->latest_asked = MAX(watch->latest_asked, asked);
}

void stuck_note_lookup(StuckWatch *watch, bool answered, Micros asked, Micros now)
{
    // A lookup goes to one broker, whose silence is not the cluster's if another has acknowledged a round meanwhile.
    bool all_silent =
        now - MAX(asked, watch->answered_at) > SHORTEST_OUTAGE || (!answered && watch->answered_at < asked);
    if (all_silent && !watch->silent_since)
        watch->silent_since = now;
    if (answered)
        stuck_note_answer(watch, asked, now);
}

bool stuck_can_tell(const StuckWatch *watch, Micros now)
{
    return !watch->silent_since && (!watch->resumed_at || now - watch->resumed_at >= RECONNECTING);
}

bool stuck_is_overdue(const StuckWatch *watch, Partition *partition, Micros patience, Micros now)
{
    if (!stuck_can_tell(watch, now) || watch->latest_asked < partition->listed_at + patience)
        return false;
    if (!partition->overtaken_at)
        partition->overtaken_at = now;
    return now - partition->overtaken_at >= patience && now - partition->listed_at >= LEAST_WAIT;
}

void stuck_mark(StuckWatch *watch, Partition *partition)
{
    partition->stuck = true;
    if (partition->awaits_report || partition->unseen_events == 0)
        return;
    partition->awaits_report = true;
    g_queue_push_tail(&watch->unreported, partition);
}

// From the tail, where the newcomers are.
static void report_events(Partition *partition, const GQueue *events, const Verdicts *verdicts)
{
    for (GList *link = events->tail; link && partition->unseen_events > 0; link = link->prev) {
        Event *event = link->data;
        if (event->reported_stuck)
            continue;
        event->reported_stuck = true;
        partition->unseen_events--;
        verdicts->stuck(verdicts->context, event);
    }
}

void stuck_report(StuckWatch *watch, const Verdicts *verdicts, Micros now)
{
    while (watch->unreported.head && stuck_can_tell(watch, now)) {
        Partition *partition = g_queue_pop_head(&watch->unreported);
        partition->awaits_report = false;
        if (!partition->stuck)
            continue;
        report_events(partition, &partition->queue, verdicts);
        report_events(partition, &partition->round.events, verdicts);
        g_assert(partition->unseen_events == 0);
    }
}
