"""Runs sections of the benchmark, merges their figures into results.json and rewrites the performance page."""

import argparse
import json
import os
import platform
import re
import sys
import time
import traceback
from collections.abc import Callable
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from bench import Table, adversity, bystanders, comparison, grid, report, writers
from bench.cluster import PROGRAMS
from bench.rig import Rig
from harness import interrupt_on_termination, paths
from harness.debezium import DEBEZIUM_VERSION
from harness.process import run

Section = Callable[[Rig], Table]


def by_name(*sections: Section) -> dict[str, Section]:
    return {section.__name__: section for section in sections}


CELLS: dict[str, Section] = {cell.name: partial(grid.measure_cell, cell) for cell in grid.CELLS}
WITH_DEBEZIUM = CELLS | by_name(
    comparison.backlog,
    comparison.bulk_backlog,
    comparison.steady,
    comparison.unrelated_update,
    comparison.idle,
    comparison.shapes,
)
SECTIONS = WITH_DEBEZIUM | by_name(
    grid.distance_change,
    adversity.dead_partition,
    adversity.poison,
    adversity.forbidden_topic,
    adversity.retries,
    bystanders.bystanders,
    bystanders.dead_letter_costs,
    bystanders.synchronous_standby,
    writers.upkeep,
    writers.require_events,
    # Last, as the disk is busy with its gigabytes for a while.
    adversity.recovery,
)
GROUPS: dict[str, list[str]] = {"grid": [*CELLS, "distance_change"], "report": []}
PAGE = paths.ROOT / "docs" / "performance.md"


def section_list(text: str) -> list[str]:
    names = {name for word in text.split(",") for name in GROUPS.get(word, [word])}
    if unknown := names - SECTIONS.keys():
        raise argparse.ArgumentTypeError(f"no section {', '.join(unknown)}; there are grid, {', '.join(SECTIONS)}")
    return [name for name in SECTIONS if name in names]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument(
        "--only",
        type=section_list,
        default=list(SECTIONS),
        metavar="NAME,...",
        help=f"of grid, {', '.join(SECTIONS)}; or report, to measure nothing",
    )
    parser.add_argument("--quick", action="store_true", help="a small trial; implies --draft")
    parser.add_argument("--draft", action="store_true", help=f"write into {PROGRAMS} and leave docs/ alone")
    parser.add_argument(
        "--baseline",
        type=lambda text: Path(text).resolve(),
        default=os.environ.get("BASELINE") or None,
        metavar="DIRECTORY",
        help="also run the shipper and the plugin of this build directory; implies --draft",
    )
    parser.add_argument(
        "--no-debezium",
        action="store_true",
        default=bool(os.environ.get("NO_DEBEZIUM")),
        help="leave Debezium out; implies --draft",
    )
    arguments = parser.parse_args()
    arguments.draft |= arguments.quick or arguments.no_debezium or bool(arguments.baseline)
    return arguments


def describe_environment(rig: Rig) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{date.today()}: {os.cpu_count()} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB; "
        f"PostgreSQL {rig.postgres.admin.value('SHOW server_version').split()[0]}, Kafka {rig.kafka.version}, "
        f"Debezium {DEBEZIUM_VERSION} on {' '.join(run(['java', '--version']).split()[:2])}, "
        f"{', '.join(run([paths.SHIPPER, '--version']).splitlines())}"
    )


class Publication:
    """The page, and beside it a directory of the same name with the figures."""

    def __init__(self, page: Path) -> None:
        self.page = page
        self.file = page.with_suffix("") / "results.json"
        self.record: dict[str, Any] = json.loads(self.file.read_text()) if self.file.exists() else {}

    def write(self) -> None:
        self.file.parent.mkdir(exist_ok=True)
        self.file.write_text(json.dumps(self.record, indent=1) + "\n")
        self.page.write_text(report.fill_page(PAGE.read_text(), self.record))


def measure(rig: Rig, name: str, publication: Publication) -> bool:
    """A section that fails loses its old figures too, so that they cannot pass for new ones."""
    section, began = SECTIONS[name], time.monotonic()
    print(f"\n{name}", flush=True)
    try:
        table = section(rig)
    except Exception:
        traceback.print_exc()
        publication.record.pop(name, None)
    else:
        rounded = {label: {key: round(value, 4) for key, value in row.items()} for label, row in table.items()}
        caption = "" if name in CELLS else section.__doc__
        publication.record[name] = {"environment": describe_environment(rig), "caption": caption, "table": rounded}
        print(f"{report.section_table(table)}took {time.monotonic() - began:.0f} s", flush=True)
    publication.write()
    return name in publication.record


def main() -> int:
    interrupt_on_termination()
    arguments = parse_arguments()
    publication = Publication(PROGRAMS / PAGE.name if arguments.draft else PAGE)
    failed = []
    if arguments.only:
        with Rig(arguments.quick, not arguments.no_debezium, arguments.baseline) as rig:
            print("warming up", flush=True)
            comparison.warm_up(rig, rig.with_debezium and not WITH_DEBEZIUM.keys().isdisjoint(arguments.only))
            failed = [name for name in arguments.only if not measure(rig, name, publication)]
    publication.write()
    results = report.results_of(publication.record)
    print(f"\n{report.grid_table(results)}\n{report.targets_table(results)}\nwrote {publication.page}")
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
