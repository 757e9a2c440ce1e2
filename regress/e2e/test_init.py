"""`init`, and what `run` says when the setup is wrong."""

from datetime import UTC, datetime, timedelta

import pytest

from harness import Postgres, Shipper, stays

SLOT = "SELECT plugin, confirmed_flush_lsn FROM pg_replication_slots WHERE database = current_database()"
OWN_TABLE = "CREATE TABLE events (id serial PRIMARY KEY, aggregate_id text, payload jsonb, published_at timestamptz)"


def refusal(shipper, *arguments):
    result = shipper.command("init", *arguments, status=None)
    assert result.status in (1, 2), result.text
    return result.text


@pytest.mark.core
def test_creates_tables_partitions_and_slot(shipper, database):
    first_day = datetime.now(UTC).date()
    shipper.command("init")
    partitions = database.column(
        "SELECT inhrelid::regclass::text FROM pg_inherits WHERE inhparent = 'outbox_events'::regclass ORDER BY 1"
    )
    assert partitions in [
        [f"outbox_events_{today + timedelta(days):y%Ym%md%d}" for days in range(-7, 31)]
        for today in (first_day, datetime.now(UTC).date())
    ]
    others = "SELECT tablename FROM pg_tables WHERE schemaname = 'public' AND tablename NOT LIKE 'outbox_events%'"
    assert database.column(others) == ["outbox_dlq"]
    assert database.value(SLOT) == "outbox_decoder"


@pytest.mark.sources
def test_is_safe_to_repeat_with_a_backlog_and_while_running(pipeline):
    pipeline.emit(1)
    pipeline.init()
    pipeline.start()
    pipeline.init()
    pipeline.emit(2)
    assert [record.n for record in pipeline.records(2)] == [1, 2]


def test_several_at_once_all_succeed(shipper, database):
    inits = [shipper.spawn("init") for _ in range(3)]
    assert [init.wait() for init in inits] == [0, 0, 0], [init.text for init in inits]
    assert len(database.rows(SLOT)) == 1


def test_lists_all_wrong_server_settings_at_once():
    wrong = {"wal_level": "replica", "max_replication_slots": 0, "max_wal_senders": 0, "max_slot_wal_keep_size": -1}
    with Postgres(wrong) as server, Shipper({"dsn": server.admin.dsn()}) as shipper:
        message = refusal(shipper)
    assert [name for name in wrong if name not in message] == []
    assert "logical" in message


def test_unlimited_wal_needs_consent(shipper, database, postgres):
    with postgres.configured({"max_slot_wal_keep_size": -1}):
        message = refusal(shipper)
        assert "max_slot_wal_keep_size" in message
        assert "--allow-unlimited-wal" in message
        assert not database.rows(SLOT)
        shipper.command("init", "--allow-unlimited-wal")
    assert database.rows(SLOT)


def test_missing_plugin_is_explained(shipper, database, postgres):
    # From PostgreSQL 18 on, PL/pgSQL too is looked for on this path.
    bare = postgres.directory / "only-plpgsql"
    bare.mkdir()
    (bare / "plpgsql.so").symlink_to(
        database.value("SELECT setting FROM pg_config WHERE name = 'PKGLIBDIR'") + "/plpgsql.so"
    )
    with postgres.configured({"dynamic_library_path": str(bare)}):
        message = refusal(shipper)
    assert "outbox_decoder" in message
    assert "pgoutput" in message
    assert not database.rows(SLOT)


@pytest.mark.sources("decoder", "pgoutput")
@pytest.mark.parametrize(("choice", "expected"), [("--ship-existing", [1, 2]), ("--skip-existing", [2])])
def test_rows_already_there_need_a_decision(bare_pipeline, choice, expected):
    bare_pipeline.database.execute(OWN_TABLE)
    bare_pipeline.use_table("public.events")
    bare_pipeline.writer.insert(aggregate_id="a", payload='{"n": 1}')
    message = refusal(bare_pipeline.shipper)
    assert "--ship-existing" in message
    assert "--skip-existing" in message
    assert bare_pipeline.slot_state() is None

    bare_pipeline.init(choice)
    bare_pipeline.writer.insert(aggregate_id="a", payload='{"n": 2}')
    bare_pipeline.start()
    assert bare_pipeline.numbers(len(expected)) == expected
    assert bare_pipeline.database.value("SELECT to_regclass('outbox_events')") is None


def test_mistyped_table_is_named(pipeline):
    assert "outbox_evnets" in refusal(pipeline.shipper, "--table", "public.outbox_evnets")
    running = pipeline.start("--table", "public.outbox_evnets", until="outbox_evnets")
    stays(lambda: running.running and not pipeline.slot_state()["active"], "it waits without streaming", 1)


@pytest.mark.parametrize(
    ("columns", "role"),
    [
        ("aggregate_id text, payload jsonb", "event_id"),
        ("id int, payload jsonb", "aggregate_id"),
        ("id int, aggregate_id text", "payload"),
        ("id int, aggregate_id text, payload int", "payload"),
    ],
)
def test_missing_role_names_the_option_that_supplies_it(shipper, database, columns, role):
    database.execute(f"CREATE TABLE events ({columns})")
    assert f"--column {role}=" in refusal(shipper, "--table", "events")
    assert not database.rows(SLOT)


def test_role_that_the_topic_needs_must_exist(bare_pipeline):
    bare_pipeline.database.execute(OWN_TABLE)
    bare_pipeline.use_table("public.events")
    bare_pipeline.init()
    running = bare_pipeline.start("--topic", "x.{event_type}", until=None)
    bare_pipeline.writer.insert(aggregate_id="a", payload="{}")
    running.wait_for_log("--column event_type=")
    assert bare_pipeline.dead_letters() == []


@pytest.mark.sources
def test_names_that_need_quoting(bare_pipeline):
    table = '''"My Schema"."Out'box; ""x"""'''
    bare_pipeline.database.execute('CREATE SCHEMA "My Schema"; ' + OWN_TABLE.replace("events", table))
    bare_pipeline.use_table(table)
    bare_pipeline.init()
    bare_pipeline.start()
    bare_pipeline.database.execute(f"""INSERT INTO {table} (aggregate_id, payload) VALUES ('a', '{{"n": 1}}')""")
    assert bare_pipeline.numbers(1) == [1]


@pytest.mark.sources
def test_run_waits_for_init(bare_pipeline):
    running = bare_pipeline.start(until="init")
    assert bare_pipeline.slot_state() is None
    bare_pipeline.init()
    running.wait_for_log("streaming")
    bare_pipeline.emit(1)
    assert bare_pipeline.numbers(1) == [1]
