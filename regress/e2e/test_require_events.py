"""outbox.require_events: no row without its event, and no event without its row."""

import psycopg
import pytest
from psycopg import errors, sql

WITHOUT_EVENT = "row '{}' of table orders was changed without an event"
WITHOUT_CHANGE = "an event was written for row '{}' of table orders without a change to that row"


def events(ids, aggregate_type="order"):
    """A statement that writes an event for each value of an SQL expression."""
    return (
        "INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload)"
        f" SELECT '{aggregate_type}', id, 'Changed', '{{}}' FROM (SELECT {ids} AS id) AS ids"
    )


def insert(ids):
    return f"INSERT INTO orders (id) SELECT {ids}"


def refusal(connection, *statements):
    """Runs one transaction. Returns why its commit was refused, or None."""
    connection.execute("BEGIN")
    for statement in statements:
        connection.execute(statement)
    try:
        connection.execute("COMMIT")
    except errors.IntegrityConstraintViolation as error:
        return error.diag.message_primary
    return None


@pytest.fixture
def shop(database, shipper):
    """Orders 1 to 3, in a bound table with two partitions."""
    shipper.command("init")
    with database.connect() as connection:
        connection.execute("""
            CREATE TABLE orders (id int PRIMARY KEY, status text) PARTITION BY RANGE (id);
            CREATE TABLE orders_low PARTITION OF orders FOR VALUES FROM (0) TO (100);
            CREATE TABLE orders_high PARTITION OF orders DEFAULT;
            INSERT INTO orders VALUES (1), (2), (3);
            SELECT outbox.require_events('orders', 'order', 'id')
        """)
        yield connection


PAY = "UPDATE orders SET status = 'paid'"
DELETE = "DELETE FROM orders WHERE id = 1"
UPSERT = "INSERT INTO orders VALUES (1) ON CONFLICT (id) DO "
SAVE, UNDO, RELEASE = "SAVEPOINT s", "ROLLBACK TO s", "RELEASE s"
CHECK_NOW = "SET CONSTRAINTS ALL IMMEDIATE; SET CONSTRAINTS ALL DEFERRED"
TRANSACTIONS = {
    "row and event": (None, [insert(7), events(7)]),
    "event first": (None, [events(7), insert(7)]),
    "row alone": (WITHOUT_EVENT.format(7), [insert(7)]),
    "event alone": (WITHOUT_CHANGE.format(1), [events(1)]),
    "event of another type": (WITHOUT_EVENT.format(7), [insert(7), events(7, "invoice")]),
    "unbound type alone": (None, [events(7, "invoice")]),
    "two changes, one event": (None, [insert(7), f"{PAY} WHERE id = 7", events(7)]),
    "one change, two events": (None, [insert(7), events(7), events(7)]),
    "update of no row": (WITHOUT_CHANGE.format(7), [f"{PAY} WHERE id = 7", events(7)]),
    "row only locked": (WITHOUT_CHANGE.format(1), ["SELECT FROM orders FOR UPDATE", events(1)]),
    "many rows, other order": (None, [PAY, events("generate_series(3, 1, -1)")]),
    "many rows, one missed": (WITHOUT_EVENT.format(2), [PAY, events("unnest('{1,3,3}'::int[])")]),
    "one statement": (None, [f"WITH placed AS ({insert(7)}) {events(7)}"]),
    "delete": (None, [DELETE, events(1)]),
    "delete alone": (WITHOUT_EVENT.format(1), [DELETE]),
    "inserted and deleted": (WITHOUT_EVENT.format(7), [insert(7), "DELETE FROM orders WHERE id = 7"]),
    "new id": (None, ["UPDATE orders SET id = 7 WHERE id = 1", events(1), events(7)]),
    "new id, old one missed": (WITHOUT_EVENT.format(1), ["UPDATE orders SET id = 7 WHERE id = 1", events(7)]),
    "new id, new one missed": (WITHOUT_EVENT.format(7), ["UPDATE orders SET id = 7 WHERE id = 1", events(1)]),
    "new partition": (None, ["UPDATE orders SET id = 700 WHERE id = 1", events(1), events(700)]),
    "new partition, old id missed": (WITHOUT_EVENT.format(1), ["UPDATE orders SET id = 700 WHERE id = 1", events(700)]),
    "straight into a partition": (WITHOUT_EVENT.format(7), ["INSERT INTO orders_low VALUES (7)"]),
    "upsert that does nothing": (None, [UPSERT + "NOTHING"]),
    "upsert that updates": (WITHOUT_EVENT.format(1), [UPSERT + "UPDATE SET status = 'paid'"]),
    "merge": (WITHOUT_EVENT.format(1), ["MERGE INTO orders USING (SELECT) s ON id = 1 WHEN MATCHED THEN DELETE"]),
    "event rolled back": (WITHOUT_EVENT.format(7), [insert(7), SAVE, events(7), UNDO]),
    "row rolled back": (WITHOUT_CHANGE.format(7), [events(7), SAVE, insert(7), UNDO]),
    "lone row rolled back": (None, [SAVE, insert(7), UNDO, insert(8), events(8)]),
    "first write rolled back": (WITHOUT_EVENT.format(8), [SAVE, insert(7), UNDO, insert(8)]),
    "released savepoints": (None, [SAVE, insert(7), RELEASE, SAVE, events(7), RELEASE]),
    "exception block": (
        WITHOUT_EVENT.format(7),
        [insert(7), f"DO $$ BEGIN {events(7)}; PERFORM 1 / 0; EXCEPTION WHEN division_by_zero THEN END $$"],
    ),
    "row after an early check": (WITHOUT_EVENT.format(8), [insert(7), events(7), CHECK_NOW, insert(8)]),
    "early check rolled back": (WITHOUT_EVENT.format(7), [insert(7), SAVE, events(7), CHECK_NOW, UNDO]),
    "switched off": (None, ["SET LOCAL outbox.require_events = off", PAY]),
    "no longer switched off": (WITHOUT_EVENT.format(1), [DELETE]),
}


@pytest.mark.core
def test_a_commit_needs_rows_and_events_to_match(shop):
    # One connection throughout, which also shows that nothing passes from one transaction to the next.
    outcomes = {}
    for name, (_, statements) in TRANSACTIONS.items():
        outcomes[name] = refusal(shop, *statements)
        shop.execute("SET LOCAL outbox.require_events = off; TRUNCATE orders; INSERT INTO orders VALUES (1), (2), (3)")
    assert outcomes == {name: expected for name, (expected, _) in TRANSACTIONS.items()}


def test_a_refused_commit_leaves_nothing(shop, database):
    assert refusal(shop, insert(7), events(7), insert(8))
    assert database.column("SELECT id FROM orders ORDER BY id") == [1, 2, 3]
    assert database.value("SELECT count(*) FROM outbox_events") == 0


def test_truncate_and_prepare_are_no_way_round(shop):
    with pytest.raises(errors.IntegrityConstraintViolation, match=r"table public\.orders cannot be truncated"):
        shop.execute("TRUNCATE orders")
    with pytest.raises(errors.IntegrityConstraintViolation, match=WITHOUT_EVENT.format(7)):
        shop.execute(f"BEGIN; {insert(7)}; PREPARE TRANSACTION 'order'")


def test_concurrent_writers_neither_help_nor_hinder_each_other(shop, database):
    with database.connect() as other:
        shop.execute(f"BEGIN; {insert(7)}")
        assert refusal(other, events(7)) == WITHOUT_CHANGE.format(7)
        assert refusal(other, insert(8), events(8)) is None
        with pytest.raises(errors.IntegrityConstraintViolation, match=WITHOUT_EVENT.format(7)):
            shop.execute("COMMIT")

        shop.execute(f"BEGIN ISOLATION LEVEL SERIALIZABLE; {insert(10)}; {events(10)}")
        assert refusal(other, "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", insert(11), events(11)) is None
        shop.execute("COMMIT")
    assert database.column("SELECT id FROM orders WHERE id > 3 ORDER BY id") == [8, 10, 11]


def test_a_large_transaction_is_checked_exactly_and_once(shop):
    rows = insert("generate_series(10, 20000)")
    assert refusal(shop, rows, events("generate_series(11, 20000)")) == WITHOUT_EVENT.format(10)

    shop.execute("SET track_functions = 'pl'; SELECT pg_stat_force_next_flush()")
    shop.execute(f"BEGIN; {rows}; {events('generate_series(20000, 10, -1)')}")
    shop.execute(f"{SAVE}; {insert('generate_series(30000, 40000)')}; {UNDO}; {CHECK_NOW}")
    assert shop.execute("SELECT pg_stat_get_xact_function_calls('outbox.check_writes'::regproc)").fetchone() == (1,)
    shop.execute("COMMIT")


def test_a_writer_needs_only_insert_on_the_outbox(shop, database):
    role = sql.Identifier(database.name)
    shop.execute(sql.SQL("CREATE ROLE {0} LOGIN; GRANT INSERT ON orders, outbox_events TO {0}").format(role))
    with database.connect(user=database.name) as writer:
        assert refusal(writer, insert(7), events(7), events(7)) is None
        assert refusal(writer, insert(8)) == WITHOUT_EVENT.format(8)


def test_outbox_partitions_made_later_are_covered_and_old_ones_can_go(shop):
    shop.execute("SELECT outbox.create_partitions('outbox_events', '2001-01-01', '2001-01-01')")
    backdated = "INSERT INTO outbox_events VALUES (DEFAULT, 'order', '7', 'Changed', '{}', '', '2001-01-01 12:00Z')"
    assert refusal(shop, backdated) == WITHOUT_CHANGE.format(7)
    assert refusal(shop, backdated, insert(7)) is None
    shop.execute("ALTER TABLE outbox_events DETACH PARTITION outbox_events_y2001m01d01 CONCURRENTLY")
    shop.execute("DROP TABLE outbox_events_y2001m01d01")


def test_several_tables_may_share_an_aggregate(shop):
    shop.execute("CREATE TABLE lines (order_id bigint); SELECT outbox.require_events('lines', 'order', 'order_id')")
    assert refusal(shop, "INSERT INTO lines VALUES (1), (1)", events(1)) is None
    assert refusal(shop, insert(7), "INSERT INTO lines VALUES (7)", events(7)) is None
    assert refusal(shop, "INSERT INTO lines VALUES (2)") == "row '2' of table lines was changed without an event"

    shop.execute("DROP TABLE lines CASCADE")
    assert refusal(shop, events(1)) == WITHOUT_CHANGE.format(1)


def test_a_binding_follows_renames_and_can_be_removed(shop, database):
    shop.execute("SELECT outbox.require_events('orders', 'order', 'id')")
    shop.execute("ALTER TABLE orders RENAME id TO number; ALTER TABLE orders RENAME TO sales")
    assert database.value("SELECT outbox.unrequire_events('outbox_events')") is False
    assert refusal(shop, "INSERT INTO sales VALUES (7)") == "row '7' of table sales was changed without an event"

    assert database.value("SELECT outbox.unrequire_events('sales')") is True
    assert refusal(shop, "INSERT INTO sales VALUES (7)", events(8)) is None
    assert database.column("SELECT tgname FROM pg_trigger WHERE tgname LIKE 'outbox_require%'") == []
    assert database.value("SELECT outbox.unrequire_events('sales')") is False


def test_a_binding_survives_dump_and_restore(shop, database, postgres):
    dump = postgres.directory / f"{database.name}.dump"
    postgres.tool("pg_dump", "--format=custom", "--file", dump, database.dsn())
    with postgres.database() as copy, copy.connect() as connection:
        postgres.tool("pg_restore", "--dbname", copy.dsn(), dump)
        assert refusal(connection, events(7)) == WITHOUT_CHANGE.format(7)
        connection.execute("SELECT outbox.unrequire_events('orders')")
        assert refusal(connection, events(7), insert(8)) is None


@pytest.mark.parametrize(
    ("columns", "arguments", "other_type_is_free"),
    [
        ("aggregateid text, aggregatetype text", "", True),
        ('"Key" bigint, "Kind" text', ", aggregate_id_column => 'Key', aggregate_type_column => 'Kind'", True),
        ("aggregate_id text, type text", "", False),
    ],
    ids=["debezium", "own names", "no aggregate type"],
)
def test_an_existing_outbox_works(shop, columns, arguments, other_type_is_free):
    shop.execute(f"CREATE TABLE own ({columns})")
    shop.execute(f"SELECT outbox.require_events('orders', 'order', 'id', outbox_table => 'own'{arguments})")
    assert refusal(shop, insert(7), "INSERT INTO own VALUES (7, 'order')", "DELETE FROM own") is None
    assert refusal(shop, insert(8), events(8)) == WITHOUT_EVENT.format(8)
    assert refusal(shop, "INSERT INTO own VALUES (9, 'order')") == WITHOUT_CHANGE.format(9)
    assert (refusal(shop, "INSERT INTO own VALUES (9, 'invoice')") is None) == other_type_is_free


def test_names_and_ids_are_only_text(shop):
    shop.execute('CREATE TABLE "Odd; %s" ("it\'s" text)')
    shop.execute("SELECT outbox.require_events('\"Odd; %s\"', 'o''dd %I', 'it''s')")
    odd_id = "$$\"],[ é\\'\n$$"
    row, event = f'INSERT INTO "Odd; %s" VALUES ({odd_id})', events(odd_id, "o''dd %I")
    assert refusal(shop, row, event, event) is None
    assert 'of table "Odd; %s" was changed without an event' in refusal(shop, row)
    assert "row NULL of table" in refusal(shop, 'INSERT INTO "Odd; %s" VALUES (NULL)')


def test_wrong_arguments_are_named_and_keep_the_binding(shop):
    for arguments, message in {
        "'orders', 'order', 'number'": 'table public.orders has no column "number"',
        "'orders', NULL, 'id'": "must not be null",
        "'outbox_events', 'order', 'event_id'": "table public.outbox_events is the outbox itself",
        "'orders', 'order', 'id', 'orders_low'": (
            'table public.orders_low has no column "aggregate_id" or "aggregateid"'
        ),
        "'orders', 'order', 'id', aggregate_type_column => 'kind'": 'table public.outbox_events has no column "kind"',
    }.items():
        with pytest.raises(psycopg.Error, match=message):
            shop.execute(f"SELECT outbox.require_events({arguments})")
    assert refusal(shop, insert(7)) == WITHOUT_EVENT.format(7)
