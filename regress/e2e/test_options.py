"""Flags, the environment, property files and exit statuses."""

import re

import pytest

from harness import Postgres, Shipper, free_port, stays, wait_for


@pytest.fixture
def offline():
    """A shipper whose servers are ports on which nothing listens."""
    options = {"dsn": f"host=127.0.0.1 port={free_port()}", "brokers": f"127.0.0.1:{free_port()}", "topic": "t"}
    with Shipper(options) as shipper:
        yield shipper


def login(kafka):
    """The properties for the listener that demands a password, and that password."""
    properties = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN", "sasl.username": "harness"}
    return properties, kafka.client_config["sasl.password"]


def test_help_and_version():
    with Shipper() as shipper:
        usage = shipper.command("--help").output
        assert all(word in usage for word in ("init", "run", "check", "status", "tail", "dlq", "maintain", "drop"))
        assert re.search(r"\d+\.\d+\.\d+", shipper.command("--version").output)
        shipper.command(status=2)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["launch"], "launch"),
        (["run", "--brokerz", "x"], "brokerz"),
        (["run", "--source", "wal2json"], "wal2json"),
        (["run", "--on-poison", "ignore"], "ignore"),
        (["run", "--retention", "7 fortnights"], "fortnights"),
        (["run", "--listen", "127.0.0.1:99999"], "99999"),
        (["run", "--column", "colour=red"], "colour"),
        (["run", "--column", "payload"], "payload"),
        (["run", "--topic", "a.{customer}"], "customer"),
        (["run", "--topic", "a.{aggregate_type"], "aggregate_type"),
        (["run", "--topic", "no spaces"], "no spaces"),
        (["run", "--slot", "Not-A-Slot"], "Not-A-Slot"),
        (["run", "-X", "no.such.property=1"], "no.such.property"),
        (["run", "-X", "compression.type=rar"], "rar"),
        (["run", "-X", "client.id"], "-X"),
        (["run", "-F", "/nonexistent/kafka.properties"], "/nonexistent/kafka.properties"),
        (["init", "--ship-existing", "--skip-existing"], "--skip-existing"),
        (["dlq", "show", "seven"], "seven"),
        (["dlq", "retry"], "--all"),
        (["dlq", "burn"], "dlq"),
        (["run", "--table", "a", "--table", "b"], "--table: given twice"),
        (["run", "-F", "/dev/null", "--properties", "other"], "--properties: given twice"),
        (["run", "-X", "client.id=a", "-X", "client.id=b"], "client.id is given twice"),
        (["run", "--table", "--no-upkeep"], "--table: another option stands in the place of its value"),
        (["drop", "--force=false"], "--force takes no value"),
        (["run", "--max-connections", "7"], "from 8 to 1000"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_wrong_usage_exits_2_and_names_the_mistake(offline, arguments, named):
    result = offline.command(*arguments, status=2, timeout=30)
    assert named in result.log
    assert not result.output


@pytest.mark.parametrize("option", ["brokers", "topic"])
def test_run_needs_brokers_and_topic(offline, option):
    del offline.options[option]
    assert f"--{option}" in offline.command("run", status=2, timeout=30).log


@pytest.mark.parametrize(
    "setting",
    [
        "acks=1",
        "request.required.acks=0",
        "topic.acks=1",
        "enable.idempotence=false",
        "enable.gapless.guarantee=false",
        "max.in.flight=100",
        "max.in.flight.requests.per.connection=100",
        "message.timeout.ms=1000",
        "delivery.timeout.ms=1000",
        "retries=0",
        "transactional.id=x",
        "partitioner=random",
        "delivery.report.only.error=true",
        "topic.blacklist=t",
        "test.mock.num.brokers=1",
    ],
)
def test_properties_that_weaken_a_guarantee_are_refused(offline, setting):
    assert setting.split("=")[0] in offline.command("run", "-X", setting, status=2, timeout=30).log


def test_refusal_covers_the_file_and_the_environment(offline, tmp_path):
    (tmp_path / "kafka.properties").write_text("acks=1\n")
    assert "acks" in offline.command("run", "-F", str(tmp_path / "kafka.properties"), status=2, timeout=30).log
    assert "acks" in offline.command("run", env={"OUTBOX_KAFKA_ACKS": "1"}, status=2, timeout=30).log


def test_missing_secret_file_is_named(offline):
    env = {"OUTBOX_KAFKA_SASL_PASSWORD_FILE": "/nonexistent/password"}
    assert "/nonexistent/password" in offline.command("run", env=env, status=2, timeout=30).log


def test_what_is_given_twice_alike_or_to_no_effect_is_accepted(shipper):
    shipper.command("init", "--source", "decoder", "--source", "decoder", "--no-upkeep=true")
    assert "--ship-existing does nothing here; it is for init" in shipper.command("status", "--ship-existing").log
    assert not shipper.command("status", env={"OUTBOX_SHIP_EXISTING": "true"}).log
    assert not shipper.command("dlq", "list", "--json").log


def test_a_misspelt_variable_is_refused_and_the_name_offered_works(shipper, database):
    database.execute("CREATE TABLE box (id bigserial PRIMARY KEY, aggregate_id text, payload jsonb)")
    refusal = shipper.command("init", env={"OUTBOX_TABEL": "public.box"}, status=2).log
    assert "OUTBOX_TABEL" in refusal
    assert not database.value("SELECT to_regnamespace('outbox')")

    shipper.command("init", env={re.findall(r"rename it to (\w+)", refusal)[0]: "public.box"})
    assert database.value("SELECT table_name FROM outbox.slots") == "public.box"


def test_unreachable_server_fails_a_command_but_not_run(offline):
    offline.command("init", status=1)
    running = offline.start(until="Connection refused")
    stays(lambda: running.running, "the shipper is up", 1.5)
    assert running.stop() == 0


def test_environment_alone_configures_every_command(bare_pipeline, tmp_path):
    shipper = bare_pipeline.shipper
    (tmp_path / "dsn").write_text(shipper.options.pop("dsn") + "\n")
    env = {f"OUTBOX_{name.upper()}": value for name, value in shipper.options.items()}
    env |= {"OUTBOX_DSN_FILE": str(tmp_path / "dsn"), "OUTBOX_HEADER": "aggregate_id:first,event_type:second"}
    shipper.options.clear()
    shipper.command("init", env=env)
    shipper.start(env=env)
    bare_pipeline.emit(1)
    headers = bare_pipeline.records(1)[0].headers
    assert (headers["first"], headers["second"]) == ("a", "OrderPlaced")
    shipper.command("dlq", "list", env=env)


def test_flags_win_over_the_environment(pipeline):
    pipeline.shipper.start(env={"OUTBOX_TOPIC": "elsewhere", "OUTBOX_SLOT": "other"})
    pipeline.emit(1)
    assert pipeline.numbers(1) == [1]


def test_without_dsn_libpq_reads_its_own_environment(shipper, database):
    del shipper.options["dsn"]
    env = {"PGHOST": "127.0.0.1", "PGPORT": str(database.port), "PGUSER": "postgres", "PGDATABASE": database.name}
    shipper.command("init", env=env)
    assert database.value("SELECT to_regclass('outbox_events')")


@pytest.mark.parametrize("way", ["flags", "file", "environment"])
def test_kafka_properties_reach_the_client(pipeline, kafka, tmp_path, way):
    properties, password = login(kafka)
    arguments, env = ["--brokers", kafka.address("INTERNAL")], {}
    file = tmp_path / "secret"
    if way == "flags":
        for name, value in {**properties, "sasl.password": password}.items():
            arguments += ["-X", f"{name}={value}"]
    elif way == "file":
        lines = [f"{name} = {value}" for name, value in {**properties, "sasl.password": password}.items()]
        file.write_text("\r\n".join(["# a comment", "", f"client.id={'x' * 300} ;#", *lines]))
        arguments += ["-F", str(file)]
    else:
        file.write_text(password + "\n")
        env = {f"OUTBOX_KAFKA_{name.upper().replace('.', '_')}": value for name, value in properties.items()}
        env["OUTBOX_KAFKA_SASL_PASSWORD_FILE"] = str(file)
    pipeline.shipper.start(*arguments, env=env)
    pipeline.emit(1)
    assert pipeline.numbers(1) == [1]


def test_variables_may_end_in_a_line_break(pipeline, kafka, database):
    properties, password = login(kafka)
    env = {f"OUTBOX_KAFKA_{name.upper().replace('.', '_')}": f"{value}\n" for name, value in properties.items()}
    env["OUTBOX_KAFKA_SASL_PASSWORD"] = f"{password}\r\n"
    env["OUTBOX_DSN"] = f"postgresql://postgres@127.0.0.1:{database.port}/{database.name}\n"
    del pipeline.shipper.options["dsn"]
    pipeline.shipper.start("--brokers", kafka.address("INTERNAL"), env=env)
    pipeline.emit(1)
    assert pipeline.numbers(1) == [1]


def test_a_line_break_in_a_variable_of_libpq_is_named():
    with Postgres() as server, Shipper({"dsn": server.admin.dsn()}) as shipper:
        server.admin.execute("ALTER ROLE postgres PASSWORD 'Secret1'")
        (server.data / "pg_hba.conf").write_text("host all all 127.0.0.1/32 scram-sha-256\n")
        server.admin.execute("SELECT pg_reload_conf()")
        wait_for(lambda: shipper.command("status", status=None).log.count("password"), "the reload")

        failure = shipper.command("init", env={"PGPASSWORD": "Secret1\n"}, status=1).text
        assert "PGPASSWORD ends in a line break" in failure
        assert "Secret1" not in failure
        shipper.command("init", env={"PGPASSWORD": "Secret1"})
