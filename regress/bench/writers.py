"""The sections on what the application's own transactions pay."""

import time
from collections.abc import Iterator

from bench import Figures, Table
from bench.measure import SETTLING_SECONDS, latency_figures
from bench.outbox import PEAK_LOAD, Outbox
from bench.relays import ShipperRelay
from bench.rig import Rig, medians
from harness import Process

PASSES = 8
DAYS_PER_PASS = 5
TODAY = "(now() AT TIME ZONE 'UTC')::date"


def _transactions(pgbench: Process) -> Iterator[tuple[float, float]]:
    """The end and the duration of each, from when it was due. Needs --log."""
    if pgbench.wait(120) != 0:
        raise RuntimeError(f"pgbench failed:\n{pgbench.log}")
    for log in pgbench.log_file.parent.glob("pgbench_log.*"):
        for line in log.read_text().splitlines():
            _, _, duration, _, seconds, microseconds, *_ = map(int, line.split())
            yield seconds + microseconds / 1e6, duration / 1e6


def _add_expired_days(outbox: Outbox, days: int) -> None:
    outbox.database.execute(f"SELECT outbox.create_partitions('outbox_events', {TODAY} - 7 - %s, {TODAY})", [days])
    outbox.database.execute(
        """INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload, created_at)
           SELECT 'order0', n, 'OrderPlaced', payload, now() - (8 + n %% %s) * interval '1 day'
           FROM event_shape, generate_series(1, %s::int) AS n""",
        [days, outbox.rig.events(200_000)],
    )


def _partitions(outbox: Outbox) -> int:
    return int(outbox.database.value("SELECT count(*) FROM outbox.partitions('outbox_events')"))


def _remove_future_days(outbox: Outbox, days: int) -> None:
    query = "SELECT partition::text FROM outbox.partitions('outbox_events') ORDER BY day DESC LIMIT %s"
    outbox.database.execute(f"DROP TABLE {', '.join(outbox.database.column(query, [days]))}")


def upkeep(rig: Rig) -> Table:
    """The duration of orders during passes of `maintain`, and during equally long times one second later."""
    # There is a pass every other second. Each drops five days, and the first also makes twenty.
    passes = 2 if rig.quick else PASSES
    busy: list[tuple[float, float]] = []
    with Outbox(rig) as outbox:
        usual = _partitions(outbox)
        _add_expired_days(outbox, passes * DAYS_PER_PASS)
        _remove_future_days(outbox, 20)
        relay = ShipperRelay(outbox, "decoder", "--no-upkeep")
        with relay.fresh_topics(), relay.running():
            pgbench = outbox.pgbench(*PEAK_LOAD, "--log", f"--time={SETTLING_SECONDS + 2 * passes}")
            time.sleep(SETTLING_SECONDS)
            settled = time.time()
            for left in reversed(range(passes)):
                began = time.time()
                outbox.shipper.command("maintain", "--retention", f"{7 + left * DAYS_PER_PASS}d", *relay.options)
                busy.append((began, time.time()))
                time.sleep(max(0, began + 2 - time.time()))
            transactions = [(end, took) for end, took in _transactions(pgbench) if end > settled]
        if _partitions(outbox) != usual:
            raise AssertionError(f"upkeep left {_partitions(outbox)} partitions, not {usual}")

    def window(began: float, ended: float) -> Figures:
        own = [took for end, took in transactions if end > began and end - took < ended]
        return {"events": len(own)} | latency_figures(own)

    return {
        label: medians([window(began + later, ended + later) for began, ended in busy])
        for label, later in (("Between passes", 1), ("During upkeep", 0))
    }


def _mean_order_ms(outbox: Outbox, synchronous_commit: str) -> float:
    count = f"--transactions={outbox.rig.events(4000)}"
    pgbench = outbox.pgbench("--log", count, settings=f"-c synchronous_commit={synchronous_commit}")
    durations = [took for _, took in _transactions(pgbench)]
    return sum(durations) / len(durations) * 1000


def require_events(rig: Rig) -> Table:
    """The mean duration of one client's orders, with and without `outbox.require_events`."""
    table: Table = {}
    with Outbox(rig) as plain, Outbox(rig) as guarded:
        guarded.database.execute("SELECT outbox.require_events('orders', 'order0', 'id')")
        for mode in ("on", "off"):
            runs = [
                {"plain_ms": _mean_order_ms(plain, mode), "guarded_ms": _mean_order_ms(guarded, mode)}
                for _ in range(rig.repeats)
            ]
            table[f"synchronous_commit {mode}"] = medians(runs)
    return table
