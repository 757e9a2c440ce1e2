"""The servers that all contenders share, and the size of the work."""

import itertools
import shutil
import statistics
from collections.abc import Sequence
from functools import cached_property

from bench import Figures
from harness import Kafka, Postgres, paths
from harness.debezium import Debezium
from harness.process import Resource

PROGRAMS = paths.BUILD / "bench"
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
    """`quick` shrinks the work until it only shows that a section runs."""

    def __init__(self, quick: bool) -> None:
        super().__init__()
        self.quick = quick
        self.repeats = 1 if quick else 3
        self._serial = itertools.count(1)

    def open(self) -> None:
        self.postgres = self.cleanup.enter_context(Postgres(POSTGRES_SETTINGS))
        self.postgres.admin.execute(f"CREATE ROLE {RELAY_ROLE} LOGIN SUPERUSER")
        shutil.copy(PROGRAMS / "null_decoder.so", self.postgres.directory)
        if allowed := self.postgres.settings.get("output_plugin_libraries"):
            self.postgres.configure({"output_plugin_libraries": f"{allowed}, null_decoder"})
        self.kafka = self.cleanup.enter_context(
            Kafka(
                properties={
                    "log.message.timestamp.type": "LogAppendTime",
                    "log.segment.delete.delay.ms": 0,
                    "log.initial.task.delay.ms": 0,
                },
                listeners={"DIRECT": "PLAINTEXT"},
                authorizer=True,
                proxied=True,
                full_strength=True,
            )
        )
        self.brokers = self.kafka.address("DIRECT")

    def new_worker(self) -> Debezium:
        return Debezium(self.kafka, worker={"bootstrap.servers": self.brokers}, jvm=CONNECT_JVM)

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
