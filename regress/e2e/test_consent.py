"""Where records go, and whether a table is sent again, changes only when `init` is told so."""

import pytest

from advice import refusal, run_command, status
from harness import Pipeline, Postgres, stays, wait_for
from harness.events import TOO_LARGE
from harness.mock_kafka import MockKafka
from losses import drop_slot, wait_for_watermark

ACCEPT = "init --accept-changes"
STANDBY = "waiting as a standby"


def deliver_first(pipeline, *arguments):
    running = pipeline.start(*arguments)
    pipeline.emit(0)
    wait_for(lambda: pipeline.database.value("SELECT kafka_cluster FROM outbox.slots"), "the slot to be bound")
    return running


def test_instances_that_differ_say_how_and_never_lead(pipeline, database):
    database.execute("ALTER TABLE outbox_events ADD tenant text; CREATE TABLE other (LIKE outbox_events INCLUDING ALL)")
    header = ["--header", "tenant"]
    leader = deliver_first(pipeline, *header)
    with MockKafka() as elsewhere:
        differences = {
            f"the topic changes from {pipeline.topic} to typo": [*header, "--topic", "typo"],
            "as text to column aggregate_id as a JSON string": [*header, "--key-format", "json"],
            "to column event_type as text": [*header, "--column", "aggregate_id=event_type"],
            "header tenant from column tenant is no longer sent": [],
            "not public.other": [*header, "--table", "public.other"],
            "was set up for --source decoder": [*header, "--source", "pgoutput"],
            "the Kafka cluster changes": [*header, "--brokers", elsewhere.bootstrap],
        }
        others = {cause: pipeline.start(*options, until=None) for cause, options in differences.items()}
        for cause, other in others.items():
            refusal(other, cause)
            assert cause in pipeline.shipper.command("check", *differences[cause], status=1).text

        assert leader.stop() == 0
        pipeline.emit(1)
        epoch = database.value("SELECT epoch FROM outbox.slots")
        stays(lambda: database.value("SELECT epoch FROM outbox.slots") == epoch, "nobody takes the lead", 2.5)
        pipeline.start(*header, "--header", "aggregate_id:added")
        assert pipeline.records(2)[1].headers["added"] == "a"
        assert all(other.running and "streaming" not in other.log for other in others.values())


def test_a_standby_stops_being_ready_once_the_leader_has_delivered(pipeline):
    pipeline.start()
    standby = pipeline.start("--topic", "typo", until=STANDBY)
    pipeline.emit(0)
    refusal(standby, "the topic changes")


@pytest.mark.sources("decoder", "poll")
def test_accepting_deposes_the_leader_in_mid_rollout(pipeline, kafka):
    old = deliver_first(pipeline)
    topic = kafka.create_topic()
    options = ["--topic", topic, "--key-format", "json"]
    new = pipeline.start(*options, until=None)
    assert "Accepted: the topic changes" in run_command(pipeline, refusal(new, ACCEPT), *options)
    refusal(old, f"the topic changes from {topic}")
    new.wait_for_log("streaming")
    pipeline.emit(1)
    assert [(record.key, record.n) for record in pipeline.records(1, topic)] == [(b'"a"', 1)]
    assert pipeline.numbers() == [0]
    assert "does nothing" in pipeline.init("--accept-changes", *options).output


def test_what_init_is_not_given_stays(pipeline):
    assert deliver_first(pipeline).stop() == 0
    given = {name: pipeline.shipper.options.pop(name) for name in ("topic", "brokers")}
    said = pipeline.init("--accept-changes", "--key-format", "json").output
    assert "The topic stays" in said
    assert "The Kafka cluster stays" in said
    pipeline.shipper.options.update(given)
    refusal(pipeline.start("--key-format", "json", "--topic", "typo", until=None), "the topic changes")
    pipeline.start("--key-format", "json")
    pipeline.emit(1)
    assert {record.key for record in pipeline.records(2)} == {b"a", b'"a"'}


def test_moving_to_another_cluster(pipeline, kafka):
    with MockKafka() as former:
        former.create_topic(pipeline.topic)
        old = deliver_first(pipeline, "--brokers", former.bootstrap)
        new = pipeline.start(until=None)
        run_command(pipeline, refusal(new, "the Kafka cluster changes"))
        refusal(old, "the Kafka cluster changes")
        new.wait_for_log("streaming")
        pipeline.emit(1)
        assert pipeline.numbers(1) == [1]


def test_rows_held_for_a_mistyped_topic_follow_the_right_one(pipeline, kafka, database):
    chosen = kafka.create_topic()
    running = pipeline.start("--topic", "typo.{aggregate_type}")
    pipeline.emit(0)
    pipeline.emit(1, "redirected")
    pipeline.wait_for_dead_letters("held", "held")
    assert running.stop() == 0
    database.execute("UPDATE outbox_dlq SET topic = %s WHERE aggregate_id = 'redirected'", [chosen])
    pipeline.emit(2)
    pipeline.start()
    assert pipeline.numbers(2) == [0, 2]
    assert pipeline.numbers(1, chosen) == [1]


def test_dead_letters_follow_an_accepted_topic_and_key(strict_pipeline, kafka):
    pipeline = strict_pipeline
    running = deliver_first(pipeline)
    pipeline.emit(1, padding=TOO_LARGE)
    pipeline.emit(2)
    pipeline.wait_for_dead_letters("failed", "held")
    assert running.stop() == 0
    topic = kafka.create_topic()
    pipeline.shipper.options.update({"topic": topic, "key-format": "json"})
    pipeline.init("--accept-changes")
    pipeline.start()
    pipeline.shipper.command("dlq", "retry", "--all")
    assert [(record.key, record.n) for record in pipeline.records(2, topic)] == [(b'"a"', 1), (b'"a"', 2)]


def test_a_renamed_key_column_needs_no_consent(pipeline):
    assert deliver_first(pipeline).stop() == 0
    pipeline.database.execute("ALTER TABLE outbox_events RENAME aggregate_id TO subject")
    pipeline.database.execute("ALTER TABLE outbox_events DROP traceparent")
    pipeline.writer.insert(aggregate_type="order", subject="a", event_type="New", payload='{"n": 1}')
    pipeline.start("--column", "aggregate_id=subject")
    assert pipeline.numbers(2) == [0, 1]


def test_a_slot_that_sent_a_bytea_key_as_hex_waits(bare_pipeline, database):
    pipeline = bare_pipeline
    database.execute("CREATE TABLE own (id bigserial, aggregate_id bytea, payload jsonb)")
    pipeline.use_table("public.own")
    pipeline.init()
    database.execute("UPDATE outbox.slots SET destination = '{}'")  # as the migration leaves an existing slot
    pipeline.writer.insert(aggregate_id=b"\x00\xff", payload='{"n": 1}')
    run_command(pipeline, refusal(pipeline.start(until=None), "a bytea as hex"))
    assert [record.key for record in pipeline.records(1)] == [b"\x00\xff"]


def restore(pipeline, source, target):
    dump = source.directory / f"{pipeline.slot}.dump"
    source.tool("pg_dump", "-Fc", "-f", dump, "-d", pipeline.database.dsn())
    source.drop_database(pipeline.database)
    pipeline.database = target.create_database(pipeline.database.name)
    target.tool("pg_restore", "--exit-on-error", "-d", pipeline.database.dsn(), dump)
    pipeline.use_table(pipeline.table)
    pipeline.shipper.options["dsn"] = pipeline.database.dsn()


@pytest.mark.sources
@pytest.mark.parametrize(("answer", "expected"), [(0, [0, 1]), (1, [1])], ids=["ship", "skip"])
def test_a_restored_database_waits_to_be_told(pipeline, postgres, answer, expected):
    pipeline.emit(0)
    restore(pipeline, postgres, postgres)
    running = pipeline.start(until=None)
    question = refusal(running, "restored from a dump")
    assert "restored from a dump" in pipeline.shipper.command("check", status=1).text
    assert "restored from a dump" in pipeline.shipper.command("init", status=2).text
    wait_for(lambda: "restored from a dump" in (status(pipeline)["trouble"] or ""), "status to say so")
    assert pipeline.records() == []

    run_command(pipeline, question, which=answer)
    running.wait_for_log("streaming")
    pipeline.emit(1)
    assert pipeline.numbers(len(expected)) == expected
    assert status(pipeline)["possible_loss"] is None


@pytest.mark.core
def test_after_pg_upgrade_nothing_is_sent_again_unasked(kafka):
    with Postgres() as old, Postgres() as new, Pipeline(old.create_database(), kafka, "pgoutput") as pipeline:
        pipeline.init()
        running = deliver_first(pipeline)
        wait_for_watermark(pipeline)
        assert running.stop() == 0
        drop_slot(pipeline)  # as pg_upgrade asks from PostgreSQL 17 on; before that it drops the slot itself
        new.upgrade_from(old)
        pipeline.database.port = new.port
        pipeline.shipper.options["dsn"] = pipeline.database.dsn()
        run_command(pipeline, refusal(pipeline.start(until=None), "or upgraded"), which=1)
        pipeline.emit(1)
        assert [record.n for record in pipeline.records(2)] == [0, 1]


def test_options_that_would_do_nothing_say_so(pipeline):
    for option in ("--skip-existing", "--accept-changes", "--acknowledge-loss", "--prune-published"):
        assert f"{option} does nothing" in pipeline.init(option).output
    assert "--ship-existing would do nothing" in pipeline.shipper.command("init", "--ship-existing", status=2).log
    pipeline.shipper.command("drop")
    assert "has no rows" in pipeline.init("--ship-existing").output
    assert "--ship-existing does nothing" in pipeline.init("--ship-existing").output


@pytest.mark.sources("poll")
def test_consents_are_remembered(bare_pipeline, database):
    pipeline = bare_pipeline
    database.execute("CREATE TABLE own (id uuid, aggregate_id text, payload jsonb, published_at timestamptz)")
    pipeline.use_table("public.own")
    consents = "SELECT prunes_published, allows_unordered_recovery FROM outbox.slots"
    assert "--allow-unordered-recovery" in pipeline.shipper.command("init", status=2).log
    assert database.rows(consents) == []
    pipeline.init("--allow-unordered-recovery")
    assert database.rows(consents) == [{"prunes_published": False, "allows_unordered_recovery": True}]
    pipeline.init("--prune-published")
    pipeline.init()
    assert database.rows(consents) == [{"prunes_published": True, "allows_unordered_recovery": True}]
    pipeline.shipper.command("check")
    pipeline.start()
    database.execute("""INSERT INTO own VALUES (gen_random_uuid(), 'a', '{"n": 1}')""")
    assert pipeline.numbers(1) == [1]


@pytest.mark.sources("pgoutput")
def test_the_default_source_changes_no_slot(pipeline):
    del pipeline.shipper.options["source"]
    assert "set up for --source pgoutput" in pipeline.shipper.command("init", "--acknowledge-loss", status=2).log
    assert (status(pipeline)["source"], status(pipeline)["recovering"]) == ("pgoutput", False)
    pipeline.shipper.command("init", env={"OUTBOX_SOURCE": "decoder"})
    pipeline.start()
    pipeline.emit(1)
    assert pipeline.numbers(1) == [1]
