"""The servers that all contenders share, and the size of the work."""

import contextlib
import itertools
import shutil
import statistics
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from bench import Figures
from bench.cluster import PROGRAMS, Cluster, Distance, Route
from harness import Kafka, Postgres
from harness.debezium import Debezium
from harness.process import Resource

# Relays log in under a role of their own, by which their backends are found.
RELAY_ROLE = "relay"
POSTGRES_SETTINGS = {
    "fsync": "on",
    "shared_buffers": "1GB",
    "track_commit_timestamp": "on",
    # Neither may fall into one contender's run and not another's.
    "autovacuum": "off",
    "max_wal_size": "20GB",
    "checkpoint_timeout": "1h",
}
# The parallel collector drains a backlog faster than G1, which Kafka's start scripts choose along with this heap.
CONNECT_JVM = ("-Xms256m", "-Xmx2g", "-XX:+UseParallelGC")


class Rig(Resource):
    """`quick` shrinks the work until it only shows that a section runs.

    `baseline` is the build directory of another release, whose shipper and plugin then run beside ours.
    """

    def __init__(self, quick: bool, with_debezium: bool, baseline: Path | None) -> None:
        super().__init__()
        self.with_debezium = with_debezium
        self.baseline = baseline
        self.quick = quick
        self.repeats = 1 if quick else 3
        self._serial = itertools.count(1)

    def open(self) -> None:
        self.postgres = self.cleanup.enter_context(Postgres(POSTGRES_SETTINGS))
        self.postgres.admin.execute(f"CREATE ROLE {RELAY_ROLE} LOGIN SUPERUSER")
        shutil.copy(PROGRAMS / "null_decoder.so", self.postgres.directory)
        if allowed := self.postgres.settings.get("output_plugin_libraries"):
            self.postgres.configure({"output_plugin_libraries": f"{allowed}, null_decoder"})
        if self.baseline:
            self.baseline_plugins = self.postgres.directory / "baseline"
            self.baseline_plugins.mkdir(0o755)
            shutil.copy(self.baseline / f"pg{self.postgres.major}" / "outbox_decoder.so", self.baseline_plugins)
        self.cluster = self.cleanup.enter_context(Cluster(1))
        self.route = self.cluster.direct

    @property
    def kafka(self) -> Kafka:
        return self.route.kafka

    @contextlib.contextmanager
    def using(self, route: Route, distance: Distance) -> Iterator[None]:
        """Relays that are made in the block go this way."""
        usual, self.route = self.route, route
        route.move(distance)
        try:
            yield
        finally:
            self.route = usual

    def new_worker(self) -> Debezium:
        return Debezium(self.cluster.kafka, jvm=CONNECT_JVM)

    @cached_property
    def worker(self) -> Debezium:
        return self.cleanup.enter_context(self.new_worker())

    def new_name(self) -> str:
        return f"run{next(self._serial)}"

    def events(self, full: int) -> int:
        return full // 25 if self.quick else full

    def seconds(self, full: float) -> float:
        return full / 5 if self.quick else full


def medians(runs: Sequence[Figures]) -> Figures:
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]} | {"runs": len(runs)}
