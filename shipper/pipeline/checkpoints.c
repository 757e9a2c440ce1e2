#include "pipeline/checkpoints.h"

// The events between two marks.
struct Checkpoint {
    GList link;
    size_t unsettled;
    bool marked;
    Lsn position;
    Micros committed_at;
};

static Checkpoint *last_of(const Checkpoints *checkpoints)
{
    return checkpoints->pending.tail ? checkpoints->pending.tail->data : NULL;
}

// Its position is now as settled as whatever comes before it.
static void fold(Checkpoints *checkpoints, Checkpoint *checkpoint)
{
    Lsn *before =
        checkpoint->link.prev ? &((Checkpoint *)checkpoint->link.prev->data)->position : &checkpoints->settled;
    *before = MAX(*before, checkpoint->position);
    g_queue_unlink(&checkpoints->pending, &checkpoint->link);
    g_free(checkpoint);
}

Checkpoint *checkpoints_add(Checkpoints *checkpoints, Micros committed_at)
{
    Checkpoint *last = last_of(checkpoints);
    if (!last || last->marked) {
        last = g_new(Checkpoint, 1);
        *last = (Checkpoint){.link.data = last, .committed_at = committed_at};
        g_queue_push_tail_link(&checkpoints->pending, &last->link);
    }
    last->unsettled++;
    return last;
}

void checkpoints_mark(Checkpoints *checkpoints, Lsn position)
{
    Checkpoint *last = last_of(checkpoints);
    Lsn *latest = last ? &last->position : &checkpoints->settled;
    *latest = MAX(*latest, position);
    if (last)
        last->marked = true;
}

void checkpoints_settle(Checkpoints *checkpoints, Checkpoint *checkpoint)
{
    if (--checkpoint->unsettled == 0)
        fold(checkpoints, checkpoint);
}

Micros checkpoints_oldest(const Checkpoints *checkpoints)
{
    return checkpoints->pending.head ? ((Checkpoint *)checkpoints->pending.head->data)->committed_at : 0;
}

void checkpoints_clear(Checkpoints *checkpoints)
{
    GList *link = NULL;
    while ((link = g_queue_pop_head_link(&checkpoints->pending)))
        g_free(link->data);
}
