"""What an event looks like in Kafka."""

import contextlib
import json
import re
import struct
import time
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from harness import SOURCES, Pipeline

TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
AWKWARD = "é 日本 \U0001f600 \"quoted\" 'single' back\\slash\ttab\nline; DROP TABLE x; %s {topic}"


def murmur2(data):
    """The hash of the Java client's partitioner, as an unsigned number."""
    factor, mask = 0x5BD1E995, 0xFFFFFFFF
    whole = len(data) - len(data) % 4
    state = 0x9747B28C ^ len(data)
    for (word,) in struct.iter_unpack("<I", data[:whole]):
        mixed = word * factor & mask
        state = (state * factor ^ (mixed ^ mixed >> 24) * factor) & mask
    if data[whole:]:
        state = (state ^ int.from_bytes(data[whole:], "little")) * factor & mask
    state = (state ^ state >> 13) * factor & mask
    return state ^ state >> 15


def adopt(pipeline, columns):
    """Makes the pipeline ship a user's own table, which has `published_at` too for the poll source."""
    pipeline.database.execute(f"CREATE TABLE events ({columns}, published_at timestamptz)")
    pipeline.use_table("public.events")


@pytest.mark.core
@pytest.mark.sources
def test_key_value_and_headers(pipeline):
    pipeline.start()
    pipeline.emit(1, "order-é", payload='{"n":1,  "a": [1.50, "ü"]}', traceparent=TRACEPARENT)
    [record] = pipeline.records(1)
    [row] = pipeline.database.rows(f"SELECT * FROM {pipeline.table}")

    assert record.key == "order-é".encode()
    assert record.value == '{"a": [1.50, "ü"], "n": 1}'.encode()
    headers = record.headers
    assert len(record.header_list) == len(headers)
    created_at = headers.pop("created_at")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z", created_at)
    assert datetime.fromisoformat(created_at) == row["created_at"]
    assert headers == {
        "event_id": str(row["event_id"]),
        "aggregate_type": "order",
        "event_type": "OrderPlaced",
        "traceparent": TRACEPARENT,
    }


@pytest.mark.sources
def test_empty_traceparent_gives_no_header(pipeline):
    pipeline.start()
    pipeline.emit(1)
    assert set(pipeline.records(1)[0].headers) == {"event_id", "aggregate_type", "event_type", "created_at"}


def test_partition_is_the_java_clients(pipeline, kafka):
    assert [murmur2(b"21"), murmur2(b"foobar"), murmur2(b"abc")] == [-973932308 % 2**32, -790332482 % 2**32, 479470107]
    topic = kafka.create_topic(partitions=7)
    pipeline.start("--topic", topic)
    pipeline.emit_many(range(200), "clé-", spread=200)
    pipeline.emit(200, "")
    records = pipeline.records(201, topic)
    assert [record.partition for record in records] == [(murmur2(record.key) & 0x7FFFFFFF) % 7 for record in records]


def test_json_key_format_quotes_the_key_and_partitions_by_it(pipeline):
    pipeline.start("--key-format", "json")
    keys = [f'k"{n}\\é' for n in range(12)]
    for n, key in enumerate(keys):
        pipeline.emit(n, key)
    for record in pipeline.records(len(keys)):
        assert record.key == json.dumps(keys[record.n], ensure_ascii=False).encode()
        assert record.partition == (murmur2(record.key) & 0x7FFFFFFF) % 3


@pytest.mark.sources
@pytest.mark.parametrize(
    ("column_type", "stored", "shipped"),
    [
        ("json", ['{"b":1,   "b":2}', "null"], [b'{"b":1,   "b":2}', b"null"]),
        ("text", [AWKWARD, "", "\\x41"], [AWKWARD.encode(), b"", b"\\x41"]),
        ("bytea", [bytes(range(256)), b""], [bytes(range(256)), b""]),
    ],
    ids=["json", "text", "bytea"],
)
def test_payload_types_and_tombstone(bare_pipeline, column_type, stored, shipped):
    adopt(bare_pipeline, f"id bigserial PRIMARY KEY, aggregate_id text, payload {column_type}")
    bare_pipeline.init()
    bare_pipeline.start()
    for payload in [*stored, None]:
        bare_pipeline.writer.insert(aggregate_id="a", payload=payload)
    records = bare_pipeline.records(len(stored) + 1)
    assert [record.value for record in records] == [*shipped, None]
    assert [record.headers for record in records] == [{"event_id": str(n + 1)} for n in range(len(records))]


@pytest.mark.sources
def test_topic_template(pipeline, kafka):
    topics = [kafka.create_topic(f"{pipeline.topic}.{name}") for name in ("order.Placed", "invoice.Sent")]
    pipeline.start("--topic", pipeline.topic + ".{aggregate_type}.{event_type}")
    pipeline.emit(1, aggregate_type="order", event_type="Placed")
    pipeline.emit(2, aggregate_type="invoice", event_type="Sent")
    assert [pipeline.numbers(1, topic) for topic in topics] == [[1], [2]]


@pytest.mark.sources
def test_column_and_header_options(bare_pipeline):
    adopt(
        bare_pipeline,
        'id serial PRIMARY KEY, aggregate_id text, "Order Key" int, body text, payload text, version int, tenant text',
    )
    options = ["--column", "aggregate_id=Order Key", "--column", "payload=body"]
    options += ["--header", "version:schema-version", "--header", "tenant"]
    bare_pipeline.init(*options)
    bare_pipeline.start(*options)
    row = {"aggregate_id": "decoy", "payload": "decoy", "Order Key": 7, "body": "real", "version": 2, "tenant": AWKWARD}
    bare_pipeline.writer.insert(**row)
    [record] = bare_pipeline.records(1)
    assert (record.key, record.value) == (b"7", b"real")
    assert record.headers == {"event_id": "1", "schema-version": "2", "tenant": AWKWARD}


@pytest.mark.sources("decoder", "pgoutput")
def test_debezium_table_needs_no_mapping(bare_pipeline, kafka):
    bare_pipeline.database.execute("""
        CREATE TABLE outboxevent (id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL,
                                  aggregateid varchar(255) NOT NULL, type varchar(255) NOT NULL, payload jsonb)
    """)
    kind, event_id = bare_pipeline.topic, str(uuid.uuid4())
    topic = kafka.create_topic(f"outbox.event.{kind}")
    bare_pipeline.use_table("public.outboxevent")
    bare_pipeline.init("--allow-unordered-recovery")
    bare_pipeline.start("--topic", "outbox.event.{aggregate_type}", "--header", "id")
    # Debezium's users delete the row in the transaction that wrote it.
    with bare_pipeline.database.connect() as connection, connection.transaction():
        row = {"id": event_id, "aggregatetype": kind, "aggregateid": "42", "type": "Created", "payload": "{}"}
        bare_pipeline.writer.insert(connection, **row)
        connection.execute("DELETE FROM outboxevent")
    [record] = bare_pipeline.records(1, topic)
    assert (record.key, record.value) == (b"42", b"{}")
    assert record.headers == {"event_id": event_id, "id": event_id, "aggregate_type": kind, "event_type": "Created"}


@pytest.mark.core
def test_all_sources_give_the_same_bytes(postgres, kafka):
    columns = """event_id uuid PRIMARY KEY, aggregate_type text, aggregate_id char(12), event_type text, payload jsonb,
                 traceparent text, created_at timestamptz, flag bool, amount numeric, due timestamptz, raw bytea"""
    headers = [f"--header={name}" for name in ("flag", "amount", "due", "raw")]
    start = datetime(2024, 2, 29, 23, 59, 59, tzinfo=UTC)
    rows = [
        {
            "event_id": uuid.UUID(int=n),
            "aggregate_type": "order",
            "aggregate_id": "é日本",
            "event_type": event_type,
            "payload": payload,
            "traceparent": traceparent,
            "created_at": start + timedelta(microseconds=n * 250_000),
            **({"flag": True, "amount": "1.500", "due": start, "raw": b"\x00\xff"} if n % 2 else {}),
        }
        for n, (event_type, payload, traceparent) in enumerate(
            [(AWKWARD, json.dumps({AWKWARD: 1e30}), None), ("", "null", ""), (None, None, TRACEPARENT)]
        )
    ]
    shipped = {}
    for source in SOURCES:
        with contextlib.ExitStack() as stack:
            pipeline = stack.enter_context(Pipeline(stack.enter_context(postgres.database()), kafka, source))
            adopt(pipeline, columns)
            pipeline.init("--allow-unordered-recovery")
            pipeline.start(*headers)
            for row in rows:
                pipeline.writer.insert(**row)
            consumer = pipeline.consumer()
            consumer.read_until(lambda consumer=consumer: len(consumer.records) == len(rows), f"{source}'s records")
            shipped[source] = [(r.partition, r.key, r.value, r.header_list) for r in consumer.records]
    assert shipped["pgoutput"] == shipped["decoder"]
    assert shipped["poll"] == shipped["decoder"]


@pytest.mark.refusals
def test_timestamp_is_the_time_of_sending_whatever_created_at_says(pipeline, kafka):
    config = {"retention.ms": 86_400_000, "message.timestamp.after.max.ms": 3_600_000}
    topic = kafka.create_topic(config=config)
    for n, days in enumerate([0, -6, 2]):
        pipeline.emit(n, created_at=datetime.now(UTC) + timedelta(days=days))
    earliest = time.time()
    pipeline.start("--topic", topic)
    records = pipeline.records(3, topic)
    assert [record.n for record in records] == [0, 1, 2]
    assert all(earliest - 1 <= record.timestamp_ms / 1000 <= time.time() + 1 for record in records)
