// Kafka rejects a batch, not a record, so only the rejection of a round of one event counts against that event,
// whichever client sent it. A larger round is sent again in smaller ones until the culprit is alone. Every other
// error is waited out.
#include "kafka/outcome.h"

#include "observe/log.h"

#define ERROR_BACKOFF (100 * MILLISECOND)

// A bad timestamp is not among them: that is our clock.
static const struct {
    rd_kafka_resp_err_t code;
    Failure failure;
} poison[] = {
    {RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE,
     {"produce", "MSG_SIZE_TOO_LARGE", "the record is too large for the topic's max.message.bytes"}},
    {RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE,
     {"produce", "RECORD_LIST_TOO_LARGE", "the record is too large for the topic's segment.bytes"}},
    {RD_KAFKA_RESP_ERR_INVALID_RECORD, {"produce", "INVALID_RECORD", "the broker found the record invalid"}},
    {RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION, {"produce", "TOPIC_EXCEPTION", "the broker does not let clients write there"}},
    {RD_KAFKA_RESP_ERR_POLICY_VIOLATION, {"produce", "POLICY_VIOLATION", "the record violates the cluster's policy"}},
};

const Failure *outcome_as_poison(rd_kafka_resp_err_t code)
{
    for (size_t i = 0; i < G_N_ELEMENTS(poison); i++) {
        if (poison[i].code == code)
            return &poison[i].failure;
    }
    return NULL;
}

// The broker has judged the records themselves, so it is up and lets us write.
static void note_answer(Partition *partition, Micros now)
{
    Topic *topic = partition->topic;
    partition->failures = 0;
    partition->stuck = false;
    partition->last_progress = now;
    if (topic->denial.failure && !topic->denial.from_metadata)
        topic_lift_denial(topic);
}

void outcome_note_part(Partition *partition, Micros now)
{
    note_answer(partition, now);
    if (partition_is_primed(partition, partition->round.member->serial, now))
        partition_note_priming(partition, partition->round.member->serial, now);
}

static Outcome judge_success(Partition *partition, const Round *round, Micros now)
{
    BatchLimit *limit = &partition->topic->batch_limit;
    note_answer(partition, now);
    partition->suspects -= MIN(partition->suspects, round->count);
    batch_limit_accepted(limit, round->bytes);
    if (round->cut_short)
        batch_limit_try_more(limit, now);
    if (round->member->kind == CLIENT_BULK && !partition->topic->denial.failure)
        partition_note_priming(partition, round->member->serial, now);
    return OUTCOME_DELIVERED;
}

static Outcome judge_rejection(Partition *partition, const Round *round, Micros now)
{
    bool by_size =
        round->error == RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE || round->error == RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE;
    note_answer(partition, now);
    if (by_size)
        batch_limit_rejected(&partition->topic->batch_limit, round->bytes, now);
    partition->suspects = by_size || round->count == 1 ? 0 : round->count;
    return round->count == 1 ? OUTCOME_REJECTED : OUTCOME_RESEND;
}

static Outcome judge_error(Partition *partition, const Round *round, Micros now)
{
    Topic *topic = partition->topic;
    switch (round->error) {
    case RD_KAFKA_RESP_ERR__PURGE_QUEUE:
    case RD_KAFKA_RESP_ERR__PURGE_INFLIGHT:
    case RD_KAFKA_RESP_ERR__FATAL:
        return OUTCOME_RESEND; // its client failed for another reason
    case RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED:
        topic_deny_writing(topic, now);
        break;
    default:
        log_line(LOG_WARNING, "Kafka did not take events for topic %s: %s; sending them again", topic->name,
                 rd_kafka_err2str(round->error));
        partition->not_before = now + ERROR_BACKOFF;
        partition->failures++;
    }
    round->member->needs_metadata = true; // which also clears any error that librdkafka remembers for the topic
    return OUTCOME_RESEND_AFTER_LOOKUP;
}

Outcome outcome_judge(Partition *partition, const Round *round, Micros now)
{
    if (!round->error)
        return judge_success(partition, round, now);
    if (outcome_as_poison(round->error))
        return judge_rejection(partition, round, now);
    return judge_error(partition, round, now);
}
