"""A database with an outbox, and the two ways of filling it: a backlog, and live orders."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.rig import RELAY_ROLE, Rig
from harness import Process, Shipper, paths, wait_for
from harness.debezium import create_publication
from harness.pipeline import POLLED_TABLE
from harness.process import Resource

HERE = Path(__file__).parent
PUBLICATION = "outbox_inserts"
ORDERS_PER_SECOND = 1100
PEAK_LOAD = (f"--rate={ORDERS_PER_SECOND}", "--client=8")


@dataclass(frozen=True)
class Shape:
    """What the events look like. By default each has an aggregate of its own."""

    payload_bytes: int = 369
    topics: int = 1
    partitions: int = 12
    aggregates: int = 1 << 62


ORDERS = Shape()


class Outbox(Resource):
    """The stock table; or, if `polled`, a plain one with `published_at` and an index of its unpublished rows."""

    def __init__(self, rig: Rig, shape: Shape = ORDERS, *, polled: bool = False, of_baseline: bool = False) -> None:
        super().__init__()
        self.rig = rig
        self.shape = shape
        self.polled = polled
        self.table = "public.polled_events" if polled else "public.outbox_events"
        self.backlog = 0
        self.baseline = rig.baseline if of_baseline else None

    def open(self) -> None:
        self.database = self.cleanup.enter_context(self.rig.postgres.database())
        options = {"dsn": self.database.dsn(user=RELAY_ROLE), "table": self.table, "brokers": self.rig.route.brokers}
        binary = self.baseline / "outbox-shipper" if self.baseline else paths.SHIPPER
        self.shipper = self.cleanup.enter_context(Shipper(options, binary=binary))
        if self.baseline:
            plugins = f"{self.rig.baseline_plugins}:$libdir"
            self.database.execute(f"ALTER DATABASE {self.database.name} SET dynamic_library_path = '{plugins}'")
        if self.polled:
            self.database.execute(f"{POLLED_TABLE}; CREATE VIEW outbox_events AS TABLE polled_events")
        else:
            self.shipper.command("init")
            self.shipper.command("drop", "--force")
            create_publication(self.database, PUBLICATION, self.table)
        self.database.execute((HERE / "workload.sql").read_text())
        self.database.execute(
            "INSERT INTO event_shape VALUES (order_payload(%s), %s, %s)",
            [self.shape.payload_bytes, self.shape.topics, self.shape.aggregates],
        )
        self.database.execute("ANALYZE event_shape")

    def create_slot(self, name: str, plugin: str) -> None:
        self.database.execute("SELECT pg_create_logical_replication_slot(%s, %s)", [name, plugin])

    def slot_is_active(self, name: str) -> bool:
        return bool(self.database.value("SELECT active FROM pg_replication_slots WHERE slot_name = %s", [name]))

    def wait_for_release(self, slot: str) -> None:
        wait_for(lambda: not self.slot_is_active(slot), f"the release of slot {slot}")

    def write_backlog(self, events: int, per_transaction: int) -> None:
        """Every slot that exists by now can read it, up to `backlog_end`."""
        with self.database.connect(options="-c synchronous_commit=off") as connection:
            connection.execute("CALL write_backlog(%s, %s)", [events, per_transaction])
        # Its commit also flushes the WAL of those before it.
        self.database.execute(f"ANALYZE {self.table} (created_at)")
        self.backlog = events
        self.backlog_end = int(self.database.value("SELECT pg_current_wal_flush_lsn() - '0/0'"))

    def bytes_on_disk(self) -> int:
        query = "SELECT sum(pg_total_relation_size(member)) FROM outbox.members(%s)"
        return int(self.database.value(query, [self.table]))

    def pgbench(self, *options: str, settings: str = "") -> Process:
        """Starts placing orders, in a directory of its own. `settings` are libpq's `options`."""
        script = HERE / "place_order.sql"
        program = self.rig.postgres.bindir / "pgbench"
        dsn = self.database.dsn(options=settings)
        command = [str(program), "--no-vacuum", "--protocol=prepared", f"--file={script}", *options, dsn]
        return self.cleanup.enter_context(Process(command, self.scratch("pgbench") / "output"))

    @contextlib.contextmanager
    def peak_load(self) -> Iterator[None]:
        """Orders arrive at the peak rate throughout the block, and none commits after it."""
        with self.pgbench(*PEAK_LOAD, "--time=3600") as writers:
            yield
            if not writers.running:
                raise RuntimeError(f"pgbench ended early:\n{writers.log}")
        left = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench' AND datname = %s"
        wait_for(lambda: self.database.value(left, [self.database.name]) == 0, "the writers to leave")

    def commit_times(self) -> dict[int, float]:
        """When each order, and so the event of the same number, was committed."""
        with self.database.connect() as connection:
            query = "SELECT id, extract(epoch FROM pg_xact_commit_timestamp(xmin))::float8 FROM orders"
            return dict(connection.execute(query).fetchall())
