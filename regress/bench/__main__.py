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
from pathlib import Path
from typing import Any

from bench import Table, adversity, comparison, report, writers
from bench.rig import PROGRAMS, Rig
from harness import interrupt_on_termination, paths
from harness.debezium import DEBEZIUM_VERSION
from harness.process import run

Section = Callable[[Rig], Table]
WITH_DEBEZIUM: list[Section] = [
    comparison.backlog,
    comparison.bulk_backlog,
    comparison.steady,
    comparison.unrelated_update,
    comparison.idle,
    comparison.shapes,
]
ALONE: list[Section] = [
    adversity.round_trip,
    adversity.poison,
    adversity.forbidden_topic,
    adversity.retries,
    writers.upkeep,
    writers.require_events,
    # Last, as the disk is busy with its gigabytes for a while.
    adversity.recovery,
]
ON_REQUEST: list[Section] = [comparison.rate_sweep, comparison.latency_sweep]
SECTIONS = {section.__name__: section for section in WITH_DEBEZIUM + ALONE + ON_REQUEST}
PAGE = paths.ROOT / "docs" / "performance.md"


def section_list(text: str) -> list[Section]:
    if unknown := set(text.split(",")) - {*SECTIONS, "report"}:
        raise argparse.ArgumentTypeError(f"no section {', '.join(unknown)}; there are {', '.join(SECTIONS)}")
    return [section for name, section in SECTIONS.items() if name in text.split(",")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument(
        "--only",
        type=section_list,
        default=WITH_DEBEZIUM + ALONE,
        metavar="NAME,...",
        help=f"of {', '.join(SECTIONS)}; or report, to measure nothing",
    )
    parser.add_argument("--quick", action="store_true", help="a small trial; implies --draft")
    parser.add_argument("--draft", action="store_true", help=f"write into {PROGRAMS} and leave docs/ alone")
    return parser.parse_args()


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
    """The page, and beside it a directory of the same name with the figures and the charts."""

    def __init__(self, page: Path) -> None:
        self.page = page
        self.file = page.with_suffix("") / "results.json"
        self.record: dict[str, Any] = json.loads(self.file.read_text()) if self.file.exists() else {}

    def write(self) -> None:
        self.file.parent.mkdir(exist_ok=True)
        self.file.write_text(json.dumps(self.record, indent=1) + "\n")
        self.page.write_text(report.fill_page(PAGE.read_text(), self.record))
        report.draw_charts(report.results_of(self.record), self.file.parent)


def measure(rig: Rig, section: Section, publication: Publication) -> bool:
    """A section that fails loses its old figures too, so that they cannot pass for new ones."""
    name, began = section.__name__, time.monotonic()
    print(f"\n{name}", flush=True)
    try:
        table = section(rig)
    except Exception:
        traceback.print_exc()
        publication.record.pop(name, None)
    else:
        rounded = {label: {key: round(value, 4) for key, value in row.items()} for label, row in table.items()}
        publication.record[name] = {"environment": describe_environment(rig), "table": rounded}
        print(f"{report.section_table(table)}took {time.monotonic() - began:.0f} s", flush=True)
    publication.write()
    return name in publication.record


def main() -> int:
    interrupt_on_termination()
    arguments = parse_arguments()
    publication = Publication(PROGRAMS / PAGE.name if arguments.quick or arguments.draft else PAGE)
    failed = []
    if arguments.only:
        with Rig(arguments.quick) as rig:
            print("warming up", flush=True)
            comparison.warm_up(rig, with_debezium=not set(arguments.only) <= set(ALONE))
            failed = [section.__name__ for section in arguments.only if not measure(rig, section, publication)]
    publication.write()
    print(f"\n{report.targets_table(report.results_of(publication.record))}\nwrote {publication.page}")
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
