"""A poison event stops its own aggregate, and no other."""

import contextlib
import json
import uuid
from datetime import datetime
from itertools import pairwise

import pytest

from harness import stays, wait_for
from harness.consumer import numbers_by_key
from harness.events import TOO_LARGE
from losses import drop_slot


@pytest.fixture
def pipeline(strict_pipeline):
    return strict_pipeline


@contextlib.contextmanager
def forgetting_progress(pipeline):
    """Afterwards the shipper reads again all that the block wrote, as if it had crashed before saving its place."""
    database, slots = pipeline.database, {"slot": pipeline.slot, "saved": f"{pipeline.slot}_saved"}
    if pipeline.source == "poll":
        yield
        database.execute(f"UPDATE {pipeline.table} SET published_at = NULL")
        return
    position = database.value("SELECT position FROM outbox.slots")
    database.execute("SELECT pg_copy_logical_replication_slot(%(slot)s::name, %(saved)s::name)", slots)
    yield
    wait_for(lambda: not pipeline.slot_state()["active"], "the slot to be free")
    database.execute("SELECT pg_drop_replication_slot(%(slot)s)", slots)
    database.execute("SELECT pg_copy_logical_replication_slot(%(saved)s::name, %(slot)s::name)", slots)
    database.execute("UPDATE outbox.slots SET position = %s", [position])


@pytest.mark.core
@pytest.mark.refusals
@pytest.mark.sources
def test_one_large_record_does_not_fail_its_neighbours(pipeline):
    pipeline.start()
    with pipeline.database.connect() as connection, connection.transaction():
        pipeline.emit_many(range(10), connection=connection)
        pipeline.emit(10, padding=TOO_LARGE, connection=connection)
        pipeline.emit_many(range(11, 21), connection=connection)
        for n in range(500):
            pipeline.emit(n, "b", padding=1000, connection=connection)
    last = pipeline.emit_tracked(0, "c")
    failed, *held = pipeline.wait_for_dead_letters("failed", *["held"] * 10)
    assert [json.loads(row["payload"])["n"] for row in (failed, *held)] == list(range(10, 21))
    assert numbers_by_key(pipeline.records(511)) == {"a": list(range(10)), "b": list(range(500)), "c": [0]}
    if pipeline.source != "poll":
        pipeline.wait_until_confirmed(last)

    pipeline.shipper.command("dlq", "discard", str(failed["id"]))
    assert numbers_by_key(pipeline.records(521))["a"] == [*range(10), *range(11, 21)]


@pytest.mark.refusals
@pytest.mark.sources
def test_the_row_is_complete_after_five_retries(pipeline):
    running = pipeline.start("--header", "aggregate_id:subject")
    pipeline.emit(1, padding=TOO_LARGE, traceparent="00-trace")
    [row] = pipeline.wait_for_dead_letters("failed")
    [event] = pipeline.database.rows(f"SELECT event_id::text, payload::text FROM {pipeline.table}")

    expected = {"slot": pipeline.slot, "topic": pipeline.topic, "attempts": 6, "payload_omitted": False, **event}
    expected |= {"aggregate_type": "order", "aggregate_id": "a", "event_type": "OrderPlaced", "resolved_at": None}
    assert {name: row[name] for name in expected} == expected
    assert row["failed_at"]
    assert (row["headers"]["traceparent"], row["headers"]["subject"]) == ("00-trace", "a")
    assert [set(attempt) for attempt in row["error"]] == [{"time", "stage", "code", "text"}] * 6
    assert all("too large" in attempt["text"].lower() for attempt in row["error"])
    # Load can only lengthen a pause, so its lower bound is safe to assert.
    times = [datetime.fromisoformat(attempt["time"]) for attempt in row["error"]]
    pauses = [(later - earlier).total_seconds() for earlier, later in pairwise(times)]
    assert all(pause >= least * 0.95 for pause, least in zip(pauses, [0.05, 0.1, 0.2, 0.4, 0.8], strict=True)), pauses
    running.wait_for_log(event["event_id"])
    assert json.loads(event["payload"])["padding"][:20] not in running.text


def test_a_dead_letter_is_announced(pipeline):
    pipeline.start()
    with pipeline.database.connect() as listener:
        listener.execute("LISTEN outbox_dlq")
        pipeline.emit(1, padding=TOO_LARGE)
        assert [notice.channel for notice in listener.notifies(timeout=60, stop_after=1)][:1] == ["outbox_dlq"]
    assert len(pipeline.dead_letters()) == 1


@pytest.mark.refusals
def test_a_clock_that_the_broker_rejects_is_an_outage(pipeline, kafka):
    """The timestamp is ours, not the event's, so every event would fail alike."""
    topic = kafka.create_topic(config={"message.timestamp.before.max.ms": 0, "message.timestamp.after.max.ms": 0})
    kafka.proxies[0].delay = 0.005
    running = pipeline.start("--topic", topic)
    pipeline.emit(1)
    running.wait_for_log("Invalid timestamp")
    stays(lambda: pipeline.dead_letters() == [], "there are no dead letters", 3)
    kafka.configure_topic(topic, {"message.timestamp.before.max.ms": 60000, "message.timestamp.after.max.ms": 60000})
    assert pipeline.numbers(1, topic) == [1]


@pytest.mark.refusals
@pytest.mark.parametrize("poison", [0, 3], ids=["unknown producer", "known producer"])
def test_batches_in_flight_do_not_overtake_a_rejected_one(pipeline, kafka, poison):
    """librdkafka would resend them, and a broker accepts any sequence number from a producer new to it."""
    kafka.proxies[0].delay = 0.025
    with pipeline.database.connect() as connection, connection.transaction():
        for n in range(12):
            pipeline.emit(n, padding=TOO_LARGE if n == poison else 0, connection=connection)
    pipeline.start("-X", "batch.num.messages=1")
    pipeline.wait_for_dead_letters("failed", *["held"] * (11 - poison))
    assert pipeline.numbers(poison) == list(range(poison))


def test_the_same_id_under_another_aggregate_type_is_not_held(pipeline):
    pipeline.start()
    pipeline.emit(1, padding=TOO_LARGE)
    pipeline.emit(2, aggregate_type="invoice")
    pipeline.emit(3)
    pipeline.wait_for_dead_letters("failed", "held")
    assert pipeline.numbers(1) == [2]


@pytest.mark.core
@pytest.mark.sources
def test_a_hold_outlives_the_shipper(pipeline):
    running = pipeline.start()
    pipeline.emit(1, padding=TOO_LARGE)
    pipeline.wait_for_dead_letters("failed")
    running.kill()
    pipeline.emit(2)
    pipeline.emit(3, "b")
    pipeline.start()
    pipeline.wait_for_dead_letters("failed", "held")
    assert pipeline.numbers(1) == [3]


@pytest.mark.sources
def test_on_poison_skip_lets_later_events_pass(pipeline):
    running = pipeline.start("--on-poison", "skip")
    pipeline.emit(1, padding=TOO_LARGE)
    pipeline.emit(2)
    assert pipeline.numbers(1) == [2]
    pipeline.wait_for_dead_letters("failed")
    assert running.stop() == 0
    pipeline.start("--on-poison", "skip")
    pipeline.emit(3)
    assert pipeline.numbers(2) == [2, 3]
    assert len(pipeline.dead_letters()) == 1


@pytest.mark.sources
def test_a_replay_doubles_no_row_and_revives_no_discarded_event(pipeline, kafka):
    with forgetting_progress(pipeline):
        running = pipeline.start()
        pipeline.emit(1, "discarded", padding=TOO_LARGE)
        [row] = pipeline.wait_for_dead_letters("failed")
        pipeline.shipper.command("dlq", "discard", str(row["id"]))
        pipeline.emit(2, "failed", padding=TOO_LARGE)
        pipeline.emit(3, "failed")
        before = pipeline.wait_for_dead_letters("discarded", "failed", "held")
        pipeline.emit(4, "witness")
        pipeline.records(1)
        assert running.stop() == 0
    kafka.configure_topic(pipeline.topic, {"max.message.bytes": 1_000_000})
    running = pipeline.start("--header", "aggregate_id:new_header")
    pipeline.emit(5, "discarded")
    pipeline.records(2)
    assert running.stop() == 0
    assert numbers_by_key(pipeline.records()) == {"witness": [4, 4], "discarded": [5]}
    assert pipeline.dead_letters() == before


@pytest.mark.sources("decoder", "pgoutput")
@pytest.mark.parametrize("replay", ["stream", "recovery"])
def test_a_replay_leaves_each_key_on_its_latest_event(pipeline, replay):
    repair = "UPDATE outbox_dlq SET payload = (payload::jsonb - 'padding')::text WHERE aggregate_id = %s"

    def retry(aggregate):
        pipeline.database.execute(repair, [aggregate])
        first = pipeline.database.value("SELECT min(id) FROM outbox_dlq WHERE aggregate_id = %s", [aggregate])
        pipeline.shipper.command("dlq", "retry", str(first))

    with forgetting_progress(pipeline):
        running = pipeline.start()
        for aggregate in ("resolved", "held"):
            pipeline.emit(1, aggregate)
        # More than one burst of the reader lies between an event and its aggregate's dead letter.
        pipeline.emit_many(range(3000), "filler", padding=1000)
        for aggregate in ("resolved", "held"):
            pipeline.emit(2, aggregate, padding=TOO_LARGE)
            pipeline.emit(3, aggregate)
        wait_for(lambda: len(pipeline.dead_letters()) == 4, "the dead letters")
        retry("resolved")
        assert running.stop() == 0
    if replay == "recovery":
        pipeline.database.execute("UPDATE outbox.slots SET watermark = NULL")
        drop_slot(pipeline)
    pipeline.emit(4, "held")
    pipeline.start().wait_for_metric("outbox_events_delivered_total", 3004)
    wait_for(lambda: len(pipeline.dead_letters()) == 5, "the new event to be held")
    retry("held")
    numbers = numbers_by_key(pipeline.records())
    assert (numbers["resolved"], numbers["held"]) == ([1, 2, 3, 1, 2, 3], [1, 1, 2, 3, 4])


@pytest.mark.sources("decoder", "pgoutput")
@pytest.mark.parametrize("replay", ["stream", "recovery"])
def test_a_replay_sends_no_row_that_a_crash_left_in_mid_retry_past_its_poison(pipeline, replay):
    with forgetting_progress(pipeline):
        running = pipeline.start()
        pipeline.emit(1, padding=TOO_LARGE)
        pipeline.emit(2)
        wait_for(lambda: len(pipeline.dead_letters()) == 2, "the dead letters")
        assert running.stop() == 0
    pipeline.database.execute("UPDATE outbox_dlq SET state = 'retrying'")
    if replay == "recovery":
        pipeline.database.execute("UPDATE outbox.slots SET watermark = NULL")
        drop_slot(pipeline)
    pipeline.emit(3, "other")
    running = pipeline.start()
    states = "SELECT state::text FROM outbox_dlq ORDER BY id"
    wait_for(lambda: pipeline.database.column(states) == ["failed", "held"], "the retry to fail")
    running.wait_for_log("streaming")
    assert running.stop() == 0
    assert [record.n for record in pipeline.records()] == [3]
    assert pipeline.database.column(states) == ["failed", "held"]


@pytest.mark.sources("decoder", "pgoutput")
def test_different_events_with_one_id_are_all_kept(pipeline):
    pipeline.start()
    shared_id = uuid.uuid4()
    pipeline.emit(1, padding=TOO_LARGE, event_id=shared_id)
    pipeline.emit(2, event_id=shared_id)
    rows = pipeline.wait_for_dead_letters("failed", "held")
    assert [json.loads(row["payload"])["n"] for row in rows] == [1, 2]
    pipeline.emit(3, "b", event_id=shared_id)
    assert pipeline.numbers(1) == [3]


@pytest.mark.sources("decoder", "pgoutput")
def test_null_ids_are_poison(bare_pipeline):
    bare_pipeline.database.execute("CREATE TABLE events (id int, aggregate_id text, payload jsonb)")
    bare_pipeline.use_table("public.events")
    bare_pipeline.init("--allow-unordered-recovery")
    bare_pipeline.start()
    bare_pipeline.database.execute("""INSERT INTO events VALUES (NULL, 'a', '1'), (2, NULL, '2'), (3, 'b', '3')""")
    rows = bare_pipeline.wait_for_dead_letters("failed", "failed")
    assert sorted(row["payload"] for row in rows) == ["1", "2"]
    assert [record.value for record in bare_pipeline.records(1)] == [b"3"]


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_reading_stops_at_100000_held_aggregates_and_resumes(pipeline):
    pipeline.route_by_type()
    running = pipeline.start()
    pipeline.emit_many(range(100_000), spread=100_000, aggregate_type="not a topic")
    running.wait_for_metric("outbox_aggregates_held", 100_000, timeout=800)
    pipeline.emit(1, aggregate_type=pipeline.topic)
    stays(lambda: not pipeline.records(), "nothing more is read", 5)
    first = wait_for(lambda: pipeline.database.value("SELECT min(id) FROM outbox_dlq"), "a dead letter")
    pipeline.shipper.command("dlq", "discard", str(first))
    assert pipeline.numbers(1) == [1]
