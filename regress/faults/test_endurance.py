"""Half an hour of the reference load, with bursts, faults and upkeep. ENDURANCE_SECONDS sets another length."""

import datetime
import functools
import itertools
import os
from random import Random

import pytest

from faults.gauges import Gauge, growth
from faults.schedule import KAFKA_FAULTS, POSTGRES_FAULTS, Fault, Part, Step, make_plan
from faults.stage import PATIENCE, Stage
from faults.trial import SEED, Trial
from faults.writers import BACKDATED, Load
from harness import wait_for

SECONDS = float(os.environ.get("ENDURANCE_SECONDS", "1800"))
# Also how often upkeep runs.
RETENTION = max(5, int(SECONDS / 60))
# A leak of eight bytes for each event would exceed these.
SHIPPER_SLACK_MB = 8
WALSENDER_SLACK_MB = 2
# Connections to brokers are opened on demand, and the shipper has three clients.
SHIPPER_SLACK_DESCRIPTORS = 6
WALSENDER_SLACK_DESCRIPTORS = 2


def make_work_for_upkeep(days_back, connection):
    """Makes an expired partition with events in it, and takes away the furthest one."""
    today = datetime.datetime.now(datetime.UTC).date()
    expired = today - datetime.timedelta(days=next(days_back))
    with connection.transaction():
        connection.execute("SELECT outbox.create_partitions('outbox_events', %s, %s)", [expired, expired])
        connection.execute("SELECT write_events(100, %s::text::int4range, 0, %s)", [BACKDATED, expired])
    connection.execute(f"DROP TABLE IF EXISTS outbox_events_{today + datetime.timedelta(days=30):y%Ym%md%d}")
    return 2 * RETENTION


class Watch:
    def __init__(self, stage):
        self.shipper = Gauge("shipper", stage.instances[0].pid, "VmRSS")
        self.walsender = None

    def follow_walsender(self, stage, _rng):
        """Its pages of shared buffers are left out: they grow with what it has touched, not with what it keeps."""
        position = stage.database.value("SELECT pg_current_wal_lsn()")
        caught_up = "SELECT active_pid FROM pg_replication_slots WHERE confirmed_flush_lsn > %s"
        pid = wait_for(lambda: stage.database.value(caught_up, [position]), "a walsender", PATIENCE)
        self.walsender = Gauge("walsender", pid, "RssAnon")

    def sample(self, _connection):
        self.shipper.sample()
        if self.walsender:
            self.walsender.sample()
        return 1


def plan_for(watch):
    """Kafka's faults go on throughout. PostgreSQL's end after a third, and from then on one walsender serves."""
    rng = Random(SEED)
    [database_lane] = make_plan(rng, POSTGRES_FAULTS, ["decoder"], SECONDS / 3, int(SECONDS / 150))
    database_lane.append(Step(SECONDS / 3, Fault(watch.follow_walsender, Part.POSTGRES), "decoder", 0))
    return [database_lane, *make_plan(rng, KAFKA_FAULTS, ["decoder"], SECONDS, int(SECONDS / 40))]


@pytest.mark.soak
@pytest.mark.timeout(SECONDS + 1200)
def test_memory_and_descriptors_stay_flat(cluster, capsys):
    load = Load(rate=1100, poison_share=1 / 11_000, burst_period=SECONDS / 12, burst_seconds=SECONDS / 360)
    with Stage(cluster, "decoder", instances=1, options={"retention": f"{RETENTION}s"}) as stage:
        watch = Watch(stage)
        jobs = [watch.sample, functools.partial(make_work_for_upkeep, itertools.count(10))]
        [outcome] = Trial([stage], load, plan_for(watch), SECONDS, jobs).run()
        log = stage.instances[0].log
    created, dropped = log.count("partitions of public.outbox_events"), log.count("dropped partition")
    with capsys.disabled():
        print("", outcome, watch.shipper, watch.walsender, sep="\n")
        print(f"upkeep created partitions {created} times, and dropped {dropped}")

    assert not outcome.verdict.violations
    assert outcome.letters["delivered"] > 0
    assert created >= 2
    # The first seven are those that init made for the past week.
    assert dropped >= 7 + 2
    assert growth(watch.shipper.megabytes) <= SHIPPER_SLACK_MB
    assert growth(watch.shipper.descriptors) <= SHIPPER_SLACK_DESCRIPTORS
    assert growth(watch.walsender.megabytes) <= WALSENDER_SLACK_MB
    assert growth(watch.walsender.descriptors) <= WALSENDER_SLACK_DESCRIPTORS
