"""docs/debezium.md, against the running connector."""

import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness import Consumer, Database, Kafka, Record, Shipper, Writer, wait_for
from harness.debezium import Debezium, create_publication, outbox_connector
from manual import code_block

TABLE = "public.outboxevent"
COMPATIBLE = ("--topic", "outbox.event.{aggregate_type}", "--header", "id")
JSON_KEYS = {"key.converter": "org.apache.kafka.connect.json.JsonConverter", "key.converter.schemas.enable": "false"}

KEYS = {
    "varchar(255)": [
        *(f"order-{n}" for n in range(20)),
        "",
        " padded ",
        "42",
        "null",
        'say "hi"',
        "back\\slash and /slash",
        "".join(map(chr, range(1, 32))),
        "\x7f\x80\xa0\u2028\u2029\ufeff\uffff",
        "Zoë, 注文",
        "\U0001f4e6 and \U0010ffff",
    ],
    "integer": [0, 7, -1, 2**31 - 1],
    "bigint": [0, 42, -(2**63), 2**63 - 1],
    "bytea": [b"", b"42", b"\\x41", bytes(range(256)), *(bytes([n, 255 - n]) for n in range(8))],
    "uuid": ["00000000-0000-0000-0000-000000000000", "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"],
}
PAYLOADS = [
    '{"b":1,   "a": [1.50, 1e3, null], "nested": {}}',
    json.dumps({"text": 'Zoë \U0001f4e6 "quoted" \n'}),
    json.dumps({"toasted": [str(n * 7919) for n in range(5000)]}),
    '"a string"',
    "null",
    None,
]


class Migration:
    """Debezium's own table with its slot and two topics, and a shipper that has not been through `init`."""

    def __init__(self, database: Database, kafka: Kafka, shipper: Shipper, key_type: str) -> None:
        self.database = database
        self.kafka = kafka
        self.writer = Writer(database, TABLE)
        self.old_slot = f"debezium_{database.name}"
        self.connector = outbox_connector(database, TABLE, self.old_slot, "dbz_publication")
        self.types = [f"{name}-{database.name}" for name in ("Order", "customer")]
        self.topics = [kafka.create_topic(f"outbox.event.{name}", partitions=7) for name in self.types]
        database.execute(f"""
            CREATE TABLE {TABLE} (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregatetype varchar(255) NOT NULL,
                                  aggregateid {key_type} NOT NULL, type varchar(255) NOT NULL, payload jsonb)""")
        create_publication(database, "dbz_publication", TABLE)
        database.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [self.old_slot])
        shipper.options |= {"table": TABLE, "brokers": kafka.bootstrap}

    @contextmanager
    def consumers(self) -> Iterator[list[Consumer]]:
        config = self.kafka.client_config
        with Consumer(config, self.topics[0]) as orders, Consumer(config, self.topics[1]) as customers:
            yield [orders, customers]

    def old_slot_is(self, condition: str, *parameters: str) -> bool:
        query = f"SELECT {condition} FROM pg_replication_slots WHERE slot_name = %s"
        return self.database.value(query, [*parameters, self.old_slot])


@pytest.fixture(scope="module")
def debezium(shared_kafka: Kafka) -> Iterator[Debezium]:
    with Debezium(shared_kafka, worker={"offset.flush.interval.ms": 500}) as worker:
        yield worker


def is_ours(record: Record) -> bool:
    return "event_id" in record.headers


def drained(consumers: list[Consumer]) -> list[Record]:
    return [record for consumer in consumers for record in consumer.drain()]


@pytest.mark.parametrize(
    ("key_format", "key_type"), [("text", "varchar(255)"), ("text", "bigint"), *(("json", name) for name in KEYS)]
)
def test_the_same_rows_give_the_same_records(database, kafka, shipper, debezium, key_format, key_type):
    migration = Migration(database, kafka, shipper, key_type)
    shipper.command("init", "--allow-unordered-recovery")
    rows = [(key, payload) for key in KEYS[key_type] for payload in PAYLOADS]
    with database.connect() as connection:
        for n, (key, payload) in enumerate(rows):
            columns = {"aggregatetype": migration.types[n % 2], "aggregateid": key, "type": "Placed"}
            migration.writer.insert(connection, payload=payload, **columns)

    settings = {**migration.connector, "poll.interval.ms": 20, **(JSON_KEYS if key_format == "json" else {})}
    with debezium.connector(settings), migration.consumers() as consumers:
        shipper.start(*COMPATIBLE, "--key-format", key_format)
        wait_for(lambda: len(drained(consumers)) >= 2 * len(rows), "both relays' records")
        records = drained(consumers)

    ours, theirs = (
        {r.headers["id"]: (r.topic, r.partition, r.key, r.value) for r in records if is_ours(r) == wanted}
        for wanted in (True, False)
    )
    assert set(theirs) == set(database.column(f"SELECT id::text FROM {TABLE}"))
    assert ours == theirs


@contextmanager
def concurrent_writers(migration: Migration) -> Iterator[None]:
    """Each event carries the version of its aggregate, whose row is locked first."""
    database = migration.database
    database.execute("CREATE TABLE aggregates AS SELECT id, 0 AS version FROM generate_series(0, 9) AS id")
    change = f"""
        WITH changed AS (UPDATE aggregates SET version = version + 1 WHERE id = %s RETURNING id, version)
        INSERT INTO {TABLE} (aggregatetype, aggregateid, type, payload)
        SELECT %s, id, 'Changed', jsonb_build_object('n', version) FROM changed"""
    done = threading.Event()

    def write(aggregate: int) -> None:
        with database.connect() as connection:
            while not done.wait(0.01):
                aggregate = (aggregate + 3) % 10
                connection.execute(change, [aggregate, migration.types[aggregate % 2]])

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, first) for first in range(4)]
        try:
            yield
        finally:
            done.set()
        for writer in writers:
            writer.result()


def wait_for_more_events(database: Database) -> None:
    count = f"SELECT count(*) FROM {TABLE}"
    before = database.value(count)
    wait_for(lambda: database.value(count) > before + 50, "more events")


def test_cut_over_under_concurrent_writers_loses_nothing(database, kafka, shipper, debezium):
    migration = Migration(database, kafka, shipper, "varchar(255)")
    with migration.consumers() as consumers:
        with concurrent_writers(migration):
            with debezium.connector(migration.connector):
                wait_for(lambda: drained(consumers), "Debezium's first records")
            # Debezium is behind when the new slot is made: the case that the wait below is for.
            wait_for_more_events(database)
            database.execute(code_block("debezium.md", "Cut-over", "sql"))
            shipper.command("init", "--skip-existing")
            mark = database.value("SELECT pg_current_wal_lsn()")
            with debezium.connector(migration.connector):
                wait_for(lambda: migration.old_slot_is("confirmed_flush_lsn >= %s::pg_lsn", mark), "Debezium")
            wait_for(lambda: migration.old_slot_is("NOT active"), "Debezium to stop")
            wait_for_more_events(database)
            shipper.start(*COMPATIBLE)
            database.execute("SELECT pg_drop_replication_slot(%s)", [migration.old_slot])
            database.execute("DROP PUBLICATION dbz_publication")
            wait_for_more_events(database)

        committed = set(database.column(f"SELECT id::text FROM {TABLE}"))
        wait_for(lambda: {record.headers["id"] for record in drained(consumers)} == committed, "every event")
        records = drained(consumers)

    firsts = {}
    for record in records:
        firsts.setdefault(record.headers["id"], record)
    assert {is_ours(record) for record in firsts.values()} == {True, False}
    for aggregate in database.rows("SELECT id::text, version FROM aggregates"):
        own = [record for record in firsts.values() if record.key.decode() == aggregate["id"]]
        assert len({(record.topic, record.partition) for record in own}) == 1
        assert [record.n for record in own] == list(range(1, aggregate["version"] + 1))
