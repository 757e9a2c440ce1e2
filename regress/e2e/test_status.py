"""`status`, as text and as JSON."""

import json
import re

import pytest

from harness import wait_for
from harness.events import TOO_LARGE


def report(pipeline):
    return json.loads(pipeline.shipper.command("status", "--json").output)


def lines(pipeline):
    return dict(re.findall(r"^(.+?): +(.+)$", pipeline.shipper.command("status").output, re.MULTILINE))


def test_before_init_and_for_another_slot(shipper):
    assert "outbox-shipper init" in shipper.command("status", status=2).log
    shipper.command("init")
    refusal = shipper.command("status", "--json", "--slot", "another", status=2)
    assert "another" in refusal.log
    assert refusal.output == ""


@pytest.mark.core
def test_wal_that_piles_up_without_a_shipper(pipeline):
    pipeline.emit(1)
    pipeline.writer.noise(3)
    status = report(pipeline)
    assert (status["slot"], status["source"], status["table"]) == (pipeline.slot, "decoder", "public.outbox_events")
    assert (status["running"], status["lag_seconds"], status["slot_lost"]) == (False, None, None)
    assert 3e6 < status["lag_bytes"] <= status["wal_held_bytes"]
    assert status["wal_headroom_bytes"] == pytest.approx(20 << 30, rel=0.01)
    time_left = status["wal_headroom_bytes"] / status["wal_bytes_per_second"]
    assert status["seconds_until_wal_limit"] == pytest.approx(time_left, rel=0.01)
    assert status["partition_days_ahead"] in (29, 30)

    text = lines(pipeline)
    assert text["Shipper"] == "not running"
    assert re.fullmatch(r"time unknown .+; [\d.]+\sMiB of WAL", text["Lag"])
    assert re.fullmatch(r"[\d.]+\sMiB; headroom 20.0\sGiB", text["WAL held"])
    assert re.match(r"Kafka can stay down for [\d.]+ (minutes|hours|days) at", text["Time left"])
    assert text["Partitions"] in ("29 days ahead", "30 days ahead")


@pytest.mark.sources("decoder", "poll")
def test_lag_through_an_outage_and_dead_letters(strict_pipeline, kafka, source):
    pipeline = strict_pipeline
    pipeline.start()
    with kafka.unreachable():
        pipeline.emit(1, padding=TOO_LARGE)
        pipeline.emit_many(range(2, 4))
        wait_for(lambda: report(pipeline)["lag_seconds"], "lag")
        assert "waiting for Kafka" in wait_for(lambda: lines(pipeline).get("Trouble"), "the cause")
    pipeline.wait_for_dead_letters("failed", "held", "held")
    wait_for(lambda: report(pipeline)["lag_seconds"] == 0, "the lag to end")
    wait_for(lambda: report(pipeline)["trouble"] is None, "the trouble to end")

    status, text = report(pipeline), lines(pipeline)
    assert (status["running"], status["dead_letters"]) == (True, {"failed": 1, "held": 2, "retrying": 0})
    assert (text["Shipper"], text["Dead letters"]) == ("running", "1 failed, 2 held, 0 retrying")
    if source == "poll":
        assert (status["lag_bytes"], status["wal_held_bytes"], status["partition_days_ahead"]) == (None, None, None)
        assert (list(text), text["Lag"]) == (["Slot", "Shipper", "Lag", "Dead letters"], "0 s")


def test_unlimited_wal_and_a_lost_slot(pipeline, postgres, database):
    with postgres.configured({"max_slot_wal_keep_size": -1}):
        status, text = report(pipeline), lines(pipeline)
    assert (status["wal_headroom_bytes"], status["seconds_until_wal_limit"]) == (None, None)
    assert text["WAL held"].endswith("headroom unlimited")
    assert "Time left" not in text

    database.execute("SELECT pg_drop_replication_slot(%s)", [pipeline.slot])
    assert report(pipeline)["slot_lost"] == lines(pipeline)["Slot lost"] == "it does not exist on this server"
