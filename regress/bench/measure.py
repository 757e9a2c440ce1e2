"""The two basic measurements: a relay working off a backlog, and a relay keeping up with live orders."""

import contextlib
import ctypes
import math
import time
from collections.abc import Callable, Iterable

from bench import Figures
from bench.relays import Relay
from bench.rig import RELAY_ROLE
from bench.witness import Witness

SETTLING_SECONDS = 2
STALL_SECONDS = 60
WATCHED_PARTITIONS = 100


def cpu_seconds(pid: int) -> float:
    """Of all its threads, to the nanosecond; /proc counts only hundredths."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) != 0:
        raise ProcessLookupError(pid)
    return time.clock_gettime(clock.value)


def percentile(values: Iterable[float], rank: float) -> float:
    ordered = sorted(values)
    return ordered[math.ceil(len(ordered) * rank / 100) - 1]


def latency_figures(seconds: list[float]) -> Figures:
    return {f"p{rank}_ms": percentile(seconds, rank) * 1000 for rank in (50, 99)} | {"max_ms": max(seconds) * 1000}


class CpuMeter:
    """The CPU time that a relay and its backends use from now on."""

    def __init__(self, relay: Relay, *, from_launch: bool = False) -> None:
        self._relay = relay
        self._backends_before = {} if from_launch else self._backends()
        self._own_before = cpu_seconds(relay.process.pid)

    def _backends(self) -> dict[int, float]:
        database = self._relay.outbox.database
        query = "SELECT pid FROM pg_stat_activity WHERE usename = %s AND datname = %s"
        used = {}
        for pid in database.column(query, [RELAY_ROLE, database.name]):
            try:
                used[pid] = cpu_seconds(pid)
            except OSError:
                continue
        return used

    def seconds(self) -> tuple[float, float]:
        """The relay's, and its backends'."""
        own = cpu_seconds(self._relay.process.pid) - self._own_before
        return own, sum(used - self._backends_before.get(pid, 0) for pid, used in self._backends().items())


def per_event(cpu: tuple[float, float], events: int) -> Figures:
    return {"relay_cpu_us": cpu[0] / events * 1e6, "database_cpu_us": cpu[1] / events * 1e6}


def wait_for_progress(relay: Relay, count: Callable[[], int], goal: int) -> None:
    """Gives up only on a stall. Looks seldom, as no figure depends on when it returns."""
    reached, moved_at = 0, time.monotonic()
    while (now := count()) < goal:
        if now > reached:
            reached, moved_at = now, time.monotonic()
        if time.monotonic() - moved_at > STALL_SECONDS or not relay.process.running:
            raise TimeoutError(f"stalled at {now} of {goal}:\n{relay.process.log[-2000:]}")
        time.sleep(0.2)


def appended(relay: Relay, launched: float) -> Figures:
    """Checks that the whole backlog is in Kafka. The rate runs from the broker's first append to its last."""
    events = relay.outbox.backlog
    with Witness(relay, "append") as witness:
        times = witness.times(range(1, events + 1))
    first, last = min(times), max(times)
    return {
        "events": events,
        "rate": (events - times.count(first)) / (last - first) * 1e6,
        "startup_s": first / 1e6 - launched,
        "total_s": last / 1e6 - launched,
    }


def ship_backlog(relay: Relay) -> Figures:
    outbox = relay.outbox
    size_before = outbox.bytes_on_disk()
    with relay.fresh_topics():
        launched = time.time()
        with relay.running():
            meter = CpuMeter(relay, from_launch=True)
            wait_for_progress(relay, relay.records, outbox.backlog)
            costs = per_event(meter.seconds(), outbox.backlog) | relay.footprint()
        figures = appended(relay, launched) | costs
    return figures | {"table_growth_percent": (outbox.bytes_on_disk() / size_before - 1) * 100}


def ship_live(relay: Relay, during: Callable[[], None]) -> Figures:
    """Covers the orders that commit while `during` runs."""
    shape = relay.outbox.shape
    with contextlib.ExitStack() as stack:
        stack.enter_context(relay.fresh_topics())
        # A consumer that kept up with hundreds of partitions would take the cores from the contenders.
        watches = shape.topics * shape.partitions <= WATCHED_PARTITIONS
        witness = stack.enter_context(Witness(relay, "arrival")) if watches else None
        stack.enter_context(relay.running())
        relay.wait_until_ready()
        with relay.outbox.peak_load():
            time.sleep(SETTLING_SECONDS)
            meter, began = CpuMeter(relay), time.time()
            during()
            ended, cpu = time.time(), meter.seconds()
        commits = relay.outbox.commit_times()
        wait_for_progress(relay, relay.records, len(commits))
        footprint = relay.footprint()
        arrivals = (witness or stack.enter_context(Witness(relay, "append"))).times(commits)
    delays = [arrivals[number - 1] / 1e6 - at for number, at in commits.items() if began <= at < ended]
    return (
        {"order_rate": len(delays) / (ended - began)}
        | footprint
        | latency_figures(delays)
        | per_event(cpu, len(delays))
    )


def ship_steadily(relay: Relay, seconds: float) -> Figures:
    return ship_live(relay, lambda: time.sleep(relay.rig.seconds(seconds)))
