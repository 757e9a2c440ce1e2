"""Prints figures as tables, and fills the marked parts of the performance page."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

from bench import Results, Table
from bench.grid import CELLS
from bench.relays import DECODER
from bench.targets import TARGETS, best

GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
HEADINGS = {
    "events": "Events",
    "order_rate": "Orders/s",
    "rate": "Events/s",
    "startup_s": "Start-up, s",
    "wait_s": "Wait, s",
    "control_s": "Behind healthy events, s",
    "small_s": "Seconds",
    "large_s": "At ten times the size",
    "total_s": "In all, s",
    "p50_ms": "p50, ms",
    "p99_ms": "p99, ms",
    "max_ms": "Worst, ms",
    "relay_cpu_us": "Relay CPU, µs/event",
    "database_cpu_us": "Database CPU, µs/event",
    "relay_cpu_percent": "Relay CPU, % of a core",
    "database_cpu_percent": "Database CPU, % of a core",
    "resident_mb": "Memory, MB",
    "connections": "Connections",
    "spilled_mb": "Spilled, MB",
    "table_growth_percent": "Table growth, %",
    "plain_ms": "Without, ms",
    "guarded_ms": "With, ms",
    "runs": "Runs",
}
# The grid's two tables. Each column is a heading, a figure, and the kind of run that it is taken from.
SPEEDS = [("Events/s", "rate", "backlog"), ("p99, ms", "p99_ms", "live")]
COSTS = [
    ("CPU, µs/event", "relay_cpu_us", "backlog"),
    ("Memory live, MB", "resident_mb", "live"),
    ("In the backlog", "resident_mb", "backlog"),
]


def number(value: float) -> str:
    """Three significant digits."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{round(rounded, 4):g}"


def _markdown(headings: Sequence[str], rows: Iterable[Sequence[str]], alignment: str) -> str:
    lines = [headings, ["---", *[alignment] * (len(headings) - 1)], *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def section_table(table: Table) -> str:
    names = [name for name in HEADINGS if any(name in row for row in table.values())]
    rows = [[label, *(number(row[name]) if name in row else "" for name in names)] for label, row in table.items()]
    return _markdown(["", *(HEADINGS[name] for name in names)], rows, "---:")


def targets_table(results: Results) -> str:
    """Those that can be judged from these results."""
    rows = []
    for target in TARGETS:
        try:
            measured = target.formula(results)
        except KeyError:
            continue
        stated = f"{target.bound} {number(target.limit)}{target.unit}"
        verdict = "met" if target.is_met(measured) else "**missed**"
        rows.append([target.subject, stated, number(measured) + target.unit, verdict])
    return _markdown(["Work", "Target", "Measured", ""], rows, "---")


def _beside_debezium(table: Table, figure: str, kind: str) -> list[str]:
    runs = {label: row for label, row in table.items() if label.endswith(kind)}
    found: list[float] = []
    with contextlib.suppress(KeyError):
        found.append(best(runs, DECODER, figure))
        found.append(best(runs, "Debezium", figure))
        found.append(found[0] / found[1])
    return [*map(number, found), "", "", ""][:3]


def _comparison_table(results: Results, columns: list[tuple[str, str, str]]) -> str:
    headings = ["Broker", *(text for heading, _, _ in columns for text in (heading, "Debezium", "Ratio"))]
    rows = [
        [cell.title, *(text for _, *wanted in columns for text in _beside_debezium(results[cell.name], *wanted))]
        for cell in CELLS
        if cell.name in results
    ]
    return _markdown(headings, rows, "---:") if rows else ""


def grid_table(results: Results) -> str:
    return "\n".join(_comparison_table(results, columns) for columns in (SPEEDS, COSTS))


def _environment_table(record: dict[str, Any]) -> str:
    """One row for each distinct setting in which sections were measured."""
    sections: dict[str, list[str]] = {}
    for name, section in record.items():
        sections.setdefault(section["environment"], []).append(f"`{name}`")
    rows = [[text, "all" if len(sections) == 1 else ", ".join(names)] for text, names in sections.items()]
    return _markdown(["Measured on", "Sections"], rows, "---") if rows else ""


def results_of(record: dict[str, Any]) -> Results:
    return {name: section["table"] for name, section in record.items()}


def fill_page(page: str, record: dict[str, Any]) -> str:
    results = results_of(record)
    others = [
        f"\n## `{name}`\n\n{section['caption']}\n\n{section_table(section['table'])}"
        for name, section in record.items()
        if name not in {cell.name for cell in CELLS}
    ]
    parts = {"grid": grid_table(results), "environment": _environment_table(record), "sections": "".join(others)}
    return GENERATED.sub(lambda found: found[1] + parts[found[2]] + found[3], page)
