"""Marking a polled table's rows as published: the kinds of mark, and what users' locks and triggers do to it."""

import json
import re

import pytest

from harness import stays, wait_for
from harness.consumer import numbers_by_key

pytestmark = pytest.mark.sources("poll")

REFUSING_TRIGGERS = {
    "raises": ("BEFORE", "RAISE 'events are immutable'", "events are immutable"),
    "skips": ("BEFORE", "RETURN NULL", "skips or undoes"),
    "restores": ("BEFORE", "RETURN OLD", "skips or undoes"),
    "undoes": (
        "AFTER",
        "UPDATE own SET published_at = NULL WHERE id = NEW.id AND published_at IS NOT NULL; RETURN NULL",
        "skips or undoes",
    ),
}


def adopt(pipeline, mark="timestamptz", more=""):
    pipeline.database.execute(f"""
        CREATE TABLE own (id bigserial PRIMARY KEY, aggregate_id text, payload jsonb, created_at timestamptz,
                          published_at {mark});
        {more}
    """)
    pipeline.use_table("public.own")


def insert(pipeline, n, **columns):
    pipeline.writer.insert(aggregate_id="a", payload=json.dumps({"n": n}), **columns)


def unpublished(pipeline):
    return pipeline.database.column("SELECT (payload ->> 'n')::int FROM own WHERE published_at IS NULL ORDER BY 1")


def add_trigger(database, timing, body, event="UPDATE", level="ROW"):
    database.execute(f"""
        CREATE FUNCTION guard() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; END $$;
        CREATE TRIGGER guard {timing} {event} ON own FOR EACH {level} EXECUTE FUNCTION guard()
    """)


@pytest.mark.parametrize(("mark", "published"), [("smallint DEFAULT 0", 1), ("boolean NOT NULL DEFAULT false", True)])
def test_a_flag_is_a_mark_and_its_rows_are_pruned_by_their_own_time(bare_pipeline, mark, published):
    pipeline, database = bare_pipeline, bare_pipeline.database
    adopt(pipeline, mark)
    insert(pipeline, -1)
    advice = pipeline.init("--skip-existing", "--prune-published").log
    database.execute(re.search(r"run: (CREATE INDEX .*)", advice)[1])
    assert "CREATE INDEX" not in pipeline.init().log
    running = pipeline.start("--no-upkeep")
    insert(pipeline, 0, created_at="2001-01-01")
    insert(pipeline, 1, created_at="now")
    wait_for(lambda: database.column("SELECT published_at FROM own") == [published] * 3, "the marks")
    assert running.stop() == 0
    assert [record.n for record in pipeline.records(2)] == [0, 1]
    insert(pipeline, 2, created_at="2001-01-01")
    pipeline.shipper.command("maintain")
    assert database.column("SELECT (payload ->> 'n')::int FROM own ORDER BY 1") == [-1, 1, 2]


@pytest.mark.parametrize(
    ("mark", "more"),
    [
        ("timestamptz NOT NULL DEFAULT now()", ""),
        ("boolean DEFAULT true", ""),
        ("timestamptz", "CREATE TABLE child (published_at timestamptz DEFAULT now()) INHERITS (own)"),
        ("timestamptz", "CREATE RULE frozen AS ON UPDATE TO own DO INSTEAD NOTHING"),
    ],
    ids=["time with a default", "flag that starts set", "default of a child", "rule"],
)
def test_a_mark_that_cannot_work_is_refused_with_its_remedy(bare_pipeline, mark, more):
    pipeline = bare_pipeline
    adopt(pipeline, mark, more)
    refused = pipeline.shipper.command("init", status=2)
    for _ in range(2):
        if refused.status:
            pipeline.database.execute(re.search(r"run: (.*)", refused.log)[1])
            refused = pipeline.shipper.command("init", status=None)
    pipeline.start()
    pipeline.database.execute(f"""INSERT INTO {"child" if "child" in more else "own"} VALUES (1, 'a', '{{"n": 1}}')""")
    assert pipeline.numbers(1) == [1]


def test_pruning_by_a_flag_needs_a_time(bare_pipeline):
    pipeline = bare_pipeline
    adopt(pipeline, "boolean", "ALTER TABLE own RENAME created_at TO written")
    assert "--column created_at=NAME" in pipeline.shipper.command("init", "--prune-published", status=2).log
    pipeline.init("--prune-published", "--column", "created_at=written")
    insert(pipeline, 0, written="2001-01-01", published_at=True)
    assert "pruned 1 " in pipeline.shipper.command("maintain", "--column", "created_at=written").log


def test_a_default_that_the_mark_gets_later_stops_the_poll_aloud(bare_pipeline):
    adopt(bare_pipeline)
    bare_pipeline.init()
    running = bare_pipeline.start()
    bare_pipeline.database.execute("ALTER TABLE own ALTER published_at SET DEFAULT now()")
    running.wait_for_log("new rows would count as published")
    running.wait_until(lambda: "new rows would count as published" in running.get("/readyz")[1], "the reason")


@pytest.mark.core
@pytest.mark.parametrize("restarts", [False, True])
def test_a_locked_row_delays_only_the_later_marks_of_its_aggregate(bare_pipeline, restarts):
    pipeline = bare_pipeline
    adopt(pipeline)
    pipeline.init()
    for n in range(3):
        insert(pipeline, n)
    with pipeline.database.connect() as locker, locker.transaction():
        locker.execute("SELECT FROM own WHERE id = 2 FOR UPDATE")
        running = pipeline.start()
        wait_for(lambda: unpublished(pipeline) == [1, 2], "the first mark")
        insert(pipeline, 3)
        pipeline.writer.insert(aggregate_id="other", payload='{"n": 4}')
        pipeline.records(5)
        wait_for(lambda: unpublished(pipeline) == [1, 2, 3], "the other aggregate's mark")
        stays(lambda: running.get("/readyz")[0] == 200, "the shipper is ready", 1)
        locker.execute("UPDATE own SET created_at = now() WHERE id = 2")
        if restarts:
            assert running.stop() == 0
            running = pipeline.start()
            wait_for(lambda: len(pipeline.records()) == 8, "the repeats")
    wait_for(lambda: unpublished(pipeline) == [], "the last marks")
    assert numbers_by_key(pipeline.records()) == {"a": [0, 1, 2, 3] + [1, 2, 3] * restarts, "other": [4]}
    assert running.log.count("streaming") == 1


def test_a_mark_that_waits_delays_no_event(bare_pipeline):
    pipeline = bare_pipeline
    adopt(pipeline)
    pipeline.init()
    add_trigger(pipeline.database, "BEFORE", "PERFORM pg_advisory_xact_lock(42); RETURN NEW")
    running = pipeline.start()
    with pipeline.database.connect() as blocker:
        blocker.execute("SELECT pg_advisory_lock(42)")
        insert(pipeline, 0)
        wait_for(lambda: pipeline.database.rows("SELECT FROM pg_locks WHERE objid = 42 AND NOT granted"), "the mark")
        for n in range(1, 4):
            insert(pipeline, n)
            pipeline.records(n + 1)
        assert unpublished(pipeline) == [0, 1, 2, 3]
    wait_for(lambda: unpublished(pipeline) == [], "the marks")
    assert [record.n for record in pipeline.records()] == [0, 1, 2, 3]
    assert running.log.count("streaming") == 1


def test_a_former_leader_marks_nothing(bare_pipeline):
    pipeline, database = bare_pipeline, bare_pipeline.database
    adopt(pipeline)
    pipeline.init()
    add_trigger(database, "BEFORE", "PERFORM pg_advisory_xact_lock(42); RETURN NEW")
    running = pipeline.start()
    waiting = "SELECT pid FROM pg_locks WHERE objid = 42 AND NOT granted"
    with database.connect() as blocker:
        blocker.execute("SELECT pg_advisory_lock(42)")
        insert(pipeline, 0)
        pid = wait_for(lambda: database.value(waiting), "the mark")
        running.freeze()
        database.execute("UPDATE outbox.slots SET epoch = epoch + 1")
    wait_for(lambda: database.value("SELECT state = 'idle' FROM pg_stat_activity WHERE pid = %s", [pid]), "its end")
    assert unpublished(pipeline) == [0]
    running.thaw()


@pytest.mark.parametrize("trigger", REFUSING_TRIGGERS)
def test_a_trigger_that_refuses_the_mark_stops_the_poll_aloud_without_repeats(bare_pipeline, trigger):
    pipeline = bare_pipeline
    timing, body, reason = REFUSING_TRIGGERS[trigger]
    adopt(pipeline)
    add_trigger(pipeline.database, timing, body)
    insert(pipeline, 0)
    assert reason in pipeline.shipper.command("init", "--skip-existing", status=None).log
    pipeline.init("--ship-existing")
    running = pipeline.start()
    running.wait_until(lambda: reason in running.get("/readyz")[1], "the reason")
    assert running.get("/readyz")[0] == 503
    insert(pipeline, 1)
    pipeline.database.execute("DROP TRIGGER guard ON own")
    wait_for(lambda: unpublished(pipeline) == [], "the marks")
    running.wait_until(lambda: running.get("/readyz")[0] == 200, "readiness")
    assert [record.n for record in pipeline.records(2)] == [0, 1]


def test_a_row_whose_mark_is_cleared_is_sent_again(pipeline):
    pipeline.start()
    pipeline.emit(1)
    clear = f"UPDATE {pipeline.table} SET published_at = NULL WHERE published_at IS NOT NULL RETURNING true"
    wait_for(lambda: pipeline.database.value(clear), "the mark")
    wait_for(lambda: len(pipeline.records()) == 2, "the second copy")


@pytest.mark.parametrize("level", ["ROW", "STATEMENT"])
def test_triggers_find_the_users_objects_and_our_statements_do_not(bare_pipeline, level):
    pipeline, database = bare_pipeline, bare_pipeline.database
    trap = "LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN RAISE 'captured'; END $$"
    adopt(pipeline, "smallint DEFAULT 0", "CREATE TABLE audit (operation text)")
    add_trigger(
        database, "BEFORE", "INSERT INTO audit VALUES (TG_OP); RETURN coalesce(NEW, OLD)", "UPDATE OR DELETE", level
    )
    for kind in ("smallint", "tid", "oid", "text"):
        right = "int" if kind == "smallint" else kind
        database.execute(f"""
            CREATE FUNCTION trap({kind}, {right}) RETURNS boolean {trap};
            CREATE OPERATOR = (FUNCTION = trap, LEFTARG = {kind}, RIGHTARG = {right})
        """)
    database.execute(f"""
        CREATE FUNCTION concat(oid, tid) RETURNS text {trap};
        CREATE FUNCTION substr(text, int, int) RETURNS text {trap};
        CREATE FUNCTION hashtextextended(text, int) RETURNS bigint {trap}
    """)
    insert(pipeline, 0, created_at="2001-01-01")
    pipeline.shipper.options["dsn"] = database.dsn(options="-c search_path=public,pg_catalog")
    pipeline.init("--skip-existing", "--prune-published")
    running = pipeline.start("--no-upkeep")
    insert(pipeline, 1, created_at="2001-01-01")
    assert pipeline.numbers(1) == [1]
    assert running.stop() == 0
    pipeline.shipper.command("maintain")
    assert database.value("SELECT count(*) FROM own") == 0
    assert set(database.column("SELECT operation FROM audit")) == {"UPDATE", "DELETE"}


def test_a_table_partitioned_by_its_mark(bare_pipeline):
    pipeline = bare_pipeline
    pipeline.database.execute("""
        CREATE TABLE own (id bigserial, aggregate_id text, payload jsonb, published_at timestamptz)
            PARTITION BY LIST (published_at);
        CREATE TABLE waiting PARTITION OF own FOR VALUES IN (NULL);
        CREATE TABLE published PARTITION OF own DEFAULT
    """)
    pipeline.use_table("public.own")
    pipeline.database.execute(re.search(r"run: (CREATE INDEX .*)", pipeline.init().log)[1])
    pipeline.start()
    for n in range(3):
        insert(pipeline, n)
    wait_for(lambda: unpublished(pipeline) == [], "the marks")
    assert [record.n for record in pipeline.records(3)] == [0, 1, 2]
