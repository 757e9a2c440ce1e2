"""Working the dead letters, from the command line and in SQL."""

import json
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness import stays, wait_for
from harness.events import TOO_LARGE

REPAIR = """UPDATE outbox_dlq SET payload = '{"n": 1}' WHERE state = 'failed'"""


@pytest.fixture
def pipeline(strict_pipeline):
    return strict_pipeline


@pytest.fixture
def running(pipeline):
    return pipeline.start()


@pytest.fixture
def ids(pipeline, running):
    """Of the failed event 1, and of events 2 and 3 that are held behind it."""
    pipeline.emit(1, padding=TOO_LARGE)
    pipeline.emit_many(range(2, 4))
    return [str(row["id"]) for row in pipeline.wait_for_dead_letters("failed", "held", "held")]


def dlq(pipeline, *arguments, status=0):
    return pipeline.shipper.command("dlq", *arguments, status=status)


def test_list_and_show(pipeline, ids):
    rows = pipeline.dead_letters()
    lines = dlq(pipeline, "list").output.splitlines()
    for row in rows:
        assert any(line.split()[0] == str(row["id"]) and row["state"] in line for line in lines), lines
    listed = dlq(pipeline, "list", "--json").output
    parsed = json.loads(listed) if listed.startswith("[") else [json.loads(line) for line in listed.splitlines()]
    assert [(row["id"], row["state"]) for row in parsed] == [(row["id"], row["state"]) for row in rows]

    shown = dlq(pipeline, "show", ids[0]).output
    assert all(text in shown for text in (rows[0]["event_id"], pipeline.topic, rows[0]["error"][0]["text"]))
    for verb in ("show", "retry", "discard"):
        assert "987654" in dlq(pipeline, verb, "987654", status=1).log


@pytest.mark.core
@pytest.mark.sources
def test_retry_sends_the_corrected_row_and_then_those_held(pipeline, ids):
    original = pipeline.dead_letters()[0]
    pipeline.database.execute(REPAIR)
    assert "delivered" in dlq(pipeline, "retry", ids[0]).output
    rows = pipeline.wait_for_dead_letters("delivered", "delivered", "delivered")
    assert all(row["resolved_at"] for row in rows)
    pipeline.emit(4)
    records = pipeline.records(4)
    assert [record.n for record in records] == [1, 2, 3, 4]
    assert (records[0].key, records[0].headers) == (b"a", original["headers"])
    assert [name for name, _ in records[1].header_list] == [name for name, _ in records[3].header_list]
    assert len(pipeline.dead_letters()) == 3


def test_a_retry_that_fails_again_says_so_and_keeps_the_hold(pipeline, ids):
    assert "too large" in dlq(pipeline, "retry", "--all", status=1).text.lower()
    failed, *_ = pipeline.wait_for_dead_letters("failed", "held", "held")
    assert failed["attempts"] == len(failed["error"]) > 6
    assert pipeline.records() == []


def test_no_row_is_sent_ahead_of_an_earlier_one(pipeline, ids):
    dlq(pipeline, "retry", ids[2], "--timeout", "3s", status=1)
    assert pipeline.records() == []
    pipeline.database.execute(REPAIR)
    dlq(pipeline, "retry", "--all")
    assert pipeline.numbers(3) == [1, 2, 3]


def test_discard_lists_and_releases_those_held(pipeline, ids):
    output = dlq(pipeline, "discard", ids[0]).output
    words = output.replace(",", " ").replace(":", " ").split()
    assert set(ids) <= set(words), output
    pipeline.wait_for_dead_letters("discarded", "delivered", "delivered")
    assert pipeline.numbers(2) == [2, 3]


def test_resolved_rows_stay_resolved(pipeline, ids):
    dlq(pipeline, "discard", ids[0])
    before = pipeline.wait_for_dead_letters("discarded", "delivered", "delivered")
    dlq(pipeline, "retry", ids[0], status=1)
    dlq(pipeline, "discard", ids[1], status=1)
    dlq(pipeline, "retry", "--all")
    assert pipeline.dead_letters() == before
    assert len(pipeline.records()) == 2


def test_a_released_row_that_is_poison_too_holds_the_rest(pipeline, running):
    pipeline.emit(1, padding=TOO_LARGE)
    pipeline.emit(2)
    pipeline.emit(3, padding=TOO_LARGE)
    pipeline.emit(4)
    first, *_ = pipeline.wait_for_dead_letters("failed", "held", "held", "held")
    dlq(pipeline, "discard", str(first["id"]), status=None)
    pipeline.wait_for_dead_letters("discarded", "delivered", "failed", "held")
    assert pipeline.numbers() == [2]


def test_commands_only_mark_rows_for_the_next_shipper(pipeline, running, ids):
    assert running.stop() == 0
    pipeline.database.execute(REPAIR)
    dlq(pipeline, "retry", ids[0], "--timeout", "1s", status=1)
    assert pipeline.dead_letters()[0]["state"] == "retrying"
    dlq(pipeline, "discard", ids[0], "--timeout", "1s", status=1)
    pipeline.emit(4)
    assert pipeline.records() == []
    pipeline.start()
    assert [record.n for record in pipeline.records(4)] == [1, 2, 3, 4]


@pytest.mark.sources
def test_a_retry_races_with_new_events_of_its_aggregate(pipeline, ids):
    def keep_writing():
        with pipeline.database.connect() as connection:
            for n in range(4, 2000):
                pipeline.emit(n, connection=connection)
                connection.execute("SELECT pg_sleep(0.001)")

    pipeline.database.execute(REPAIR)
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(keep_writing)
        wait_for(lambda: len(pipeline.dead_letters()) > 20, "more events to be held")
        dlq(pipeline, "retry", ids[0])
        writing.result()
    assert [record.n for record in pipeline.records(1999)] == list(range(1, 2000))


@pytest.mark.parametrize(
    ("call", "expected"),
    [("dlq_retry(%(id)s)", [1, 2, 3]), ("dlq_retry_all(%(slot)s)", [1, 2, 3]), ("dlq_discard(%(id)s)", [2, 3])],
)
def test_sql_functions(pipeline, ids, call, expected):
    pipeline.database.execute(REPAIR)
    result = pipeline.database.rows(f"SELECT * FROM outbox.{call}", {"id": int(ids[0]), "slot": pipeline.slot})
    assert pipeline.numbers(len(expected)) == expected
    if "discard" in call:
        assert [str(next(iter(row.values()))) for row in result] == ids[1:]


@pytest.mark.refusals
def test_a_row_is_replayed_by_itself_to_a_corrected_topic(pipeline):
    pipeline.route_by_type()
    pipeline.start()
    pipeline.emit(1, aggregate_type="bad name/!")
    [row] = pipeline.wait_for_dead_letters("failed")
    assert row["topic"] == "bad name/!"
    pipeline.database.execute("TRUNCATE outbox_events")
    pipeline.database.execute("UPDATE outbox_dlq SET topic = %s", [pipeline.topic])
    dlq(pipeline, "retry", str(row["id"]))
    [record] = pipeline.records(1)
    assert (record.n, record.event_id) == (1, row["event_id"])


def test_bytes_and_tombstones_survive_the_table(pipeline, kafka):
    pipeline.database.execute("CREATE TABLE events (id serial, aggregate_id text, payload bytea)")
    pipeline.shipper.command("drop")
    pipeline.use_table("public.events")
    pipeline.init()
    pipeline.start("-X", "compression.type=none")
    payloads = [bytes(range(256)) * 200, None, b""]
    for payload in payloads:
        pipeline.writer.insert(aggregate_id="a", payload=payload)
    pipeline.wait_for_dead_letters("failed", "held", "held")
    kafka.configure_topic(pipeline.topic, {"max.message.bytes": 1_000_000})
    dlq(pipeline, "retry", "--all")
    assert [record.value for record in pipeline.records(3)] == payloads


@pytest.mark.sources
def test_an_omitted_payload_never_goes_out_as_a_tombstone(pipeline, running):
    pipeline.emit(1, payload=json.dumps("x" * (17 << 20)))
    [row] = pipeline.wait_for_dead_letters("failed")
    assert (row["payload"], row["payload_omitted"]) == (None, True)
    assert "payload" in dlq(pipeline, "retry", str(row["id"]), status=1).text
    dlq(pipeline, "retry", "--all", status=None)
    with pytest.raises(psycopg.DatabaseError, match="payload"):
        pipeline.database.execute("SELECT outbox.dlq_retry(%s)", [row["id"]])
    stays(lambda: not pipeline.records(), "nothing is sent", 1)

    pipeline.database.execute(REPAIR)
    dlq(pipeline, "retry", str(row["id"]))
    assert pipeline.numbers(1) == [1]


def test_an_uncommitted_correction_is_named_and_stops_no_other_aggregate(pipeline, running, ids):
    with pipeline.database.connect() as connection, connection.transaction():
        connection.execute("""UPDATE outbox_dlq SET payload = '{"n": 20}' WHERE id = %s""", [ids[1]])
        pipeline.database.execute("SELECT outbox.dlq_discard(%s::bigint)", [ids[0]])
        running.wait_for_log("end the open transaction")
        pipeline.emit(4, "other")
        assert pipeline.numbers(1) == [4]
    assert [record.n for record in pipeline.records(3) if record.key == b"a"] == [20, 3]


def test_a_row_keeps_its_key_until_its_aggregate_id_is_corrected(pipeline, ids):
    assert [row["key"] for row in pipeline.dead_letters()] == [b"a"] * 3
    pipeline.database.execute(REPAIR)
    pipeline.database.execute("UPDATE outbox_dlq SET key = 'kept' WHERE id = %s", [ids[1]])
    pipeline.database.execute("UPDATE outbox_dlq SET aggregate_id = 'corrected' WHERE id = %s", [ids[2]])
    dlq(pipeline, "retry", ids[0])
    assert {record.n: record.key for record in pipeline.records(3)} == {1: b"a", 2: b"kept", 3: b"corrected"}


def test_a_discard_reads_only_its_own_aggregates_rows(pipeline, running):
    """Rows read stand in for time, which a test cannot measure."""
    assert running.stop() == 0
    pipeline.database.execute(
        """
        INSERT INTO outbox_dlq (slot, event_id, aggregate_id, topic, payload, headers, state, attempts, error,
                                aggregate_key, identity)
        SELECT %s, n, key, %s, json_build_object('n', n), jsonb_build_object('event_id', n::text),
               CASE WHEN n <= 40 THEN 'failed' ELSE 'held' END, 0, '[]', key::bytea, int4send(n)
        FROM generate_series(1, 40000) n,
             concat(CASE WHEN n <= 40 THEN n WHEN n <= 60 THEN n - 40 ELSE 21 + n %% 20 END) key
        """,
        [pipeline.slot, pipeline.topic],
    )
    rows_read = """
        SELECT pg_stat_get_tuples_returned('outbox_dlq'::regclass) + sum(pg_stat_get_tuples_returned(indexrelid))
        FROM pg_index WHERE indrelid = 'outbox_dlq'::regclass
    """
    backends = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND backend_type ~ 'client'"

    def read_so_far():
        wait_for(lambda: pipeline.database.value(backends) == 1, "the sessions to hand in their statistics")
        return pipeline.database.value(rows_read)

    before = read_so_far()
    assert "the 20 rows" in dlq(pipeline, "discard", *map(str, range(1, 21))).output
    assert read_so_far() - before < 2000
    pipeline.start()
    assert sorted(pipeline.numbers(20)) == list(range(41, 61))
