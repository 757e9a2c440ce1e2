"""Several replicas: one ships, and another takes over when it stops, dies or freezes."""

import contextlib
import itertools
import os
import threading

import pytest

from containers import stop_pid_1
from harness import Proxy, stays, wait_for
from harness.consumer import first_copies, numbers_by_key
from harness.events import TOO_LARGE

AGGREGATES = 7
AS_PID_1 = ["unshare", *([] if os.getuid() == 0 else ["--map-current-user"]), "--pid", "--kill-child", "--mount-proc"]


@contextlib.contextmanager
def steady_writes(pipeline):
    """Yields the growing list of committed numbers."""
    written, done = [], threading.Event()

    def write():
        with pipeline.database.connect() as connection:
            for n in itertools.count():
                pipeline.emit(n, f"a{n % AGGREGATES}", connection=connection)
                written.append(n)
                if done.wait(0.005):
                    return

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield written
    finally:
        done.set()
        thread.join()


def assert_complete(pipeline, written):
    expected = {f"a{start}": written[start::AGGREGATES] for start in range(AGGREGATES)}
    assert numbers_by_key(first_copies(pipeline.records(len(written)))) == expected


def wait_for_flow(pipeline, written):
    pipeline.records(len(written) + AGGREGATES)


@pytest.mark.core
@pytest.mark.sources
@pytest.mark.parametrize("fault", ["stop", "kill"])
def test_the_standby_takes_over(pipeline, fault):
    leader = pipeline.start()
    standby = pipeline.start(until="standby")
    with steady_writes(pipeline) as written:
        wait_for_flow(pipeline, written)
        assert standby.get("/readyz")[0] == 200
        assert (leader.metric("outbox_leader"), standby.metric("outbox_leader")) == (1, 0)
        assert standby.metric("outbox_events_delivered_total") == 0
        getattr(leader, fault)()
        wait_for_flow(pipeline, written)
    assert_complete(pipeline, written)
    standby.wait_for_metric("outbox_leader", 1)
    if fault == "stop":
        assert (leader.status, len(pipeline.records())) == (0, len(written))


@pytest.mark.sources("decoder", "poll")
def test_a_frozen_leader_is_replaced_and_breaks_nothing_when_it_wakes(strict_pipeline, kafka):
    pipeline = strict_pipeline
    leader = pipeline.start()
    standby = pipeline.start(until="standby")
    with steady_writes(pipeline) as written:
        # It freezes with events in hand, one of them poison.
        with kafka.unreachable():
            pipeline.emit(-1, "poisoned", padding=TOO_LARGE)
            leader.wait_until(lambda: leader.metric("outbox_oldest_undelivered_age_seconds") > 0.5, "events in hand")
            leader.freeze()
        [letter] = pipeline.wait_for_dead_letters("failed")
        pipeline.shipper.command("dlq", "discard", str(letter["id"]))
        epoch = pipeline.database.value("SELECT epoch FROM outbox.slots")

        leader.thaw()
        leader.wait_for_log("standby")
        wait_for_flow(pipeline, written)
    assert_complete(pipeline, written)
    assert [row["state"] for row in pipeline.dead_letters()] == ["discarded"]
    assert pipeline.database.value("SELECT epoch FROM outbox.slots") == epoch
    assert (leader.metric("outbox_leader"), standby.metric("outbox_leader")) == (0, 1)
    leader.wait_until(lambda: leader.metric("outbox_dead_letters") is None, "the former leader to stop reporting")

    standby.stop()
    pipeline.emit(-2, "poisoned")
    assert -2 in pipeline.numbers(len(written) + 1)


def test_six_replicas_through_a_rolling_restart(pipeline, database):
    replicas = [pipeline.start(), *(pipeline.start(until="standby") for _ in range(5))]
    senders = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'walsender'"
    assert database.value(senders) == 1

    with steady_writes(pipeline) as written:
        for old in list(replicas):
            new = pipeline.start(until=None)
            new.wait_until(lambda new=new: new.get("/readyz")[0] == 200, "the new replica to be ready", ignore=OSError)
            assert old.stop() == 0
            replicas = [*replicas[1:], new]
            wait_for_flow(pipeline, written)
    assert_complete(pipeline, written)
    assert len(pipeline.records()) == len(written)
    assert sum(replica.metric("outbox_leader") for replica in replicas) == 1


def test_pid_1_drains_and_hands_over(pipeline):
    leader = pipeline.shipper.spawn("run", wrapper=AS_PID_1)
    leader.wait_for_log("streaming")
    pipeline.start(until="standby")
    with steady_writes(pipeline) as written:
        wait_for_flow(pipeline, written)
        assert stop_pid_1(leader) == 0
        wait_for_flow(pipeline, written)
    assert_complete(pipeline, written)
    assert len(pipeline.records()) == len(written)


def test_pid_1_stops_while_it_is_still_connecting(pipeline, database):
    with Proxy(database.port) as silent:
        silent.black_hole()
        run = pipeline.shipper.spawn("run", "--dsn", database.dsn(port=silent.port), wrapper=AS_PID_1)
        run.wait_until(lambda: run.get("/livez")[0] == 200, "/livez", ignore=OSError)
        assert run.get("/readyz")[0] == 503
        assert stop_pid_1(run) == 0


def test_a_rollout_with_kafka_down_confirms_nothing_undelivered(pipeline, kafka):
    leader = pipeline.start()
    with kafka.unreachable():
        commit = pipeline.emit_tracked(1)
        leader.wait_until(lambda: leader.metric("outbox_oldest_undelivered_age_seconds"), "the event in hand")
        standby = pipeline.start(until="standby")
        wait_for(lambda: standby.get("/readyz")[0] == 200, "the standby to be ready")
        assert leader.stop() == 0
        standby.wait_for_metric("outbox_leader", 1)
        stays(lambda: not pipeline.has_confirmed(commit.after), "the event is not confirmed", 1.5)
    assert pipeline.numbers(1) == [1]
