"""Users' own tables: children by INHERITS, columns that a source cannot yield, and the remedies for those."""

import json
import re

import pytest

from harness import Writer
from losses import drop_slot

COLUMNS = "id bigserial PRIMARY KEY, aggregate_id text, payload jsonb, published_at timestamptz"


def adopt(pipeline, columns=COLUMNS):
    pipeline.database.execute(f"CREATE EXTENSION ltree; CREATE TABLE own ({columns})")
    pipeline.use_table("public.own")


def insert(pipeline, table, n):
    Writer(pipeline.database, table).insert(aggregate_id="a", payload=json.dumps({"n": n}))


@pytest.mark.core
@pytest.mark.sources
def test_children_are_delivered_also_when_one_appears_while_running(bare_pipeline):
    pipeline = bare_pipeline
    adopt(pipeline)
    pipeline.database.execute("CREATE TABLE first () INHERITS (own)")
    pipeline.init()
    pipeline.start()
    insert(pipeline, "first", 1)
    pipeline.records(1)
    pipeline.database.execute("""
        CREATE TABLE second (event_id text DEFAULT 'its own', type text DEFAULT 'Own', payload jsonb, aggregate_id text,
                             published_at timestamptz, id bigint NOT NULL DEFAULT nextval('own_id_seq'));
        ALTER TABLE second INHERIT first
    """)
    for n, table in enumerate(["second", "own", "second"], 2):
        insert(pipeline, table, n)
    assert pipeline.numbers(4) == [1, 2, 3, 4]
    assert all(record.headers == {"event_id": str(record.n)} for record in pipeline.records())


@pytest.mark.sources("decoder", "pgoutput")
def test_children_are_recovered(bare_pipeline):
    pipeline = bare_pipeline
    adopt(pipeline)
    pipeline.init()
    pipeline.database.execute("CREATE TABLE child (extra int) INHERITS (own)")
    for n, table in enumerate(["child", "own", "child"]):
        insert(pipeline, table, n)
    drop_slot(pipeline)
    pipeline.start()
    assert [record.n for record in pipeline.records(3)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("source", "key", "remedy"),
    [
        ("decoder", "ltree DEFAULT 'a'", "pgoutput"),
        ("pgoutput", "text GENERATED ALWAYS AS (tenant) STORED", "decoder"),
    ],
)
def test_a_column_that_only_another_source_yields_names_that_source(bare_pipeline, key, remedy):
    pipeline = bare_pipeline
    adopt(pipeline, f"id bigserial, tenant text, aggregate_id {key}, payload jsonb")
    refusal = pipeline.shipper.command("init", status=2).log
    assert 'column "aggregate_id"' in refusal
    assert re.search(r"use --source (\w+)", refusal)[1] == remedy
    assert 'column "aggregate_id"' in pipeline.shipper.command("check", status=1).text
    pipeline.shipper.options["source"] = remedy
    pipeline.init()
    pipeline.start()
    pipeline.writer.insert(tenant="a", payload="{}")
    assert pipeline.records(1)[0].key == b"a"


@pytest.mark.sources
def test_a_role_can_go_without_a_column_that_cannot_be_sent(bare_pipeline):
    pipeline = bare_pipeline
    adopt(pipeline, COLUMNS + ", type text[] DEFAULT '{a}'")
    remedy = re.search(r"go without with (.*)", pipeline.shipper.command("init", status=2).log)[1].split()
    pipeline.init(*remedy)
    pipeline.start(*remedy)
    insert(pipeline, "own", 1)
    assert pipeline.records(1)[0].headers == {"event_id": "1"}


def test_a_mistyped_column_is_refused_with_the_names_there_are(bare_pipeline):
    pipeline = bare_pipeline
    adopt(pipeline, COLUMNS + ", payload_redacted jsonb DEFAULT '0'")
    refusal = pipeline.shipper.command("init", "--column", "payload=payload_redactd", status=2).log
    assert 'no column "payload_redactd"' in refusal
    assert "payload_redacted)" in refusal
    refusal = pipeline.shipper.command("init", "--header", "nosuch", status=2).log
    assert 'no column "nosuch" for --header; correct that name, or add the column' in refusal
    pipeline.database.execute("ALTER TABLE own ADD nosuch int DEFAULT 5")
    options = ["--column", "payload=payload_redacted", "--header", "nosuch"]
    pipeline.init(*options)
    pipeline.start(*options)
    insert(pipeline, "own", 1)
    [record] = pipeline.records(1)
    assert (record.value, record.headers["nosuch"]) == (b"0", "5")


@pytest.mark.parametrize(
    ("setting", "environment", "suffix"),
    [
        ("ALTER DATABASE {} SET TimeZone = 'Asia/Tokyo'", {"PGTZ": "UTC"}, ""),
        ("ALTER ROLE postgres IN DATABASE {} SET TimeZone = 'Asia/Tokyo'", {}, "Z"),
        ("COMMENT ON DATABASE {} IS 'in UTC'", {"PGTZ": "Asia/Tokyo"}, "Z"),
    ],
    ids=["database", "the shipper's role", "the shipper's environment"],
)
def test_only_the_databases_zone_decides_whether_a_timestamp_is_utc(bare_pipeline, setting, environment, suffix):
    pipeline = bare_pipeline
    adopt(pipeline, COLUMNS + ", created_at timestamp DEFAULT '2027-01-04 09:00'")
    pipeline.database.execute(setting.format(pipeline.database.name))
    pipeline.init()
    pipeline.shipper.start(env=environment)
    insert(pipeline, "own", 1)
    assert pipeline.records(1)[0].headers["created_at"] == "2027-01-04T09:00:00.000000" + suffix
