"""DDL on and around the outbox while it is being shipped."""

import psycopg
import pytest

from harness import Writer, stays
from harness.events import TOO_LARGE
from manual import code_block
from partitions import noon

WAL_SOURCES = pytest.mark.sources("decoder", "pgoutput")
LIKE_OUTBOX = "(LIKE outbox_events INCLUDING DEFAULTS)"


@pytest.mark.core
@WAL_SOURCES
def test_partitions_count_and_lookalikes_do_not(pipeline):
    database = pipeline.database
    pipeline.start()
    database.execute(f"""
        CREATE SCHEMA other;
        CREATE TABLE other.archive (created_at timestamptz NOT NULL, gone int, payload jsonb NOT NULL,
            traceparent varchar(128) NOT NULL DEFAULT '', event_type varchar(128) NOT NULL,
            aggregate_id varchar(128) NOT NULL, aggregate_type varchar(64) NOT NULL,
            event_id uuid NOT NULL DEFAULT gen_random_uuid());
        ALTER TABLE other.archive DROP gone;
        ALTER TABLE outbox_events ATTACH PARTITION other.archive FOR VALUES FROM ('2100-01-01') TO ('2100-01-02');
        CREATE TABLE outbox_events_backup {LIKE_OUTBOX};
        CREATE TABLE other.outbox_events {LIKE_OUTBOX}
    """)
    archive = Writer(database, "other.archive")
    pipeline.emit(1, created_at="2100-01-01")
    archive.emit(2, created_at="2100-01-01")
    Writer(database, "outbox_events_backup").emit(-1)
    Writer(database, "other.outbox_events").emit(-2)
    database.execute("ALTER TABLE outbox_events DETACH PARTITION other.archive")
    archive.emit(-3, created_at="2100-01-01")
    pipeline.emit(3)
    assert pipeline.numbers(3) == [1, 2, 3]


@pytest.mark.sources
def test_a_table_swapped_in_by_rename_is_followed_or_reported(pipeline):
    running = pipeline.start()
    pipeline.emit(1)
    pipeline.records(1)
    name = pipeline.table.removeprefix("public.")
    pipeline.database.execute(f"""
        CREATE TABLE successor (LIKE {name} INCLUDING ALL);
        ALTER TABLE {name} RENAME TO predecessor;
        ALTER TABLE successor RENAME TO {name}
    """)
    pipeline.emit(2)
    if pipeline.source == "pgoutput":
        running.wait_for_log("outbox-shipper init")
        status, reason = running.get("/readyz")
        assert (status, "outbox-shipper init" in reason) == (503, True)
        pipeline.init()
    pipeline.emit(3)
    assert pipeline.numbers(3) == [1, 2, 3]


@WAL_SOURCES
def test_a_row_moved_to_another_partition_is_no_new_event(pipeline):
    pipeline.start()
    pipeline.emit(1, created_at=noon(pipeline.database, 0))
    with pytest.raises(psycopg.IntegrityError, match="may not move to another partition"):
        pipeline.database.execute("UPDATE outbox_events SET created_at = created_at + interval '1 day'")
    pipeline.database.execute("UPDATE outbox_events SET created_at = created_at + interval '1 hour'")
    pipeline.emit(2)
    assert [record.n for record in pipeline.records(2)] == [1, 2]


def test_the_manuals_trigger_keeps_the_rows_of_an_own_table_from_moving(bare_pipeline):
    pipeline, database = bare_pipeline, bare_pipeline.database
    database.execute("""
        CREATE TABLE outbox (id bigserial, aggregate_id text, payload jsonb, region text) PARTITION BY LIST (region);
        CREATE TABLE north PARTITION OF outbox FOR VALUES IN ('north');
        CREATE TABLE rest PARTITION OF outbox DEFAULT
    """)
    pipeline.use_table("public.outbox")
    pipeline.init()
    database.execute(code_block("guarantees.md", "Where they end", "sql"))
    pipeline.writer.insert(aggregate_id="a", payload="{}", region="north")
    with pytest.raises(psycopg.IntegrityError, match="may not move to another partition"):
        database.execute("UPDATE outbox SET region = 'south'")


@pytest.mark.sources
def test_a_renamed_payload_column_is_not_replaced_by_the_default_one(pipeline):
    pipeline.database.execute(f"""ALTER TABLE {pipeline.table} ADD redacted jsonb DEFAULT '{{"n": 0}}'""")
    running = pipeline.start("--column", "payload=redacted")
    pipeline.database.execute(f"ALTER TABLE {pipeline.table} RENAME redacted TO cleaned")
    pipeline.emit(1)
    running.wait_for_log("--column payload=NAME")
    assert running.stop() == 0
    assert pipeline.records() == []
    pipeline.start("--column", "payload=cleaned")
    assert pipeline.numbers(1) == [0]


@pytest.mark.sources
def test_harmless_changes_do_not_interrupt(pipeline):
    pipeline.start()
    changes = ["ADD extra point DEFAULT '(1,2)'", "RENAME extra TO spare", "DROP spare", "ALTER event_type TYPE text"]
    for n, change in enumerate(changes):
        pipeline.database.execute(f"ALTER TABLE {pipeline.table} {change}")
        pipeline.emit(n)
    pipeline.database.execute(f"VACUUM FULL {pipeline.table}")
    pipeline.emit(4)
    assert pipeline.numbers(5) == [0, 1, 2, 3, 4]


@pytest.mark.sources
@pytest.mark.parametrize(
    "migration",
    ["ALTER TABLE {0} RENAME payload TO body", "ALTER TABLE {0} ALTER payload TYPE int USING 0, ADD body jsonb"],
    ids=["renamed", "retyped"],
)
def test_losing_a_needed_column_pauses_until_it_is_mapped(pipeline, migration):
    running = pipeline.start()
    pipeline.emit(1)
    pipeline.records(1)
    pipeline.database.execute(migration.format(pipeline.table))
    old_column = {"payload": 0} if "TYPE" in migration else {}
    pipeline.writer.insert(aggregate_type="order", aggregate_id="a", event_type="New", body='{"n": 2}', **old_column)
    running.wait_for_log("--column payload=")
    stays(lambda: running.running and not pipeline.dead_letters(), "the shipper pauses", 2)
    assert running.stop() == 0

    pipeline.start("--column", "payload=body")
    assert pipeline.numbers(2) == [1, 2]
    assert pipeline.dead_letters() == []


@WAL_SOURCES
def test_one_mapping_ships_a_backlog_from_both_sides_of_a_rename(pipeline):
    pipeline.emit(1)
    pipeline.database.execute("ALTER TABLE outbox_events RENAME aggregate_id TO subject")
    pipeline.writer.insert(aggregate_type="order", subject="a", event_type="New", payload='{"n": 2}')
    pipeline.start("--column", "aggregate_id=subject")
    assert [(record.key, record.n) for record in pipeline.records(2)] == [(b"a", 1), (b"a", 2)]


@pytest.mark.sources
def test_a_renamed_aggregate_type_does_not_let_events_overtake_a_dead_letter(strict_pipeline):
    pipeline = strict_pipeline
    running = pipeline.start()
    pipeline.emit(1, padding=TOO_LARGE)
    pipeline.wait_for_dead_letters("failed")
    pipeline.database.execute(f"ALTER TABLE {pipeline.table} RENAME aggregate_type TO kind")
    pipeline.writer.insert(kind="order", aggregate_id="a", event_type="New", payload='{"n": 2}')
    running.wait_for_log("--column aggregate_type=NAME")
    running.kill()
    pipeline.start(until="--column aggregate_type=NAME").kill()
    assert "--column aggregate_type=NAME" in pipeline.shipper.command("check", status=None).text

    running = pipeline.start("--column", "aggregate_type=kind")
    pipeline.wait_for_dead_letters("failed", "held")
    assert running.stop() == 0
    pipeline.writer.insert(kind="order", aggregate_id="a", event_type="New", payload='{"n": 3}')
    pipeline.start(until="has been shipped with --column aggregate_type=kind")
    assert pipeline.records() == []


def test_a_column_dropped_beside_a_new_one_can_be_done_without(pipeline):
    assert pipeline.start().stop() == 0
    pipeline.database.execute("ALTER TABLE outbox_events DROP event_type, ADD note text")
    pipeline.writer.insert(aggregate_type="order", aggregate_id="a", payload='{"n": 1}')
    pipeline.start(until="--column event_type= if it was dropped").kill()
    pipeline.start("--column", "event_type=")
    assert pipeline.numbers(1) == [1]


def test_a_renamed_chosen_column_does_not_pass_its_role_on(pipeline):
    pipeline.database.execute("ALTER TABLE outbox_events ADD name text DEFAULT 'Chosen'")
    running = pipeline.start("--column", "event_type=name")
    pipeline.database.execute("ALTER TABLE outbox_events RENAME name TO title")
    pipeline.emit(1)
    running.wait_for_log('column "name" of the outbox seems to have been renamed')
    assert running.stop() == 0
    pipeline.start("--column", "event_type=title")
    assert pipeline.records(1)[0].headers["event_type"] == "Chosen"


@pytest.mark.core
@pytest.mark.sources
def test_generated_columns_do_no_harm(pipeline):
    pipeline.database.execute(f"""
        CREATE TABLE unrelated (n int, twice int GENERATED ALWAYS AS (2 * n) STORED);
        ALTER TABLE {pipeline.table} ADD size int GENERATED ALWAYS AS (length(aggregate_id)) STORED
    """)
    pipeline.start()
    pipeline.emit(1)
    assert pipeline.numbers(1) == [1]
