"""The roles of docs/security.md are enough, and a missing right is named with its fix."""

import pytest
from psycopg import errors

from harness import wait_for
from harness.events import STRICT_TOPIC_LIMIT, TOO_LARGE
from manual import code_block, create_shipper_role


def assert_ships_and_repairs(pipeline, *arguments):
    pipeline.shipper.command("check", *arguments)
    run = pipeline.start(*arguments)
    pipeline.emit(1, padding=TOO_LARGE)
    pipeline.emit(2)
    failed, _ = pipeline.wait_for_dead_letters("failed", "held")
    pipeline.shipper.command("status")
    pipeline.shipper.command("dlq", "discard", str(failed["id"]))
    assert pipeline.numbers(1) == [2]
    pipeline.wait_for_dead_letters("discarded", "delivered")
    assert run.stop() == 0

    if pipeline.source != "poll":
        pipeline.emit(3)
        wait_for(lambda: not pipeline.slot_state()["active"], "the slot to be free")
        pipeline.database.execute("SELECT pg_drop_replication_slot(%s)", [pipeline.slot])
        run = pipeline.start(*arguments, until="recovery finished")
        assert pipeline.numbers(2) == [2, 3]
    assert "permission denied" not in pipeline.shipper.report()


def assert_init_and_check_name(pipeline, fix, *arguments):
    for command, status in {"init": 2, "check": 1}.items():
        # A role's name may be quoted.
        assert fix in pipeline.shipper.command(command, *arguments, status=status).text.replace('"', "")


def as_role(pipeline, heading):
    role = create_shipper_role(pipeline.database, heading)
    pipeline.shipper.options["dsn"] = pipeline.database.dsn(user=role)
    return role


@pytest.mark.core
@pytest.mark.sources("decoder", "pgoutput")
def test_a_shipper_that_owns_the_outbox(bare_pipeline, database, kafka):
    pipeline = bare_pipeline
    as_role(pipeline, "The shipper owns the outbox")
    pipeline.init()
    kafka.configure_topic(pipeline.topic, {"max.message.bytes": STRICT_TOPIC_LIMIT})
    partitions = "SELECT partition::text FROM outbox.partitions('outbox_events') ORDER BY day"
    last = database.column(partitions)[-1]
    database.execute(f"DROP TABLE {last}")
    database.execute("SELECT outbox.create_partitions('outbox_events', '2001-01-01', '2001-01-01')")

    pipeline.shipper.command("maintain")
    assert last in database.column(partitions)
    assert "outbox_events_y2001m01d01" not in database.column(partitions)
    assert_ships_and_repairs(pipeline)


@pytest.mark.sources
def test_a_shipper_that_owns_nothing(strict_pipeline, database, source):
    if source == "poll":
        database.execute("CREATE TABLE IF NOT EXISTS outbox_events ()")
    role = as_role(strict_pipeline, "The shipper owns nothing")
    if source == "poll":
        database.execute(f"GRANT SELECT, UPDATE ON polled_events TO {role}; ALTER ROLE {role} NOREPLICATION")
    assert_ships_and_repairs(strict_pipeline, "--no-upkeep")


def test_the_application_can_only_insert(pipeline, database):
    role = f"{database.name}_app"
    database.execute(f"CREATE ROLE {role} LOGIN")
    database.execute(code_block("security.md", "The application", "sql").replace("shop_app", role))
    pipeline.start()
    with database.connect(user=role) as application:
        pipeline.emit(1, connection=application)
        for statement in [
            "SELECT FROM outbox_events",
            "UPDATE outbox_events SET payload = '{}'",
            "DELETE FROM outbox_events",
            "SELECT FROM outbox_dlq",
            "SELECT outbox.dlq_retry_all()",
            "UPDATE outbox.slots SET epoch = 0",
            f"SELECT pg_drop_replication_slot('{pipeline.slot}')",
        ]:
            with pytest.raises(errors.InsufficientPrivilege):
                application.execute(statement)
    assert pipeline.numbers(1) == [1]


def test_replication_through_a_group_does_not_count(bare_pipeline, database):
    role = as_role(bare_pipeline, "The shipper owns the outbox")
    database.execute(f"ALTER ROLE {role} NOREPLICATION; CREATE ROLE {role}_group REPLICATION ROLE {role}")
    fix = f"ALTER ROLE {role} REPLICATION"
    assert_init_and_check_name(bare_pipeline, fix)

    database.execute(fix)
    bare_pipeline.init()
    bare_pipeline.shipper.command("check")


@pytest.mark.parametrize(
    "right",
    [
        "INSERT ON public.outbox_dlq",
        "SELECT ON public.outbox_events",
        "UPDATE ON outbox.slots",
        "USAGE ON SCHEMA outbox",
    ],
)
def test_a_missing_right_is_named_with_its_grant(pipeline, database, right):
    role = as_role(pipeline, "The shipper owns nothing")
    database.execute(f"REVOKE {right} FROM {role}")
    fix = f"GRANT {right} TO {role}"
    assert_init_and_check_name(pipeline, fix, "--no-upkeep")

    database.execute(fix)
    pipeline.shipper.command("check", "--no-upkeep")


def test_upkeep_without_ownership_is_reported_and_shipping_goes_on(pipeline, database):
    as_role(pipeline, "The shipper owns nothing")
    last = database.value("SELECT partition::text FROM outbox.partitions('outbox_events') ORDER BY day DESC")
    database.execute(f"DROP TABLE {last}")
    assert "--no-upkeep" in pipeline.shipper.command("check", status=1).text

    run = pipeline.start()
    run.wait_for_metric("outbox_upkeep_failing", 1)
    pipeline.emit(1)
    assert pipeline.numbers(1) == [1]


def test_a_trigger_function_with_the_owners_rights_serves_no_other_table(pipeline, database):
    role = as_role(pipeline, "The shipper owns nothing")
    table = "CREATE TEMP TABLE mine (LIKE outbox.retiring)"
    trigger = "CREATE TRIGGER note BEFORE INSERT ON mine FOR EACH ROW EXECUTE FUNCTION outbox.note_retiring()"
    with database.connect(user=role) as shipper, pytest.raises(errors.InsufficientPrivilege):
        shipper.execute(f"{table}; {trigger}")
    with pytest.raises(errors.RaiseException, match="alone"):
        database.execute(f"{table}; {trigger}; INSERT INTO mine VALUES (1, 1, current_date)")
