"""Ways to lose a slot, writers that go on meanwhile, and the check that nothing was lost."""

import contextlib
import itertools
import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import psycopg

from harness import Pipeline, Postgres, wait_for
from harness.consumer import first_copies, numbers_by_key
from harness.database import Connection

LOST = "the slot is lost"
WAITING = "waits for open and prepared transactions"
FINISHED = "recovery finished"

# Payloads that are small as stored. As text, the first is over 16 MiB and the second over the server's limit of 1 GB.
OVERSIZED = json.dumps([0] * 200).replace("0", "1e100000")
UNPRINTABLE = json.dumps([0] * 9000).replace("0", "1e130000")

_writer_serial = itertools.count()


@contextlib.contextmanager
def traffic(pipeline: Pipeline, writers: int = 2) -> Iterator[None]:
    """Writers that each commit events of an aggregate of their own, and roll some back. A failed write is raised."""
    stopping = threading.Event()

    def write(aggregate: str) -> None:
        with pipeline.database.connect() as connection:
            for n in itertools.count():
                with connection.transaction(force_rollback=n % 7 == 6):
                    pipeline.emit(n, aggregate, connection=connection)
                if stopping.wait(0.01):
                    return

    with ThreadPoolExecutor(writers) as pool:
        writing = [pool.submit(write, f"writer{next(_writer_serial)}") for _ in range(writers)]
        try:
            yield
        finally:
            stopping.set()
        for writer in writing:
            writer.result()


@contextlib.contextmanager
def open_transaction(pipeline: Pipeline, aggregate: str = "slow") -> Iterator[Connection]:
    """Inserts one event on entering and one, from a subtransaction, just before it commits."""
    with pipeline.database.connect() as connection, connection.transaction():
        pipeline.emit(0, aggregate, connection=connection)
        yield connection
        with connection.transaction():
            pipeline.emit(1, aggregate, connection=connection)


def invalidate_slot(pipeline: Pipeline, postgres: Postgres) -> None:
    def lost() -> bool:
        postgres.admin.execute("SELECT pg_switch_wal()")
        postgres.admin.execute("CHECKPOINT")
        return (pipeline.slot_state() or {}).get("wal_status") == "lost"

    with postgres.configured({"max_slot_wal_keep_size": "1MB"}):
        wait_for(lost, "the slot to be invalidated")


def _once_free(pipeline: Pipeline, query: str) -> None:
    wait_for(lambda: pipeline.database.rows(query, [pipeline.slot]), "a free slot", ignore=psycopg.errors.ObjectInUse)


def drop_slot(pipeline: Pipeline, _postgres: Postgres | None = None) -> None:
    _once_free(pipeline, "SELECT pg_drop_replication_slot(%s)")


def advance_slot(pipeline: Pipeline, _postgres: Postgres | None = None) -> None:
    _once_free(pipeline, "SELECT pg_replication_slot_advance(%s, pg_current_wal_flush_lsn())")


def recreate_slot(pipeline: Pipeline, _postgres: Postgres | None = None) -> None:
    drop_slot(pipeline)
    plugin = "pgoutput" if pipeline.source == "pgoutput" else "outbox_decoder"
    pipeline.database.execute("SELECT pg_create_logical_replication_slot(%s, %s)", [pipeline.slot, plugin])


def unsettled_rows(pipeline: Pipeline) -> int:
    """How many rows a recovery would read now."""
    query = f"SELECT count(*) FROM {pipeline.table} WHERE outbox.may_be_unsettled(xmin, outbox.watermark(%s))"
    return int(pipeline.database.value(query, [pipeline.slot]))


def wait_for_watermark(pipeline: Pipeline) -> None:
    wait_for(lambda: unsettled_rows(pipeline) == 0, "the watermark to pass every row")


def assert_complete(pipeline: Pipeline) -> None:
    """The topic's first copies are exactly the table's rows, each aggregate's in order."""
    query = f"SELECT aggregate_id, array_agg((payload->>'n')::int ORDER BY created_at) AS ns FROM {pipeline.table}"
    expected = {row["aggregate_id"]: row["ns"] for row in pipeline.database.rows(query + " GROUP BY 1")}
    records = pipeline.records(sum(map(len, expected.values())))
    assert numbers_by_key(first_copies(records)) == expected
