"""However a connection string is mistyped or misplaced, no part of it is repeated."""

import pytest

from harness import Shipper, free_port, wait_for
from harness.ports import HOST

SECRET = "Secret1"
# Each with what the failure must still say. None leads anywhere but to the test's own server, which is also what
# libpq's environment names.
MISTAKES = {
    "postgres://{host}:Secret1/x@{host}/shop": "percent-encoded",
    "postgres://app:Secret1%@{host}:{port}/shop": "percent-encoded",
    "postgres://{host}:{port}/Secret1@{host}/shop": 'database "<dbname>" does not exist',
    "postgres://{host}:{port}/shop&password=Secret1": 'database "<dbname>" does not exist',
    "postgres://{host}:{port}/shop?pasword=Secret1": "not a connection string",
    "postgres://appSecret1@{host}:{port}/postgres": 'role "<user>" does not exist',
    "jdbc:postgresql://{host}:{port}/shop?password=Secret1": "not a connection string",
    "app:Secret1@shop": 'database "<dbname>" does not exist',
    "user= password=Secret1": 'role "<user>" does not exist',
    "user=app;password=Secret1;" + "é" * 40: 'role "<user>" does not exist',
    "dbname='a\"\nSecret1\"b'": 'database "<dbname>" does not exist',
    "password=my Secret1": "not a connection string",
    "port= password=Secret1": "not a connection string",
    "sslmode= password=Secret1": "invalid sslmode",
    "connect_timeout= password=Secret1": "connect_timeout",
    "service= password=Secret1": "not found",
    "options='-c work_mem=Secret1'": "invalid value",
    "options= password=Secret1": "invalid command-line argument",
}


@pytest.fixture
def environment(postgres):
    return {"PGHOST": HOST, "PGPORT": str(postgres.port), "PGUSER": "postgres", "PGDATABASE": "postgres"}


@pytest.fixture
def shipper():
    with Shipper({"brokers": f"{HOST}:{free_port()}", "topic": "t"}) as fresh:
        yield fresh


@pytest.mark.parametrize("mistake", MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistyped_dsn_is_not_repeated(shipper, postgres, environment, tmp_path, mistake):
    dsn = mistake.format(host=HOST, port=postgres.port)
    (tmp_path / "dsn").write_text(dsn)
    for arguments, variables in [
        (["--dsn", dsn], {}),
        ([], {"OUTBOX_DSN": dsn}),
        ([], {"OUTBOX_DSN_FILE": str(tmp_path / "dsn")}),
    ]:
        result = shipper.command("status", *arguments, env=environment | variables, status=None)
        assert result.status in {1, 2}
        assert MISTAKES[mistake] in result.text
        assert SECRET not in result.text


@pytest.mark.parametrize(
    ("arguments", "variable", "named"),
    [
        (["{uri}"], None, "--dsn"),
        (["dlq", "show", "--dsn", "user=app", "password=Secret1"], None, "quote"),
        (["status", "--table", "--dsn={uri}"], None, "--table"),
        (["status", "--slot", "--dsn", "{uri}"], None, "--slot"),
        (["status", "--table", "{uri}"], None, "--dsn"),
        (["status", "--dsn{uri}"], None, "--help"),
        (["status", "--dns={uri}"], None, "--dns"),
        (["status", "--dsn", "{uri}", "--dsn", "{uri}2"], None, "given twice"),
        (["status"], "OUTBOX_DSN_FILE", "put the value itself in OUTBOX_DSN"),
        (["status"], "OUTBOX_DNS", "OUTBOX_DSN"),
        (["status"], "OUTBOX_SOURCE", "--dsn"),
    ],
)
def test_a_misplaced_dsn_is_not_repeated(shipper, postgres, environment, arguments, variable, named):
    uri = f"postgres://app:{SECRET}@{HOST}:{postgres.port}/shop"
    variables = {variable: uri} if variable else {}
    result = shipper.command(*(word.format(uri=uri) for word in arguments), env=environment | variables, status=2)
    assert named in result.text
    assert SECRET not in result.text


def test_a_running_shipper_repeats_no_dsn_that_its_file_comes_to_hold(pipeline, database, environment, tmp_path):
    def provide(dsn):
        (tmp_path / "next").write_text(dsn)
        (tmp_path / "next").rename(tmp_path / "dsn")

    database.execute(f"CREATE ROLE {database.name} SUPERUSER LOGIN PASSWORD '{SECRET}/x'")
    del pipeline.shipper.options["dsn"]
    provide(f"user= password={SECRET}")
    run = pipeline.shipper.start(env=environment | {"OUTBOX_DSN_FILE": str(tmp_path / "dsn")}, until="does not exist")
    served = [wait_for(lambda: "does not exist" in (text := run.get("/readyz")[1]) and text, "the first fault")]

    provide(f"postgres://{HOST}:{SECRET}/x@{HOST}/shop")
    served += [wait_for(lambda: "%2F for /" in (text := run.get("/readyz")[1]) and text, "the second fault")]

    provide(f"postgres://{database.name}:{SECRET}%2Fx@{HOST}:{database.port}/{database.name}")
    pipeline.emit(1)
    assert pipeline.numbers(1) == [1]
    assert SECRET not in "".join([run.text, *served])
