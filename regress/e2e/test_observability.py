"""Logs, metrics, probes and alert rules."""

import json
import re
import subprocess
from datetime import datetime

import pytest

from harness.events import TOO_LARGE
from harness.paths import ROOT
from harness.process import run as run_program

RULES = ROOT / "shipper/deploy/prometheus"


def assert_promtool_accepts(run):
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=run.get("/metrics")[1], text=True, capture_output=True, check=False
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def wait_for_readiness(run, status):
    run.wait_until(lambda: run.get("/readyz")[0] == status, f"/readyz to answer {status}", ignore=OSError)


def test_alert_rules_pass_their_tests_and_have_runbook_sections():
    assert "SUCCESS" in run_program(["promtool", "test", "rules", RULES / "alerts.test.yml"])
    assert "SUCCESS" in run_program(["promtool", "check", "config", RULES / "prometheus.yml"])
    rules = (RULES / "alerts.yml").read_text()
    alerts = re.findall(r"alert: (\w+)", rules)
    assert re.findall(r"runbook\.md#(\w+)", rules) == [alert.lower() for alert in alerts]
    assert re.findall(r"^## (\w+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE) == alerts


@pytest.mark.core
def test_metrics_count_what_happened(strict_pipeline):
    pipeline = strict_pipeline
    run = pipeline.start()
    pipeline.emit_many(range(10), "sound")
    pipeline.emit(10, padding=TOO_LARGE)
    pipeline.emit_many(range(11, 13))
    for name, value in {
        "events_delivered_total": 10,
        "delivery_latency_seconds_count": 10,
        "events_retried_total": 5,
        "events_failed_total": 1,
        "events_held_total": 2,
        "aggregates_held": 1,
        "dead_letters": 3,
        "oldest_undelivered_age_seconds": 0,
        "connected": 2,
        "leader": 1,
        "stream_stalled": 0,
        "slot_lost": 0,
        "slot_recoveries_total": 0,
        "upkeep_failing": 0,
    }.items():
        run.wait_for_metric(f"outbox_{name}", value, slot=pipeline.slot)
    assert run.metric("outbox_dead_letters", state="failed") == 1
    assert run.metric("outbox_partitions_ahead") in (29, 30)
    assert run.metric("outbox_slot_wal_held_bytes") > 0
    assert run.metric("outbox_slot_wal_headroom_bytes") == pytest.approx(20 << 30, rel=0.05)
    assert run.get("/readyz")[0] == 200
    assert_promtool_accepts(run)

    rules = (RULES / "alerts.yml").read_text()
    for name in set(re.findall(r"(?<![:\w])outbox_\w+", rules)):
        assert run.metric(name) is not None, f"the alert rules use {name}"
    assert run.metric("outbox_delivery_latency_seconds_bucket", le="0.5") is not None


def test_dead_letters_are_reported_by_whoever_leads_until_they_are_resolved(strict_pipeline):
    pipeline = strict_pipeline
    leader, standby = pipeline.start(), pipeline.start(until="standby")
    pipeline.emit(1, padding=TOO_LARGE)
    leader.wait_for_metric("outbox_dead_letters", 1)
    assert standby.metric("outbox_dead_letters") is None
    assert_promtool_accepts(standby)

    leader.kill()
    # A zero on the way would clear the alert.
    standby.wait_until(lambda: standby.metric("outbox_dead_letters") is not None, "a count of dead letters")
    assert standby.metric("outbox_dead_letters") == 1
    pipeline.shipper.command("dlq", "discard", str(pipeline.dead_letters()[0]["id"]))
    standby.wait_for_metric("outbox_dead_letters", 0)


def test_probes_with_both_servers_frozen(pipeline, postgres, kafka):
    run = pipeline.start()
    wait_for_readiness(run, 200)
    assert run.get("/elsewhere")[0] == 404
    kafka.brokers[0].freeze()
    postgres.freeze()
    newcomer = pipeline.start(until=None)
    wait_for_readiness(newcomer, 503)
    wait_for_readiness(run, 503)
    for process in (run, newcomer):
        assert process.get("/livez")[0] == 200
        assert process.metric("outbox_connected", server="postgres") == 0
        assert_promtool_accepts(process)

    postgres.thaw()
    kafka.heal()
    pipeline.emit(1)
    assert pipeline.numbers(1) == [1]
    wait_for_readiness(run, 200)
    wait_for_readiness(newcomer, 200)


def test_an_event_that_waits_makes_the_leader_unready_and_the_log_stays_short(pipeline, kafka):
    run = pipeline.start()
    with kafka.unreachable():
        pipeline.emit(1)
        wait_for_readiness(run, 503)
        assert "kafka" in run.get("/readyz")[1].lower()
        assert run.get("/livez")[0] == 200
        assert run.metric("outbox_stream_stalled") == 1
        assert run.metric("outbox_connected", server="kafka") == 0
        assert run.metric("outbox_oldest_undelivered_age_seconds") > 0
        assert 0 < len(re.findall(" (warning|error): ", run.log)) < 15
    wait_for_readiness(run, 200)
    assert pipeline.numbers(1) == [1]
    run.wait_for_metric("outbox_stream_stalled", 0)
    assert run.metric("outbox_delivery_latency_seconds_bucket", le="0.5") == 0


def test_a_repeated_fault_is_logged_once(pipeline, postgres):
    run = pipeline.start("--dsn", pipeline.database.dsn(dbname=f"{pipeline.slot}_absent"), until="does not exist")
    run.wait_until(lambda: postgres.log.count(f"{pipeline.slot}_absent") >= 4, "several attempts")
    assert run.log.count("does not exist") == 1


def test_a_flood_of_dead_letters_does_not_flood_the_log(pipeline):
    pipeline.route_by_type()
    run = pipeline.start()
    pipeline.emit_many(range(300), spread=300, aggregate_type="bad name")
    pipeline.wait_for_dead_letters(*["failed"] * 300)
    assert " error: " in run.log
    assert len(run.log.splitlines()) < 150


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_each_log_entry_is_one_line_without_secrets_or_payloads(strict_pipeline, database, log_format):
    pipeline = strict_pipeline
    pipeline.shipper.options |= {"log-format": log_format, "dsn": database.dsn(password="secret-of-postgres")}
    run = pipeline.start("-X", "sasl.password=secret-of-kafka")
    # PostgreSQL's own error quotes the row that it refuses.
    database.execute("ALTER TABLE outbox_dlq ADD CONSTRAINT refusing CHECK (false)")
    payload = json.dumps({"a": "secret-of-customer", "padding": "x" * 2 * TOO_LARGE})
    pipeline.emit(1, 'two\nlines "\x1b[31m', payload=payload)
    run.wait_for_log("refusing")
    database.execute("ALTER TABLE outbox_dlq DROP CONSTRAINT refusing")
    [letter] = pipeline.wait_for_dead_letters("failed")
    run.wait_for_log(letter["event_id"])
    served = run.get("/metrics")[1] + run.get("/readyz")[1]
    assert run.stop() == 0

    reports = [pipeline.shipper.command(command, status=None).text for command in ("check", "status")]
    assert "secret-of" not in "".join([run.text, served, *reports])
    assert "\x1b" not in run.log
    assert run.output == ""
    text_line = re.compile(r"(?P<time>\S+) (?P<level>\w+): (?P<message>.+)")
    entries = [json.loads(line) if log_format == "json" else text_line.fullmatch(line) for line in run.log.splitlines()]
    assert all(datetime.fromisoformat(entry["time"]).tzinfo and entry["message"] for entry in entries)
    assert {"info", "error"} <= {entry["level"] for entry in entries} <= {"info", "warning", "error"}
