"""The database moves: to a promoted standby, or through a dump."""

import contextlib

import pytest

from harness import Database, Pipeline, Postgres, wait_for
from harness.consumer import first_copies, numbers_by_key
from harness.events import TOO_LARGE
from harness.ports import HOST
from losses import LOST, WAITING, assert_complete, open_transaction, traffic, wait_for_watermark

pytestmark = [pytest.mark.core, pytest.mark.sources("decoder", "pgoutput")]


@pytest.fixture
def primary():
    with Postgres() as server:
        yield server


@pytest.fixture
def own_pipeline(primary, kafka, source):
    """On a server that the test may ruin."""
    with Pipeline(primary.create_database(), kafka, source) as pipeline:
        pipeline.init()
        yield pipeline


def move(pipeline, database):
    pipeline.database = database
    pipeline.use_table(pipeline.table)


def list_both_hosts(pipeline, first, second):
    pipeline.shipper.options["dsn"] = pipeline.database.dsn(host=f"{HOST},{HOST}", port=f"{first.port},{second.port}")


def prepare_event(pipeline):
    """The only kind of open transaction that outlives its server."""
    with pipeline.database.connect() as connection:
        connection.execute("BEGIN")
        pipeline.emit(0, "prepared", connection=connection)
        connection.execute("PREPARE TRANSACTION 'slow'")


def fail_over(pipeline, primary, standby):
    primary.stop("immediate")
    standby.promote()
    move(pipeline, Database(standby.port, pipeline.database.name))


def test_a_running_shipper_follows_a_promotion(own_pipeline, primary, kafka):
    pipeline = own_pipeline
    with primary.standby() as standby:
        list_both_hosts(pipeline, standby, primary)
        running = pipeline.start()
        pipeline.emit_many(range(50), "settled")
        wait_for_watermark(pipeline)
        with kafka.unreachable():
            with traffic(pipeline):
                prepare_event(pipeline)
                pipeline.emit_many(range(100), "backlog")
            standby.catch_up()
            fail_over(pipeline, primary, standby)
            running.wait_for_log(LOST)
        with traffic(pipeline):
            running.wait_for_log(WAITING)
            pipeline.database.execute("COMMIT PREPARED 'slow'")
            running.wait_for_log("streaming", 2)
        assert_complete(pipeline)
        assert len([record for record in pipeline.records() if record.key == b"settled"]) == 50


def test_a_standby_that_lagged_reuses_ids_and_positions_without_loss(own_pipeline, primary):
    pipeline = own_pipeline
    with primary.standby() as standby:
        list_both_hosts(pipeline, primary, standby)
        running = pipeline.start()
        pipeline.emit(0)
        standby.catch_up()
        standby.stop()
        for n in range(50):
            pipeline.emit(n, "discarded by the failover")
        wait_for_watermark(pipeline)
        primary.stop("immediate")
        running.freeze()
        standby.start()
        fail_over(pipeline, primary, standby)
        pipeline.emit(1)
        running.thaw()
        running.wait_for_log("streaming", 2)
        pipeline.emit(2)
        assert numbers_by_key(first_copies(pipeline.records(53)))["a"] == [0, 1, 2]


def synchronize_slot(pipeline, primary, standby):
    """Returns once the standby has a lasting copy of the slot."""
    primary.admin.execute("SELECT pg_create_physical_replication_slot('standby', true)")
    standby.admin.execute(f"ALTER SYSTEM SET primary_conninfo = '{primary.admin.dsn()}'")
    syncing = {"primary_slot_name": "standby", "hot_standby_feedback": "on", "sync_replication_slots": "on"}
    standby.configure(syncing, restart=True)
    primary.configure({"synchronized_standby_slots": "standby"})

    def synchronized():
        primary.admin.execute("SELECT pg_log_standby_snapshot()")
        pipeline.emit(next(numbers), "nudge")
        standby.catch_up()
        return standby.admin.value("SELECT synced AND NOT temporary FROM pg_replication_slots")

    numbers = iter(range(10_000))
    wait_for(synchronized, "the slot to be synchronized")


def test_the_backlog_survives_a_failover_by_slot_sync_where_the_server_has_it(own_pipeline, primary):
    pipeline = own_pipeline
    has_slot_sync = primary.major >= 17
    with primary.standby() as standby:
        list_both_hosts(pipeline, primary, standby)
        running = pipeline.start()
        if has_slot_sync:
            synchronize_slot(pipeline, primary, standby)
        with traffic(pipeline):
            prepare_event(pipeline)
            pipeline.records(10)
            assert running.stop() == 0
            pipeline.emit_many(range(100), "backlog")
        standby.catch_up()
        fail_over(pipeline, primary, standby)
        with traffic(pipeline):
            running = pipeline.start(until="streaming" if has_slot_sync else LOST)
            pipeline.database.execute("COMMIT PREPARED 'slow'")
            running.wait_for_log("streaming")
        assert_complete(pipeline)
        assert (LOST in running.log) != has_slot_sync
        assert pipeline.slot_state().get("failover", False) == has_slot_sync


@pytest.mark.parametrize("into", ["the same cluster", "another cluster"])
def test_dump_and_restore_loses_nothing(own_pipeline, primary, kafka, into):
    pipeline = own_pipeline
    kafka.configure_topic(pipeline.topic, {"max.message.bytes": TOO_LARGE // 2})
    # The old watermark must lie above the restored rows' transaction ids, where it would hide them.
    burn_ids = "DO $$ BEGIN FOR i IN 1..%s LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$"
    pipeline.database.execute(burn_ids % 2000)
    running = pipeline.start()
    pipeline.emit(-1, "discarded", padding=TOO_LARGE)
    [letter] = pipeline.wait_for_dead_letters("failed")
    pipeline.shipper.command("dlq", "discard", str(letter["id"]))
    pipeline.emit_many(range(50))
    wait_for_watermark(pipeline)
    assert running.stop() == 0
    pipeline.emit_many(range(50, 100))
    dump = primary.directory / "dump"
    primary.tool("pg_dump", "-Fc", "-f", dump, "-d", pipeline.database.dsn())
    primary.drop_database(pipeline.database)

    with contextlib.nullcontext(primary) if into == "the same cluster" else Postgres() as target:
        move(pipeline, target.create_database(pipeline.database.name))
        target.tool("pg_restore", "--exit-on-error", "-d", pipeline.database.dsn(), dump)
        pipeline.database.execute(burn_ids % 4000)
        pipeline.shipper.options["dsn"] = pipeline.database.dsn()
        pipeline.start(until="init --ship-existing").kill()
        pipeline.init("--ship-existing")
        with traffic(pipeline):
            with open_transaction(pipeline):
                running = pipeline.start(until=WAITING)
            running.wait_for_log("streaming")
        assert [letter["state"] for letter in pipeline.dead_letters()] == ["discarded"]
        pipeline.database.execute("DELETE FROM outbox_events WHERE aggregate_id = 'discarded'")
        assert_complete(pipeline)
        wait_for_watermark(pipeline)
