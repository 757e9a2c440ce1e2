"""What is particular to --source poll."""

import pytest

from harness import Pipeline, Postgres, stays, wait_for

pytestmark = pytest.mark.sources("poll")

MINIMAL_TABLE = """
    CREATE TABLE outbox (id bigserial PRIMARY KEY, aggregate_id text, type text, payload jsonb,
                         published_at timestamptz)
"""


def unpublished(pipeline):
    return pipeline.database.value(f"SELECT count(*) FROM {pipeline.table} WHERE published_at IS NULL")


def test_needs_no_logical_wal_and_takes_the_id_as_order(kafka, source):
    settings = {"wal_level": "minimal", "max_wal_senders": 0, "max_slot_wal_keep_size": None}
    with (
        Postgres(settings, built_plugin=False) as server,
        Pipeline(server.create_database(), kafka, source) as pipeline,
    ):
        pipeline.database.execute(MINIMAL_TABLE)
        pipeline.use_table("public.outbox")
        pipeline.init()
        pipeline.database.execute("""
            INSERT INTO outbox SELECT n, 'a', 'Placed', jsonb_build_object('n', n) FROM generate_series(3000, 1, -1) n
        """)
        pipeline.start()
        assert pipeline.numbers(3000) == list(range(1, 3001))
        assert pipeline.slot_state() is None


def test_a_table_without_published_at_is_refused(bare_pipeline):
    bare_pipeline.database.execute(MINIMAL_TABLE.replace("published_at", "sent"))
    bare_pipeline.use_table("public.outbox")
    refused = bare_pipeline.shipper.command("init", status=None)
    assert refused.status != 0
    assert "published_at" in refused.text

    bare_pipeline.init("--column", "published_at=sent")
    bare_pipeline.start("--column", "published_at=sent")
    bare_pipeline.writer.insert(aggregate_id="a", payload="{}")
    wait_for(lambda: bare_pipeline.database.value("SELECT sent FROM outbox"), "the row to be marked")


@pytest.mark.core
def test_rows_are_marked_only_after_delivery_with_no_transaction_open_meanwhile(pipeline, kafka):
    lingering = """
        SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND application_name = 'outbox-shipper'
          AND state <> 'active' AND xact_start < now() - interval '2 s'
    """
    running = pipeline.start()
    with kafka.unreachable():
        pipeline.emit_many(range(100))
        running.wait_until(lambda: running.metric("outbox_oldest_undelivered_age_seconds"), "the rows to be read")
        stays(lambda: unpublished(pipeline) == 100 and not pipeline.database.value(lingering), "nothing is held", 3)
        pipeline.database.execute(f"SET lock_timeout = '10s'; SELECT FROM {pipeline.table} FOR UPDATE")
    wait_for(lambda: unpublished(pipeline) == 0, "the rows to be marked")
    assert [record.n for record in pipeline.records()] == list(range(100))


def test_backdated_rows_are_shipped_and_published_ones_are_not(pipeline):
    pipeline.start()
    pipeline.emit(1)
    pipeline.records(1)
    pipeline.emit(-1, published_at="2001-01-01")
    pipeline.emit(2, created_at="2001-01-01")
    assert pipeline.numbers(2) == [1, 2]


@pytest.mark.parametrize(
    "changes",
    [
        ["UPDATE {} SET traceparent = 'changed' WHERE payload ->> 'n' = '1'"],
        ["DELETE FROM {} WHERE aggregate_id = 'filler'", "VACUUM FULL {}"],
    ],
    ids=["updated", "rewritten"],
)
def test_a_row_updated_while_in_flight_is_sent_once(pipeline, kafka, changes):
    pipeline.emit(-1, "filler", published_at="now")
    place = f"SELECT ctid FROM {pipeline.table} WHERE payload ->> 'n' = '1'"
    running = pipeline.start()
    with kafka.unreachable():
        pipeline.emit_many(range(3))
        running.wait_until(lambda: running.metric("outbox_oldest_undelivered_age_seconds"), "the rows to be read")
        before = pipeline.database.value(place)
        for change in changes:
            pipeline.database.execute(change.format(pipeline.table))
        assert pipeline.database.value(place) != before
        pipeline.emit(3)
    wait_for(lambda: unpublished(pipeline) == 0, "the rows to be marked")
    assert [record.n for record in pipeline.records(4)] == [0, 1, 2, 3]


def test_published_rows_are_kept_unless_init_was_told_to_prune(pipeline):
    pipeline.emit_many(range(365), "old")
    pipeline.database.execute(f"UPDATE {pipeline.table} SET published_at = '2001-01-01'")
    pipeline.database.execute(f"ALTER TABLE {pipeline.table} ADD paid_at timestamptz")
    pipeline.emit(0, "unpublished", paid_at="2001-01-01")
    count = f"SELECT count(*) FROM {pipeline.table}"
    pipeline.shipper.command("maintain")
    assert pipeline.database.value(count) == 366
    pipeline.init("--prune-published")
    pipeline.shipper.command("maintain", "--column", "published_at=paid_at")
    assert pipeline.database.value(count) == 366
    assert f"pruned 365 published rows of {pipeline.table}" in pipeline.shipper.command("maintain").log
    assert pipeline.database.value(count) == 1


def test_only_rows_published_before_the_retention_are_pruned(pipeline):
    pipeline.init("--prune-published")
    pipeline.emit_many(range(25_000), "old")
    pipeline.database.execute(f"UPDATE {pipeline.table} SET created_at = '2001-01-01', published_at = '2001-01-01'")
    pipeline.emit(1, "recently published", created_at="2001-01-01", published_at="now")
    pipeline.emit(2, "unpublished", created_at="2001-01-01")
    pipeline.shipper.command("maintain", "--retention", "1d")
    kept = pipeline.database.column(f"SELECT aggregate_id FROM {pipeline.table} ORDER BY 1")
    assert kept == ["recently published", "unpublished"]


def test_of_several_instances_one_ships(pipeline):
    leader = pipeline.start()
    others = [pipeline.start(until="standby") for _ in range(2)]
    pipeline.emit_many(range(2000))
    pipeline.records(2000)
    assert leader.stop() == 0
    pipeline.emit_many(range(2000, 4000))
    assert [record.n for record in pipeline.records(4000)] == list(range(4000))
    assert sorted(other.metric("outbox_leader") for other in others) == [0, 1]
