"""What release 0.1.0 left behind is found whole after an upgrade by the manual's steps."""

import fcntl
import re
import shutil

import psycopg
import pytest

from harness import Pipeline, Postgres, Shipper, paths, stays, wait_for
from harness.consumer import first_copies, numbers_by_key
from harness.events import STRICT_TOPIC_LIMIT, TOO_LARGE
from harness.process import run
from losses import FINISHED, assert_complete, drop_slot, traffic

pytestmark = pytest.mark.ci

RELEASE_COMMIT = "9350295aaa86d6c15c0d2374bf54fce10b207c03"
RELEASE = paths.BUILD / "release-0.1.0"
OLD_SHIPPER = RELEASE / "build/outbox-shipper"
LAST_REFUSED_SERVER = str(paths.TOOLS / "postgresql-17.5/bin/pg_config")


def build_release(pg_config):
    """From the repository's history. Workers share the result."""
    RELEASE.mkdir(parents=True, exist_ok=True)
    with (RELEASE / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (RELEASE / "Makefile").exists():
            run(["git", "-C", paths.ROOT, "archive", f"--output={RELEASE / 'source.tar'}", RELEASE_COMMIT])
            run(["tar", "-xf", RELEASE / "source.tar", "-C", RELEASE])
        run(["make", "-C", RELEASE, "all", f"BUILD={RELEASE / 'build'}", f"PG_CONFIG={pg_config}"])


def install_plugin(server, build):
    """By rename, as a package does: a running walsender keeps the library that it has loaded."""
    staged = server.directory / "staged.so"
    shutil.copyfile(build / f"pg{server.major}/outbox_decoder.so", staged)
    staged.chmod(0o755)
    staged.rename(server.directory / "outbox_decoder.so")


@pytest.fixture
def pg_config():
    return paths.PG_CONFIG


@pytest.fixture
def postgres(pg_config):
    build_release(pg_config)
    with Postgres(pg_config=pg_config) as server:
        server.configure({"dynamic_library_path": f"{server.directory}:$libdir"})
        install_plugin(server, RELEASE / "build")
        yield server


@pytest.fixture
def old(database, kafka, source):
    """A pipeline of 0.1.0 before `init`, whose topic rejects an event that is TOO_LARGE."""
    topic = kafka.create_topic(config={"max.message.bytes": STRICT_TOPIC_LIMIT})
    with Pipeline(database, kafka, source, topic) as pipeline:
        pipeline.shipper.binary = OLD_SHIPPER
        yield pipeline


def new_check(pipeline, *arguments, **expected):
    """The first step, which must leave the old release at work."""
    with Shipper(pipeline.shipper.options) as shipper:
        result = shipper.command("check", *arguments, **expected).text
    assert pipeline.database.value("SELECT max(version) FROM outbox.migrations") == 4
    return result


def upgrade(pipeline, postgres):
    """All but the last step, which is to restart the shippers."""
    new_check(pipeline)
    install_plugin(postgres, paths.BUILD)
    pipeline.shipper.binary = paths.SHIPPER
    pipeline.shipper.command("init")


@pytest.mark.sources
def test_a_backlog_arrives_once_and_in_the_same_form(old, postgres):
    old.shipper.options["header"] = "aggregate_id:customer"
    old.init()
    running = old.start()
    old.emit(0, "a0")
    (before,) = old.records(1)
    assert running.stop() == 0
    old.emit_many(range(1, 5000), spread=7)

    upgrade(old, postgres)
    running = old.start()
    assert_complete(old)
    records = old.records()
    assert len(records) == 5000
    after = next(record for record in records if record.n == 7)
    assert (after.key, after.partition, after.value) == (before.key, before.partition, b'{"n": 7}')
    own = {"event_id", "created_at"}
    assert list(after.headers) == list(before.headers)
    assert {name: after.headers[name] for name in after.headers.keys() - own}.items() <= before.headers.items()
    assert "recovery" not in running.log
    old.shipper.command("check")


@pytest.mark.sources
def test_nothing_is_lost_when_writers_and_the_old_shipper_go_on_meanwhile(old, postgres):
    old.init()
    running = old.start()
    with traffic(old):
        old.records(20)
        upgrade(old, postgres)
        running.stop()
        delivered = len(first_copies(old.records()))
        old.start()
        old.records(delivered + 20)
    assert_complete(old)


def leave_dead_letters(pipeline):
    """Each aggregate is named after what becomes of its event 1, and has an event 2 behind that."""
    running = pipeline.start()
    for aggregate in "failed", "retrying", "delivered", "discarded":
        pipeline.emit(1, aggregate, padding=TOO_LARGE)
        pipeline.emit(2, aggregate)
    wait_for(lambda: sorted(states(pipeline).values()) == [["failed", "held"]] * 4, "four holds")
    pipeline.database.execute("""
        UPDATE outbox_dlq SET payload = '{"n": 100}', headers = headers || '{"corrected": "yes"}'
        WHERE state = 'failed' AND aggregate_id IN ('retrying', 'delivered')
    """)
    resolve(pipeline, "retry", "delivered")
    resolve(pipeline, "discard", "discarded")
    wait_for(lambda: [row["state"] for row in pipeline.dead_letters()].count("delivered") == 3, "the holds to lift")
    running.kill()


def states(pipeline):
    query = "SELECT aggregate_id, array_agg(state ORDER BY id) AS states FROM outbox_dlq GROUP BY 1"
    return {row["aggregate_id"]: row["states"] for row in pipeline.database.rows(query)}


def resolve(pipeline, verb, aggregate):
    query = f"SELECT outbox.dlq_{verb}(id) FROM outbox_dlq WHERE state = 'failed' AND aggregate_id = %s"
    pipeline.database.execute(query, [aggregate])


def leave_recovery_half_done(pipeline, kafka):
    drop_slot(pipeline)
    delivered = len(pipeline.records())
    kafka.proxies[0].delay = 0.05
    running = pipeline.start(until="events from the table")
    pipeline.records(delivered + 1)
    kafka.proxies[0].refuse()
    running.kill()
    kafka.heal()
    assert FINISHED not in running.log
    assert pipeline.database.value("SELECT recovering FROM outbox.slots")


@pytest.mark.sources
def test_dead_letters_keep_their_state_through_a_recovery_that_was_half_done(old, postgres, database, kafka, source):
    old.init()
    # An open transaction holds the watermark back, so the recovery meets the events of the dead letters again.
    with database.connect() as holder, holder.transaction():
        holder.execute("SELECT pg_current_xact_id()")
        leave_dead_letters(old)
    old.emit_many(range(20000), "bulk", spread=10, padding=1000)
    if source != "poll":
        leave_recovery_half_done(old, kafka)
    resolve(old, "retry", "retrying")
    stored = old.dead_letters()
    assert {row["state"] for row in stored} == {"failed", "held", "retrying", "delivered", "discarded"}
    # From here on only its dead letter keeps a rejected event out of the topic.
    kafka.configure_topic(old.topic, {"max.message.bytes": 1_000_000})

    upgrade(old, postgres)
    assert [{name: row[name] for name in stored[0]} for row in old.dead_letters()] == stored
    old.start(until="streaming" if source == "poll" else FINISHED)
    old.emit(3, "failed")
    expected = {
        "failed": ["failed", "held", "held"],
        "retrying": ["delivered", "delivered"],
        "delivered": ["delivered", "delivered"],
        "discarded": ["discarded", "delivered"],
    }
    wait_for(lambda: states(old) == expected, "the retry and the new hold")
    assert "failed" not in numbers_by_key(old.records(20005))

    old.shipper.command("dlq", "retry", "--all")
    records = old.records(20008)
    bulk = {f"bulk{n}": list(range(n, 20000, 10)) for n in range(10)}
    sent = {"failed": [1, 2, 3], "retrying": [100, 2], "delivered": [100, 2], "discarded": [2]}
    assert numbers_by_key(first_copies(records)) == bulk | sent
    # The recovery repeats delivered rows as they stand, so that each key ends on its latest event.
    copies = numbers_by_key(records)
    for key, numbers in sent.items():
        assert set(copies[key]) == set(numbers)
        assert copies[key][-1] == numbers[-1]
    corrections = {(record.n, record.headers.get("corrected")) for record in records if record.key == b"retrying"}
    assert corrections == {(100, "yes"), (2, None)}


@pytest.mark.sources("poll")
def test_a_polled_table_goes_on_being_pruned(old, postgres, database):
    old.init()
    upgrade(old, postgres)
    old.emit(1, created_at="2001-01-01", published_at="2001-01-01")
    old.emit(2, created_at="2001-01-02")
    old.shipper.command("maintain")

    assert database.column("SELECT payload FROM polled_events") == [{"n": 2}]


@pytest.mark.sources
def test_a_bytea_key_waits_for_consent_and_keeps_its_holds(old, postgres, database):
    database.execute("""
        CREATE TABLE box (
            id bigserial PRIMARY KEY, aggregate_id bytea, aggregate_type text, event_type text, payload jsonb,
            published_at timestamptz
        )
    """)
    old.use_table("public.box")
    old.init()
    running = old.start()
    old.emit(1, b"\xff\x00")
    old.emit(10, b"\xfe", padding=TOO_LARGE)
    assert [record.key for record in old.records(1)] == [b"\\xff00"]
    old.wait_for_dead_letters("failed")
    assert running.stop() == 0
    old.emit(2, b"\xff\x00")
    old.emit(11, b"\xfe")

    assert "--accept-changes" in new_check(old, status=1)
    install_plugin(postgres, paths.BUILD)
    old.shipper.binary = paths.SHIPPER
    old.shipper.command("init", status=None)
    running = old.start(until="--accept-changes")
    stays(lambda: running.get("/readyz")[0] == 503 and len(old.records()) == 1, "the shipper waits", 2)

    old.shipper.command("init", "--accept-changes")
    assert [record.key for record in old.records(2)] == [b"\\xff00", b"\xff\x00"]
    old.wait_for_dead_letters("failed", "held")
    database.execute("""UPDATE outbox_dlq SET payload = '{"n": 10}' WHERE state = 'failed'""")
    old.shipper.command("dlq", "retry", "--all")
    assert [record.n for record in old.records(4) if record.key == b"\xfe"] == [10, 11]


def test_a_table_stays_bound_to_its_events(old, postgres, database):
    old.init()
    database.execute("CREATE TABLE orders (id text); SELECT outbox.require_events('orders', 'order', 'id')")
    upgrade(old, postgres)

    with pytest.raises(psycopg.errors.IntegrityConstraintViolation, match="without an event"):
        database.execute("INSERT INTO orders VALUES ('a')")
    with database.connect() as writer, writer.transaction():
        writer.execute("INSERT INTO orders VALUES ('a')")
        old.emit(1, "a", connection=writer)
    old.start()
    assert old.numbers(1) == [1]


def test_a_role_with_the_rights_of_the_old_manual_goes_on_shipping(old, postgres, database):
    old.init()
    section = (RELEASE / "docs/security.md").read_text().split("### The shipper owns nothing")[1]
    database.execute(re.findall(r"```sql\n(.*?)```", section, re.DOTALL)[0])
    upgrade(old, postgres)

    old.shipper.options["dsn"] = database.dsn(user="outbox_shipper")
    old.shipper.command("check", "--no-upkeep")
    running = old.start("--no-upkeep")
    old.emit(1, padding=TOO_LARGE)
    old.emit(2, "b")
    old.wait_for_dead_letters("failed")
    assert old.numbers(1) == [2]
    assert running.stop() == 0
    old.emit(3, "b")
    drop_slot(old)
    old.start("--no-upkeep", until=FINISHED)
    assert old.numbers(2) == [2, 3]
    old.shipper.command("status")


@pytest.mark.parametrize("pg_config", [LAST_REFUSED_SERVER], ids=["17.5"])
def test_check_finds_a_server_that_the_new_plugin_refuses_and_its_remedy_works(old):
    old.init()
    running = old.start()
    old.emit(1)
    assert old.numbers(1) == [1]

    report = new_check(old, status=1)
    assert "17.6" in report
    assert "--source pgoutput" in report
    old.emit(2)
    assert old.numbers(2) == [1, 2]

    assert running.stop() == 0
    old.emit(3)
    old.shipper.binary = paths.SHIPPER
    old.shipper.options["source"] = "pgoutput"
    old.shipper.command("init")
    old.start()
    assert old.numbers(3) == [1, 2, 3]


@pytest.mark.parametrize(
    ("source", "columns", "option", "named"),
    [
        ("decoder", "aggregate_id text", "payload=payload_redactd", "payload_redactd"),
        (
            "pgoutput",
            "aggregate_id text GENERATED ALWAYS AS (payload ->> 'n') STORED",
            "payload=payload",
            "aggregate_id",
        ),
        ("poll", "aggregate_id text, sent timestamptz DEFAULT now()", "published_at=sent", "sent"),
    ],
)
def test_check_finds_a_table_that_the_new_shipper_refuses(old, database, columns, option, named):
    database.execute(f"CREATE TABLE box (id bigserial PRIMARY KEY, payload jsonb, {columns})")
    old.use_table("public.box")
    old.shipper.options["column"] = option
    old.init()
    old.shipper.command("check")

    assert re.search(f"FAIL.*{named}", new_check(old, status=1))
