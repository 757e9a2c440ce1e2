"""Objects that others have made never stand in for the built-in ones that our SQL names."""

import re

import psycopg
import pytest
from psycopg import sql

from harness import paths, wait_for
from harness.events import STRICT_TOPIC_LIMIT, TOO_LARGE
from losses import FINISHED, drop_slot

PINNED = "search_path=pg_catalog, pg_temp"
FUNCTIONS = """
    SELECT proname, prosrc, proconfig, prosqlbody IS NOT NULL AS is_resolved
    FROM pg_proc WHERE pronamespace = 'outbox'::regnamespace
"""
# Words that a parenthesis may follow without being a call, and types that the grammar itself finds in pg_catalog.
SYNTAX = {"and", "or", "not", "if", "when", "values", "exists", "return", "select", "from", "where", "coalesce"}
GRAMMAR_TYPES = {"boolean", "integer", "bigint", "interval"}

# Each is a better match than the built-in one, so it wins wherever public is on the path.
BETTER_FUNCTIONS = [
    "format(text, text) RETURNS text",
    "format(text, text, text) RETURNS text",
    "format(text, name, name) RETURNS text",
    "format(text, regclass) RETURNS text",
    "format(text, text, regclass) RETURNS text",
    "format(text, regnamespace, text) RETURNS text",
    "format(text, interval) RETURNS text",
    "format(text, jsonb) RETURNS text",
    "concat(text, text) RETURNS text",
    "unnest(text[]) RETURNS SETOF text",
    "unnest(bigint[]) RETURNS SETOF bigint",
    "unnest(tstzmultirange) RETURNS SETOF tstzrange",
    "cardinality(text[]) RETURNS integer",
    "json_build_array(oid, text, text) RETURNS json",
    "to_jsonb(pg_replication_slots) RETURNS jsonb",
]
BETTER_OPERATORS = [
    ("=", "regclass", "regclass", "boolean"),
    ("=", "oid", "regclass", "boolean"),
    ("||", "text", "integer", "text"),
    ("&&", "tstzrange", "tstzrange", "boolean"),
]
# These win only if the caller puts public ahead of pg_catalog.
EQUAL_OPERATORS = [("=", "text", "text", "boolean"), ("||", "text", "text", "text"), ("+", "int4", "int4", "int4")]


def unqualified_names(body):
    """Whatever a body leaves to the search_path: calls, operators, and the types of casts and variables."""
    code = re.sub(r"--[^\n]*|'(?:[^']|'')*'", " ", body.lower())
    code = re.sub(r"operator\(pg_catalog\.[^)]+\)|:=|=>|\bas \w+ \(|(?:outbox|public|pg_catalog)\.\w+", " ? ", code)
    declarations = "".join(re.findall(r"\bdeclare\b(.*?)\bbegin\b", code, re.DOTALL))
    types = re.findall(r"::(\w+)", code) + re.findall(r"(?:^|;)\s*\w+ +(\w+)", declarations)
    calls = re.findall(r"(\w+) *\(", code)
    operators = re.findall(r"[-+*/<>=~!@#%^&|]+|\b(?:like|between|distinct from|nullif)\b", code)
    return (set(types) - GRAMMAR_TYPES) | (set(calls) - SYNTAX) | set(operators)


def plant(database, functions, operators):
    """Each use is counted in a sequence, which no rollback or exception handler can hide."""
    trap = "LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_catalog.nextval('public.sprung'); RAISE 'planted'; END $$"
    with database.connect(options="-c search_path=pg_catalog") as connection:
        connection.execute("CREATE SEQUENCE public.sprung")
        for function in functions:
            connection.execute(f"CREATE FUNCTION public.{function} {trap}")
        for n, (name, left, right, result) in enumerate(operators):
            connection.execute(f"CREATE FUNCTION public.trap_{n}({left}, {right}) RETURNS {result} {trap}")
            connection.execute(
                f"CREATE OPERATOR public.{name} (LEFTARG = {left}, RIGHTARG = {right}, FUNCTION = public.trap_{n})"
            )


def was_sprung(database):
    return database.value("SELECT is_called FROM public.sprung")


def install_inbox(database):
    database.execute(sql.SQL((paths.ROOT / "sql/inbox.sql").read_text()))


def test_no_function_leaves_a_name_to_the_search_path(shipper, database):
    shipper.command("init")
    install_inbox(database)
    functions = database.rows(FUNCTIONS)

    exposed = {
        function["proname"]: unqualified_names(function["prosrc"])
        for function in functions
        if not function["is_resolved"] and PINNED not in (function["proconfig"] or [])
    }
    assert {name: names for name, names in exposed.items() if names} == {}
    assert {"note_write", "check_writes"} <= set(exposed), "a SET clause would slow every writer"
    assert unqualified_names("DECLARE a text; BEGIN a := f(1::oid) || 'g(x)'; END") == {"text", "f", "oid", "||"}


def test_functions_that_filter_rows_are_inlined(shipper, database):
    shipper.command("init")
    query = """
        EXPLAIN VERBOSE SELECT FROM outbox_events, outbox.members('outbox_events')
        WHERE outbox.may_be_unsettled(outbox_events.xmin, '5')
    """
    plan = "\n".join(database.column(query))
    assert "age(" in plan
    assert "outbox.m" not in plan


@pytest.mark.core
@pytest.mark.sources
def test_the_life_cycle_of_a_relay_calls_nothing_planted(bare_pipeline, database, kafka, source):
    pipeline = bare_pipeline
    plant(database, BETTER_FUNCTIONS, BETTER_OPERATORS)
    kafka.configure_topic(pipeline.topic, {"max.message.bytes": STRICT_TOPIC_LIMIT})
    pipeline.init()
    pipeline.shipper.command("check")
    run = pipeline.start()
    for n, aggregate in enumerate("ab"):
        pipeline.emit(10 * n, aggregate, padding=TOO_LARGE)
        pipeline.emit(10 * n + 1, aggregate)
    wait_for(lambda: sorted(row["state"] for row in pipeline.dead_letters()) == ["failed"] * 2 + ["held"] * 2, "holds")
    first, second = (row["id"] for row in pipeline.dead_letters() if row["state"] == "failed")
    for arguments in ["status"], ["dlq", "list"], ["dlq", "show", str(first)]:
        pipeline.shipper.command(*arguments)

    # An operator's own session has public on its path.
    database.execute("SELECT outbox.dlq_discard(%s)", [first])
    database.execute("""UPDATE outbox_dlq SET payload = '{"n": 99}' WHERE id = %s""", [second])
    pipeline.shipper.command("dlq", "retry", str(second))
    assert sorted(pipeline.numbers(3)) == [1, 11, 99]
    assert run.stop() == 0

    pipeline.emit(100)
    if source != "poll":
        drop_slot(pipeline)
        database.execute("SELECT outbox.create_partitions('outbox_events', '2001-01-01', '2001-01-01')")
    run = pipeline.start(until="streaming" if source == "poll" else FINISHED)
    assert pipeline.numbers(4)[-1] == 100
    assert run.stop() == 0
    pipeline.shipper.command("maintain")
    pipeline.shipper.command("drop", "--force")

    assert not was_sprung(database)
    with pytest.raises(psycopg.errors.RaiseException, match="planted"):
        database.execute("SELECT format('%s', relname, relname) FROM pg_class")
    assert was_sprung(database)


def test_writers_and_consumers_call_nothing_planted(shipper, database):
    shipper.command("init")
    install_inbox(database)
    database.execute("CREATE TABLE orders (id int)")
    plant(database, BETTER_FUNCTIONS, BETTER_OPERATORS + EQUAL_OPERATORS)
    event = (
        "INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload) VALUES ('order', {}, '', '1')"
    )

    with database.connect(options="-c search_path=public,pg_catalog") as session:
        for name in "text", "json", "oid", "regclass", "record":
            session.execute(f"CREATE DOMAIN pg_temp.{name} AS boolean")
        session.execute("SELECT outbox.require_events('orders', 'order', 'id')")
        session.execute(f"INSERT INTO orders VALUES (1); {event.format(1)}")
        session.execute(f"INSERT INTO orders VALUES (2), (3); {event.format(3)}; {event.format(2)}")
        for unmatched in "INSERT INTO orders SELECT generate_series(4, 500)", event.format(4), "TRUNCATE orders":
            with pytest.raises(psycopg.errors.IntegrityConstraintViolation):
                session.execute(unmatched)
        assert session.execute("SELECT outbox.unrequire_events('orders')").fetchone() == (True,)
        assert session.execute("SELECT outbox.printed(payload) FROM outbox_events").fetchall() == [("v1",)] * 3
        assert session.execute("SELECT outbox.inbox_claim('me', 'e')").fetchone() == (True,)
        with pytest.raises(psycopg.errors.InvalidParameterValue):
            session.execute("SELECT outbox.inbox_prune('-1 day')")

    assert not was_sprung(database)
