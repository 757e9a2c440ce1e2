"""Stops and crashes of the shipper and of PostgreSQL."""

import signal

import pytest

from harness import wait_for
from harness.consumer import first_copies, numbers_by_key
from harness.events import TOO_LARGE

pytestmark = pytest.mark.sources


@pytest.mark.core
def test_clean_restarts_repeat_nothing(pipeline):
    for n in range(5):
        running = pipeline.start()
        pipeline.emit(n)
        pipeline.records(n + 1)
        assert running.stop() == 0
    assert [record.n for record in pipeline.records()] == list(range(5))


def test_a_stop_in_mid_backlog_repeats_nothing(pipeline, kafka):
    for first in range(0, 30_000, 5000):
        pipeline.emit_many(range(first, first + 5000))
    kafka.proxies[0].delay = 0.05
    running = pipeline.start()
    pipeline.consumer().read_until(lambda: pipeline.consumer().records, "the first record")
    assert running.stop() == 0
    kafka.heal()
    pipeline.start()
    assert [record.n for record in pipeline.records(30_000)] == list(range(30_000))


def test_a_stop_waits_for_kafka_to_come_back(pipeline, kafka):
    running = pipeline.start()
    pipeline.emit(1)
    pipeline.records(1)
    with kafka.unreachable():
        pipeline.emit(2)
        running.wait_until(lambda: running.metric("outbox_oldest_undelivered_age_seconds"), "the event to be read")
        running.signal(signal.SIGTERM)
    assert running.wait() == 0
    assert pipeline.numbers() == [1, 2]


@pytest.mark.core
def test_sigkill_in_mid_backlog_loses_nothing(pipeline, kafka):
    for first in range(0, 20_000, 2000):
        pipeline.emit_many(range(first, first + 2000), spread=10)
    kafka.proxies[0].delay = 0.02
    consumer = pipeline.consumer()
    for reached in (1, 5000, 10_000):
        running = pipeline.start()
        consumer.read_until(lambda reached=reached: len(consumer.records) >= reached, f"{reached} records")
        running.kill()
    pipeline.start()
    firsts = first_copies(pipeline.records(20_000))
    assert numbers_by_key(firsts) == {f"a{k}": list(range(k, 20_000, 10)) for k in range(10)}


def test_a_crash_of_postgres_keeps_ids_and_doubles_no_dead_letter(strict_pipeline, postgres):
    pipeline = strict_pipeline
    running = pipeline.start()
    pipeline.emit_many(range(100))
    pipeline.emit(-1, "poisoned", padding=TOO_LARGE)
    pipeline.wait_for_dead_letters("failed")
    postgres.restart("immediate")
    pipeline.emit(100)
    assert pipeline.numbers(101) == list(range(101))
    assert running.stop() == 0
    assert len({(record.n, record.event_id) for record in pipeline.records()}) == 101
    assert [row["state"] for row in pipeline.dead_letters()] == ["failed"]


@pytest.mark.core
def test_postgres_shuts_down_and_the_same_shipper_resumes(pipeline, postgres):
    running = pipeline.start()
    pipeline.emit(1)
    pipeline.writer.noise()
    pipeline.records(1)
    postgres.stop("fast", timeout=30)
    postgres.start()
    pipeline.emit(2)
    assert pipeline.numbers(2) == [1, 2]
    assert running.running


@pytest.mark.parametrize("backlog", [1, 60_000], ids=["one event", "a full queue"])
def test_postgres_shuts_down_while_kafka_is_away(pipeline, postgres, kafka, backlog):
    running = pipeline.start()
    with kafka.unreachable():
        first = pipeline.emit_tracked(0)
        pipeline.emit_many(range(1, backlog + 1), padding=600)
        wait_for(lambda: running.metric("outbox_oldest_undelivered_age_seconds") > 1, "the shipper to be stuck")
        postgres.stop("fast", timeout=30)
        postgres.start()
        assert not pipeline.has_confirmed(first.after)
    assert pipeline.numbers(backlog + 1) == list(range(backlog + 1))
