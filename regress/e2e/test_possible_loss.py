"""When a recovery may miss events because their rows are gone, the shipper says so, or asks first."""

from datetime import datetime

import pytest

from advice import refusal, run_command, status
from harness import Pipeline, Postgres, wait_for
from losses import FINISHED, advance_slot, drop_slot, wait_for_watermark

ACKNOWLEDGE = "init --acknowledge-loss"
TODAY = "SELECT tableoid::regclass::text FROM outbox_events"
REMOVALS = {
    "deleted": "DELETE FROM outbox_events",
    "truncated": "TRUNCATE outbox_events",
    "dropped": "DROP TABLE {}",
    "detached": "ALTER TABLE outbox_events DETACH PARTITION {}; ALTER TABLE {} RENAME TO archive",
}


def remove(pipeline, how="deleted"):
    """Inserts an event and removes its row, and returns once the statistics show that."""
    with pipeline.database.connect() as connection:
        pipeline.emit(-1, "removed", connection=connection)
        partition = connection.execute(TODAY).fetchone()[0]
        connection.execute(REMOVALS[how].replace("{}", partition))
        connection.execute("SELECT pg_stat_force_next_flush()")
    pipeline.database.execute("SELECT outbox.create_partitions('outbox_events', current_date - 1, current_date + 1)")


def possible_loss(pipeline):
    return status(pipeline)["possible_loss"]


@pytest.mark.parametrize("how", REMOVALS)
def test_rows_removed_before_the_slot_was_lost_are_reported(pipeline, how):
    remove(pipeline, how)
    assert "cannot be recovered" in pipeline.shipper.command("check").output
    assert possible_loss(pipeline) is None
    drop_slot(pipeline)
    assert how in possible_loss(pipeline)["cause"]


@pytest.mark.core
@pytest.mark.sources("decoder", "pgoutput")
def test_the_report_has_the_span_and_stands_until_it_is_acknowledged(pipeline, database):
    running = pipeline.start()
    pipeline.emit(0)
    wait_for_watermark(pipeline)
    assert running.stop() == 0
    committed = database.value("SELECT now()")
    remove(pipeline)
    pipeline.emit(1)
    drop_slot(pipeline)
    running = pipeline.start()
    running.wait_for_log("may be lost")
    assert pipeline.numbers(2) == [0, 1]
    assert running.stop() == 0

    running = pipeline.start()
    running.wait_for_metric("outbox_possible_loss", 1)
    loss = possible_loss(pipeline)
    span = [datetime.fromisoformat(loss[edge]) for edge in ("from", "until")]
    assert span[0] <= committed <= span[1]
    assert (span[1] - span[0]).total_seconds() < 120
    served = [running.metric("outbox_possible_loss_time_seconds", edge=edge) for edge in ("from", "until")]
    assert served == [edge.timestamp() for edge in span]
    assert loss["from"] in pipeline.shipper.command("status").output
    run_command(pipeline, pipeline.shipper.command("check", status=1).output)
    assert possible_loss(pipeline) is None
    pipeline.shipper.command("check")
    pipeline.emit(2)
    assert pipeline.numbers(3) == [0, 1, 2]
    running.wait_for_metric("outbox_possible_loss", 0)


def test_rows_removed_while_the_recovery_waits_for_kafka_count(pipeline, kafka):
    drop_slot(pipeline)
    with kafka.unreachable():
        running = pipeline.start(until="the slot is lost")
        remove(pipeline)
    running.wait_for_log(FINISHED)
    assert possible_loss(pipeline)


def test_upkeep_and_rewrites_raise_no_alarm(pipeline, database):
    database.execute("SELECT outbox.create_partitions('outbox_events', '2001-01-01', '2001-01-01')")
    running = pipeline.start("--no-upkeep")
    pipeline.emit(0, created_at="2001-01-01")
    wait_for_watermark(pipeline)
    assert running.stop() == 0
    pipeline.emit(1)
    assert "dropped partition" in pipeline.shipper.command("maintain").log
    database.execute("VACUUM FULL outbox_events")
    drop_slot(pipeline)
    pipeline.start()
    assert pipeline.numbers(2) == [0, 1]
    assert possible_loss(pipeline) is None
    assert "cannot be recovered" not in pipeline.shipper.command("check").output


def test_removals_from_before_the_last_delivery_raise_no_alarm(pipeline, database):
    remove(pipeline)
    running = pipeline.start()

    def settled_since():
        pipeline.emit(0)
        return database.value("SELECT settled_at > doubted_at FROM outbox.slots")

    wait_for(settled_since, "delivery to pass the removal")
    assert running.stop() == 0
    drop_slot(pipeline)
    pipeline.start()
    assert possible_loss(pipeline) is None


@pytest.mark.sources("poll")
def test_pruning_by_a_polling_slot_raises_no_alarm_on_a_streaming_one(bare_pipeline, database, kafka):
    bare_pipeline.init("--prune-published")
    with Pipeline(database, kafka) as streaming:
        streaming.slot = streaming.shipper.options["slot"] = f"{database.name}_stream"
        streaming.use_table(bare_pipeline.table)
        streaming.init()
        running = streaming.start()
        streaming.emit(0, published_at="2001-01-01")
        wait_for_watermark(streaming)
        assert running.stop() == 0
        bare_pipeline.shipper.command("maintain")
        counted = "SELECT pg_stat_get_tuples_deleted('polled_events'::regclass)"
        wait_for(lambda: database.value(counted), "the row to be pruned")
        drop_slot(streaming)
        assert possible_loss(streaming) is None


def test_a_crash_loses_the_statistics_but_not_the_knowledge(kafka):
    with (
        Postgres() as server,
        Pipeline(server.create_database(), kafka) as untouched,
        Pipeline(server.create_database(), kafka) as emptied,
    ):
        untouched.init()
        emptied.init()
        remove(emptied)
        drop_slot(emptied)
        assert emptied.start().stop() == 0
        emptied.init("--acknowledge-loss")
        remove(emptied)
        server.restart("immediate")
        drop_slot(untouched)
        drop_slot(emptied)
        assert possible_loss(untouched) is None
        assert "statistics" in possible_loss(emptied)["cause"]


def interrupt_recovery(pipeline):
    pipeline.database.execute("UPDATE outbox.slots SET recovering = true")


def break_coverage(pipeline):
    pipeline.database.execute("UPDATE outbox.slots SET coverage = NULL")


def ship_existing(pipeline):
    pipeline.shipper.command("drop")
    pipeline.emit(1)
    pipeline.init("--ship-existing")


@pytest.mark.parametrize("reason", [interrupt_recovery, break_coverage, advance_slot, ship_existing])
def test_a_valid_slot_with_the_only_copy_is_not_replaced_unasked(pipeline, reason):
    pipeline.writer.noise()
    reason(pipeline)
    remove(pipeline)
    pipeline.emit(2)
    before = pipeline.slot_state()["restart_lsn"]
    running = pipeline.start(until=None)
    question = refusal(running, "the only copy")
    assert "the only copy" in pipeline.shipper.command("check", status=1).text
    assert pipeline.slot_state()["restart_lsn"] == before
    run_command(pipeline, question)
    running.wait_for_log("streaming")
    assert pipeline.numbers(1) == [2]
    assert possible_loss(pipeline) is None


def test_it_is_asked_again_just_before_the_slot_is_dropped(pipeline, kafka):
    interrupt_recovery(pipeline)
    before = pipeline.slot_state()["restart_lsn"]
    with kafka.unreachable():
        running = pipeline.start(until="the slot is lost")
        remove(pipeline)
    refusal(running, ACKNOWLEDGE)
    assert pipeline.slot_state()["restart_lsn"] == before


def test_a_change_of_source_asks_first_too(pipeline):
    remove(pipeline)
    pipeline.emit(1)
    message = pipeline.shipper.command("init", "--source", "pgoutput", status=2).log
    assert status(pipeline)["source"] == "decoder"
    run_command(pipeline, message)
    pipeline.start("--source", "pgoutput")
    assert pipeline.numbers(1) == [1]
