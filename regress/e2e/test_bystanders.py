"""Trouble stays local: a healthy event does not wait for sick ones. `make bench` has the times."""

import contextlib
import json

import pytest

from harness import stays, wait_for
from harness.consumer import first_copies, numbers_by_key
from harness.events import TOO_LARGE


@pytest.fixture
def pipeline(strict_pipeline):
    strict_pipeline.route_by_type()
    return strict_pipeline


@contextlib.contextmanager
def slow_dead_letters(pipeline):
    """Meanwhile a statement that adds a dead letter does not end, and no timeout of the shipper's ends it soon."""
    pipeline.database.execute("""
        CREATE TABLE gate AS SELECT false AS open;
        CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            WHILE NOT (SELECT open FROM public.gate) LOOP PERFORM pg_sleep(0.05); END LOOP;
            RETURN NULL;
        END $$;
        CREATE TRIGGER dawdle BEFORE INSERT ON outbox_dlq EXECUTE FUNCTION dawdle()
    """)
    yield
    pipeline.database.execute("UPDATE gate SET open = true")


def count(pipeline, condition):
    return pipeline.database.value(f"SELECT count(*) FROM outbox_dlq WHERE {condition}")


@pytest.mark.sources
def test_a_slow_write_of_dead_letters_delays_nothing_else(pipeline):
    sleeping = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
    with slow_dead_letters(pipeline):
        running = pipeline.start()
        pipeline.emit(1, "poisoned", padding=TOO_LARGE, aggregate_type=pipeline.topic)
        writer = wait_for(lambda: pipeline.database.value(sleeping), "the write")
        pipeline.emit_many(range(100), aggregate_type=pipeline.topic)
        assert pipeline.numbers(100) == list(range(100))
        # The heartbeat stores the age of the waiting event, so it does not wait for the write's lock either.
        wait_for(lambda: pipeline.database.value("SELECT kafka_cluster FROM outbox.slots"), "a store")
        assert pipeline.database.value(sleeping) == writer
    pipeline.wait_for_dead_letters("failed")
    assert running.log.count("streaming") == 1


def test_a_new_epoch_waits_for_the_former_leaders_write(pipeline):
    sleeping = "SELECT true FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
    with slow_dead_letters(pipeline):
        pipeline.start()
        pipeline.emit(1, padding=TOO_LARGE, aggregate_type=pipeline.topic)
        wait_for(lambda: pipeline.database.value(sleeping), "the write")
        with pytest.raises(Exception, match="lock timeout"):
            pipeline.database.execute("SET lock_timeout = '200ms'; UPDATE outbox.slots SET epoch = epoch + 1")


def test_poison_does_not_use_up_the_read_ahead(pipeline, kafka):
    healthy = kafka.create_topic()
    pipeline.emit_many(range(35), spread=35, padding=1_000_000, aggregate_type=pipeline.topic)
    pipeline.emit(1, aggregate_type=healthy)
    with slow_dead_letters(pipeline):
        pipeline.start()
        assert pipeline.numbers(1, healthy) == [1]
    wait_for(lambda: count(pipeline, "state = 'failed' AND attempts = 6") == 35, "the dead letters")


def test_poison_that_finds_no_room_gets_its_retries_from_the_table(pipeline, kafka):
    pipeline.emit_many(range(60), spread=30, padding=1_000_000, aggregate_type=pipeline.topic)
    running = pipeline.start("--stuck-buffer", "1MB")
    wait_for(lambda: count(pipeline, "state = 'failed'") == count(pipeline, "state = 'held'") == 30, "the dead letters")
    failed = pipeline.database.rows("SELECT attempts, payload::json -> 'n' AS n FROM outbox_dlq WHERE state = 'failed'")
    assert sorted(row["n"] for row in failed) == list(range(30))
    assert {row["attempts"] for row in failed} == {6, 7}
    assert running.sanitized or running.peak_rss() < 80 << 20


def test_under_skip_poison_of_one_aggregate_is_retried_side_by_side(pipeline):
    """One after the other, these would take eight minutes."""
    pipeline.emit_many(range(300), padding=TOO_LARGE, aggregate_type=pipeline.topic)
    pipeline.emit(300, aggregate_type=pipeline.topic)
    pipeline.start("--on-poison", "skip")
    assert pipeline.numbers(1) == [300]
    wait_for(lambda: count(pipeline, "state = 'failed' AND attempts = 6") == 300, "the dead letters")
    assert [json.loads(row["payload"])["n"] for row in pipeline.dead_letters()] == list(range(300))


def test_missing_topics_hold_no_aggregate_and_drain_in_order_under_traffic(pipeline, kafka):
    missing = f"{pipeline.topic}.missing"
    running = pipeline.start()
    pipeline.emit_many(range(8000), spread=2000, aggregate_type=missing)
    pipeline.database.execute(
        """INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload)
           SELECT %s || n, 'a', 'Placed', '{}' FROM generate_series(1, 500) n""",
        [missing],
    )
    pipeline.emit(1, aggregate_type=pipeline.topic)
    assert pipeline.numbers(1) == [1]
    wait_for(lambda: count(pipeline, "state = 'held'") == 8500, "the events to be held")
    stays(lambda: running.metric("outbox_aggregates_held") == 0, "no aggregate is held", 1)

    kafka.create_topic(missing)
    sent = 8000

    def hold_has_lifted():
        nonlocal sent
        pipeline.emit_many(range(sent, sent + 100), spread=2000, aggregate_type=missing)
        sent += 100
        return running.metric("outbox_events_delivered_total") > count(pipeline, f"topic = '{missing}'") + 1

    wait_for(hold_has_lifted, "events to go straight to Kafka again")
    expected = {f"a{key}": list(range(key, sent, 2000)) for key in range(2000)}
    assert numbers_by_key(pipeline.records(sent, missing)) == expected
    wait_for(lambda: count(pipeline, "resolved_at IS NULL") == 500, "only the other topics' rows to be left")
    assert running.log.count("streaming") == 1


def test_poison_among_a_returning_topics_rows_holds_its_aggregate_alone(pipeline, kafka):
    missing = f"{pipeline.topic}.missing"
    pipeline.start()
    for n, (aggregate, padding) in enumerate([("a", 0), ("a", TOO_LARGE), ("b", 0), ("a", 0)]):
        pipeline.emit(n, aggregate, padding=padding, aggregate_type=missing)
    pipeline.wait_for_dead_letters(*["held"] * 4)
    kafka.create_topic(missing, config={"max.message.bytes": TOO_LARGE // 2})
    wait_for(lambda: count(pipeline, "state = 'failed'") == 1 and count(pipeline, "state = 'held'") == 1, "the poison")
    pipeline.emit(4, "a", aggregate_type=missing)
    pipeline.emit(5, "b", aggregate_type=missing)
    assert numbers_by_key(first_copies(pipeline.records(3, missing))) == {"a": [0], "b": [2, 5]}
    failed = pipeline.database.value("SELECT id FROM outbox_dlq WHERE state = 'failed'")
    pipeline.shipper.command("dlq", "discard", str(failed))
    assert numbers_by_key(first_copies(pipeline.records(5, missing)))["a"] == [0, 3, 4]


def test_under_skip_a_failed_row_does_not_strand_those_that_awaited_their_topic(pipeline, kafka):
    missing = f"{pipeline.topic}.missing"
    pipeline.start("--on-poison", "skip")
    pipeline.emit(0, padding=TOO_LARGE, aggregate_type=pipeline.topic)
    pipeline.emit_many(range(1, 4), aggregate_type=missing)
    pipeline.wait_for_dead_letters("failed", "held", "held", "held")
    kafka.create_topic(missing)
    pipeline.emit(4, aggregate_type=missing)
    assert pipeline.numbers(4, missing) == [1, 2, 3, 4]
