"""One transaction changes the catalog while another is under way."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.events import incompressible
from plugin.stream import Slot

pytestmark = pytest.mark.core

SWAP_SCHEMAS = "ALTER SCHEMA app RENAME TO old; ALTER SCHEMA next RENAME TO app"


@pytest.fixture(params=["on", "off"])
def prefilter(request):
    return request.param


def numbers(slot):
    return [int(event["n"]) for event in slot.events()]


@pytest.fixture
def slot(database, prefilter):
    database.execute("""
        CREATE SCHEMA app;
        CREATE SCHEMA next;
        CREATE TABLE noise (n int, body text);
        CREATE TABLE app.box (n int);
        CREATE TABLE next.box (n int) PARTITION BY LIST (n);
        CREATE TABLE next.part PARTITION OF next.box FOR VALUES IN (1, 2);
        CREATE TABLE middle (n int);
        CREATE TABLE heir () INHERITS (middle)
    """)
    return Slot(database, table="app.box", prefilter=prefilter)


def test_a_swap_is_followed_although_a_transaction_spans_the_start_of_the_stream(database, slot):
    database.execute("CREATE TABLE app.new (n int)")
    with database.connect() as early:
        early.execute("BEGIN; INSERT INTO noise VALUES (0)")
        database.execute("INSERT INTO app.box VALUES (0)")
        assert numbers(slot) == [0]
        database.execute("""
            LOCK app.box, app.new; ALTER TABLE app.box RENAME TO old; ALTER TABLE app.new RENAME TO box
        """)
        early.execute("COMMIT")
    for n in range(1, 21):
        database.execute("INSERT INTO app.box VALUES (%s)", [n])

    assert numbers(slot) == list(range(1, 21))


@pytest.mark.parametrize(
    ("alteration", "adoption", "target"),
    [
        ("TRUNCATE next.part", SWAP_SCHEMAS, "app.box"),
        ("TRUNCATE next.part", "DROP TABLE app.box; ALTER TABLE next.box SET SCHEMA app", "next.part"),
        ("CREATE TABLE young () INHERITS (heir)", "ALTER TABLE middle INHERIT app.box", "young"),
        (
            "CREATE TABLE young () INHERITS (heir)",
            "DROP TABLE app.box; ALTER TABLE middle RENAME TO box; ALTER TABLE box SET SCHEMA app",
            "young",
        ),
    ],
)
def test_a_table_that_joins_the_outbox_after_it_was_altered_yields_events(database, slot, alteration, adoption, target):
    with database.connect() as writer:
        writer.execute(f"BEGIN; {alteration}; INSERT INTO noise VALUES (0)")
        database.execute(adoption)
        writer.execute(f"INSERT INTO {target} VALUES (1); COMMIT")

    assert numbers(slot) == [1]


def test_a_row_is_judged_by_the_names_that_held_when_it_was_written(database, slot):
    with database.connect() as former, database.connect() as future:
        former.execute("BEGIN; INSERT INTO app.box VALUES (10)")
        future.execute("BEGIN; INSERT INTO next.box VALUES (1)")
        database.execute(SWAP_SCHEMAS)
        both = "INSERT INTO app.box VALUES (2); INSERT INTO old.box VALUES (-1)"
        for writer in former, future:
            database.execute(both)
            writer.execute("COMMIT")
        database.execute(both)

    assert numbers(slot) == [2, 10, 2, 2]


def test_analyzing_the_outbox_does_not_change_the_verdict_on_another_transaction(database):
    """A verdict that changed between the chunks of a TOAST value would end the stream."""
    database.execute(
        "CREATE TABLE outbox_events (n int); INSERT INTO outbox_events VALUES (0); CREATE TABLE noise (body text)"
    )
    slot = Slot(database)
    done = threading.Event()

    def analyze():
        with database.connect() as connection:
            while not done.is_set():
                connection.execute("UPDATE outbox_events SET n = 0; ANALYZE outbox_events")

    with database.connect() as writer, ThreadPoolExecutor() as pool:
        writer.execute("CREATE TEMPORARY TABLE first ()")  # makes a schema, after which a transaction is kept whole
        writer.execute("BEGIN; CREATE TEMPORARY TABLE second (); INSERT INTO noise VALUES ('')")
        analyzing = pool.submit(analyze)
        try:
            writer.execute("INSERT INTO noise SELECT %s FROM generate_series(1, 5)", [incompressible(4_000_000, 0)])
        finally:
            done.set()
        analyzing.result()
        writer.execute("INSERT INTO outbox_events VALUES (1); COMMIT")

    assert numbers(slot) == [1]
    assert slot.spilled_bytes() < 4_000_000


def test_a_table_that_has_left_the_outbox_is_filtered_again(database):
    database.execute("CREATE TABLE outbox_events (n int); CREATE TABLE heir () INHERITS (outbox_events)")
    slot = Slot(database)
    database.execute("INSERT INTO heir VALUES (1)")
    database.execute("ALTER TABLE heir NO INHERIT outbox_events")
    database.execute("INSERT INTO heir SELECT generate_series(2, 20000)")

    assert numbers(slot) == [1]
    assert slot.spilled_bytes() == 0


@pytest.mark.parametrize(
    "ddl", ["CREATE TEMPORARY TABLE scratch () ON COMMIT DROP", "CREATE SCHEMA s; DROP SCHEMA s", "ANALYZE part_1"]
)
def test_ddl_that_leaves_the_outbox_as_it_is_does_not_make_the_walsender_read_every_partition(database, ddl):
    partitions, rounds = 200, 50
    with database.connect() as writer:
        writer.execute("CREATE TABLE outbox_events (n int) PARTITION BY LIST (n)")
        for n in range(partitions):
            writer.execute(f"CREATE TABLE part_{n} PARTITION OF outbox_events FOR VALUES IN ({n})")
        slot = Slot(database)
        for _ in range(rounds):
            writer.execute(f"INSERT INTO outbox_events VALUES (1); {ddl}")
        writer.execute("SELECT pg_stat_force_next_flush()")
        writer.execute("SELECT pg_stat_reset()")

    assert len(slot.events()) == rounds
    lookups = database.value("SELECT idx_scan FROM pg_stat_sys_tables WHERE relname = 'pg_class'")
    assert partitions < lookups < partitions * rounds / 4
