"""One outbox, slot and topic, with the shipper between them."""

from dataclasses import dataclass
from typing import Any

from harness.consumer import Consumer, Record, first_copies
from harness.database import Database
from harness.events import Writer
from harness.kafka import Kafka
from harness.process import Resource
from harness.shipper import Shipper, ShipperProcess
from harness.waiting import DEADLINE, wait_for

SOURCES = ("decoder", "pgoutput", "poll")

POLLED_TABLE = """
    CREATE TABLE IF NOT EXISTS polled_events (
        event_id       uuid         PRIMARY KEY DEFAULT gen_random_uuid(),
        aggregate_type varchar(64)  NOT NULL,
        aggregate_id   varchar(128) NOT NULL,
        event_type     varchar(128) NOT NULL,
        payload        jsonb        NOT NULL,
        traceparent    varchar(128) NOT NULL DEFAULT '',
        created_at     timestamptz  NOT NULL DEFAULT clock_timestamp(),
        published_at   timestamptz
    );
    CREATE INDEX IF NOT EXISTS polled_events_unpublished ON polled_events (created_at) WHERE published_at IS NULL
"""


@dataclass(frozen=True)
class Commit:
    """WAL positions on either side of a commit record."""

    before: str
    after: str


class Pipeline(Resource):
    """The slot is named like the database. The topic is a new one, unless `topic` names one that exists.

    The table is the stock outbox; for the poll source, one with the same columns and `published_at`.
    """

    def __init__(self, database: Database, kafka: Kafka, source: str = "decoder", topic: str | None = None) -> None:
        super().__init__()
        self.database = database
        self.kafka = kafka
        self.source = source
        self.slot = database.name
        self.topic = topic or kafka.create_topic()
        self.shipper = Shipper(
            {
                "dsn": database.dsn(),
                "brokers": kafka.bootstrap,
                "topic": self.topic,
                "slot": self.slot,
                "source": source,
            }
        )
        self._consumers: dict[str, Consumer] = {}
        self.use_table("public.polled_events" if source == "poll" else "public.outbox_events")

    def open(self) -> None:
        self.cleanup.enter_context(self.shipper)

    def use_table(self, table: str) -> None:
        self.table = self.shipper.options["table"] = table
        self.writer = Writer(self.database, table)
        self.emit = self.writer.emit
        self.emit_many = self.writer.emit_many

    def init(self, *arguments: str) -> ShipperProcess:
        if self.table == "public.polled_events":
            self.database.execute(POLLED_TABLE)
        return self.shipper.command("init", *arguments)

    def start(self, *arguments: str, until: str | None = "streaming") -> ShipperProcess:
        return self.shipper.start(*arguments, until=until)

    def consumer(self, topic: str | None = None) -> Consumer:
        topic = topic or self.topic
        if topic not in self._consumers:
            self._consumers[topic] = self.cleanup.enter_context(Consumer(self.kafka.client_config, topic))
        return self._consumers[topic]

    def records(self, count: int = 0, topic: str | None = None, timeout: float = DEADLINE) -> list[Record]:
        """All that the topic holds, repeats included, once `count` distinct events are there."""
        return list(self.consumer(topic).wait_for(count, timeout))

    def numbers(self, count: int = 0, topic: str | None = None, timeout: float = DEADLINE) -> list[int]:
        """Like `records`, but the numbers of the first copies."""
        return [record.n for record in first_copies(self.records(count, topic, timeout))]

    def dead_letters(self) -> list[dict[str, Any]]:
        return self.database.rows("SELECT * FROM outbox_dlq ORDER BY id")

    def wait_for_dead_letters(self, *states: str, timeout: float = DEADLINE) -> list[dict[str, Any]]:
        """Returns the rows of outbox_dlq once they are in exactly these states, in order."""
        rows: list[dict[str, Any]] = []

        def reached() -> bool:
            rows[:] = self.dead_letters()
            return tuple(row["state"] for row in rows) == states

        try:
            wait_for(reached, f"dead letters {states[:30]}", timeout)
        except TimeoutError as error:
            raise TimeoutError(f"{error}: {[row['state'] for row in rows[:30]]}, {len(rows)} in all") from None
        return rows

    def slot_state(self) -> dict[str, Any] | None:
        """The slot's row of pg_replication_slots."""
        rows = self.database.rows("SELECT * FROM pg_replication_slots WHERE slot_name = %s", [self.slot])
        return rows[0] if rows else None

    def wal_position(self) -> str:
        return str(self.database.value("SELECT pg_current_wal_insert_lsn()"))

    def has_confirmed(self, position: str) -> bool:
        query = "SELECT confirmed_flush_lsn >= %s::pg_lsn FROM pg_replication_slots WHERE slot_name = %s"
        return bool(self.database.value(query, [position, self.slot]))

    def emit_tracked(self, n: int, aggregate: str = "a", **columns: Any) -> Commit:
        with self.database.connect() as connection, connection.transaction():
            self.emit(n, aggregate, connection=connection, **columns)
            before = self.wal_position()
        return Commit(before, self.wal_position())

    def wait_until_confirmed(self, commit: Commit) -> None:
        wait_for(lambda: self.has_confirmed(commit.before), "the slot to pass the event")

    def wait_until_sent(self, position: str) -> None:
        """Waits until the slot's walsender has decoded that far."""
        query = """
            SELECT sent_lsn >= %s::pg_lsn
            FROM pg_stat_replication JOIN pg_replication_slots ON pid = active_pid WHERE slot_name = %s
        """
        wait_for(lambda: self.database.value(query, [position, self.slot]), f"the walsender to reach {position}")

    def route_by_type(self) -> None:
        """Sends each event to the topic that its aggregate_type names."""
        self.shipper.options["topic"] = "{aggregate_type}"
