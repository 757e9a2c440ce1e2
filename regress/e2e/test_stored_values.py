"""How a value is stored, and how the server is set up, does not show in Kafka."""

import base64
import json
from datetime import UTC, datetime

import pytest

from harness import Pipeline
from harness.events import incompressible


@pytest.mark.core
@pytest.mark.sources("decoder", "pgoutput")
def test_toasted_payloads_outlive_their_rows(pipeline):
    database = pipeline.database
    # pglz, and lz4 unless the server was built without it.
    methods = database.value("SELECT enumvals FROM pg_settings WHERE name = 'default_toast_compression'")
    with database.connect() as connection:
        for method in methods:
            connection.execute(f"SET default_toast_compression = {method}")
            for size in (3000, 100_000, 800_000):
                for text in ("ab" * (size // 2), incompressible(size)):
                    pipeline.emit(0, payload=json.dumps(text), connection=connection)
    database.execute("""
        INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload)
        SELECT aggregate_type, aggregate_id, 'Copied', payload FROM outbox_events
    """)
    written = database.rows("SELECT event_id::text, payload::text FROM outbox_events ORDER BY created_at")
    partitions = database.column("SELECT DISTINCT tableoid::regclass::text FROM outbox_events")
    database.execute("UPDATE outbox_events SET event_type = 'Updated'")
    database.execute("DELETE FROM outbox_events")
    database.execute("VACUUM outbox_events")
    database.execute(f"DROP TABLE {', '.join(partitions)}")

    pipeline.start()
    pipeline.shipper.command("maintain")
    pipeline.emit(1)
    *records, last = pipeline.records(len(written) + 1)
    assert [{"event_id": record.event_id, "payload": record.value.decode()} for record in records] == written
    assert last.n == 1


@pytest.mark.sources
def test_latin1_becomes_utf8(postgres, kafka, source):
    with postgres.database("LATIN1") as database, Pipeline(database, kafka, source) as pipeline:
        pipeline.init()
        pipeline.start()
        pipeline.emit(1, "clé", event_type="Créé", payload='"déjà"')
        [record] = pipeline.records(1)
    assert (record.key, record.value) == ("clé".encode(), '"déjà"'.encode())
    assert record.headers["event_type"] == "Créé"


@pytest.mark.sources
def test_a_dead_letter_in_latin1_is_sent_as_utf8(postgres, kafka, source):
    with postgres.database("LATIN1") as database, Pipeline(database, kafka, source) as pipeline:
        pipeline.init()
        pipeline.route_by_type()
        pipeline.start()
        pipeline.emit(1, "clé", aggregate_type="né", payload='"déjà"')
        [row] = pipeline.wait_for_dead_letters("failed")
        assert (row["aggregate_id"], row["payload"]) == ("clé", '"déjà"')
        database.execute("UPDATE outbox_dlq SET topic = %s", [pipeline.topic])
        pipeline.shipper.command("dlq", "retry", "--all")
        [record] = pipeline.records(1)
    assert (record.key, record.value) == ("clé".encode(), '"déjà"'.encode())


@pytest.mark.sources
def test_bytes_that_are_not_utf8_are_dead_lettered(postgres, kafka, source):
    with postgres.database("SQL_ASCII") as database, Pipeline(database, kafka, source) as pipeline:
        pipeline.init()
        pipeline.start()
        database.execute(rf"""
            INSERT INTO {pipeline.table} (aggregate_type, aggregate_id, event_type, payload) VALUES
                ('order', 'payload', 'Placed', E'"caf\351"'),
                ('order', E'key\351', 'Placed', '1'),
                ('order', 'header', E'Plac\351', '2')
        """)
        pipeline.emit(1, "é")
        rows = pipeline.wait_for_dead_letters("failed", "failed", "failed")
        assert [record.key for record in pipeline.records(1)] == ["é".encode()]
        pipeline.shipper.command("dlq", "list")
    [row] = [row for row in rows if row["aggregate_id"] == "payload"]
    assert row["payload_format"] == "base64"
    assert base64.b64decode(row["payload"]) == b'"caf\xe9"'


@pytest.mark.sources
def test_session_defaults_do_not_change_the_record(bare_pipeline):
    pipeline, database = bare_pipeline, bare_pipeline.database
    database.execute("""
        CREATE TABLE events (id serial PRIMARY KEY, aggregate_id text, payload bytea, created_at timestamptz,
                             due date, ratio float8, published_at timestamptz)
    """)
    pipeline.use_table("public.events")
    pipeline.init()
    moment = datetime(2025, 3, 4, 5, 6, 7, 123456, UTC)
    pipeline.writer.insert(aggregate_id="a", payload=b"\0\\\xff", created_at=moment, due=moment.date(), ratio=0.1 + 0.2)
    for setting in (
        "DateStyle = German",
        "TimeZone = 'Asia/Kathmandu'",
        "bytea_output = escape",
        "extra_float_digits = -5",
        "client_encoding = LATIN1",
        "search_path = ''",
        "standard_conforming_strings = off",
        "default_transaction_isolation = serializable",
    ):
        database.execute(f"ALTER DATABASE {database.name} SET {setting}")
    pipeline.start("--header", "due", "--header", "ratio")
    [record] = pipeline.records(1)
    assert record.value == b"\0\\\xff"
    assert record.headers == {
        "event_id": "1",
        "created_at": "2025-03-04T05:06:07.123456Z",
        "due": "2025-03-04",
        "ratio": "0.30000000000000004",
    }
