// librdkafka lets later batches overtake a rejected one. So a partition's events go in rounds, under four rules:
//  - A partition has one round in flight, on one client. The next starts when every event of it has been reported.
//  - A round of several events goes through a bulk client, which dies on a rejection instead of sending the rest.
//  - A broker accepts any sequence number from a producer that it does not know, and so would not refuse the rest.
//    A bulk client therefore sends a single event until that partition has acknowledged it, which primes it.
//  - An event is delivered only if all before it in its round are. From the first doubt on, all are sent again, so
//    that the last record of a key is its latest event.
//
// Far from the broker, waiting for the round in flight would double an event's latency. So later events may join a
// round as further parts. That is as safe as a round that librdkafka cuts into batches, and has the same conditions.
// It helps only at moderate rates, as librdkafka sends no new batch while five events of a partition are in flight.
#include "kafka/round.h"

#include "kafka/outcome.h"

enum {
    // Of the suspects, one in so many goes in the next round.
    SUSPECTS_DIVISOR = 4,
    EVENTS_THAT_STOP_BATCHES = 5,
};

// An event that has failed before goes alone, since only a failure on its own counts against it.
static Plan batchable(const Partition *partition, guint most)
{
    size_t limit = partition->topic->batch_limit.bytes;
    size_t bytes = partition->round.bytes;
    Plan plan = {NEED_BULK};
    for (GList *link = partition->queue.head; link && plan.count < most; link = link->next, plan.count++) {
        const Event *event = link->data;
        bytes += event->wire_size;
        plan.cut_short = bytes > limit;
        if (event->attempts || plan.cut_short)
            break;
    }
    return plan;
}

Plan round_plan(const Partition *partition, const Broker *broker, bool has_bulk_client)
{
    Plan plan = batchable(partition, partition->suspects ? partition->suspects / SUSPECTS_DIVISOR : G_MAXUINT);
    if (plan.count == 0 || partition->topic->denial.failure)
        return (Plan){NEED_SOLO, 1, plan.cut_short};
    // Near the broker, a few events arrive sooner one by one than after a bulk client's linger.
    if ((plan.count - 1) * MAX(broker->usual, BULK_LINGER / 8) < BULK_LINGER || !has_bulk_client)
        return (Plan){partition->suspects ? NEED_SOLO : NEED_ANY, 1, plan.cut_short};
    return plan;
}

static const GList *add_part(Partition *partition, guint count, Micros now)
{
    Round *round = &partition->round;
    const GList *first = partition->queue.head;
    g_assert(round->part_count < MOST_PARTS && count > 0);
    g_assert(round->count + count == 1 ||
             (round->member->kind == CLIENT_BULK && partition_is_primed(partition, round->member->serial, now)));
    Part *part = &round->parts[round->part_count++];
    *part = (Part){.count = count, .started = now};
    for (guint i = 0; i < count; i++) {
        GList *link = g_queue_pop_head_link(&partition->queue);
        g_queue_push_tail_link(&round->events, link);
        part->bytes += ((Event *)link->data)->wire_size;
    }
    round->count += count;
    round->bytes += part->bytes;
    return first;
}

const GList *round_start(Partition *partition, Member *member, Broker *broker, Plan plan, Micros now)
{
    g_assert(!partition->round.member && partition->id < partition->topic->partition_count);
    if (plan.count > 1 && !partition_is_primed(partition, member->serial, now))
        plan = (Plan){.count = 1};
    partition->round = (Round){member, broker, .cut_short = plan.cut_short};
    return add_part(partition, plan.count, now);
}

Micros round_extends_at(const Partition *partition, Micros now)
{
    const Round *round = &partition->round;
    if (round->unreported >= EVENTS_THAT_STOP_BATCHES || round->part_count == MOST_PARTS || !partition->queue.head ||
        !broker_is_far(round->broker))
        return NEVER;
    bool is_troubled = round->error || round->overdue || partition->suspects || partition->pinned_keys ||
                       partition->topic->denial.failure || round->member->state != MEMBER_READY;
    if (is_troubled || !partition_is_primed(partition, round->member->serial, now) ||
        batchable(partition, 1).count == 0)
        return NEVER;
    // Any closer, and the parts would queue at the broker.
    return round->parts[round->part_count - 1].started + broker_round_trip(round->broker) / (MOST_PARTS - 1);
}

const GList *round_extend(Partition *partition, Micros now)
{
    return add_part(partition, batchable(partition, G_MAXUINT).count, now);
}

static void note_error(Round *round, rd_kafka_resp_err_t error)
{
    // The bystanders of a rejection carry other codes, and may be reported first.
    if (!round->error || outcome_as_poison(error))
        round->error = error;
}

void round_note_taken(Round *round, guint taken, rd_kafka_resp_err_t refusal)
{
    g_assert((taken < round->parts[round->part_count - 1].count) == (refusal != 0));
    round->unreported += taken;
    // Here a denial is librdkafka's memory, not the cluster's answer.
    if (refusal)
        note_error(round, refusal == RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED ? RD_KAFKA_RESP_ERR__STATE : refusal);
}

bool round_note_report(Round *round, Event *event, rd_kafka_resp_err_t error, int64_t offset)
{
    g_assert(round->unreported > 0);
    round->unreported--;
    // Without an offset, librdkafka inferred the success from a later batch's, which is wrong if the broker had
    // forgotten us.
    if (error || offset < 0 || event != g_queue_peek_head(&round->events)) {
        note_error(round, error ? error : RD_KAFKA_RESP_ERR__INCONSISTENT);
        return false;
    }
    topic_remove(&round->events, event);
    return true;
}

bool round_drop_part(Round *round)
{
    const Part *oldest = &round->parts[0];
    if (round->part_count == 1 || round->error || round->overdue || round->events.length > round->count - oldest->count)
        return false;
    round->count -= oldest->count;
    round->bytes -= oldest->bytes;
    round->part_count--;
    for (guint i = 0; i < round->part_count; i++)
        round->parts[i] = round->parts[i + 1];
    return true;
}

Round round_end(Partition *partition)
{
    Round round = partition->round;
    g_assert(round.unreported == 0);
    partition->round = (Round){0};
    for (GList *link = NULL; (link = g_queue_pop_tail_link(&round.events));)
        g_queue_push_head_link(&partition->queue, link);
    return round;
}
