"""The sections that set the shipper beside Debezium."""

import time
from collections.abc import Mapping
from functools import partial

from bench import Figures, Table
from bench.ceilings import create_drain_slots, drain_all, peek_all
from bench.measure import SETTLING_SECONDS, CpuMeter, ship_backlog, ship_live, ship_steadily
from bench.outbox import Outbox, Shape
from bench.relays import (
    CONTENDERS,
    DEBEZIUM_DEFAULTS,
    DEBEZIUM_FOR_LATENCY,
    DEBEZIUM_FOR_RATE,
    DECODER,
    PGOUTPUT,
    POLL,
    Contender,
    DebeziumRelay,
    tuning,
)
from bench.rig import Rig, medians

FRESH_DEBEZIUM = "Debezium, defaults, new JVM"
# Each shape with its number of events, and of events in a transaction.
SHAPES = {
    "100 B payloads": (Shape(payload_bytes=100), 150_000, 1000),
    "10 kB payloads": (Shape(payload_bytes=10_000), 15_000, 100),
    "500 kB payloads": (Shape(payload_bytes=500_000), 300, 10),
    "1 MB payloads": (Shape(payload_bytes=1_000_000), 200, 10),
    "One hot aggregate": (Shape(aggregates=1), 150_000, 1000),
    "200 topics": (Shape(topics=200, partitions=1), 150_000, 1000),
    "96 partitions": (Shape(partitions=96), 150_000, 1000),
}


def race(outbox: Outbox, entries: list[tuple[str, Contender]], events: int, per_transaction: int) -> Table:
    """Writes one backlog, which the entries ship in turn. Those of one label give a median."""
    relays = [(label, contender(outbox)) for label, contender in entries]
    outbox.write_backlog(outbox.rig.events(events), per_transaction)
    runs: dict[str, list[Figures]] = {}
    for label, relay in relays:
        runs.setdefault(label, []).append(ship_backlog(relay))
    return {label: medians(own) for label, own in runs.items()}


def entered(*labels: str) -> list[tuple[str, Contender]]:
    return [(label, CONTENDERS[label]) for label in labels]


def steadily(rig: Rig, contenders: Mapping[str, Contender], seconds: float) -> Table:
    table: Table = {}
    for label, contender in contenders.items():
        with Outbox(rig, polled=label == POLL) as outbox:
            table[label] = ship_steadily(contender(outbox), seconds)
    return table


def warm_up(rig: Rig, with_debezium: bool) -> None:
    """The broker and Connect reach their full speed only after about half a million events."""
    with Outbox(rig) as outbox:
        race(outbox, entered(*[DEBEZIUM_FOR_RATE if with_debezium else DECODER] * 2 * rig.repeats), 100_000, 2)
    steadily(rig, dict(entered(DEBEZIUM_FOR_LATENCY if with_debezium else DECODER)), 8)


def _backlog(rig: Rig, events: int, per_transaction: int) -> Table:
    # Interleaved, so that a slow spell of the machine is shared.
    labels = [DECODER, PGOUTPUT, DEBEZIUM_FOR_RATE] * rig.repeats + [DEBEZIUM_DEFAULTS]
    with Outbox(rig) as outbox:
        create_drain_slots(outbox)
        table = race(outbox, entered(*labels), events, per_transaction) | drain_all(outbox) | peek_all(outbox)
    with Outbox(rig, polled=True) as outbox:
        return table | race(outbox, entered(POLL), events // 2, per_transaction)


def backlog(rig: Rig) -> Table:
    return _backlog(rig, 200_000, 1)


def bulk_backlog(rig: Rig) -> Table:
    return _backlog(rig, 300_000, 1000)


def steady(rig: Rig) -> Table:
    table = steadily(rig, CONTENDERS, 10)
    # A JVM keeps the heap that a backlog gave it, so only a new one shows what this load needs.
    with rig.new_worker() as worker:
        return table | steadily(rig, {FRESH_DEBEZIUM: partial(DebeziumRelay, tuning={}, worker=worker)}, 4)


def _beside_update(outbox: Outbox, label: str) -> Figures:
    database = outbox.database
    database.execute("CREATE TABLE accounts (id integer, balance integer, note text)")
    fill = "INSERT INTO accounts SELECT n, 0, repeat('x', 84) FROM generate_series(1, %s::int) AS n"
    database.execute(fill, [outbox.rig.events(2_000_000)])
    relay = CONTENDERS[label](outbox)

    def update() -> None:
        database.execute("UPDATE accounts SET balance = balance + 1")
        # A large transaction is replayed, and does most of its harm, after its commit.
        time.sleep(outbox.rig.seconds(5))

    figures = ship_live(relay, update)
    outbox.wait_for_release(relay.slot)
    spilled = database.value("SELECT spill_bytes FROM pg_stat_replication_slots WHERE slot_name = %s", [relay.slot])
    return figures | {"spilled_mb": spilled / 1e6}


def unrelated_update(rig: Rig) -> Table:
    table: Table = {}
    for label in (DECODER, PGOUTPUT, DEBEZIUM_FOR_LATENCY):
        with Outbox(rig) as outbox:
            table[label] = _beside_update(outbox, label)
    return table


def idle(rig: Rig) -> Table:
    table: Table = {}
    for label, contender in CONTENDERS.items():
        with Outbox(rig, polled=label == POLL) as outbox:
            relay = contender(outbox)
            with relay.fresh_topics(), relay.running():
                relay.wait_until_ready()
                time.sleep(SETTLING_SECONDS / 2)
                meter, seconds = CpuMeter(relay), rig.seconds(3)
                time.sleep(seconds)
                own, backends = meter.seconds()
        table[label] = {"relay_cpu_percent": own / seconds * 100, "database_cpu_percent": backends / seconds * 100}
    return table


def shapes(rig: Rig) -> Table:
    table: Table = {}
    for name, (shape, events, per_transaction) in SHAPES.items():
        with Outbox(rig, shape) as outbox:
            runs = race(outbox, entered(DECODER, DEBEZIUM_FOR_RATE), events, per_transaction)
        table |= {f"{name}: {label}": figures for label, figures in runs.items()}
    return table


def _candidates(*settings: tuple[int, int, int, int]) -> dict[str, Contender]:
    label = "poll {} ms, linger {} ms, {} records, {} bytes"
    return {label.format(*values): partial(DebeziumRelay, tuning=tuning(*values)) for values in settings}


def rate_sweep(rig: Rig) -> Table:
    candidates = _candidates(
        *[(poll_ms, 20, 1024, 256 << 10) for poll_ms in (1, 5, 10, 50)],
        *[(5, 20, batch, 256 << 10) for batch in (256, 4096, 16384)],
        (5, 5, 1024, 64 << 10),
        (10, 50, 32768, 1 << 20),
    )
    table: Table = {}
    for name, events, per_transaction in (("One order", 200_000, 1), ("1,000 events", 300_000, 1000)):
        with Outbox(rig) as outbox:
            runs = race(outbox, list(candidates.items()), events, per_transaction)
        table |= {f"{name}: {label}": figures for label, figures in runs.items()}
    return table


def latency_sweep(rig: Rig) -> Table:
    pauses = ((1, 0), (1, 1), (2, 0), (5, 2))
    return steadily(rig, _candidates(*[(*pause, 2048, 16384) for pause in pauses], (1, 0, 256, 16384)), 10)
