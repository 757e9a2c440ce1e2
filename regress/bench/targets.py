"""The targets, judged from the figures. A comparison is always with the rival's best run."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from bench import Results, Table
from bench.grid import CELLS, LOOPBACK, Cell
from bench.outbox import ORDERS_PER_SECOND
from bench.relays import BASELINE, DEBEZIUM_FOR_LATENCY, DECODER, PGOUTPUT, POLL

Formula = Callable[[Results], float]
# A missing topic has 10 s of grace besides.
BYSTANDER_ALLOWANCES = {"100 poison": 2, "300 poison": 2, "10,000 missing topics": 12, "130,000 aggregates": 12}
BACKLOGS = {"backlog": "one-order transactions", "bulk_backlog": "1,000-event transactions"}


@dataclass(frozen=True)
class Target:
    subject: str
    formula: Formula
    bound: Literal["at least", "at most"]
    limit: float
    unit: str

    def is_met(self, measured: float) -> bool:
        return bool((operator.ge if self.bound == "at least" else operator.le)(measured, self.limit))


def best(table: Table, label_part: str, figure: str) -> float:
    """Among the rows whose label has that part. Raises KeyError if there is none."""
    values = [row[figure] for label, row in table.items() if label_part in label and figure in row]
    if not values:
        raise KeyError(label_part)
    return max(values) if figure == "rate" else min(values)


def of(section: str, label: str, figure: str) -> Formula:
    return lambda results: best(results[section], label, figure)


def versus(section: str, figure: str, ours: str = DECODER, rival: str = "Debezium") -> Formula:
    return lambda results: best(results[section], ours, figure) / best(results[section], rival, figure)


def added_walsender_cpu(section: str) -> Formula:
    def share(results: Results) -> float:
        floor, ours, theirs = (
            best(results[section], f"Drain {plugin}", "database_cpu_us")
            for plugin in ("null_decoder", "outbox_decoder", "pgoutput")
        )
        return (ours - floor) / (theirs - floor)

    return share


def largest_memory(section: str) -> Formula:
    return lambda results: max(row["resident_mb"] for label, row in results[section].items() if "Shipper" in label)


def extra_wait(label: str) -> Formula:
    def difference(results: Results) -> float:
        return of("bystanders", label, "wait_s")(results) - of("bystanders", label, "control_s")(results)

    return difference


def upkeep_delay(results: Results) -> float:
    return results["upkeep"]["During upkeep"]["p99_ms"] - results["upkeep"]["Between passes"]["p99_ms"]


def guard_cost(results: Results) -> float:
    row = results["require_events"]["synchronous_commit on"]
    return (row["guarded_ms"] / row["plain_ms"] - 1) * 100


def at_least(limit: float, unit: str, subject: str, formula: Formula) -> Target:
    return Target(subject, formula, "at least", limit, unit)


def at_most(limit: float, unit: str, subject: str, formula: Formula) -> Target:
    return Target(subject, formula, "at most", limit, unit)


TIMES = "\N{MULTIPLICATION SIGN}"
OF_DEBEZIUM = f"{TIMES} Debezium"
OF_DRAIN = f"{TIMES} bare pgoutput"
UPDATE = "unrelated_update"
OF_BASELINE = f"{TIMES} the baseline"


def cell_targets(cell: Cell) -> list[Target]:
    name, title, live = cell.name, cell.title, f"{DECODER}, live"
    limits = [
        (at_least, cell.least_rate, OF_DEBEZIUM, "rate", versus(name, "rate")),
        (at_most, cell.most_p99, OF_DEBEZIUM, "p99", versus(name, "p99_ms")),
        (at_most, cell.most_p99_ms, " ms", "p99", of(name, DECODER, "p99_ms")),
        (at_most, 20 if cell.distance == LOOPBACK else 40, " MB", "memory, live", of(name, live, "resident_mb")),
        (at_most, 128, " MB", "memory, backlog", largest_memory(name)),
    ]
    return [bound(limit, unit, f"{title}: {what}", formula) for bound, limit, unit, what, formula in limits if limit]


TARGETS = [
    *(target for cell in CELLS for target in cell_targets(cell)),
    *(
        at_most(allowance, " s", f"Extra wait behind {label}", extra_wait(label))
        for label, allowance in BYSTANDER_ALLOWANCES.items()
    ),
    *(
        at_most(5, " ms", f"p99 after COMMIT returns, {label}", of("synchronous_standby", label, "p99_ms"))
        for label in ("`decoder`, synchronous", "`pgoutput`, synchronous")
    ),
    at_most(500, " ms", "p99 beside a dead partition", of("dead_partition", "other", "p99_ms")),
    *(
        at_least(1, OF_BASELINE, f"Rate, {work}", versus(section, "rate", rival=BASELINE))
        for section, work in BACKLOGS.items()
    ),
    at_most(1, OF_BASELINE, "p99 at 1,100 orders/s", versus("steady", "p99_ms", rival=BASELINE)),
    at_least(1.3, OF_DRAIN, "Rate, one-order transactions", versus("backlog", "rate", rival="Drain pgoutput")),
    *(
        at_most(0.5, f"{TIMES} pgoutput", f"Walsender CPU that the plugin adds, {work}", added_walsender_cpu(section))
        for section, work in BACKLOGS.items()
    ),
    at_most(0.5, OF_DEBEZIUM, "p99 at 1,100 orders/s", versus("steady", "p99_ms")),
    at_most(0.05, OF_DEBEZIUM, "p99 during an unrelated UPDATE", versus(UPDATE, "p99_ms")),
    at_most(500, " ms", "p99 during an unrelated UPDATE", of(UPDATE, DECODER, "p99_ms")),
    at_most(0, " MB", "Spilled during an unrelated UPDATE", of(UPDATE, DECODER, "spilled_mb")),
    *(
        at_most(0.1, OF_DEBEZIUM, f"Shipper CPU per event, {work}", versus(section, "relay_cpu_us"))
        for section, work in {**BACKLOGS, "steady": "1,100 orders/s"}.items()
    ),
    at_most(
        0.1,
        OF_DEBEZIUM,
        "The same, with Debezium tuned for latency",
        versus("steady", "relay_cpu_us", rival=DEBEZIUM_FOR_LATENCY),
    ),
    at_most(0.5, "% of a core", "Shipper CPU when idle", of("idle", DECODER, "relay_cpu_percent")),
    at_most(20, " MB", "Memory at 1,100 orders/s", of("steady", DECODER, "resident_mb")),
    at_most(0.05, OF_DEBEZIUM, "Memory at 1,100 orders/s", versus("steady", "resident_mb")),
    *(at_most(128, " MB", f"Memory in `{name}`", largest_memory(name)) for name in (*BACKLOGS, "shapes")),
    at_most(0.05, OF_DEBEZIUM, "Memory, 1,000-event transactions", versus("bulk_backlog", "resident_mb")),
    at_most(500, " ms", "p99 of the others, with poison every 10 s", of("poison", DECODER, "p99_ms")),
    at_most(1000, " ms", "Forbidden topic: p99 to `outbox_dlq`", of("forbidden_topic", DECODER, "p99_ms")),
    at_least(10_000, "/s", "Retrying 100,000 dead letters", of("retries", "Retrying", "rate")),
    at_least(1, f"{TIMES} streaming", "Rate of a recovery", versus("recovery", "rate", "Recovery", "Streaming")),
    at_most(
        1, f"{TIMES} streaming", "Its time, start-up included", versus("recovery", "total_s", "Recovery", "Streaming")
    ),
    at_most(128, " MB", "Memory in recovery", of("recovery", "Recovery", "resident_mb")),
    at_most(2, f"{TIMES} a scan", "Passing over settled rows", versus("recovery", "total_s", "Passing", "Sequential")),
    at_most(1, " ms", "Rise in writers' p99 during upkeep", upkeep_delay),
    at_most(15, "%", "Added to an order by `require_events`", guard_cost),
    at_least(0.75, OF_DRAIN, "pgoutput source, rate", versus("backlog", "rate", PGOUTPUT, "Drain pgoutput")),
    at_least(2, OF_DEBEZIUM, "pgoutput source, rate", versus("backlog", "rate", PGOUTPUT)),
    at_most(500, " ms", "Poll source, p99 at 1,100 orders/s", of("steady", POLL, "p99_ms")),
    at_least(10 * ORDERS_PER_SECOND, "/s", "Poll source, rate", of("backlog", POLL, "rate")),
]
