"""`check` names each fault with its fix, and passes once that fix is applied."""

import re
import shutil
import subprocess

import pytest

from harness import Pipeline, Postgres, Process, Shipper, free_port, wait_for
from harness.ports import HOST, is_listening
from harness.process import without_root
from manual import code_block


def failure(shipper, *arguments):
    return shipper.command("check", *arguments, status=1).text


def statement(text, start):
    """The SQL in a message, which must run as printed."""
    found = re.search(rf"{start}[^;\n]*", text)
    assert found, text
    return found[0]


def passes_after(pipeline, fix):
    pipeline.database.execute(fix)
    pipeline.database.execute("SELECT pg_reload_conf()")
    wait_for(lambda: pipeline.shipper.command("check", status=None).status == 0, f"check to pass after {fix}")


@pytest.fixture
def own_pipeline(kafka):
    """On a server of its own, whose settings the test may change for good."""
    with Postgres() as server, Pipeline(server.create_database(), kafka) as pipeline:
        yield server, pipeline


@pytest.mark.core
@pytest.mark.sources
def test_a_sound_setup_passes_and_is_left_alone(pipeline, database):
    slots = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"
    before = database.column(slots), database.rows("SELECT * FROM outbox.slots")
    pipeline.emit(1)
    pipeline.shipper.command("check")
    wait_for(lambda: (database.column(slots), database.rows("SELECT * FROM outbox.slots")) == before, "no trace")
    assert pipeline.records() == []

    pipeline.start()
    pipeline.shipper.command("check")
    assert pipeline.numbers(1) == [1]


def test_an_open_transaction_does_not_hold_it_up(pipeline, database):
    with database.connect() as writer, writer.transaction():
        pipeline.emit(1, connection=writer)
        assert "ok    plugin" in pipeline.shipper.command("check").output


def test_a_topic_template_is_said_to_be_untested(pipeline):
    pipeline.route_by_type()
    assert "so it is not tested" in pipeline.shipper.command("check").output


def test_before_init(bare_pipeline):
    assert "outbox-shipper init" in failure(bare_pipeline.shipper)


def test_both_servers_are_reported_at_once(pipeline, database):
    postgres_port, kafka_port = free_port(), free_port()
    text = failure(pipeline.shipper, "--dsn", database.dsn(port=postgres_port), "--brokers", f"{HOST}:{kafka_port}")
    assert re.search("PostgreSQL connection: .*Connection refused", text)
    assert f"{HOST}:{kafka_port}" in text


def test_a_missing_topic_is_named_and_not_created(pipeline, kafka):
    topic = f"{pipeline.topic}-later"
    assert topic in failure(pipeline.shipper, "--topic", topic)
    assert topic not in kafka.topics()
    pipeline.shipper.command("check", "--topic", kafka.create_topic(topic))


def test_a_forbidden_topic(pipeline, kafka):
    kafka.forbid(pipeline.topic)
    assert "grant this principal Write" in failure(pipeline.shipper)
    kafka.permit(pipeline.topic)
    sees_rights = "write the topic is not tested" not in pipeline.shipper.command("check").text
    assert sees_rights == (subprocess.call(["pkg-config", "--atleast-version=2.3", "rdkafka"]) == 0)

    kafka.forbid(pipeline.topic, "WRITE")
    check = pipeline.shipper.command("check", status=int(sees_rights))
    assert ("grant this principal Write" in check.text) == sees_rights


def test_a_missing_column(pipeline, database):
    database.execute("ALTER TABLE outbox_events RENAME payload TO body")
    assert "--column payload=" in failure(pipeline.shipper)
    pipeline.shipper.command("check", "--column", "payload=body")


def test_a_dropped_slot(pipeline, database):
    database.execute("SELECT pg_drop_replication_slot(%s)", [pipeline.slot])
    assert "lost" in failure(pipeline.shipper)
    pipeline.start(until="recovery finished")
    pipeline.shipper.command("check")


def test_an_unlogged_partition(pipeline, database):
    partition = database.value("SELECT partition::text FROM outbox.partitions('outbox_events') ORDER BY day DESC")
    database.execute(f"ALTER TABLE {partition} SET UNLOGGED")
    passes_after(pipeline, statement(failure(pipeline.shipper), "ALTER TABLE"))


def test_partitions_that_have_run_out(pipeline, database):
    ahead = "SELECT partition::text FROM outbox.partitions('outbox_events') WHERE day >= current_date"
    database.execute(f"DROP TABLE {', '.join(database.column(ahead))}")
    assert "outbox-shipper maintain" in failure(pipeline.shipper)
    pipeline.shipper.command("maintain")
    pipeline.shipper.command("check")


def test_server_settings(own_pipeline):
    server, pipeline = own_pipeline
    pipeline.init()

    server.configure({"max_slot_wal_keep_size": -1})
    fix = statement(failure(pipeline.shipper), "ALTER SYSTEM SET max_slot_wal_keep_size")
    assert "20GB" in fix
    pipeline.shipper.command("check", "--allow-unlimited-wal")
    passes_after(pipeline, fix)

    server.configure({"synchronous_standby_names": "*"})
    assert "synchronous_standby_names" in failure(pipeline.shipper)
    server.configure({"synchronous_standby_names": "replica_1", "max_replication_slots": 1}, restart=True)
    assert "the plugin is not tested" in pipeline.shipper.command("check").output


def test_settings_that_need_a_restart(own_pipeline):
    server, pipeline = own_pipeline
    server.configure({"wal_level": "replica", "max_replication_slots": 1, "max_wal_senders": 0}, restart=True)
    server.admin.execute("SELECT pg_create_physical_replication_slot('someone_elses')")
    text = failure(pipeline.shipper)
    for setting in ("wal_level", "max_replication_slots", "max_wal_senders"):
        server.admin.execute(statement(text, f"ALTER SYSTEM SET {setting}"))
    assert "restart" in text
    server.restart()
    pipeline.init()
    pipeline.shipper.command("check")


def test_a_missing_plugin(kafka):
    with Postgres() as server, Pipeline(server.create_database(), kafka) as pipeline:
        pipeline.init()
        (server.directory / "outbox_decoder.so").unlink()
        server.configure({"dynamic_library_path": str(server.directory)})
        assert "outbox_decoder" in failure(pipeline.shipper)


def follow_the_guide(server):
    script = code_block("deployment.md", "Preparing PostgreSQL", "psql")
    command = [server.bindir / "psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", server.admin.dsn()]
    subprocess.run(command, input=script, text=True, check=True, capture_output=True)
    server.restart()


@pytest.mark.core
def test_servers_with_and_without_a_list_of_allowed_plugins(own_pipeline):
    server, pipeline = own_pipeline
    allowed = "SELECT setting FROM pg_settings WHERE name = 'output_plugin_libraries'"
    has_list = server.admin.value(allowed) is not None
    server.configure({"output_plugin_libraries": "pgoutput, wal2json" if has_list else None})
    follow_the_guide(server)
    follow_the_guide(server)
    assert server.admin.value(allowed) == ("pgoutput, wal2json, outbox_decoder" if has_list else None)
    pipeline.init()
    pipeline.shipper.command("check")
    pipeline.emit_many(range(100))

    if has_list:
        # As after a minor upgrade, with a backlog waiting.
        server.admin.execute("ALTER SYSTEM RESET output_plugin_libraries")
        server.restart()
        run = pipeline.start(until="output_plugin_libraries")
        assert run.get("/readyz")[0] == 503
        fix = statement(failure(pipeline.shipper), "ALTER SYSTEM SET output_plugin_libraries")
        assert fix in pipeline.shipper.command("init", "--slot", "another", "--skip-existing", status=None).text
        passes_after(pipeline, fix)
        assert server.admin.value(allowed) == "pgoutput, wal2json, outbox_decoder"
    else:
        pipeline.start()
    assert pipeline.numbers(100) == list(range(100))


@pytest.mark.parametrize(
    ("pool_mode", "stripped"), [("session", ""), ("session", "replication"), ("transaction", "replication")]
)
def test_a_pooler_is_refused_in_plain_words(pipeline, database, pool_mode, stripped):
    directory, port = pipeline.scratch("pgbouncer"), free_port()
    (directory / "pgbouncer.ini").write_text(
        f"[databases]\n* = host={HOST} port={database.port} user=postgres\n"
        f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        f"pool_mode = {pool_mode}\nignore_startup_parameters = {stripped}\n"
    )
    command = without_root([shutil.which("pgbouncer") or "/usr/sbin/pgbouncer", directory / "pgbouncer.ini"])
    pooled = pipeline.shipper.options | {"dsn": database.dsn(port=port)}
    with Process(command, directory / "log") as pgbouncer, Shipper(pooled) as shipper:
        pgbouncer.wait_until(lambda: is_listening(port), "PgBouncer")
        assert "direct connection" in failure(shipper)
        run = shipper.start(until="direct connection")
        assert run.get("/readyz")[0] == 503

        # It has left no lock behind in the pool.
        pipeline.start()
        pipeline.emit(1)
        assert pipeline.numbers(1) == [1]
