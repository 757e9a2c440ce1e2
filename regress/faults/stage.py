"""One source's share of a run: a PostgreSQL of its own, a proxy before it, a topic, and the shipper's instances."""

import contextlib
import shutil
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

import psycopg

from harness import Kafka, Pipeline, Postgres, Proxy, ShipperProcess, paths
from harness.database import Connection
from harness.process import Resource

PARTITIONS = 6
# Below the size of a poison event in workload.sql.
TOPIC_LIMIT = 200_000
# Whatever is awaited may first have to outlast other faults, a broker's restart among them.
PATIENCE = 180


class Stage(Resource):
    """`options` are added to the shipper's. `database` follows the primary through promotions and restores."""

    def __init__(
        self,
        kafka: Kafka,
        source: str,
        *,
        instances: int = 3,
        binary: Path = paths.SHIPPER,
        options: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.kafka = kafka
        self.source = source
        self._instance_count = instances
        self._binary = binary
        self._options = options or {}
        self._former_logs = ""

    def open(self) -> None:
        self.postgres = self.cleanup.enter_context(Postgres())
        self.database = self.postgres.create_database()
        self.proxy = self.cleanup.enter_context(Proxy(self.postgres.port))
        limits = {"min.insync.replicas": 2, "max.message.bytes": TOPIC_LIMIT}
        self.topic = self.kafka.create_topic(partitions=PARTITIONS, config=limits)
        pipeline = self.cleanup.enter_context(Pipeline(self.database, self.kafka, self.source, self.topic))
        self.slot = pipeline.slot
        self.shipper = pipeline.shipper
        self.shipper.binary = self._binary
        self.shipper.options.update(self._options, dsn=self.database.dsn(port=self.proxy.port))
        pipeline.init()
        workload = Path(__file__).with_name("workload.sql").read_text()
        self.database.execute(workload.replace("outbox_table", pipeline.table))
        self.instances = [self._start_instance() for _ in range(self._instance_count)]

    def _start_instance(self) -> ShipperProcess:
        instance = self.shipper.start(until=None)
        instance.wait_until(lambda: instance.get("/livez"), "its first answer", PATIENCE, OSError)
        return instance

    def replace(self, ended: ShipperProcess) -> None:
        self.instances[self.instances.index(ended)] = self._start_instance()

    def leader(self, besides: ShipperProcess | None = None) -> ShipperProcess | None:
        return next((one for one in self.instances if one is not besides and one.metric("outbox_leader")), None)

    def move_to(self, successor: Postgres) -> None:
        former, self.postgres = self.postgres, successor
        self.database.port = self.proxy.target_port = successor.port
        self._former_logs += former.log
        former.close()

    def repeat(self, work: Callable[[Connection], float], until: threading.Event) -> None:
        """Calls `work`, which returns the pause before its next turn, and reconnects after each fault."""
        while not until.is_set():
            interruptions = (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction)
            with contextlib.suppress(*interruptions), contextlib.closing(self.database.connect()) as connection:
                while not until.wait(work(connection)):
                    pass
            until.wait(0.2)

    def keep_evidence(self, directory: Path) -> None:
        shutil.copytree(self.shipper.directory, directory, ignore=shutil.ignore_patterns("*.out"))
        (directory / "postgres.log").write_text(self._former_logs + self.postgres.log)
        self.postgres.thaw()
        with contextlib.suppress(psycopg.OperationalError):
            letters = self.database.column("""
                SELECT concat_ws(' ', id, event_id, aggregate_id, left(payload, 12), state, attempts, failed_at,
                                 resolved_at)
                FROM outbox_dlq ORDER BY id
            """)
            (directory / "dead_letters.txt").write_text("\n".join(letters))
