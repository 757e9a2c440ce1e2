"""The sections that set the shipper beside Debezium."""

import contextlib
import time
from functools import partial

from bench import Figures, Table
from bench.ceilings import create_drain_slots, drain_all, peek_all
from bench.measure import SETTLING_SECONDS, CpuMeter, ship_backlog, ship_live, ship_steadily
from bench.outbox import ORDERS, Outbox, Shape
from bench.relays import (
    BASELINE,
    CONTENDERS,
    DEBEZIUM_DEFAULTS,
    DEBEZIUM_FOR_LATENCY,
    DEBEZIUM_FOR_RATE,
    DECODER,
    PGOUTPUT,
    POLL,
    DebeziumRelay,
    Entries,
    entered,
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


def race(rig: Rig, shape: Shape, entries: Entries, events: int, per_transaction: int, *, drains: bool = False) -> Table:
    """Writes a backlog, which the entries ship in turn. Those of one label give a median."""
    with contextlib.ExitStack() as stack:
        # The poll source marks its rows and another release has its own schema, so each has a database to itself.
        homes = {label: (label == POLL, label == BASELINE) for label, _ in entries}
        outboxes = {
            (polled, of_baseline): stack.enter_context(Outbox(rig, shape, polled=polled, of_baseline=of_baseline))
            for polled, of_baseline in set(homes.values())
        }
        runs: dict[str, list[Figures]] = {label: [] for label in homes}
        relays = []
        # A slot reads every database's WAL, so it is made only just before its own backlog is written.
        for home, outbox in outboxes.items():
            own = [(turn, label, make(outbox)) for turn, (label, make) in enumerate(entries) if homes[label] == home]
            relays += own
            if drains and not any(home):
                create_drain_slots(outbox)
            outbox.write_backlog(rig.events(events), per_transaction)
        for _, label, relay in sorted(relays, key=lambda entry: entry[0]):
            runs[label].append(ship_backlog(relay))
        table = {label: medians(own) for label, own in runs.items()}
        return table | drain_all(outboxes[False, False]) | peek_all(outboxes[False, False]) if drains else table


def steadily(rig: Rig, entries: Entries, seconds: float, shape: Shape = ORDERS) -> Table:
    table: Table = {}
    for label, contender in entries:
        with Outbox(rig, shape, polled=label == POLL, of_baseline=label == BASELINE) as outbox:
            table[label] = ship_steadily(contender(outbox), seconds)
    return table


def warm_up(rig: Rig, with_debezium: bool) -> None:
    """The broker and Connect reach their full speed only after about half a million events."""
    race(rig, ORDERS, entered(rig, *[DEBEZIUM_FOR_RATE if with_debezium else DECODER] * 2 * rig.repeats), 100_000, 2)
    steadily(rig, entered(rig, DEBEZIUM_FOR_LATENCY if with_debezium else DECODER), 8)


def _backlog(rig: Rig, events: int, per_transaction: int) -> Table:
    # Interleaved, so that a slow spell of the machine is shared.
    labels = [DECODER, BASELINE, PGOUTPUT, DEBEZIUM_FOR_RATE] * rig.repeats + [DEBEZIUM_DEFAULTS]
    table = race(rig, ORDERS, entered(rig, *labels), events, per_transaction, drains=True)
    return table | race(rig, ORDERS, entered(rig, POLL), events // 2, per_transaction)


def backlog(rig: Rig) -> Table:
    """A backlog of one-order transactions on loopback. The "Drain" rows only read a slot, and so bound any relay."""
    return _backlog(rig, 200_000, 1)


def bulk_backlog(rig: Rig) -> Table:
    """A backlog of 1,000-event transactions on loopback."""
    return _backlog(rig, 300_000, 1000)


def steady(rig: Rig) -> Table:
    """Live orders on loopback. A JVM keeps the heap that a backlog gave it, so only a new one shows what they need."""
    table = steadily(rig, entered(rig, *CONTENDERS), 10)
    if not rig.with_debezium:
        return table
    with rig.new_worker() as worker:
        return table | steadily(rig, [(FRESH_DEBEZIUM, partial(DebeziumRelay, tuning={}, worker=worker))], 4)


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
    """Live orders while one `UPDATE` changes 2,000,000 rows of another table, and for 5 s after it."""
    table: Table = {}
    for label, _ in entered(rig, DECODER, PGOUTPUT, DEBEZIUM_FOR_LATENCY):
        with Outbox(rig) as outbox:
            table[label] = _beside_update(outbox, label)
    return table


def idle(rig: Rig) -> Table:
    """No writes at all."""
    table: Table = {}
    for label, contender in entered(rig, *CONTENDERS):
        with Outbox(rig, polled=label == POLL, of_baseline=label == BASELINE) as outbox:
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
    """Backlogs of other payloads, keys and topics on loopback, one run each."""
    table: Table = {}
    for name, (shape, events, per_transaction) in SHAPES.items():
        runs = race(rig, shape, entered(rig, DECODER, BASELINE, DEBEZIUM_FOR_RATE), events, per_transaction)
        table |= {f"{name}: {label}": figures for label, figures in runs.items()}
    return table
