"""The main table: the shipper at its defaults beside Debezium at its best, for each distance and shape."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from bench import Table
from bench.cluster import Cluster, Distance
from bench.comparison import race, steadily
from bench.measure import SETTLING_SECONDS, latency_figures, wait_for_progress
from bench.outbox import ORDERS, Outbox, Shape
from bench.relays import (
    BASELINE,
    DEBEZIUM_FOR_RATE,
    DECODER,
    Contender,
    DebeziumRelay,
    Entries,
    ShipperRelay,
    entered,
    tuning,
)
from bench.rig import Rig
from bench.witness import Witness

LIVE_SECONDS = 6
CANDIDATE_SECONDS = 4
NEARBY, FAR, VERY_FAR = Distance(1, 2), Distance(10, 5), Distance(50, 2)
LOOPBACK = Distance()


@dataclass(frozen=True)
class Cell:
    """Its targets are ratios to Debezium, but for `most_p99_ms`."""

    name: str
    title: str
    distance: Distance
    shape: Shape = ORDERS
    least_rate: float | None = None
    most_p99: float | None = None
    most_p99_ms: float | None = None
    per_transaction: int = 1000
    brokers: int = 1
    tls: bool = False

    @property
    def events(self) -> int:
        return 200_000 if self.per_transaction == 1 else 400_000


WIDE = Shape(partitions=48)
CELLS = [
    Cell("loopback", "Loopback, 12 partitions", LOOPBACK, ORDERS, 3, 0.5),
    Cell(
        "loopback_orders", "Loopback, 12 partitions, one-order transactions", LOOPBACK, ORDERS, 2.5, per_transaction=1
    ),
    Cell("1ms_12", "1 ms, hold 2 ms, 12 partitions", NEARBY, ORDERS, 2, 0.5),
    Cell("1ms_48", "1 ms, hold 2 ms, 48 partitions", NEARBY, WIDE, 2, 0.5),
    Cell("10ms_12", "10 ms, hold 5 ms, 12 partitions", FAR, ORDERS, 2, 1),
    Cell("10ms_48", "10 ms, hold 5 ms, 48 partitions", FAR, WIDE, 2, 1),
    Cell("10ms_topics", "10 ms, hold 5 ms, 50 topics of 12", FAR, Shape(topics=50), 2, most_p99_ms=500),
    Cell("50ms_48", "50 ms, hold 2 ms, 48 partitions", VERY_FAR, WIDE, 2, 1.2),
    Cell("10ms_hot", "10 ms, hold 5 ms, one hot aggregate", FAR, Shape(aggregates=1), 1, 1),
    Cell("4ms_topics", "4 ms, hold 1 ms, 5 topics of 6", Distance(4, 1), Shape(topics=5, partitions=6)),
    Cell("25ms_96", "25 ms, hold 10 ms, 96 partitions", Distance(25, 10), Shape(partitions=96)),
    Cell("tls", "TLS, 10 ms, no hold, 48 partitions", Distance(10), WIDE, tls=True),
    Cell("three_brokers", "Three brokers and replicas, 2 ms, 48 partitions", Distance(2), WIDE, brokers=3),
]


def _debezium(poll_ms: int, linger_ms: int, records: int, batch_bytes: int) -> tuple[str, Contender]:
    label = f"Debezium: poll {poll_ms} ms, linger {linger_ms} ms, {records} records, {batch_bytes} bytes"
    return label, partial(DebeziumRelay, tuning=tuning(poll_ms, linger_ms, records, batch_bytes))


def _rate_candidates() -> Entries:
    return [_debezium(5, 20, 1024, 256 << 10), _debezium(5, 5, 1024, 64 << 10), _debezium(5, 20, 4096, 1_000_000)]


def _latency_candidates(distance: Distance) -> Entries:
    """Its requests queue unless they are a hold apart, and five of them cover the round trip."""
    spacing = math.ceil(max(distance.hold_ms, (distance.round_trip_ms + distance.hold_ms) / 5))
    return [_debezium(1, linger, 2048, 256 << 10) for linger in sorted({0, spacing, spacing + 1})]


@contextlib.contextmanager
def _placed(rig: Rig, cell: Cell) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        cluster = rig.cluster if cell.brokers == 1 else stack.enter_context(Cluster(cell.brokers))
        route = cluster.tls if cell.tls else cluster.direct if cell.distance == LOOPBACK else cluster.far
        stack.enter_context(rig.using(route, cell.distance))
        if cell.tls or cluster is not rig.cluster:
            # This code has yet to be compiled in the JVMs.
            race(rig, cell.shape, entered(rig, DECODER, DECODER, DEBEZIUM_FOR_RATE), 200_000, 1000)
            steadily(rig, entered(rig, DECODER), LIVE_SECONDS, cell.shape)
        yield


def measure_cell(cell: Cell, rig: Rig) -> Table:
    ours = entered(rig, DECODER, BASELINE)
    for_rate, for_latency = (_rate_candidates(), _latency_candidates(cell.distance)) if rig.with_debezium else ([], [])
    # Interleaved, so that a slow spell of the machine is shared.
    entries = [entry for turn in range(3) for entry in ours * (turn < rig.repeats) + for_rate[turn : turn + 1]]
    with _placed(rig, cell):
        table = race(rig, cell.shape, entries, cell.events, cell.per_transaction)
        # Live orders are one to a transaction in any case.
        live: Table = {}
        if cell.per_transaction > 1:
            live |= steadily(rig, ours, LIVE_SECONDS, cell.shape)
            live |= steadily(rig, for_latency, CANDIDATE_SECONDS, cell.shape)
    return {f"{label}, backlog": row for label, row in table.items()} | {f"{k}, live": row for k, row in live.items()}


def distance_change(rig: Rig) -> Table:
    """Live orders on 48 partitions, while the broker moves from loopback to 10 ms with a hold of 5 ms, and back."""
    phases = [
        ("Near", LOOPBACK, 4),
        ("Far, the first 2 s", FAR, 2),
        ("Far, the next 6 s", FAR, 6),
        ("Near again, the first 13 s", LOOPBACK, 13),
        ("Near again, the next 2 s", LOOPBACK, 2),
    ]
    route = rig.cluster.far
    spans, table = {}, {}
    with rig.using(route, LOOPBACK), Outbox(rig, WIDE) as outbox:
        relay = ShipperRelay(outbox)
        with relay.fresh_topics(), Witness(relay, "arrival") as witness, relay.running():
            relay.wait_until_ready()
            with outbox.peak_load():
                time.sleep(SETTLING_SECONDS)
                for label, distance, seconds in phases:
                    route.move(distance)
                    began = time.time()
                    time.sleep(rig.seconds(seconds))
                    spans[label] = (began, time.time())
                    table[label] = relay.footprint()
            commits = outbox.commit_times()
            wait_for_progress(relay, relay.records, len(commits))
            arrivals = witness.times(commits)
    for label, (began, ended) in spans.items():
        table[label] |= latency_figures(
            [arrivals[n - 1] / 1e6 - at for n, at in commits.items() if began <= at < ended]
        )
    return table
