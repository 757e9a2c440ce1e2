"""What a recovery does with each row of the table: order, dead letters and odd values."""

import json
import re

import pytest

from harness import Proxy, wait_for
from harness.consumer import numbers_by_key
from harness.events import TOO_LARGE
from losses import OVERSIZED, UNPRINTABLE, assert_complete, drop_slot, open_transaction, wait_for_watermark

both_streams = pytest.mark.sources("decoder", "pgoutput")


def adopt(pipeline, columns, *consent):
    pipeline.database.execute(f"CREATE TABLE own ({columns}, aggregate_id text, payload jsonb)")
    pipeline.use_table("public.own")
    pipeline.init(*consent)


def insert(pipeline, n, connection=None, **columns):
    pipeline.writer.insert(connection, aggregate_id="a", payload=json.dumps({"n": n}), **columns)


def forget_watermark(pipeline):
    pipeline.database.execute("UPDATE outbox.slots SET watermark = NULL")


@both_streams
def test_poison_found_by_a_recovery_holds_its_aggregate(strict_pipeline):
    pipeline = strict_pipeline
    pipeline.emit(0, "poisoned")
    pipeline.emit(1, "poisoned", padding=TOO_LARGE)
    pipeline.emit(2, "poisoned")
    pipeline.emit(3, "sound")
    drop_slot(pipeline)
    pipeline.start()
    pipeline.emit(4, "poisoned")
    failed, _, _ = pipeline.wait_for_dead_letters("failed", "held", "held")
    assert numbers_by_key(pipeline.records(2)) == {"poisoned": [0], "sound": [3]}
    pipeline.shipper.command("dlq", "discard", str(failed["id"]))
    assert numbers_by_key(pipeline.records(4)) == {"poisoned": [0, 2, 4], "sound": [3]}


@both_streams
def test_dead_letters_from_before_the_loss_keep_their_fate(strict_pipeline, kafka):
    pipeline = strict_pipeline
    running = pipeline.start()
    pipeline.emit(0, "discarded", padding=TOO_LARGE)
    pipeline.wait_for_dead_letters("failed")
    pipeline.emit(1, "held", padding=TOO_LARGE)
    pipeline.emit(2, "held")
    discarded, failed, _ = pipeline.wait_for_dead_letters("failed", "failed", "held")
    pipeline.shipper.command("dlq", "discard", str(discarded["id"]))
    assert running.stop() == 0

    kafka.configure_topic(pipeline.topic, {"max.message.bytes": 1 << 20})
    pipeline.emit(3, "held")
    pipeline.emit(4, "discarded")
    forget_watermark(pipeline)
    drop_slot(pipeline)
    assert "sending 5 events" in pipeline.start().log
    pipeline.wait_for_dead_letters("discarded", "failed", "held", "held")
    assert numbers_by_key(pipeline.records(1)) == {"discarded": [4]}
    pipeline.shipper.command("dlq", "retry", str(failed["id"]))
    assert numbers_by_key(pipeline.records(4)) == {"discarded": [4], "held": [1, 2, 3]}


def test_an_unprintable_payload_is_dead_lettered_by_reference(pipeline):
    pipeline.emit(0)
    pipeline.emit(1, "huge", payload=UNPRINTABLE)
    pipeline.emit(2)
    drop_slot(pipeline)
    pipeline.start()
    [letter] = pipeline.wait_for_dead_letters("failed")
    assert (letter["aggregate_id"], letter["payload_omitted"], letter["payload"]) == ("huge", True, None)
    assert pipeline.numbers(2) == [0, 2]


@both_streams
def test_a_recovery_knows_the_dead_letter_of_an_oversized_payload(pipeline):
    running = pipeline.start()
    pipeline.emit(0, payload=OVERSIZED)
    pipeline.wait_for_dead_letters("failed")
    assert running.stop() == 0
    forget_watermark(pipeline)
    drop_slot(pipeline)
    assert "sending 1 events" in pipeline.start().log
    assert [letter["state"] for letter in pipeline.dead_letters()] == ["failed"]


def test_backdated_and_postdated_rows_are_recovered_in_time_order(pipeline):
    running = pipeline.start()
    pipeline.emit(0, "settled")
    wait_for_watermark(pipeline)
    assert running.stop() == 0
    for days in (3, -6, 0, -2):
        pipeline.emit(days, created_at=pipeline.database.value("SELECT now() + %s * interval '1 day'", [days]))
    drop_slot(pipeline)
    pipeline.start()
    assert numbers_by_key(pipeline.records(5)) == {"settled": [0], "a": [-6, -2, 0, 3]}


@pytest.mark.parametrize(
    "columns",
    [
        "id bigserial PRIMARY KEY",
        "id uuid DEFAULT gen_random_uuid(), created_at timestamptz NOT NULL DEFAULT clock_timestamp()",
        "id bigserial, created_at timestamptz DEFAULT '2027-01-01'",
    ],
    ids=["integer id", "created_at", "tied created_at"],
)
def test_rows_go_in_insertion_order_whatever_their_place_and_transaction_id(bare_pipeline, columns):
    pipeline = bare_pipeline
    adopt(pipeline, columns)
    with pipeline.database.connect() as older, older.transaction():
        older.execute("SELECT pg_current_xact_id()")
        for n in range(12):
            insert(pipeline, n)
        insert(pipeline, 12, older)
    pipeline.database.execute("UPDATE own SET payload = payload WHERE payload->>'n' = '3'")
    drop_slot(pipeline)
    pipeline.start()
    assert pipeline.numbers(13) == list(range(13))


def test_a_serial_id_gives_the_order_when_the_time_is_the_transactions_start(bare_pipeline):
    pipeline = bare_pipeline
    adopt(pipeline, "id bigint GENERATED ALWAYS AS IDENTITY, created_at timestamptz DEFAULT now()")
    with pipeline.database.connect() as connection, connection.transaction():
        connection.execute("SELECT now()")
        insert(pipeline, 0)
        insert(pipeline, 1, connection)
    drop_slot(pipeline)
    pipeline.start()
    assert pipeline.numbers(2) == [0, 1]


def test_without_a_serial_id_that_default_gets_its_fix(bare_pipeline):
    pipeline = bare_pipeline
    adopt(pipeline, "id uuid, created_at timestamptz DEFAULT CURRENT_TIMESTAMP", "--allow-unordered-recovery")
    [fix] = re.findall(r"run: (ALTER TABLE .*)", pipeline.init().log)
    pipeline.database.execute(fix)
    assert "ALTER TABLE" not in pipeline.init().log


def test_a_row_without_its_time_is_recovered(bare_pipeline):
    pipeline = bare_pipeline
    adopt(pipeline, "id bigserial, created_at timestamptz DEFAULT clock_timestamp()")
    insert(pipeline, 0)
    insert(pipeline, 1, created_at=None)
    drop_slot(pipeline)
    pipeline.start()
    assert pipeline.numbers(2) == [0, 1]


def test_a_table_with_no_order_column_goes_by_transaction_and_statement(bare_pipeline):
    pipeline = bare_pipeline
    adopt(pipeline, "id uuid PRIMARY KEY DEFAULT gen_random_uuid()", "--allow-unordered-recovery")
    insert(pipeline, 0)
    with pipeline.database.connect() as connection, connection.transaction():
        for n in range(1, 14):
            insert(pipeline, n, connection)
    insert(pipeline, 14)
    pipeline.database.execute("CLUSTER own USING own_pkey")
    drop_slot(pipeline)
    pipeline.start()
    assert pipeline.numbers(15) == list(range(15))


def test_frozen_rows_are_still_told_apart(pipeline):
    running = pipeline.start()
    pipeline.emit(0)
    wait_for_watermark(pipeline)
    assert running.stop() == 0
    pipeline.emit(1)
    drop_slot(pipeline)
    pipeline.database.execute("VACUUM (FULL, FREEZE) outbox_events")
    pipeline.start()
    assert [record.n for record in pipeline.records(2)] == [0, 1]


def test_a_table_rewritten_after_the_snapshot_is_not_taken_for_empty(bare_pipeline, postgres):
    pipeline = bare_pipeline
    adopt(pipeline, "id serial")
    insert(pipeline, 0)
    drop_slot(pipeline)
    has_snapshot = "SELECT confirmed_flush_lsn IS NOT NULL FROM pg_replication_slots WHERE slot_name = %s"
    with Proxy(postgres.port) as proxy:
        # The delay opens the gap between the slot's snapshot and the scan's lock.
        proxy.delay = 0.1
        running = pipeline.start("--no-upkeep", "--dsn", pipeline.database.dsn(port=proxy.port), until=None)
        with pipeline.database.connect() as migration:
            wait_for(lambda: any(row[0] for row in migration.execute(has_snapshot, [pipeline.slot])), "the new slot")
            running.freeze()
            migration.execute("SET lock_timeout = '5s'; ALTER TABLE own ALTER id TYPE bigint")
        proxy.delay = 0
        running.thaw()
        assert pipeline.numbers(1) == [0]
    assert "was altered as the recovery began" in running.log


@both_streams
def test_existing_rows_are_shipped_by_the_same_scan(pipeline):
    pipeline.shipper.command("drop", "--force")
    pipeline.emit_many(range(100), spread=3)
    pipeline.init("--ship-existing")
    with open_transaction(pipeline):
        running = pipeline.start(until=None)
    running.wait_for_log("streaming")
    assert_complete(pipeline)
    assert running.metric("outbox_slot_recoveries_total") == 0
