"""The sections in which Kafka is partly down or refuses records, or the slot is lost."""

import time

from bench import Figures, Table
from bench.cluster import Cluster, Distance
from bench.measure import (
    SETTLING_SECONDS,
    appended,
    latency_figures,
    ship_backlog,
    ship_live,
    wait_for_progress,
)
from bench.outbox import Outbox, Shape
from bench.relays import DECODER, ShipperRelay
from bench.rig import Rig
from bench.witness import Witness
from harness import Consumer, wait_for
from harness.consumer import first_copies

POISON_PERIOD_SECONDS = 10
POISON_EVENT = """
    INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload)
    VALUES ('order0', gen_random_uuid(), 'Oversized', to_jsonb(repeat('x', 2000000)))
"""


def dead_partition(rig: Rig) -> Table:
    """Live orders, while the only broker of one of twelve partitions is dead for five minutes."""
    with Cluster(3) as cluster, rig.using(cluster.direct, Distance()), Outbox(rig) as outbox:
        relay, doomed = ShipperRelay(outbox), cluster.kafka.brokers[2]
        [topic] = relay.topics
        cluster.kafka.create_topic(topic, assignment=[[doomed.id], *[[number % 2] for number in range(11)]])
        with relay.running():
            relay.wait_until_ready()
            with outbox.peak_load():
                time.sleep(rig.seconds(10))
                began = time.time()
                doomed.kill()
                time.sleep(300 / (15 if rig.quick else 1))
                ended = time.time()
            doomed.start()
            commits = outbox.commit_times()
            relay.process.wait_for_metric("outbox_events_delivered_total", len(commits))
            resident = relay.resident_bytes() / 1e6
        with Consumer(cluster.kafka.client_config, topic) as consumer:
            records = {int(record.key or b""): record for record in first_copies(consumer.drain(300))}
        if records.keys() != commits.keys() or _dead_letters(outbox, "failed", "held", "delivered"):
            raise AssertionError("the events in Kafka are not those that were committed, or some were dead letters")
    flowing = [number for number, at in commits.items() if began <= at < ended and records[number].partition != 0]
    delays = [records[number].timestamp_ms / 1000 - commits[number] for number in flowing]
    return {"The other partitions": {"events": len(delays), "resident_mb": resident} | latency_figures(delays)}


def _dead_letters(outbox: Outbox, *states: str) -> int:
    return int(outbox.database.value("SELECT count(*) FROM outbox_dlq WHERE state = ANY (%s)", [list(states)]))


def poison(rig: Rig) -> Table:
    """Live orders, when every 10 s another event is too large for the broker."""
    count = 1 if rig.quick else 2
    with Outbox(rig) as outbox:

        def write_poison() -> None:
            for _ in range(count):
                outbox.database.execute(POISON_EVENT)
                time.sleep(POISON_PERIOD_SECONDS / (2 if rig.quick else 1))

        figures = ship_live(ShipperRelay(outbox), write_poison)
        if (failed := _dead_letters(outbox, "failed")) != count:
            raise AssertionError(f"{count} poison events left {failed} dead letters")
    return {DECODER: figures}


def _hold_forbidden_topic(relay: ShipperRelay) -> Figures:
    """Covers the orders that commit once the shipper has given the topic up and caught up."""
    outbox = relay.outbox
    with outbox.peak_load():
        relay.process.wait_until(lambda: _dead_letters(outbox, "held"), "a dead letter")
        time.sleep(SETTLING_SECONDS)
        began = time.time()
        time.sleep(relay.rig.seconds(5))
        ended = time.time()
    commits = outbox.commit_times()
    wait_for_progress(relay, lambda: _dead_letters(outbox, "held"), len(commits))
    query = """SELECT event_number(event_id::uuid), extract(epoch FROM pg_xact_commit_timestamp(xmin))::float8
               FROM outbox_dlq"""
    with outbox.database.connect() as connection:
        stored: dict[int, float] = dict(connection.execute(query).fetchall())
    delays = [stored[number] - at for number, at in commits.items() if began <= at < ended]
    return {"order_rate": len(delays) / (ended - began)} | latency_figures(delays)


def forbidden_topic(rig: Rig) -> Table:
    """Live orders for a topic that an ACL denies. Latency is to the commit of the row in `outbox_dlq`."""
    with Outbox(rig) as outbox:
        relay = ShipperRelay(outbox)
        with relay.fresh_topics():
            [topic] = relay.topics
            rig.kafka.forbid(topic)
            with relay.running():
                figures = _hold_forbidden_topic(relay)
                rig.kafka.permit(topic)
                commits = outbox.commit_times()
                wait_for_progress(relay, relay.records, len(commits))
            with Witness(relay, "append") as witness:
                witness.times(commits)
    return {DECODER: figures}


def retries(rig: Rig) -> Table:
    """50,000 aggregates, each with a failed and a held event, are corrected and sent by `dlq retry --all`."""
    events = rig.events(100_000)
    with Outbox(rig, Shape(aggregates=events // 2)) as outbox:
        relay = ShipperRelay(outbox)
        # The name is too long for Kafka.
        relay.arguments = ["--topic", "x" * 248 + "{aggregate_type}"]
        outbox.write_backlog(events, 1000)
        with relay.fresh_topics(), relay.running():
            began = time.time()
            wait_for_progress(relay, lambda: _dead_letters(outbox, "failed", "held"), events)
            storing = time.time() - began
            outbox.database.execute("UPDATE outbox_dlq SET topic = %s", relay.topics)
            began = time.time()
            outbox.shipper.command("dlq", "retry", "--all", "--timeout", "5m", *relay.options, timeout=330)
            wait_for(lambda: _dead_letters(outbox, "delivered") == events, "all to be delivered")
            retrying = time.time() - began
            appended(relay, began)
            resident = relay.resident_bytes() / 1e6
    phases = {"Dead-lettering": storing, "Retrying": retrying}
    return {
        label: {"events": events, "rate": events / seconds, "total_s": seconds, "resident_mb": resident}
        for label, seconds in phases.items()
    }


def _lose_slot(relay: ShipperRelay) -> None:
    relay.outbox.wait_for_release(relay.slot)
    relay.outbox.database.execute("SELECT pg_drop_replication_slot(%s)", [relay.slot])


def _time_of(relay: ShipperRelay, text: str) -> float:
    """When a line reaches the log, more exactly than `wait_for_log` tells."""
    deadline = time.monotonic() + 120
    while text not in relay.process.log:
        if time.monotonic() > deadline:
            raise TimeoutError(f"no {text!r} in the log:\n{relay.process.log}")
        time.sleep(0.005)
    return time.monotonic()


def _pass_over_settled_rows(relay: ShipperRelay) -> float:
    """Seconds that a recovery takes when the relay has already shipped every row."""
    unsettled = "SELECT count(*) FROM event_shape WHERE outbox.may_be_unsettled(xmin, outbox.watermark(%s))"
    # A row that is newer than every event stands in for them.
    relay.outbox.database.execute("UPDATE event_shape SET topics = topics")
    with relay.fresh_topics():
        with relay.running():
            wait_for(lambda: relay.outbox.database.value(unsettled, [relay.slot]) == 0, "the watermark")
        _lose_slot(relay)
        with relay.running():
            began = _time_of(relay, "slot is lost")
            seconds = _time_of(relay, "recovery finished") - began
        if resent := relay.records():
            raise AssertionError(f"{resent} settled events were sent again")
    return seconds


def _scan_sequentially(outbox: Outbox) -> float:
    with outbox.database.connect(options="-c max_parallel_workers_per_gather=0 -c enable_indexscan=off") as connection:
        began = time.monotonic()
        connection.execute("SELECT count(*) FROM outbox_events")
        return time.monotonic() - began


def recovery(rig: Rig) -> Table:
    """A backlog is streamed, and recovered from the table. Then a slot that has shipped everything is lost."""
    events = rig.events(5_000_000)
    with Outbox(rig) as outbox:
        streaming, recovering = ShipperRelay(outbox), ShipperRelay(outbox)
        _lose_slot(recovering)
        outbox.write_backlog(events, 1000)
        table = {"Streaming": ship_backlog(streaming), "Recovery": ship_backlog(recovering)}
        scans = {"Passing over settled rows": _pass_over_settled_rows(streaming)}
        scans["Sequential scan"] = _scan_sequentially(outbox)
    # The backend that scanned is gone before its time can be read.
    del table["Recovery"]["database_cpu_us"]
    return table | {label: {"events": events, "rate": events / took, "total_s": took} for label, took in scans.items()}
