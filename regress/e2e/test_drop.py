"""`drop` removes the slot for good, but not events with it."""

from datetime import UTC, datetime, timedelta

import pytest

from harness import stays

pytestmark = pytest.mark.sources("decoder", "pgoutput")


def test_removes_a_drained_slot_and_says_when_partitions_run_out(pipeline):
    running = pipeline.start()
    pipeline.emit(1)
    pipeline.records(1)
    assert running.stop() == 0
    pipeline.writer.noise()
    message = pipeline.shipper.command("drop").text
    assert pipeline.slot_state() is None
    assert pipeline.database.rows("SELECT FROM pg_publication") == []
    today = datetime.now(UTC).date()
    assert any(str(today + timedelta(days)) in message for days in (30, 31)), message


def test_refuses_with_events_undelivered_unless_forced(pipeline):
    pipeline.emit(1)
    assert "--force" in pipeline.shipper.command("drop", status=1).text
    assert pipeline.slot_state()
    pipeline.shipper.command("drop", "--force")
    assert pipeline.slot_state() is None


def test_run_does_not_bring_the_slot_back_before_init(pipeline):
    pipeline.shipper.command("drop")
    running = pipeline.start(until="init")
    stays(lambda: running.running and pipeline.slot_state() is None, "there is no slot", 2)
    pipeline.init()
    running.wait_for_log("streaming")
    pipeline.emit(1)
    assert pipeline.numbers(1) == [1]


def test_a_running_shipper_lets_go_and_does_not_recover_the_slot(pipeline):
    running = pipeline.start()
    pipeline.emit(1)
    pipeline.records(1)
    pipeline.shipper.command("drop")
    running.wait_for_log("was dropped; run outbox-shipper init")
    stays(lambda: running.running and pipeline.slot_state() is None, "there is no slot", 1)
