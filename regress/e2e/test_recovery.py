"""A lost slot is replaced, and what it held is resent from the table."""

import json
import signal

import pytest

from harness import stays, wait_for
from losses import (
    FINISHED,
    LOST,
    WAITING,
    advance_slot,
    assert_complete,
    drop_slot,
    invalidate_slot,
    open_transaction,
    recreate_slot,
    traffic,
    unsettled_rows,
    wait_for_watermark,
)

both_streams = pytest.mark.sources("decoder", "pgoutput")


def start_stuck_in_recovery(pipeline, kafka, count):
    """Returns a shipper that has sent some of a backlog from the table, and cannot send the rest before `heal`."""
    pipeline.emit_many(range(count), spread=10, padding=1000)
    drop_slot(pipeline)
    kafka.proxies[0].delay = 0.05
    running = pipeline.start(until="events from the table")
    pipeline.records(1)
    kafka.proxies[0].refuse()
    assert FINISHED not in running.log
    return running


@both_streams
@pytest.mark.parametrize(
    ("lose", "reason"),
    [(invalidate_slot, "invalidated"), (drop_slot, "does not exist"), (advance_slot, "someone else")],
    ids=["invalidated", "dropped", "advanced"],
)
def test_nothing_is_lost_with_the_slot(pipeline, postgres, lose, reason):
    running = pipeline.start()
    with traffic(pipeline):
        with open_transaction(pipeline):
            pipeline.records(20)
            assert running.stop() == 0
            pipeline.emit_many(range(100), "backlog")
            lose(pipeline, postgres)
            running = pipeline.start(until=WAITING)
        running.wait_for_log("streaming")
        pipeline.emit(100, "backlog")
    assert_complete(pipeline)
    assert LOST in running.log
    assert reason in running.log
    assert running.metric("outbox_slot_recoveries_total") == 1


@both_streams
def test_a_slot_that_someone_else_recreated_counts_as_lost(pipeline):
    with traffic(pipeline):
        pipeline.emit_many(range(100))
        recreate_slot(pipeline)
        running = pipeline.start()
    assert_complete(pipeline)
    assert "someone else" in running.log


@both_streams
def test_invalidation_under_a_connected_shipper_while_kafka_is_away(pipeline, postgres, kafka):
    running = pipeline.start()
    with traffic(pipeline):
        with open_transaction(pipeline):
            pipeline.records(10)
            with kafka.unreachable():
                pipeline.emit_many(range(100), "backlog")
                invalidate_slot(pipeline, postgres)
                running.wait_for_log(LOST)
                running.wait_for_metric("outbox_slot_lost", 1)
                # A new slot would only hold WAL until it was lost too.
                stays(lambda: pipeline.slot_state()["wal_status"] == "lost", "recovery waits for Kafka", 1)
                assert running.get("/readyz")[0] == 503
            running.wait_for_log(WAITING)
        running.wait_for_log("streaming", 2)
    assert_complete(pipeline)
    assert pipeline.dead_letters() == []
    running.wait_for_metric("outbox_slot_lost", 0)


@both_streams
def test_settled_events_are_not_resent(pipeline, postgres):
    running = pipeline.start()
    pipeline.emit_many(range(100))
    wait_for_watermark(pipeline)
    running.kill()
    pipeline.emit_many(range(100, 110))
    invalidate_slot(pipeline, postgres)
    running = pipeline.start()
    assert "sending 10 events" in running.log
    assert [record.n for record in pipeline.records(110)] == list(range(110))


def test_the_watermark_follows_traffic_and_then_stops_writing(pipeline):
    def watermark():
        return int(pipeline.database.value("SELECT watermark::text FROM outbox.slots") or 0)

    def row_version():
        return pipeline.database.value("SELECT xmin::text FROM outbox.slots")

    pipeline.start()
    with traffic(pipeline):
        begun = int(pipeline.database.value("SELECT pg_current_xact_id()::text"))
        wait_for(lambda: watermark() > begun, "the watermark to move")
    wait_for_watermark(pipeline)
    versions = {row_version()}
    stays(lambda: versions.add(row_version()) or len(versions) <= 2, "the slot's row is left alone", 3)


def test_the_watermark_waits_for_an_open_transaction_and_then_catches_up(pipeline):
    running = pipeline.start()
    with open_transaction(pipeline):
        for n in range(3):
            pipeline.wait_until_confirmed(pipeline.emit_tracked(n))
        assert unsettled_rows(pipeline) == 3
        running.kill()
    drop_slot(pipeline)
    pipeline.start()
    assert_complete(pipeline)
    wait_for_watermark(pipeline)


def test_the_watermark_never_passes_an_undelivered_event(pipeline, kafka):
    running = pipeline.start()
    with kafka.unreachable():
        pipeline.emit(0)
        stays(lambda: unsettled_rows(pipeline) == 1, "the event counts as unsettled", 5)
        running.kill()
    drop_slot(pipeline)
    pipeline.start()
    assert pipeline.numbers(1) == [0]


@both_streams
def test_a_crash_in_mid_recovery_loses_nothing(pipeline, kafka):
    with traffic(pipeline):
        start_stuck_in_recovery(pipeline, kafka, 40_000).kill()
        kafka.heal()
        running = pipeline.start()
    assert_complete(pipeline)
    assert "a recovery has not finished" in running.log


def test_a_crash_of_postgres_in_mid_recovery_loses_nothing(pipeline, postgres, kafka):
    running = start_stuck_in_recovery(pipeline, kafka, 40_000)
    postgres.restart("immediate")
    kafka.heal()
    running.wait_for_log("streaming")
    assert_complete(pipeline)


@pytest.mark.parametrize("lose", [invalidate_slot, recreate_slot], ids=["invalidated", "recreated"])
def test_losing_the_new_slot_too_loses_nothing(pipeline, postgres, kafka, lose):
    with traffic(pipeline):
        running = start_stuck_in_recovery(pipeline, kafka, 40_000)
        pipeline.emit_many(range(100), "meanwhile")
        lose(pipeline, postgres)
        kafka.heal()
        running.wait_for_log("streaming")
    assert_complete(pipeline)
    assert running.log.count(FINISHED) == 2
    assert len([record for record in pipeline.records() if record.key.startswith(b"a")]) == 40_000


def test_recovery_shows_its_progress_and_keeps_no_backlog_in_memory(pipeline, kafka):
    running = start_stuck_in_recovery(pipeline, kafka, 100_000)
    running.wait_for_log("still to be read from the table")
    wait_for(lambda: 0 < running.metric("outbox_recovery_events_remaining") < 100_000, "some to be read")
    assert json.loads(pipeline.shipper.command("status", "--json", status=None).output)["recovering"]
    kafka.heal()
    running.wait_for_log(FINISHED)
    running.wait_for_metric("outbox_events_delivered_total", 100_000)
    running.wait_for_metric("outbox_recovery_events_remaining", 0)
    assert running.sanitized or running.peak_rss() < 64 << 20


def test_a_stop_while_the_new_slot_waits_for_a_transaction_loses_nothing(pipeline):
    drop_slot(pipeline)
    with open_transaction(pipeline):
        assert pipeline.start(until=WAITING).stop() == 0
        running = pipeline.start(until=LOST)
    running.wait_for_log("streaming")
    assert_complete(pipeline)


def test_the_roles_own_timeouts_do_not_end_a_slow_recovery(pipeline, database, kafka):
    role = f"{database.name}_hurried"
    database.execute(f"CREATE ROLE {role} LOGIN SUPERUSER")
    for name in database.column("SELECT name FROM pg_settings WHERE name ~ '(statement|transaction|session)_timeout'"):
        database.execute(f"ALTER ROLE {role} SET {name} = '1s'")
    pipeline.shipper.options["dsn"] = database.dsn(user=role)
    running = start_stuck_in_recovery(pipeline, kafka, 40_000)
    scanning = (
        "SELECT now() - xact_start > '1.5s' FROM pg_stat_activity WHERE usename = %s AND query ~ 'ORDER BY.*ctid'"
    )
    wait_for(lambda: database.value(scanning, [role]), "the scan to outlast the timeouts")
    kafka.heal()
    running.wait_for_log(FINISHED)
    assert running.log.count(LOST) == 1


def test_a_stop_in_mid_recovery_finishes_it_and_repeats_nothing(pipeline, kafka):
    running = start_stuck_in_recovery(pipeline, kafka, 40_000)
    running.signal(signal.SIGTERM)
    running.wait_for_log("stopping")
    kafka.heal()
    assert running.wait() == 0
    assert FINISHED in running.log
    assert LOST not in pipeline.start().log
    assert len(pipeline.records(40_000)) == 40_000


@pytest.mark.soak
def test_a_recovery_lets_go_of_its_snapshot_during_an_outage(pipeline, kafka):
    running = start_stuck_in_recovery(pipeline, kafka, 100_000)
    scans = "SELECT count(*) FROM pg_stat_activity WHERE query ~ '^SELECT.*ORDER BY.*ctid$'"
    assert pipeline.database.value(scans) == 1
    running.wait_for_log("stood still for a minute", timeout=90)
    wait_for(lambda: pipeline.database.value(scans) == 0, "the scan to end")
    kafka.heal()
    running.wait_for_log("streaming")
    assert_complete(pipeline)
