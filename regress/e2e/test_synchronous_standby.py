"""An event is sent only once its commit is visible, so it waits for a synchronous standby as any reader does."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness import Database, Pipeline, Postgres, stays, wait_for
from harness.ports import HOST
from losses import FINISHED, WAITING, drop_slot

pytestmark = [pytest.mark.core, pytest.mark.sources("decoder", "pgoutput")]

AWAITING = "synchronous standby has not confirmed"
WAITERS = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND datname = current_database()"


@contextlib.contextmanager
def absent_standby(postgres):
    """Yields a pool for statements whose commits wait until the block ends."""
    with ThreadPoolExecutor() as pool, postgres.configured({"synchronous_standby_names": "away"}):
        # Commits begin to wait once the checkpointer has read the setting.
        postgres.admin.execute("CHECKPOINT")
        yield pool


def await_waiter(pipeline):
    return wait_for(lambda: pipeline.database.value(WAITERS), "a commit to wait")


def emit_at_once(pipeline, n, aggregate="a"):
    with pipeline.database.connect(options="-c synchronous_commit=local") as connection:
        pipeline.emit(n, aggregate, connection=connection)


def test_the_stream_waits_in_commit_order_and_stays_alive(pipeline, postgres):
    running = pipeline.start()
    pipeline.emit(0)
    pipeline.records(1)
    with absent_standby(postgres) as pool:
        pool.submit(pipeline.emit, 1)
        await_waiter(pipeline)
        before = pipeline.wal_position()
        emit_at_once(pipeline, 2)
        running.wait_for_log(AWAITING)
        assert pipeline.numbers() == [0]
        assert not pipeline.has_confirmed(before)
        assert running.get("/livez")[0] == 200
    assert [record.n for record in pipeline.records(3)] == [0, 1, 2]
    assert running.log.count("streaming") == 1


def test_a_stop_does_not_wait_and_a_cancelled_wait_ends_ours(pipeline, postgres):
    with absent_standby(postgres) as pool:
        pool.submit(pipeline.emit, 1)
        waiter = await_waiter(pipeline)
        running = pipeline.start(until=AWAITING)
        assert running.stop() == 0
        assert "did not settle" not in running.log
        assert pipeline.records() == []
        pipeline.start()
        pipeline.database.execute("SELECT pg_cancel_backend(%s)", [waiter])
        assert pipeline.numbers(1) == [1]


def test_a_prepared_transaction_waits_at_its_commit(pipeline, postgres):
    running = pipeline.start()
    with pipeline.database.connect() as connection:
        connection.execute("BEGIN; SAVEPOINT inner_work")
        pipeline.emit(1, connection=connection)
        connection.execute("PREPARE TRANSACTION 'two-phase'")
    with absent_standby(postgres) as pool:
        pool.submit(pipeline.database.execute, "COMMIT PREPARED 'two-phase'")
        running.wait_for_log(AWAITING)
        assert pipeline.records() == []
    assert pipeline.numbers(1) == [1]


def test_the_snapshot_of_a_recovery_waits_too(pipeline, postgres):
    """A new slot waits for the transactions that are open at two moments. One that commits after the second, and
    before the slot is ready, is in its snapshot alone."""

    def waits_for(connection):
        xid = connection.execute("SELECT pg_current_xact_id()::xid::text").fetchone()[0]
        blocked = "SELECT true FROM pg_locks WHERE NOT granted AND transactionid::text = %s"
        return lambda: wait_for(lambda: pipeline.database.value(blocked, [xid]), "the slot to wait")

    drop_slot(pipeline)
    local = {"options": "-c synchronous_commit=local"}
    with pipeline.database.connect(**local) as first, pipeline.database.connect(**local) as second:
        with absent_standby(postgres) as pool:
            first.execute("BEGIN")
            await_first = waits_for(first)
            running = pipeline.start("--no-upkeep", until=None)
            await_first()
            second.execute("BEGIN")
            await_second = waits_for(second)
            first.execute("COMMIT")
            await_second()
            pool.submit(pipeline.emit, 1)
            await_waiter(pipeline)
            second.execute("COMMIT")
            # The newest minor releases wait by themselves, before they export the snapshot.
            running.wait_until(lambda: AWAITING in running.log or WAITING in running.log, "the wait")
            stays(lambda: "sending" not in running.log and not pipeline.records(), "nothing is sent", 1)
        running.wait_for_log(FINISHED)
    assert "sending 1 events" in running.log
    assert pipeline.numbers(1) == [1]


def test_a_failover_leaves_no_event_without_its_row(kafka, source):
    def write(aggregate):
        with contextlib.suppress(psycopg.OperationalError), pipeline.database.connect() as connection:
            for n in range(1_000_000):
                pipeline.emit(n, aggregate, connection=connection)
                if stopping.wait(0.005):
                    return

    stopping = threading.Event()
    with Postgres() as primary, Pipeline(primary.create_database(), kafka, source) as pipeline:
        pipeline.init()
        with primary.standby() as standby, ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
            stack.callback(primary.stop, "immediate")
            stack.callback(stopping.set)
            primary.configure({"synchronous_standby_names": "walreceiver"})
            ports = f"{primary.port},{standby.port}"
            pipeline.shipper.options["dsn"] = pipeline.database.dsn(host=f"{HOST},{HOST}", port=ports)
            running = pipeline.start()
            writers = 4
            for writer in range(writers):
                pool.submit(write, f"writer{writer}")
            pipeline.records(200)
            # The standby is cut off first, so each writer's last commit is in the primary's WAL alone.
            standby.stop("immediate")
            wait_for(lambda: len(pipeline.database.column(WAITERS)) == writers, "every writer to wait")
            stays(lambda: len(pipeline.database.column(WAITERS)) == writers, "the writers wait", 1)
            primary.stop("immediate")
            standby.start()
            standby.promote()
            running.wait_for_log("streaming", 2)

            promoted = Database(standby.port, pipeline.database.name)
            rows = set(promoted.column("SELECT event_id::text FROM outbox_events"))
            assert {record.event_id for record in pipeline.records(len(rows))} == rows
