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
GRID_HEADINGS = [
    "Broker",
    "Events/s",
    "Debezium",
    "Ratio",
    "p99, ms",
    "Debezium",
    "Ratio",
    "Memory live, MB",
    "In the backlog",
    "Connections",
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


def _beside_debezium(table: Table, figure: str) -> list[str]:
    found: list[float] = []
    with contextlib.suppress(KeyError):
        found.append(best(table, DECODER, figure))
        found.append(best(table, "Debezium", figure))
        found.append(found[0] / found[1])
    return [*map(number, found), "", "", ""][:3]


def _grid_row(title: str, table: Table) -> list[str]:
    runs = [table.get(f"{DECODER}, {kind}") for kind in ("live", "backlog")]
    memory = [number(run["resident_mb"]) if run else "" for run in runs]
    connections = number(max(run["connections"] for run in runs if run))
    return [title, *_beside_debezium(table, "rate"), *_beside_debezium(table, "p99_ms"), *memory, connections]


def grid_table(results: Results) -> str:
    rows = [_grid_row(cell.title, results[cell.name]) for cell in CELLS if cell.name in results]
    return _markdown(GRID_HEADINGS, rows, "---:") if rows else ""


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
