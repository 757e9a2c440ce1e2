"""Fills the marked parts of the performance page, and draws its charts."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bench import Results, Table
from bench.charts import Bar, Panel, chart
from bench.relays import DECODER
from bench.targets import TARGETS, Target, best

GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
NOT_MEASURED = "not measured"
HEADINGS = {
    "events": "Events",
    "order_rate": "Orders/s",
    "rate": "Events/s",
    "startup_s": "Start-up, s",
    "total_s": "In all, s",
    "p50_ms": "p50, ms",
    "p99_ms": "p99, ms",
    "max_ms": "Worst, ms",
    "relay_cpu_us": "Relay CPU, µs/event",
    "database_cpu_us": "Database CPU, µs/event",
    "relay_cpu_percent": "Relay CPU, % of a core",
    "database_cpu_percent": "Database CPU, % of a core",
    "resident_mb": "Memory, MB",
    "spilled_mb": "Spilled, MB",
    "table_growth_percent": "Table growth, %",
    "plain_ms": "Without, ms",
    "guarded_ms": "With, ms",
    "runs": "Runs",
}
# Each panel is a title, a section and a figure.
HEADLINE = [
    ("Backlog of one-order transactions, events/s", "backlog", "rate"),
    ("p99 during an unrelated 2,000,000-row UPDATE, ms", "unrelated_update", "p99_ms"),
    ("Relay CPU per event in that backlog, µs", "backlog", "relay_cpu_us"),
    ("Memory at 1,100 orders/s, MB", "steady", "resident_mb"),
]
CHARTS = {
    "backlogs": [
        ("One-order transactions, events/s", "backlog", "rate"),
        ("1,000-event transactions, events/s", "bulk_backlog", "rate"),
    ],
    "latency": [
        ("p99 at 1,100 orders/s, ms", "steady", "p99_ms"),
        ("The same during an unrelated UPDATE, ms", "unrelated_update", "p99_ms"),
    ],
}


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


def _verdict(target: Target, results: Results) -> list[str]:
    stated = [target.subject, f"{target.bound} {number(target.limit)}{target.unit}"]
    try:
        measured = target.formula(results)
    except KeyError:
        return [*stated, "", NOT_MEASURED]
    return [*stated, number(measured) + target.unit, "met" if target.is_met(measured) else "**missed**"]


def targets_table(results: Results) -> str:
    return _markdown(["Work", "Target", "Measured", ""], [_verdict(target, results) for target in TARGETS], "---")


def _environment_table(record: dict[str, Any]) -> str:
    """One row for each distinct setting in which sections were measured."""
    sections: dict[str, list[str]] = {}
    for name, section in record.items():
        sections.setdefault(section["environment"], []).append(f"`{name}`")
    rows = [[text, "all" if len(sections) == 1 else ", ".join(names)] for text, names in sections.items()]
    return _markdown(["Measured on", "Sections"], rows, "---")


def _headline_panel(title: str, table: Table, figure: str) -> Panel:
    values = {"outbox-shipper": best(table, DECODER, figure), "Debezium at its best": best(table, "Debezium", figure)}
    return Panel(title, [Bar(name, value, number(value), "shipper" in name) for name, value in values.items()])


def _full_panel(title: str, table: Table, figure: str) -> Panel:
    values = {label: row[figure] for label, row in table.items() if label.startswith(("Shipper", "Debezium"))}
    if figure == "rate":
        values["Bare pgoutput, no Kafka"] = best(table, "Drain pgoutput", figure)
    return Panel(title, [Bar(label, value, number(value), "Shipper" in label) for label, value in values.items()])


def draw_charts(results: Results, directory: Path) -> None:
    for name, specifications in {"headline": HEADLINE, **CHARTS}.items():
        draw = _headline_panel if name == "headline" else _full_panel
        panels = [draw(title, results[part], figure) for title, part, figure in specifications if part in results]
        if panels:
            (directory / f"{name}.svg").write_text(chart(panels))


def results_of(record: dict[str, Any]) -> Results:
    return {name: section["table"] for name, section in record.items()}


def fill_page(page: str, record: dict[str, Any]) -> str:
    results = results_of(record)
    parts = {name: section_table(table) for name, table in results.items()}
    parts |= {"targets": targets_table(results), "environment": _environment_table(record)}
    return GENERATED.sub(lambda found: found[1] + parts.get(found[2], "Not measured.\n") + found[3], page)
