"""Upkeep makes and drops daily partitions, of the right tables, and never gets in a writer's way."""

import json

import pytest

from harness import stays
from losses import assert_complete, traffic
from partitions import STOCK_DAYS, add_day, days, exists, long_reader, name_of, noon, remove_days, wait_until_detaching

OWN_COLUMNS = "id bigserial, aggregate_id text, payload jsonb, created_at {} NOT NULL DEFAULT now()"


@pytest.fixture
def outbox(shipper, database):
    shipper.command("init")
    return database


def create_own_table(database, time_type="timestamptz"):
    database.execute(f"CREATE TABLE own ({OWN_COLUMNS.format(time_type)}) PARTITION BY RANGE (created_at)")


def fail_writers_that_wait(database):
    database.execute(f"ALTER DATABASE {database.name} SET lock_timeout = '500ms'")


@pytest.mark.core
def test_two_passes_at_once_refill_an_outbox_that_ran_out(outbox, shipper):
    remove_days(outbox, range(-3, 31))
    for day in (-9, -10):
        add_day(outbox, day)
    assert json.loads(shipper.command("status", "--json", status=None).output)["partition_days_ahead"] == 0
    passes = [shipper.spawn("maintain") for _ in range(2)]
    assert [each.wait() for each in passes] == [0, 0]
    assert days(outbox) == STOCK_DAYS
    outbox.execute("""
        INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload, created_at)
        SELECT 'order', 'a', 'OrderPlaced', '{}', moment
        FROM unnest(ARRAY[now(), current_date + 1 - interval '1 microsecond', current_date + 1]::timestamptz[]) moment
    """)
    homes = outbox.column("SELECT tableoid::regclass::text FROM outbox_events ORDER BY created_at")
    assert homes == [name_of(outbox, day) for day in (0, 0, 1)]


def test_days_are_utc_whatever_the_time_zone(outbox, shipper):
    remove_days(outbox, range(1, 31))
    outbox.execute(f"ALTER DATABASE {outbox.name} SET TimeZone = 'Pacific/Kiritimati'")
    shipper.command("maintain")
    outbox.execute(f"ALTER DATABASE {outbox.name} RESET TimeZone")
    assert days(outbox) == STOCK_DAYS


def test_a_day_is_dropped_only_once_all_of_it_is_past_retention(outbox, shipper):
    shipper.command("maintain", "--retention", "2d")
    assert days(outbox) == list(range(-2, 31))


@pytest.mark.core
@pytest.mark.sources("decoder", "pgoutput")
def test_a_long_reader_delays_the_drop_but_neither_writers_nor_new_days(pipeline, database):
    expired = add_day(database, -10)
    pipeline.start("--no-upkeep")
    remove_days(database, range(20, 31))
    fail_writers_that_wait(database)
    with traffic(pipeline):
        with long_reader(database):
            assert f"cannot drop partition public.{expired}" in pipeline.shipper.command("maintain", status=1).log
            assert days(database) == [-10, *STOCK_DAYS]
        pipeline.shipper.command("maintain")
    assert not exists(database, expired)
    assert_complete(pipeline)


def test_upkeep_does_not_wait_for_an_open_writer_to_make_days(pipeline, database):
    remove_days(database, range(1, 31))
    with database.connect() as writer, writer.transaction():
        pipeline.emit(0, connection=writer)
        pipeline.shipper.command("maintain")
        pipeline.emit(1, connection=writer, created_at=noon(database, 1))
    assert days(database) == STOCK_DAYS


def test_a_writer_that_reads_the_outbox_in_mid_detach_is_not_deadlocked(pipeline, database):
    expired = add_day(database, -10)
    fail_writers_that_wait(database)
    with database.connect() as writer, writer.transaction():
        pipeline.emit(0, connection=writer)
        upkeep = pipeline.shipper.spawn("maintain")
        wait_until_detaching(database)
        assert writer.execute("DELETE FROM outbox_events").rowcount == 1
    upkeep.wait()
    pipeline.shipper.command("maintain")
    assert not exists(database, expired)


def test_a_pass_that_is_killed_in_mid_detach_is_finished_by_the_next(outbox, shipper):
    expired = [add_day(outbox, day) for day in (-11, -10)]
    with long_reader(outbox):
        killed = shipper.spawn("maintain")
        wait_until_detaching(outbox)
        killed.kill()
    shipper.command("maintain")
    assert [table for table in expired if exists(outbox, table)] == []
    assert outbox.rows("SELECT * FROM outbox.retiring") == []


def test_a_drop_that_fails_holds_up_no_other_and_is_finished_later(outbox, shipper):
    stubborn, plain = (add_day(outbox, day) for day in (-11, -10))
    outbox.execute(f"CREATE VIEW report AS SELECT * FROM {stubborn}")
    remove_days(outbox, range(20, 31))
    assert f"cannot drop partition public.{stubborn}" in shipper.command("maintain", status=1).log
    assert days(outbox) == STOCK_DAYS
    assert not exists(outbox, plain)
    outbox.execute("DROP VIEW report")
    shipper.command("maintain")
    assert not exists(outbox, stubborn)


def test_a_day_that_cannot_be_made_costs_no_other(outbox, shipper):
    remove_days(outbox, range(1, 31))
    outbox.execute(f"CREATE TABLE {name_of(outbox, 5)} (mine text)")
    assert "cannot create the partition" in shipper.command("maintain", status=1).log
    assert days(outbox) == [day for day in STOCK_DAYS if day != 5]


def test_only_daily_partitions_of_the_outbox_are_dropped(outbox, shipper):
    archived = add_day(outbox, -12)
    outbox.execute(f"""
        ALTER TABLE outbox_events DETACH PARTITION {archived};
        CREATE TABLE {name_of(outbox, -13)} (LIKE outbox_events);
        CREATE TABLE ancient PARTITION OF outbox_events FOR VALUES FROM (MINVALUE) TO ('2001-01-01');
        CREATE TABLE month PARTITION OF outbox_events FOR VALUES FROM ('2001-01-01') TO ('2001-02-01');
        CREATE TABLE local_day PARTITION OF outbox_events FOR VALUES FROM ('2002-01-01 0:0+1') TO ('2002-01-02 0:0+1');
        CREATE SCHEMA other;
        CREATE TABLE other."Any Name" PARTITION OF outbox_events FOR VALUES FROM ('2003-01-01') TO ('2003-01-02');
    """)
    shipper.command("maintain")
    tables = [archived, name_of(outbox, -13), "ancient", "month", "local_day", 'other."Any Name"']
    assert [table for table in tables if not exists(outbox, table)] == ['other."Any Name"']


@pytest.mark.parametrize("time_type", ["timestamptz", "timestamp", "date"])
def test_a_table_of_the_users_is_left_alone_until_it_is_adopted(shipper, database, time_type):
    create_own_table(database, time_type)
    database.execute("CREATE TABLE own_old PARTITION OF own FOR VALUES FROM ('2003-01-01') TO ('2003-01-02')")
    shipper.options["table"] = "own"
    shipper.command("init")
    shipper.command("maintain")
    assert database.column("SELECT partition::text FROM outbox.partitions('own')") == ["own_old"]
    shipper.command("init", "--manage-partitions")
    shipper.command("maintain")
    assert days(database, "own") == STOCK_DAYS
    assert database.value("INSERT INTO own DEFAULT VALUES RETURNING tableoid::regclass::text") == name_of(
        database, 0, "own"
    )


@pytest.mark.parametrize(
    ("flaw", "named"),
    [
        ("DROP TABLE own; CREATE TABLE own (id serial, aggregate_id text, payload jsonb)", "partitioned by range"),
        ("CREATE TABLE own_rest PARTITION OF own DEFAULT", "no default partition"),
        ("CREATE TABLE own_month PARTITION OF own FOR VALUES FROM ('2003-01-01') TO ('2003-02-01')", "UTC days"),
        (
            "CREATE TABLE orders (id int PRIMARY KEY); ALTER TABLE own ADD order_id int REFERENCES orders",
            "foreign key",
        ),
    ],
    ids=["not partitioned", "default partition", "monthly", "foreign key"],
)
def test_an_unsuitable_table_is_not_adopted(shipper, database, flaw, named):
    create_own_table(database)
    database.execute(flaw)
    assert named in shipper.command("init", "--table", "own", "--manage-partitions", status=2).log
    assert "own" not in database.column("SELECT outbox_table::text FROM outbox.managed_tables")


def test_run_does_upkeep(pipeline, database):
    remove_days(database, range(1, 31))
    add_day(database, -10)
    running = pipeline.start()
    running.wait_for_log("dropped partition")
    assert days(database) == STOCK_DAYS
    assert running.metric("outbox_upkeep_failing") == 0


def test_run_goes_on_shipping_while_upkeep_fails(pipeline, database):
    database.execute(f"CREATE VIEW report AS SELECT * FROM {add_day(database, -10)}")
    running = pipeline.start()
    running.wait_for_metric("outbox_upkeep_failing", 1)
    pipeline.emit(0)
    assert pipeline.numbers(1) == [0]


def test_no_upkeep_leaves_it_all_to_maintain(pipeline, database):
    remove_days(database, range(3, 31))
    add_day(database, -10)
    before = days(database)
    running = pipeline.start("--no-upkeep")
    running.wait_for_metric("outbox_partitions_ahead", 2)
    stays(lambda: days(database) == before, "the partitions are untouched", 1)
    pipeline.shipper.command("maintain")
    assert days(database) == STOCK_DAYS
