"""Order from the table is true or not promised, and reading in that order is cheap for the server."""

import json
import re

import pytest

from harness import Pipeline, Postgres, wait_for
from harness.consumer import numbers_by_key
from losses import drop_slot

UUID = "id uuid PRIMARY KEY DEFAULT gen_random_uuid()"
table_readers = pytest.mark.sources("decoder", "poll")


def adopt(pipeline, columns):
    pipeline.database.execute(
        f"CREATE TABLE own ({columns}, aggregate_id text, payload jsonb, published_at timestamptz)"
    )
    pipeline.use_table("public.own")


def insert(pipeline, n, connection=None):
    pipeline.writer.insert(connection, aggregate_id="a", payload=json.dumps({"n": n}))


def insert_around_a_savepoint(pipeline, first):
    with pipeline.database.connect() as connection, connection.transaction():
        insert(pipeline, first, connection)
        with connection.transaction():
            insert(pipeline, first + 1, connection)
        insert(pipeline, first + 2, connection)


def insert_against_start_order(pipeline):
    """0 to 3, of which the last is from the transaction that began first."""
    with pipeline.database.connect() as older, older.transaction():
        older.execute("SELECT pg_current_xact_id()")
        insert_around_a_savepoint(pipeline, 0)
        insert(pipeline, 3, older)


def read_from_the_table(pipeline):
    if pipeline.source != "poll":
        drop_slot(pipeline)
    return pipeline.start()


@pytest.mark.parametrize(
    "columns",
    [UUID, f"{UUID}, created_at timestamptz DEFAULT now()", "id bigint GENERATED ALWAYS AS IDENTITY (CACHE 10)"],
    ids=["no time", "now()", "cached identity"],
)
def test_the_printed_column_gives_the_order(bare_pipeline, columns):
    pipeline = bare_pipeline
    adopt(pipeline, columns)
    refusal = pipeline.shipper.command("init", status=2).log
    assert "--allow-unordered-recovery" in pipeline.shipper.command("check", status=1).text
    pipeline.database.execute(re.search(r"run: (ALTER TABLE .*)", refusal)[1])
    assert "order" not in pipeline.init().log
    insert_against_start_order(pipeline)
    read_from_the_table(pipeline)
    assert pipeline.numbers(4) == [0, 1, 2, 3]


@pytest.mark.core
@table_readers
def test_the_printed_setting_gives_the_order_and_older_rows_go_first(kafka, source):
    with Postgres() as server, Pipeline(server.create_database(), kafka, source) as pipeline:
        adopt(pipeline, UUID)
        for n in (-2, -1):
            insert(pipeline, n)
        refusal = pipeline.shipper.command("init", "--ship-existing", status=2).log
        server.admin.execute(re.search(r"run: (ALTER SYSTEM .*?); then restart", refusal)[1])
        server.restart()
        pipeline.init("--ship-existing")
        insert_against_start_order(pipeline)
        running = pipeline.start()
        assert pipeline.numbers(6) == [-2, -1, 0, 1, 2, 3]
        assert source == "poll" or "2 of them are older than the server's commit timestamps" in running.log


@table_readers
def test_without_a_promise_a_transactions_rows_still_go_in_order(bare_pipeline):
    pipeline = bare_pipeline
    adopt(pipeline, f"{UUID}, created_at timestamptz DEFAULT now()")
    pipeline.init("--allow-unordered-recovery")
    insert_around_a_savepoint(pipeline, 0)
    insert_around_a_savepoint(pipeline, 3)
    read_from_the_table(pipeline)
    assert pipeline.numbers(6) == list(range(6))


def test_a_sequence_outranks_a_time_that_writers_backdate(bare_pipeline):
    pipeline = bare_pipeline
    adopt(pipeline, "id bigserial, created_at timestamptz NOT NULL DEFAULT clock_timestamp()")
    pipeline.init()
    insert(pipeline, 0)
    pipeline.writer.insert(aggregate_id="a", payload='{"n": 1}', created_at="2001-01-01")
    read_from_the_table(pipeline)
    assert pipeline.numbers(2) == [0, 1]


@pytest.mark.parametrize(("rows", "width"), [(60_000, 1500), (320_000, 0)], ids=["wide rows", "several pages"])
def test_a_recovery_without_an_index_needs_no_temporary_file(bare_pipeline, rows, width):
    pipeline, database = bare_pipeline, bare_pipeline.database
    adopt(pipeline, "id int, created_at timestamptz, note text")
    pipeline.init("--allow-unordered-recovery", "--header", "note")
    # In reverse, with ties and NULLs in the time.
    database.execute(f"""
        INSERT INTO own SELECT n, CASE WHEN n < {rows} * 0.9 THEN to_timestamp(n / 7) END, repeat('x', {width}), n % 5,
                               jsonb_build_object('n', n)
        FROM generate_series({rows} - 1, 0, -1) n;
        ALTER DATABASE {database.name} SET temp_file_limit = 0
    """)
    drop_slot(pipeline)
    running = pipeline.start("--header", "note", until=None)
    wait_for(lambda: "recovery finished" in running.log or "temp_file_limit" in running.log, "the recovery")
    assert "temp_file_limit" not in running.log
    assert numbers_by_key(pipeline.consumer().drain()) == {str(key): list(range(key, rows, 5)) for key in range(5)}
