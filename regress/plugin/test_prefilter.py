"""The prefilter changes how much work the server does, and never what it sends."""

import os

import psycopg
import pytest

from plugin.differential import read_under_churn
from plugin.stream import Slot

pytestmark = pytest.mark.core

SEEDS = range(int(os.environ.get("PREFILTER_SEEDS", "4")))
BACKFILL = "INSERT INTO noise SELECT generate_series(1, 20000)"


@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_events_arrive_with_and_without_it(database, seed):
    readings = read_under_churn(database, seed)

    assert len(readings.unfiltered) > 20
    assert readings.lagging == readings.unfiltered
    assert readings.live == readings.unfiltered


@pytest.fixture
def tables(database):
    database.execute("""
        CREATE TABLE outbox_events (n int) PARTITION BY LIST (n);
        CREATE TABLE first PARTITION OF outbox_events FOR VALUES IN (1, 2);
        CREATE TABLE noise (n int)
    """)


@pytest.mark.usefixtures("tables")
@pytest.mark.parametrize(
    "work",
    [
        BACKFILL,
        f"ALTER TABLE noise ADD extra text; {BACKFILL}",
        f"SAVEPOINT a; TRUNCATE noise; RELEASE a; SAVEPOINT b; {BACKFILL}",
    ],
)
def test_by_default_other_tables_work_is_not_spilled(database, work):
    default = Slot(database, "default")
    unfiltered = Slot(database, "unfiltered", prefilter="off")
    database.execute(f"BEGIN; INSERT INTO outbox_events VALUES (1); {work}; INSERT INTO first VALUES (2); COMMIT")

    assert default.events() == unfiltered.events() == [{"n": b"1"}, {"n": b"2"}]
    assert default.spilled_bytes() == 0
    assert unfiltered.spilled_bytes() > 1_000_000


@pytest.mark.usefixtures("tables")
def test_a_transaction_that_began_before_the_stream_is_kept_whole(database):
    slot = Slot(database)
    with database.connect() as early:
        early.execute("BEGIN; INSERT INTO outbox_events VALUES (2)")
        database.execute("INSERT INTO outbox_events VALUES (1)")
        assert slot.events() == [{"n": b"1"}]
        early.execute(f"{BACKFILL}; COMMIT")

    assert slot.events() == [{"n": b"2"}]
    assert slot.spilled_bytes() > 1_000_000


@pytest.mark.usefixtures("tables")
@pytest.mark.parametrize("prefilter", ["on", "off"])
def test_a_partition_that_is_being_detached_still_yields_events(database, prefilter):
    slot = Slot(database, prefilter=prefilter)
    with database.connect() as writer, database.connect(options="-c lock_timeout=50ms") as detacher:
        writer.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM outbox_events")
        with pytest.raises(psycopg.errors.LockNotAvailable):
            detacher.execute("ALTER TABLE outbox_events DETACH PARTITION first CONCURRENTLY")
        assert database.value("SELECT inhdetachpending FROM pg_inherits WHERE inhrelid = 'first'::regclass")
        writer.execute("INSERT INTO outbox_events VALUES (1); COMMIT")
    database.execute("ALTER TABLE outbox_events DETACH PARTITION first FINALIZE")
    database.execute("INSERT INTO first VALUES (2)")

    assert slot.events() == [{"n": b"1"}]
