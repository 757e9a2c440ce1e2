"""The slot passes an event only once it is settled, and nothing committed is skipped."""

import uuid

import pytest

from harness import Kafka, Pipeline, stays
from harness.consumer import numbers_by_key
from harness.events import TOO_LARGE

WAL_SOURCES = pytest.mark.sources("decoder", "pgoutput")


@pytest.mark.core
@pytest.mark.sources
def test_many_aggregates_arrive_once_and_in_order(pipeline):
    pipeline.emit_many(range(2000), spread=20)
    pipeline.start()
    with pipeline.database.connect() as connection:
        for n in range(2000, 2500):
            pipeline.emit(n, f"a{n % 20}", connection=connection)
    assert numbers_by_key(pipeline.records(2500)) == {f"a{k}": list(range(k, 2500, 20)) for k in range(20)}


def test_a_later_delivery_does_not_confirm_an_earlier_event(database):
    with Kafka(2, proxied=True) as kafka, Pipeline(database, kafka) as pipeline:
        stalled, healthy = (kafka.create_topic(assignment=[[broker]]) for broker in (0, 1))
        pipeline.route_by_type()
        pipeline.init()
        running = pipeline.start()
        for topic in (stalled, healthy):
            pipeline.emit(0, aggregate_type=topic)
            pipeline.records(1, topic)

        kafka.brokers[0].proxy.black_hole()
        first = pipeline.emit_tracked(1, aggregate_type=stalled)
        pipeline.emit_many(range(2, 50), aggregate_type=healthy)
        pipeline.wait_until_sent(pipeline.emit_tracked(50, aggregate_type=healthy).before)
        stays(lambda: not pipeline.has_confirmed(first.after), "the slot is before the stalled event", 3)
        running.kill()
        kafka.heal()

        pipeline.start()
        assert pipeline.numbers(2, stalled) == [0, 1]
        assert pipeline.numbers(50, healthy) == [0, *range(2, 51)]


@pytest.mark.sources
def test_a_failing_dead_letter_insert_holds_the_event(strict_pipeline):
    pipeline, role = strict_pipeline, f"role_{uuid.uuid4().hex}"
    pipeline.database.execute(f"""
        CREATE ROLE {role} LOGIN REPLICATION;
        GRANT USAGE ON SCHEMA outbox TO {role};
        GRANT SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA public, outbox TO {role}
    """)
    arguments = ["--dsn", pipeline.database.dsn(user=role), "--no-upkeep"]
    running = pipeline.start(*arguments)
    pipeline.database.execute(f"REVOKE INSERT ON outbox_dlq FROM {role}")
    poison = pipeline.emit_tracked(1, padding=TOO_LARGE)
    pipeline.emit(2)
    running.wait_for_log("permission denied for table outbox_dlq")
    stays(lambda: running.running and not pipeline.has_confirmed(poison.after), "the slot is held", 2)
    running.kill()

    pipeline.database.execute(f"GRANT INSERT ON outbox_dlq TO {role}")
    pipeline.start(*arguments)
    pipeline.wait_for_dead_letters("failed", "held")
    assert pipeline.records() == []


@WAL_SOURCES
def test_keepalives_do_not_confirm_an_undelivered_event(pipeline, postgres, kafka):
    with postgres.configured({"wal_sender_timeout": "2s"}), kafka.unreachable():
        running = pipeline.start()
        event = pipeline.emit_tracked(1)
        # Enough for a quiet outbox to confirm twice over.
        pipeline.writer.noise(36)
        pipeline.wait_until_sent(pipeline.emit_tracked(2).before)
        stays(lambda: not pipeline.has_confirmed(event.after), "the slot is before the event", 3)
        running.kill()
    pipeline.start()
    assert pipeline.numbers(2) == [1, 2]


@pytest.mark.sources
@pytest.mark.parametrize("restart", [False, True])
def test_a_transaction_that_began_earlier_and_commits_later_is_not_skipped(pipeline, restart):
    running = pipeline.start()
    with pipeline.database.connect() as slow, slow.transaction():
        pipeline.emit(1, connection=slow)
        second = pipeline.emit_tracked(2)
        assert pipeline.numbers(1) == [2]
        if pipeline.source != "poll":
            pipeline.wait_until_confirmed(second)
        if restart:
            assert running.stop() == 0
            pipeline.start()
    assert [record.n for record in pipeline.records(2)] == [2, 1]


@pytest.mark.core
@WAL_SOURCES
def test_rollbacks_of_spilled_transactions(pipeline):
    pipeline.database.execute(f"ALTER DATABASE {pipeline.database.name} SET logical_decoding_work_mem = '64kB'")
    pipeline.start()
    with pipeline.database.connect() as connection:
        with connection.transaction(force_rollback=True), connection.transaction():
            pipeline.emit_many(range(-2000, 0), connection=connection)
        with connection.transaction():
            pipeline.emit_many(range(2000), connection=connection)
            with connection.transaction(force_rollback=True):
                pipeline.emit_many(range(-2000, 0), connection=connection)
            connection.execute("""
                DO $$ BEGIN
                    INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload)
                    SELECT 'order', 'a', 'Undone', '{"n": -1}' FROM generate_series(1, 2000);
                    RAISE EXCEPTION 'undo';
                EXCEPTION WHEN raise_exception THEN NULL;
                END $$
            """)
            pipeline.emit_many(range(2000, 2010), connection=connection)
    assert [record.n for record in pipeline.records(2010)] == list(range(2010))


@WAL_SOURCES
def test_prepared_transactions_count_when_they_commit(pipeline):
    pipeline.start()
    with pipeline.database.connect() as connection:
        for n in (1, 2):
            connection.execute("BEGIN")
            pipeline.emit(n, connection=connection)
            connection.execute(f"PREPARE TRANSACTION 'p{n}'")
        pipeline.emit(3)
        connection.execute("ROLLBACK PREPARED 'p1'")
        connection.execute("COMMIT PREPARED 'p2'")
    assert pipeline.numbers(2) == [3, 2]
