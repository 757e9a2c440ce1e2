"""Upkeep removes nothing that a slot or a dead letter still needs."""

import pytest

from harness import wait_for
from harness.events import TOO_LARGE
from losses import OVERSIZED, drop_slot, wait_for_watermark
from partitions import add_day, days, exists, long_reader, noon, wait_until_detaching

both_streams = pytest.mark.sources("decoder", "pgoutput")


def maintain(pipeline, *arguments, status=0):
    return pipeline.shipper.command("maintain", *arguments, status=status).log


def age_dead_letters(database):
    database.execute("UPDATE outbox_dlq SET failed_at = failed_at - interval '8 days'")
    database.execute("UPDATE outbox_dlq SET resolved_at = resolved_at - interval '8 days'")


def leave_detaching_with_a_late_row(pipeline, database):
    """Under repeatable read a partition takes inserts even while it is being detached."""
    expired = add_day(database, -10)
    with long_reader(database) as writer:
        killed = pipeline.shipper.spawn("maintain")
        wait_until_detaching(database)
        killed.kill()
        database.execute("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE query LIKE 'ALTER TABLE%'")
        pipeline.emit(0, connection=writer, created_at=noon(database, -10))
    return expired


@both_streams
def test_undelivered_events_keep_their_partition_and_outlive_the_slot(pipeline, database):
    needed, empty = add_day(database, -11), add_day(database, -10)
    pipeline.emit(0, created_at=noon(database, -11))
    assert f'{needed} is past retention, but is kept: slot "{pipeline.slot}"' in maintain(pipeline)
    assert not exists(database, empty)
    drop_slot(pipeline)
    maintain(pipeline)
    pipeline.start("--no-upkeep")
    assert pipeline.numbers(1) == [0]
    wait_for_watermark(pipeline)
    maintain(pipeline)
    assert not exists(database, needed)


def test_another_slot_keeps_a_partition_until_it_is_dropped(pipeline, database):
    other = f"{pipeline.slot}_other"
    pipeline.init("--slot", other)
    expired = add_day(database, -10)
    pipeline.emit(0, created_at=noon(database, -10))
    pipeline.start("--no-upkeep")
    wait_for_watermark(pipeline)
    assert f'slot "{other}"' in maintain(pipeline)
    assert -10 in days(database)
    pipeline.shipper.command("drop", "--force", "--slot", other)
    maintain(pipeline)
    assert not exists(database, expired)


def test_rows_that_are_yet_to_be_shipped_as_existing_are_kept(pipeline, database):
    pipeline.shipper.command("drop")
    add_day(database, -10)
    pipeline.emit(0, created_at=noon(database, -10))
    pipeline.init("--ship-existing")
    assert "is kept" in maintain(pipeline)
    pipeline.start()
    assert pipeline.numbers(1) == [0]


def test_a_row_that_commits_during_the_detach_brings_its_partition_back(pipeline, database):
    add_day(database, -10)
    with database.connect() as writer, writer.transaction():
        pipeline.emit(0, connection=writer, created_at=noon(database, -10))
        upkeep = pipeline.shipper.spawn("maintain")
        wait_until_detaching(database)
    upkeep.wait()
    assert "is kept" in maintain(pipeline)
    assert database.value("SELECT count(*) FROM outbox_events") == 1


@pytest.mark.core
@both_streams
def test_a_row_inserted_into_a_detaching_partition_is_delivered(pipeline, database):
    pipeline.start("--no-upkeep")
    expired = leave_detaching_with_a_late_row(pipeline, database)
    pipeline.emit(1, "later")
    wait_for_watermark(pipeline)
    maintain(pipeline)
    assert sorted(pipeline.numbers(2)) == [0, 1]
    wait_for_watermark(pipeline)
    maintain(pipeline)
    assert not exists(database, expired)


@pytest.mark.parametrize("stage", ["detaching", "detached"])
def test_a_shipper_that_owns_nothing_recovers_from_a_partition_on_its_way_out(pipeline, database, stage):
    role = f"{database.name}_shipper"
    database.execute(f"""
        CREATE ROLE {role} LOGIN REPLICATION;
        GRANT USAGE ON SCHEMA outbox TO {role};
        GRANT SELECT ON ALL TABLES IN SCHEMA outbox TO {role};
        GRANT UPDATE ON outbox.slots TO {role};
        GRANT SELECT ON outbox_events TO {role};
        GRANT SELECT, INSERT, UPDATE ON outbox_dlq TO {role};
    """)
    expired = leave_detaching_with_a_late_row(pipeline, database)
    if stage == "detached":
        database.execute(f"ALTER TABLE outbox_events DETACH PARTITION {expired} FINALIZE")
    pipeline.emit(1)
    drop_slot(pipeline)
    pipeline.start("--no-upkeep", "--dsn", database.dsn(user=role))
    assert pipeline.numbers(2) == [0, 1]


def test_the_source_row_of_an_omitted_payload_is_kept_until_it_is_resolved(pipeline, database):
    expired = add_day(database, -10)
    pipeline.start("--no-upkeep")
    pipeline.emit(0, payload=OVERSIZED, created_at=noon(database, -10))
    [letter] = pipeline.wait_for_dead_letters("failed")
    wait_for_watermark(pipeline)
    assert "dead letter" in maintain(pipeline)
    database.execute("""UPDATE outbox_dlq SET payload = '{"n": 0}', headers = headers - 'created_at', event_id = 'x'""")
    maintain(pipeline)
    assert -10 in days(database)
    pipeline.shipper.command("dlq", "retry", str(letter["id"]))
    maintain(pipeline)
    assert not exists(database, expired)


def test_resolved_dead_letters_are_pruned_with_their_rows_and_no_others(strict_pipeline, database):
    pipeline = strict_pipeline
    add_day(database, -10)
    pipeline.start("--no-upkeep")
    for aggregate, day in {"gone": -10, "unresolved": -10, "resolved lately": -10, "still in the table": 0}.items():
        pipeline.emit(0, aggregate, padding=TOO_LARGE, created_at=noon(database, day))
    pipeline.wait_for_dead_letters(*["failed"] * 4)
    discard = "SELECT outbox.dlq_discard(id) FROM outbox_dlq WHERE aggregate_id = ANY (%s)"
    database.execute(discard, [["gone", "still in the table"]])
    age_dead_letters(database)
    database.execute(discard, [["resolved lately"]])
    pipeline.emit(1)
    wait_for_watermark(pipeline)
    maintain(pipeline)
    kept = {letter["aggregate_id"] for letter in pipeline.dead_letters()}
    assert kept == {"unresolved", "resolved lately", "still in the table"}


def test_a_discarded_letter_stays_while_a_recovery_could_find_its_row(strict_pipeline, database):
    pipeline = strict_pipeline
    database.execute(f"CREATE VIEW report AS SELECT * FROM {add_day(database, -10)}")
    pipeline.start("--no-upkeep")
    pipeline.emit(0, padding=TOO_LARGE, created_at=noon(database, -10))
    [letter] = pipeline.wait_for_dead_letters("failed")
    pipeline.shipper.command("dlq", "discard", str(letter["id"]))
    age_dead_letters(database)
    pipeline.emit(1, "other")
    wait_for_watermark(pipeline)
    assert "cannot drop partition" in maintain(pipeline, status=1)
    assert len(pipeline.dead_letters()) == 1
    database.execute("DROP VIEW report")
    maintain(pipeline)
    assert pipeline.dead_letters() == []


def test_a_discarded_letter_stays_while_the_slot_could_replay_its_event(strict_pipeline, database):
    pipeline = strict_pipeline
    running = pipeline.start("--no-upkeep")
    stored = database.rows("SELECT position, watermark::text FROM outbox.slots")[0]
    pipeline.emit(0, padding=TOO_LARGE)
    [letter] = pipeline.wait_for_dead_letters("failed")
    running.kill()
    # As after a crash between writing the letter and storing the position.
    database.execute("UPDATE outbox.slots SET position = %(position)s, watermark = %(watermark)s", stored)
    database.execute("SELECT outbox.dlq_discard(%s)", [letter["id"]])
    database.execute("DELETE FROM outbox_events")
    age_dead_letters(database)
    maintain(pipeline)
    assert len(pipeline.dead_letters()) == 1


@pytest.mark.sources("poll")
def test_polled_rows_are_pruned_once_published_and_not_otherwise_needed(pipeline, database):
    pipeline.init("--prune-published")
    running = pipeline.start("--no-upkeep")
    pipeline.emit_many(range(2500), "old")
    pipeline.emit(0, "omitted", payload=OVERSIZED)
    pipeline.wait_for_dead_letters("failed")
    pipeline.emit(0, "recent")
    pipeline.records(2501)
    assert running.stop() == 0
    database.execute("UPDATE polled_events SET published_at = now() - interval '8 days' WHERE aggregate_id <> 'recent'")
    pipeline.emit(0, "unpublished", created_at=noon(database, -10))
    maintain(pipeline)
    assert database.column("SELECT aggregate_id FROM polled_events ORDER BY 1") == ["omitted", "recent", "unpublished"]


@pytest.mark.parametrize(
    "edit",
    [
        """headers = headers || '{"created_at": "soon"}', event_id = 'no uuid'""",
        "headers = headers - 'created_at', event_id = NULL",
        "event_created_at = '2027-13-45', event_id = 'edited'",
        "event_created_at = NULL",
        "event_created_at = '2001-01-01', time_from_headers = true",
    ],
    ids=["spoilt", "removed", "invalid time", "unknown time", "wrong time from an older release"],
)
def test_an_edit_neither_stops_pruning_nor_hastens_it(strict_pipeline, database, edit):
    pipeline = strict_pipeline
    pipeline.start("--no-upkeep")
    pipeline.emit(0, padding=TOO_LARGE)
    [letter] = pipeline.wait_for_dead_letters("failed")
    database.execute(f"UPDATE outbox_dlq SET {edit}")
    database.execute("SELECT outbox.dlq_discard(%s)", [letter["id"]])
    age_dead_letters(database)
    pipeline.emit(1, "other")  # the hold on the first aggregate may not have lifted yet
    pipeline.records(1)
    passed = "SELECT position >= screen_until FROM outbox.slots"
    wait_for(lambda: database.value(passed), "the stored position to pass the dead letter")
    maintain(pipeline)
    assert len(pipeline.dead_letters()) == 1
    database.execute("DELETE FROM outbox_events WHERE payload ->> 'n' = '0'")
    assert "pruned 1 resolved dead letters" in maintain(pipeline)
    assert pipeline.dead_letters() == []
