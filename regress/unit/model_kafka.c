// Stands in for kafka/producer.c. It keeps order only within one key of one topic, the least that the ledger may
// expect.
#include "model.h"

static const Failure refused = {"produce", "REFUSED", "the broker refused the record"};
static const Failure missing = {"topic", "MISSING", "the topic does not exist"};

static const Fact *just_failed;

TopicAccess producer_topic_access(G_GNUC_UNUSED Producer *producer, const char *topic, G_GNUC_UNUSED Micros now)
{
    return world.topics[g_ascii_digit_value(*topic)];
}

void kafka_send(G_GNUC_UNUSED void *context, Event *event)
{
    Copy *copy = copy_of(event);
    check_send(copy);
    copy->stage = STAGE_SENT;
    copy->stuck = false;
    g_ptr_array_add(world.sent, copy);
}

static void withdraw(Copy *copy, Stage stage)
{
    g_assert_true(g_ptr_array_remove(world.sent, copy));
    copy->stage = stage;
}

void kafka_recall(G_GNUC_UNUSED void *context, Event *event)
{
    Copy *copy = copy_of(event);
    // Only the events behind a failed one are sure to be in no round.
    g_assert_true(copy->fact->aggregate == just_failed->aggregate && copy->fact->topic == just_failed->topic);
    withdraw(copy, STAGE_WAITING);
}

// The first copy in the same partition as `sample` that has got no further than `stage`.
static Copy *first_beside(const Copy *sample, Stage stage)
{
    for (guint i = 0; i < world.sent->len; i++) {
        Copy *copy = world.sent->pdata[i];
        if (copy->fact->aggregate == sample->fact->aggregate && copy->stage <= stage &&
            g_str_equal(copy->event->record.topic.data, sample->event->record.topic.data))
            return copy;
    }
    return NULL;
}

static void write_or_answer(Copy *first)
{
    Copy *unwritten = first_beside(first, STAGE_SENT);
    if (unwritten && !unwritten->fact->rejections_left && (unwritten == first || one_in(2))) {
        check_arrival(unwritten);
        unwritten->stage = STAGE_WRITTEN;
        unwritten->fact->in_kafka = true;
    } else if (first->stage == STAGE_WRITTEN) {
        withdraw(first, STAGE_ACKNOWLEDGED);
        first->fact->acknowledged = true;
        first->acknowledged_at = ++world.acknowledgements;
        ledger_delivered(world.ledger, first->event, world.now);
    } else {
        withdraw(first, STAGE_WAITING);
        first->fact->rejections_left--;
        first->fact->was_rejected = true;
        first->rejections++;
        first->rejected_at = world.now;
        ledger_rejected(world.ledger, first->event, &refused, world.now);
    }
}

bool kafka_step(void)
{
    if (world.sent->len == 0)
        return false;
    Copy *first = first_beside(world.sent->pdata[roll((int)world.sent->len)], STAGE_WRITTEN);
    g_assert_nonnull(first);
    just_failed = first->fact;
    if (producer_topic_access(NULL, first->event->record.topic.data, world.now) == TOPIC_BLOCKED) {
        withdraw(first, STAGE_WAITING);
        world.was_blocked[first->fact->topic] = true;
        note_delay(first->fact);
        ledger_topic_blocked(world.ledger, first->event, &missing, world.now);
    } else {
        write_or_answer(first);
    }
    return true;
}

// Reports the events of one partition as stuck.
bool kafka_stall(void)
{
    if (world.sent->len == 0)
        return false;
    const Fact *sample = ((Copy *)world.sent->pdata[roll((int)world.sent->len)])->fact;
    world.was_stuck[sample->aggregate] = true;
    for (guint i = 0; i < world.sent->len; i++) {
        Copy *copy = world.sent->pdata[i];
        if (copy->fact->aggregate == sample->aggregate && copy->fact->topic == sample->topic && !copy->stuck) {
            copy->stuck = true;
            note_delay(copy->fact);
            ledger_stuck(world.ledger, copy->event);
        }
    }
    return true;
}
