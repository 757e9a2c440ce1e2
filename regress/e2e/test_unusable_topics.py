"""A missing or forbidden topic is held as a whole, and comes back by itself."""

import pytest

from harness import stays, wait_for
from harness.consumer import first_copies, numbers_by_key

pytestmark = pytest.mark.refusals


@pytest.fixture
def pipeline(pipeline):
    pipeline.route_by_type()
    return pipeline


def held_then_released(pipeline, topic, repair, restart=lambda: None):
    pipeline.emit_many(range(10), spread=2, aggregate_type=topic)
    pipeline.emit(1, aggregate_type=pipeline.topic)
    assert pipeline.numbers(1) == [1]
    pipeline.wait_for_dead_letters(*["held"] * 10)
    restart()
    pipeline.emit_many(range(10, 20), spread=4, aggregate_type=topic)
    pipeline.wait_for_dead_letters(*["held"] * 20)

    repair()
    pipeline.emit_many(range(20, 30), spread=2, aggregate_type=topic)
    assert numbers_by_key(first_copies(pipeline.records(30, topic))) == {
        "a0": [0, 2, 4, 6, 8, 12, 16, 20, 22, 24, 26, 28],
        "a1": [1, 3, 5, 7, 9, 13, 17, 21, 23, 25, 27, 29],
        "a2": [10, 14, 18],
        "a3": [11, 15, 19],
    }
    unresolved = "SELECT count(*) FROM outbox_dlq WHERE state <> 'delivered'"
    pipeline.shipper.processes[-1].wait_until(lambda: not pipeline.database.value(unresolved), "all to be resolved")


@pytest.mark.sources("decoder", "poll")
def test_a_missing_topic_is_never_created_and_its_hold_outlives_the_shipper(pipeline, kafka):
    topic = f"{pipeline.topic}.missing"
    running = pipeline.start()

    def restart():
        running.kill()
        pipeline.start()

    def create():
        assert topic not in kafka.topics()
        kafka.create_topic(topic)

    held_then_released(pipeline, topic, create, restart)
    assert topic in running.log


@pytest.mark.parametrize("operation", ["ALL", "WRITE"])
def test_a_forbidden_topic(pipeline, kafka, operation):
    topic = kafka.create_topic()
    kafka.forbid(topic, operation)
    pipeline.start()
    held_then_released(pipeline, topic, lambda: kafka.permit(topic))


def test_probing_a_forbidden_topic_leaves_the_other_rows_alone(pipeline, kafka):
    def versions():
        return pipeline.database.column("SELECT xmin::text FROM outbox_dlq ORDER BY id")

    topic = kafka.create_topic()
    kafka.forbid(topic, "WRITE")
    pipeline.start()
    pipeline.emit_many(range(50), aggregate_type=topic)
    pipeline.wait_for_dead_letters(*["held"] * 50)
    before = versions()
    wait_for(lambda: versions() != before, "a probe")
    assert versions()[1:] == before[1:]


def test_a_topic_deleted_while_in_use(pipeline, kafka):
    topic = kafka.create_topic()
    pipeline.start()
    pipeline.wait_until_confirmed(pipeline.emit_tracked(-1, aggregate_type=topic))
    kafka.delete_topic(topic)
    held_then_released(pipeline, topic, lambda: kafka.create_topic(topic, partitions=2))


def test_a_topic_that_appears_in_time_leaves_no_dead_letter(pipeline, kafka):
    topic = f"{pipeline.topic}.late"
    pipeline.start()
    pipeline.emit_many(range(10), aggregate_type=topic)
    stays(lambda: not pipeline.dead_letters(), "the events wait", 3)
    kafka.create_topic(topic)
    assert pipeline.numbers(10, topic) == list(range(10))
    assert pipeline.dead_letters() == []


def test_a_brief_denial_leaves_no_dead_letter(pipeline, kafka):
    pipeline.start()
    pipeline.emit(0, aggregate_type=pipeline.topic)
    pipeline.records(1)
    kafka.forbid(pipeline.topic)
    pipeline.emit_many(range(1, 100), aggregate_type=pipeline.topic)
    stays(lambda: not pipeline.dead_letters(), "the events wait", 3)
    kafka.permit(pipeline.topic)
    assert pipeline.numbers(100) == list(range(100))
    assert pipeline.dead_letters() == []


def test_an_aggregate_does_not_wait_for_its_event_on_a_missing_topic(pipeline, kafka):
    missing = f"{pipeline.topic}.missing"
    pipeline.start("--topic", "{event_type}")
    pipeline.emit(1, event_type=missing)
    pipeline.emit(2, event_type=pipeline.topic)
    pipeline.emit(3, event_type=missing)
    pipeline.wait_for_dead_letters("held", "held")
    pipeline.emit(4, event_type=pipeline.topic)
    assert pipeline.numbers(2) == [2, 4]
    kafka.create_topic(missing)
    assert pipeline.numbers(2, missing) == [1, 3]
    pipeline.wait_for_dead_letters("delivered", "delivered")


def test_auto_creation_can_be_asked_for(pipeline, kafka):
    topic = f"{pipeline.topic}.automatic"
    running = pipeline.start("-X", "allow.auto.create.topics=true")
    pipeline.emit(1, aggregate_type=topic)
    running.wait_for_metric("outbox_events_delivered_total", 1)
    assert pipeline.numbers(1, topic) == [1]
