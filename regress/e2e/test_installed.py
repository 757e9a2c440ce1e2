"""What `make install` puts in place ships a minute of peak load through crashes and restarts."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from harness import Kafka, Pipeline, Postgres, paths, scratch_directory
from harness.consumer import first_copies, numbers_by_key
from harness.process import run

RATE = 1100
SECONDS = 60
AGGREGATES = 50
KILLS = 10


def write_at_peak_rate(pipeline, abandoned):
    """One event a transaction. After an outage it asks the table where it was, and catches up."""
    start = time.monotonic()
    while not abandoned.is_set():
        try:
            with pipeline.database.connect() as connection:
                [written] = connection.execute("SELECT count(*) FROM outbox_events").fetchone()
                for n in range(written, RATE * SECONDS):
                    time.sleep(max(0, start + n / RATE - time.monotonic()))
                    pipeline.emit(n, f"a{n % AGGREGATES}", connection=connection)
                return
        except psycopg.OperationalError:
            time.sleep(0.1)


@pytest.fixture
def installed():
    with scratch_directory("installed") as root:
        run(["make", "-C", paths.ROOT, "install", f"DESTDIR={root}", f"PG_CONFIG={paths.PG_CONFIG}"])
        [plugin], [binary] = Path(root).rglob("outbox_decoder.so"), Path(root).rglob("bin/outbox-shipper")
        with Postgres({"dynamic_library_path": f"{plugin.parent}:$libdir"}, built_plugin=False) as server:
            yield server, binary


@pytest.mark.soak
def test_peak_load_through_kills_and_restarts(installed):
    postgres, binary = installed
    abandoned = threading.Event()
    with Kafka() as kafka, Pipeline(postgres.create_database(), kafka) as pipeline, ThreadPoolExecutor() as pool:
        pipeline.shipper.binary = binary
        pipeline.init()
        running = pipeline.start()
        writing = pool.submit(write_at_peak_rate, pipeline, abandoned)
        try:
            for kill in range(KILLS):
                time.sleep(SECONDS / (KILLS + 3))
                running.kill()
                running = pipeline.start()
                if kill == 3:
                    postgres.restart()
                if kill == 6:
                    kafka.stop()
                    kafka.start()
            writing.result()
        finally:
            abandoned.set()
        total = RATE * SECONDS
        shipped = numbers_by_key(first_copies(pipeline.records(total)))
        assert shipped == {f"a{k}": list(range(k, total, AGGREGATES)) for k in range(AGGREGATES)}
        assert pipeline.dead_letters() == []
