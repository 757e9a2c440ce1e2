"""`tail` shows new events without Kafka and without touching the slot."""

import json

import pytest

from harness import wait_for


def start_tail(shipper, *arguments):
    tail = shipper.spawn("tail", *arguments)
    tail.wait_for_log("listening")
    return tail


def lines(tail, count):
    tail.wait_until(lambda: tail.output.count("\n") >= count, f"{count} lines")
    return [json.loads(line) for line in tail.output.splitlines()]


@pytest.mark.core
@pytest.mark.sources
def test_prints_new_events_and_leaves_them_to_be_shipped(pipeline):
    pipeline.emit(1)
    brokers = pipeline.shipper.options.pop("brokers")
    tail = start_tail(pipeline.shipper, "--topic", "events.{aggregate_type}")
    pipeline.emit(2, 'é"\n')
    [line] = lines(tail, 1)
    assert tail.stop() == 0

    pipeline.start("--brokers", brokers)
    by_number = {record.n: record for record in pipeline.records(2)}
    assert line == {
        "event_id": by_number[2].event_id,
        "aggregate_type": "order",
        "aggregate_id": 'é"\n',
        "event_type": "OrderPlaced",
        "topic": "events.order",
        "headers": by_number[2].headers,
        "payload": '{"n": 2}',
    }


def test_works_beside_a_running_shipper_and_leaves_no_slot_when_killed(pipeline):
    pipeline.start()
    del pipeline.shipper.options["topic"]
    tail = start_tail(pipeline.shipper)
    pipeline.emit_many(range(1000))
    assert [json.loads(line["payload"])["n"] for line in lines(tail, 1000)] == list(range(1000))
    assert pipeline.numbers(1000) == list(range(1000))
    tail.kill()
    slots = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"
    wait_for(lambda: pipeline.database.column(slots) == [pipeline.slot], "tail's slot to go")


def test_does_not_keep_postgres_from_shutting_down(pipeline, postgres):
    tail = start_tail(pipeline.shipper)
    pipeline.emit(1)
    pipeline.writer.noise()
    lines(tail, 1)
    postgres.stop("fast", timeout=30)
    assert not tail.crashed
