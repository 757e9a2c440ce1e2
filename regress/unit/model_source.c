// The committed events, and a source that replays them from the stored position.
#include "model.h"

static const Failure defect = {"serialize", "DEFECT", "the event cannot be sent as it stands"};

const char *topic_name(int topic)
{
    static const char *const names[TOPICS] = {"0", "1"};
    return names[topic];
}

void source_invent_history(void)
{
    int poison_odds = 3 << roll(5);
    int large_odds = 2 << roll(8);
    int topic_odds = 2 << roll(6);
    Lsn commit = 10;
    for (int i = 0; i < world.fact_count; i++) {
        commit += one_in(2) ? 10 : 0;
        world.facts[i] = (Fact){.commit = commit};
        Fact *fact = &world.facts[i];
        fact->aggregate = roll(world.aggregate_count);
        fact->topic = (fact->aggregate + one_in(topic_odds)) % TOPICS;
        fact->routed_to = fact->topic;
        fact->size = one_in(large_odds) ? LARGE_EVENT : 500;
        fact->defective = one_in(3 * poison_odds);
        if (one_in(poison_odds))
            fact->rejections_left = one_in(3) ? ALWAYS : 1 + roll(14);
    }
}

void source_rewind(void)
{
    world.next_fact = 0;
    world.unmarked = world.marked = 0;
    while (world.next_fact < world.fact_count && world.facts[world.next_fact].commit <= world.stored)
        world.next_fact++;
    world.replay_end = world.fact_count;
    while (world.replay_end > world.next_fact && world.facts[world.replay_end - 1].row == ROW_ABSENT)
        world.replay_end--;
    if (world.replay_end > world.next_fact)
        ledger_begin_replay(world.ledger);
}

Event *copy_new(Fact *fact, int64_t dlq_id)
{
    char key[] = {(char)('0' + fact->aggregate), '\0'};
    Event *event = event_create(
        &(EventContent){
            .event_id = text_of("id"),
            .aggregate_id = text_of(key),
            .aggregate_key = text_of(key),
            .defect = fact->defective ? &defect : NULL,
            .committed_at = dlq_id ? 0 : (Micros)fact->commit,
            .dlq_id = dlq_id,
        },
        &(Record){.key = text_of(key), .topic = text_of(topic_name(fact->topic))});
    event->footprint = fact->size; // fills the ledger's window without the memory
    Copy copy = {.event = event, .fact = fact, .is_row = dlq_id != 0, .marked_before = world.marked};
    g_ptr_array_add(world.copies, g_memdup2(&copy, sizeof copy));
    return event;
}

Copy *copy_of(const Event *event)
{
    for (guint i = 0; i < world.copies->len; i++) {
        Copy *copy = world.copies->pdata[i];
        if (copy->event == event)
            return copy;
    }
    g_assert_not_reached();
}

static void mark(Lsn position)
{
    world.marked = MAX(world.marked, position);
    world.unmarked = 0;
    ledger_mark(world.ledger, position);
}

bool source_step(void)
{
    if (!dead_letters_know_holds(world.letters) || !ledger_has_room(world.ledger, READ_AHEAD))
        return false;
    Fact *fact = world.next_fact < world.fact_count ? &world.facts[world.next_fact] : NULL;
    if (world.unmarked && (!fact || fact->commit != world.unmarked)) {
        mark(world.unmarked);
    } else if (!fact) {
        return false;
    } else if (!world.unmarked && one_in(8)) {
        mark(fact->commit - 1 - (Lsn)roll(9)); // a keepalive, which may lag
    } else {
        world.next_fact++;
        world.unmarked = fact->commit;
        // As in the reader, a replayed event that has a row is left out, or repeated as a spare.
        Event *event = copy_new(fact, 0);
        if (fact->row == ROW_ABSENT) {
            ledger_admit(world.ledger, event, world.now);
        } else {
            event->record.topic = text_of(topic_name(fact->routed_to));
            ledger_meet_dead_letter(world.ledger, event, world.now);
            event->record.topic = text_of(topic_name(fact->topic));
            event->is_spare = fact->row == ROW_RETRYING && !fact->defective && ledger_takes_spare(world.ledger, event);
            if (event->is_spare)
                ledger_admit(world.ledger, event, world.now);
            else
                event_destroy(event);
        }
        if (world.next_fact == world.replay_end)
            ledger_end_replay(world.ledger, world.now);
    }
    return true;
}
