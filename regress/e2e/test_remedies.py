"""Each case causes a fault, does what the message says, and must then deliver. remedies.py is the index."""

import re
from pathlib import Path

import pytest

import remedies
from advice import commands, refusal, run_command, run_sql
from harness import Pipeline, Postgres, free_port, wait_for
from harness.ports import HOST
from manual import create_shipper_role

LIKE_OUTBOX = "(LIKE outbox_events INCLUDING ALL)"
FOREIGN_SERVER = "CREATE FOREIGN DATA WRAPPER nothing; CREATE SERVER nowhere FOREIGN DATA WRAPPER nothing"
REGISTERED_EARLIER = """
    INSERT INTO outbox.slots (slot, source, outbox_table, table_name, coverage, position)
    SELECT slot_name, 'decoder', 'outbox_events', 'public.outbox_events', 'public.outbox_events', confirmed_flush_lsn
    FROM pg_replication_slots WHERE slot_name = %s
"""


def test_every_remedy_has_a_test():
    assert len(list(remedies.messages())) > 50
    assert remedies.unlisted() == [], "apply each of these in a test, and list it in remedies.py"
    for name in remedies.TESTED_BY:
        module, function = name.split("::")
        assert f"def {function}(" in Path(__file__).with_name(f"{module}.py").read_text(), name


def says(pipeline, words, *arguments, env=None):
    """The line in which a command that fails says these words."""
    result = pipeline.shipper.command(*arguments, status=None, env=env)
    lines = [line for line in result.text.splitlines() if words in line]
    assert result.status in (1, 2), result.text
    assert lines, result.text
    return lines[0]


def delivers(pipeline, *arguments):
    pipeline.start(*arguments)
    pipeline.emit(99, "last")
    wait_for(lambda: 99 in pipeline.numbers(), "the event")


def as_powerless_role(pipeline):
    role = create_shipper_role(pipeline.database, "The shipper owns nothing")
    pipeline.shipper.options["dsn"] = pipeline.database.dsn(user=role)
    return role


def ship_existing_too_late(pipeline):
    pipeline.emit(1)
    running = pipeline.start()
    pipeline.records(1)
    assert running.stop() == 0
    for command in commands(says(pipeline, "is set up already", "init", "--ship-existing")):
        pipeline.shipper.command(*command)
    pipeline.start().stop()
    assert [record.n for record in pipeline.records(1)] == [1, 1]


def another_table(pipeline):
    pipeline.database.execute(f"CREATE TABLE other {LIKE_OUTBOX}")
    drop, init = commands(says(pipeline, "ships table", "init", "--table", "other"))
    pipeline.shipper.command(*drop)
    pipeline.use_table("public.other")
    pipeline.shipper.command(*init)


def another_source_while_running(pipeline):
    running = pipeline.start()
    message = says(pipeline, "was set up for", "check", "--source", "pgoutput")
    says(pipeline, "stop it first", *commands(message)[0])
    assert running.stop() == 0
    run_command(pipeline, message)
    pipeline.shipper.options["source"] = "pgoutput"


def polling_instead(pipeline):
    pipeline.database.execute("ALTER TABLE outbox_events ADD published_at timestamptz")
    pipeline.shipper.options["source"] = "poll"
    run_command(pipeline, says(pipeline, "to or from poll", "init"))
    pipeline.init()


def forgotten_column(pipeline):
    pipeline.database.execute("ALTER TABLE outbox_events ADD name text")
    assert pipeline.start("--column", "event_type=name").stop() == 0
    return re.search(r"shipped with (--column \S+);", says(pipeline, "has been shipped", "check"))[1].split()


def renamed_table(pipeline):
    running = pipeline.start()
    pipeline.database.execute("ALTER TABLE outbox_events RENAME TO events")
    running.wait_for_log("give its new name with --table")
    running.kill()
    pipeline.use_table("public.events")


def temporary_child(pipeline):
    pipeline.shipper.command("drop")
    pipeline.database.execute(f"CREATE TABLE own {LIKE_OUTBOX}")
    pipeline.use_table("public.own")
    with pipeline.database.connect() as session:
        session.execute("CREATE TEMP TABLE scratch () INHERITS (own)")
        says(pipeline, "is a temporary table", "init")
        session.execute("DROP TABLE scratch")
    pipeline.init()


def foreign_partition(pipeline):
    pipeline.database.execute(f"""
        {FOREIGN_SERVER};
        ALTER TABLE outbox_events DROP CONSTRAINT outbox_events_pkey;
        CREATE FOREIGN TABLE remote PARTITION OF outbox_events FOR VALUES FROM ('2100-01-01') TO ('2100-01-02')
            SERVER nowhere
    """)
    run_sql(pipeline, says(pipeline, "is a foreign table", "check"))


def schema_of_another_release(pipeline):
    database = pipeline.database
    database.execute("INSERT INTO outbox.migrations VALUES (1000)")
    says(pipeline, "upgrade the shipper", "status")
    pipeline.database.execute("DELETE FROM outbox.migrations WHERE version = 1000")  # as a later shipper sees it
    pipeline.shipper.command("drop")
    database.execute("DROP TABLE outbox_events, outbox_dlq CASCADE; DROP SCHEMA outbox CASCADE")
    for migration in sorted(remedies.ROOT.glob("sql/000[1-4]*.sql")):
        database.execute(migration.read_text())
    database.execute("SELECT pg_create_logical_replication_slot(%s, 'outbox_decoder')", [pipeline.slot])
    database.execute(REGISTERED_EARLIER, [pipeline.slot])
    assert commands(pipeline.shipper.command("check").output) == [["init"]]
    database.execute("ALTER TABLE outbox_events ALTER aggregate_id TYPE bytea USING ''")
    message = says(pipeline, "the key is a bytea", "check")
    run_command(pipeline, says(pipeline, "from an earlier release", "status"))
    run_command(pipeline, message)
    says(pipeline, "the topic changes", "check", "--topic", "typo")


def dropping_too_early(pipeline):
    pipeline.database.execute("ALTER TABLE outbox_events ALTER aggregate_id DROP NOT NULL")
    pipeline.emit(1, None)
    says(pipeline, "let outbox-shipper run deliver them", "drop")
    running = pipeline.start()
    [letter] = pipeline.wait_for_dead_letters("failed")
    assert running.stop() == 0
    says(pipeline, "retry or discard them", "drop")
    pipeline.shipper.command("init", "--slot", f"{pipeline.slot}_2", "--skip-existing")
    discard = ["dlq", "discard", str(letter["id"])]
    message = says(pipeline, "is another slot's", *discard, "--slot", f"{pipeline.slot}_2")
    pipeline.shipper.command(*discard, *re.search(r"add (--slot \w+)", message)[1].split())
    pipeline.shipper.command("drop")
    pipeline.init("--skip-existing")


def no_partitions(pipeline):
    ahead = pipeline.database.column("SELECT partition::text FROM outbox.partitions('outbox_events')")
    pipeline.database.execute(f"DROP TABLE {', '.join(ahead)}")
    run_command(pipeline, says(pipeline, "for want of a partition", "check"))
    return ["--no-upkeep"]


def address_in_use(pipeline):
    running = pipeline.start()
    pipeline.start("--listen", f"{HOST}:{running.port}", until="choose another address with --listen").kill()
    assert running.stop() == 0


def missing_rights(pipeline):
    role = as_powerless_role(pipeline)
    pipeline.database.execute(f"""
        ALTER ROLE {role} NOREPLICATION;
        REVOKE USAGE ON SCHEMA outbox FROM {role};
        REVOKE INSERT ON outbox_dlq FROM {role};
        ALTER TABLE outbox_events ENABLE ROW LEVEL SECURITY
    """)
    for words in ("REPLICATION", "GRANT USAGE", "lacks INSERT", "row security"):
        run_sql(pipeline, says(pipeline, words, "check", "--no-upkeep"))
    pipeline.shipper.command("check", "--no-upkeep")
    says(pipeline, "--no-upkeep", "maintain", "--retention", "1d")
    pipeline.shipper.command("maintain", "--dsn", pipeline.database.dsn())
    return ["--no-upkeep"]


def upkeep_without_ownership(pipeline):
    database = pipeline.database
    as_powerless_role(pipeline)
    database.execute(f"CREATE ROLE {database.name}_owner")
    for table in database.column("SELECT member::text FROM outbox.members('outbox_events')"):
        database.execute(f"ALTER TABLE {table} OWNER TO {database.name}_owner")
    for line in pipeline.shipper.command("check", status=1).output.splitlines():
        if line.startswith("FAIL"):
            run_sql(pipeline, line)
    pipeline.shipper.command("check")
    assert "dropped partition" in pipeline.shipper.command("maintain", "--retention", "1d").log


def wrong_brokers(pipeline):
    says(pipeline, "check --brokers", "check", "--brokers", f"{HOST}:{free_port()}")


@pytest.mark.parametrize(
    "case",
    [
        ship_existing_too_late,
        another_table,
        another_source_while_running,
        polling_instead,
        forgotten_column,
        renamed_table,
        temporary_child,
        foreign_partition,
        schema_of_another_release,
        dropping_too_early,
        no_partitions,
        address_in_use,
        missing_rights,
        upkeep_without_ownership,
        wrong_brokers,
    ],
)
def test_after_init(pipeline, case):
    delivers(pipeline, *case(pipeline) or [])


def own_table(pipeline, payload="jsonb"):
    columns = "id bigserial, aggregate_type text, aggregate_id text, event_type text, published_at timestamptz"
    pipeline.database.execute(f"CREATE TABLE own ({columns}, payload {payload})")
    pipeline.use_table("public.own")


def someone_elses_slot(pipeline):
    create = "SELECT pg_create_logical_replication_slot(%s, 'pgoutput')"
    pipeline.database.execute(create, [pipeline.slot])
    run_sql(pipeline, says(pipeline, "init did not make", "init"))
    pipeline.database.execute(create, [pipeline.slot])
    says(pipeline, "pass --force", "drop")
    pipeline.shipper.command("drop", "--force")


def a_standbys_slot(pipeline):
    pipeline.database.execute("SELECT pg_create_physical_replication_slot(%s)", [pipeline.slot])
    pipeline.cleanup.callback(pipeline.database.execute, "SELECT pg_drop_replication_slot(%s)", [pipeline.slot])
    says(pipeline, "choose another name with --slot", "init")
    pipeline.shipper.options["slot"] += "_2"


def someone_elses_publication(pipeline):
    pipeline.database.execute(f"CREATE PUBLICATION {pipeline.slot} FOR ALL TABLES")
    pipeline.shipper.options["source"] = "pgoutput"
    run_sql(pipeline, says(pipeline, "covers other tables", "init"))


def wrong_table(pipeline):
    says(pipeline, "or name yours with --table", "check")
    says(pipeline, "check --table", "init", "--table", "a.b.c.d")
    own_table(pipeline)


def odd_payload(pipeline):
    own_table(pipeline, "xml")
    message = says(pipeline, "is not jsonb", "init")
    pipeline.shipper.options["column"] = re.search(r"as text with --column (\S+)", message)[1]


def no_index(pipeline):
    own_table(pipeline)
    pipeline.shipper.options["source"] = "poll"
    [advice] = [line for line in pipeline.init().log.splitlines() if "unless it has an index" in line]
    run_sql(pipeline, advice)
    assert "unless it has an index" not in pipeline.init().log


def a_view(pipeline):
    own_table(pipeline)
    pipeline.database.execute("CREATE VIEW front AS TABLE own")
    says(pipeline, "give --table the one behind it", "init", "--table", "front")


def unfit_marks(pipeline):
    own_table(pipeline)
    pipeline.shipper.options["source"] = "poll"
    pipeline.database.execute("""
        ALTER TABLE own ADD note text, ADD created_at timestamptz,
            ADD derived boolean GENERATED ALWAYS AS (id > 0) STORED
    """)
    for column, cause in {"note": "is not a time", "created_at": "part of the event", "derived": "generated"}.items():
        assert "--column published_at=NAME" in says(pipeline, cause, "init", "--column", f"published_at={column}")
    pipeline.shipper.options["column"] = "published_at=published_at"


def polled_foreign_child(pipeline):
    own_table(pipeline)
    pipeline.shipper.options["source"] = "poll"
    pipeline.database.execute(f"{FOREIGN_SERVER}; CREATE FOREIGN TABLE remote () INHERITS (own) SERVER nowhere")
    says(pipeline, "detach it from the outbox", "init")
    pipeline.database.execute("ALTER TABLE remote NO INHERIT own")


@pytest.mark.parametrize(
    "case",
    [
        someone_elses_slot,
        a_standbys_slot,
        someone_elses_publication,
        wrong_table,
        odd_payload,
        no_index,
        a_view,
        unfit_marks,
        polled_foreign_child,
    ],
)
def test_before_init(bare_pipeline, case):
    case(bare_pipeline)
    bare_pipeline.init()
    delivers(bare_pipeline)


def test_options(pipeline):
    """Each mistake is corrected as its message says, and one shipper runs with all the corrections."""
    options, directory = pipeline.shipper.options, pipeline.shipper.directory
    corrected = []
    for option in ("--retention", "--stuck-buffer"):
        corrected += [option, re.search(r"like .* or (\w+)", says(pipeline, "write it like", "run", option, "x"))[1]]
    says(pipeline, "write it like 127.0.0.1:", "run", "--listen", "x")  # the harness gives each run such an address
    says(pipeline, "write it like", "run", "--dsn", "host=a b")
    message = says(pipeline, "is already sent", "run", "--header", "aggregate_type:event_type")
    corrected += ["--column", re.search(r"--column (\w+=)NAME", message)[1] + "aggregate_type"]
    says(pipeline, "quote any value", "run", "stray")
    says(pipeline, "give it a value", "run", "--timeout", "--no-upkeep")
    says(pipeline, "give it alone", "run", "--no-upkeep=no")
    corrected += ["--timeout", "5s", "--no-upkeep"]
    says(pipeline, "give that as --dsn", "run", "--table", "postgresql://me@db/shop")
    says(pipeline, "remove it", "run", "-X", "acks=0")

    properties = directory / "kafka.properties"
    properties.write_text("client.id\n")
    says(pipeline, "write a property as NAME=VALUE", "run", "-F", str(properties))
    properties.write_text("client.id=corrected\n")
    corrected += ["-F", str(properties)]

    dsn = options.pop("dsn")
    says(pipeline, "put the value itself in OUTBOX_DSN", "run", env={"OUTBOX_DSN_FILE": dsn})
    env = {"OUTBOX_DSN": dsn}
    for option in ("topic", "brokers"):
        value = options.pop(option)
        env[re.search(r"or set (\w+)", says(pipeline, f"give --{option}", "run", env=env))[1]] = value
    pipeline.shipper.start(*corrected, env=env)
    pipeline.emit(1)
    assert pipeline.records(1)[0].headers["event_type"] == "order"


def test_the_servers_settings(kafka):
    wrong = {"wal_level": "replica", "max_replication_slots": 0, "max_wal_senders": 0, "max_slot_wal_keep_size": -1}
    with Postgres(wrong) as server, Pipeline(server.create_database(), kafka) as pipeline:
        for setting in wrong:
            run_sql(pipeline, says(pipeline, f"SET {setting}", "init"))
        server.restart()
        pipeline.init()
        server.configure({"synchronous_standby_names": "*"})
        message = refusal(pipeline.start(until=None), "commits would wait for Kafka")
        server.admin.execute(re.search("ALTER SYSTEM SET .*'", message)[0].replace("NAME, ...", "replica_1"))
        server.admin.execute("SELECT pg_reload_conf()")
        with pipeline.database.connect(options="-c synchronous_commit=local") as connection:
            pipeline.emit(1, connection=connection)
        assert pipeline.numbers(1) == [1]


def test_a_server_without_the_plugin(kafka):
    with Postgres() as server, Pipeline(server.create_database(), kafka) as pipeline:
        pipeline.init()
        pipeline.emit(1)
        plugin = server.directory / "outbox_decoder.so"
        aside = plugin.rename(plugin.with_suffix(".aside"))
        plpgsql = server.admin.value("SELECT setting FROM pg_config WHERE name = 'PKGLIBDIR'") + "/plpgsql.so"
        (server.directory / "plpgsql.so").symlink_to(plpgsql)
        server.configure({"dynamic_library_path": str(server.directory)})
        running = pipeline.start(until=None)
        message = refusal(running, "install the plugin")
        aside.rename(plugin)
        assert pipeline.numbers(1) == [1]
        assert running.stop() == 0

        # As on a managed server, where it can be neither installed nor allowed.
        plugin.unlink()
        server.configure({"dynamic_library_path": f"{server.directory}:$libdir"})
        if "output_plugin_libraries" in server.settings:
            server.configure({"output_plugin_libraries": "pgoutput"})
            message = says(pipeline, "On a managed server", "init")
        pipeline.emit(2)
        run_command(pipeline, message)
        pipeline.start("--source", "pgoutput")
        assert pipeline.numbers(2) == [1, 2]
