"""A reader of outbox_decoder's frames through a real walsender, independent of the shipper."""

import functools
import select
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg2
from google.protobuf import descriptor_pb2, message_factory
from psycopg2.extras import LogicalReplicationConnection

from harness import Database, paths, wait_for
from harness.process import Resource, memory_of, run
from harness.waiting import DEADLINE


@dataclass(frozen=True)
class Fault:
    kind: str


Event = dict[str, bytes | Fault | None]


@dataclass(frozen=True)
class Transaction:
    end_lsn: int
    events: list[Event]


@functools.cache
def frame_type() -> Any:
    with tempfile.TemporaryDirectory() as directory:
        compiled = Path(directory) / "descriptors"
        run(["protoc-c", f"--proto_path={paths.ROOT / 'proto'}", f"--descriptor_set_out={compiled}", "outbox.proto"])
        files = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file
    return message_factory.GetMessages(list(files))["outbox.Frame"]


def wal_end(database: Database) -> int:
    return int(database.value("SELECT pg_current_wal_flush_lsn() - '0/0'"))


class Slot:
    """`position` is where the next stream starts: the end of the last transaction that was read in full."""

    def __init__(self, database: Database, name: str = "slot", **options: str) -> None:
        self.database = database
        self.name = f"{database.name}_{name}"
        self.options = options
        self.position = 0
        database.execute("SELECT pg_create_logical_replication_slot(%s, 'outbox_decoder')", [self.name])

    def read(self) -> list[Transaction]:
        """All that has been committed, in one connection."""
        with Stream(self) as stream:
            return list(stream.transactions())

    def events(self) -> list[Event]:
        return [event for transaction in self.read() for event in transaction.events]

    def spilled_bytes(self) -> int:
        """By the streams that have been closed."""
        query = "SELECT spill_bytes FROM pg_stat_replication_slots WHERE slot_name = %s"
        return int(self.database.value(query, [self.name]))


class Stream(Resource):
    """One replication connection, with so little decoding memory that anything sizeable is spilled."""

    def __init__(self, slot: Slot) -> None:
        super().__init__()
        self.slot = slot
        self.columns: list[Any] = []

    def open(self) -> None:
        dsn = self.slot.database.dsn(options="-c logical_decoding_work_mem=64kB -c wal_sender_timeout=0")
        connection = psycopg2.connect(dsn, connection_factory=LogicalReplicationConnection)
        self.pid = connection.get_backend_pid()
        self.cleanup.callback(self._wait_for_exit)
        self.cleanup.callback(connection.close)
        self._cursor: Any = connection.cursor()
        self._cursor.start_replication(self.slot.name, start_lsn=self.slot.position, options=self.slot.options)

    def _wait_for_exit(self) -> None:
        wait_for(lambda: not Path(f"/proc/{self.pid}").exists(), "the walsender to exit")

    def memory(self, field: str = "RssAnon") -> int:
        return memory_of(self.pid, field)

    def frames(self) -> Iterator[Any]:
        """Ends when the walsender has passed what is now the end of WAL."""
        target = wal_end(self.slot.database)
        deadline = time.monotonic() + 3 * DEADLINE
        while self._cursor.wal_end < target:
            if message := self._cursor.read_message():
                yield frame_type().FromString(message.payload)
            elif time.monotonic() > deadline:
                raise TimeoutError(f"the walsender is at {self._cursor.wal_end}, short of {target}")
            elif not select.select([self._cursor], [], [], 0.02)[0]:
                self._cursor.send_feedback(reply=True)

    def transactions(self) -> Iterator[Transaction]:
        """Confirms each one as it is yielded."""
        events: list[Event] = []
        for frame in self.frames():
            events += map(self._event, frame.rows)
            if frame.end_lsn:
                self.slot.position = frame.end_lsn
                self._cursor.send_feedback(flush_lsn=frame.end_lsn, force=True)
                yield Transaction(frame.end_lsn, events)
                events = []

    def _event(self, row: Any) -> Event:
        self.columns = list(row.columns) or self.columns
        values = list(row.values)
        for index in row.nulls:
            values[index] = None
        for fault in row.faults:
            values[fault.value] = Fault(fault.Kind.Name(fault.kind))
        names = [column.name for column in self.columns if column.presence == column.SENT]
        return dict(zip(names, values, strict=True))
