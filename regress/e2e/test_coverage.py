"""Children by INHERITS under pgoutput, and parts of a table that no stream can see."""

import pytest

from advice import refusal, run_command, run_sql
from harness import stays
from losses import LOST
from manual import create_shipper_role

pytestmark = pytest.mark.sources("pgoutput")

FOREIGN_SERVER = "CREATE FOREIGN DATA WRAPPER nothing; CREATE SERVER nowhere FOREIGN DATA WRAPPER nothing"


def adopt(pipeline, *statements):
    pipeline.database.execute(
        "CREATE TABLE own (id bigserial, aggregate_id text, payload jsonb);" + ";".join(statements)
    )
    pipeline.use_table("public.own")


def insert(table, n):
    return f"""INSERT INTO {table} (aggregate_id, payload) VALUES ('a', '{{"n": {n}}}')"""


def test_children_old_and_new_are_delivered_by_a_shipper_that_owns_nothing(bare_pipeline, database):
    pipeline = bare_pipeline
    adopt(pipeline, "CREATE TABLE first () INHERITS (own)", "CREATE TABLE outbox_events ()")
    pipeline.init()
    role = create_shipper_role(database, "The shipper owns nothing")
    database.execute(f"GRANT SELECT ON own TO {role}")
    running = pipeline.start("--no-upkeep", "--dsn", database.dsn(user=role))
    database.execute(insert("first", 0))
    database.execute('CREATE TABLE "Second" () INHERITS (first);' + insert('"Second"', 1))
    database.execute(insert("own", 2))
    running.wait_for_log("streaming", 2)
    database.execute(insert('"Second"', 3))
    assert pipeline.numbers(4) == [0, 1, 2, 3]


def test_a_child_that_someone_published_late_is_bridged_and_dropping_an_old_one_is_not(bare_pipeline, database):
    pipeline = bare_pipeline
    adopt(pipeline, "CREATE TABLE first () INHERITS (own)")
    pipeline.init()
    database.execute(f"CREATE TABLE second () INHERITS (own); {insert('second', 1)}")
    database.execute(f"ALTER PUBLICATION {pipeline.slot} ADD TABLE second")
    assert pipeline.start().stop() == 0
    assert pipeline.numbers(1) == [1]
    database.execute(f"{insert('first', 2)}; DROP TABLE first")
    assert LOST not in pipeline.start().log
    assert pipeline.numbers(2) == [1, 2]


def test_a_child_that_cannot_be_published_stops_the_stream(bare_pipeline, database):
    pipeline = bare_pipeline
    role = create_shipper_role(database, "The shipper owns the outbox")
    adopt(pipeline, f"ALTER TABLE own OWNER TO {role}")
    as_role = ["--dsn", database.dsn(user=role)]
    pipeline.init(*as_role)
    running = pipeline.start(*as_role)
    database.execute(f"CREATE TABLE another_roles () INHERITS (own); {insert('another_roles', 1)}")
    position = pipeline.wal_position()
    running.wait_for_log("must be owner")
    message = refusal(running, "inherits from")
    stays(lambda: not pipeline.has_confirmed(position), "nothing is confirmed", 1)
    run_command(pipeline, message)
    assert pipeline.numbers(1) == [1]


@pytest.mark.sources("decoder", "pgoutput")
def test_unlogged_and_foreign_children_are_refused_by_name(bare_pipeline, database):
    pipeline = bare_pipeline
    adopt(pipeline, FOREIGN_SERVER, "CREATE FOREIGN TABLE remote () INHERITS (own) SERVER nowhere")
    run_sql(pipeline, pipeline.shipper.command("init", status=2).log)
    pipeline.init()
    running = pipeline.start()
    database.execute(f"CREATE UNLOGGED TABLE quick () INHERITS (own); {insert('quick', 1)}")
    run_sql(pipeline, refusal(running, "public.quick is unlogged"))
    assert pipeline.numbers(1) == [1]


def replace_table(database, copied):
    database.execute(f"""
        CREATE TABLE successor (LIKE own INCLUDING ALL);
        ALTER SEQUENCE own_id_seq OWNED BY successor.id;
        INSERT INTO successor SELECT * FROM own WHERE {copied};
        DROP TABLE own;
        ALTER TABLE successor RENAME TO own
    """)
    database.execute(insert("own", 2))


def test_a_table_replaced_by_its_copy(bare_pipeline, database):
    pipeline = bare_pipeline
    adopt(pipeline)
    pipeline.init()
    running = pipeline.start()
    database.execute(insert("own", 1))
    replace_table(database, "true")
    assert "run outbox-shipper init" in refusal(running, "publication")
    repair = pipeline.shipper.command("init", status=None)
    if repair.status != 0:
        # The shipper stopped before it could record that the old table's events were all delivered.
        assert "may have the only copy" in repair.log
        run_command(pipeline, repair.log)
    assert pipeline.numbers(2) == [1, 2]


def test_a_replacement_that_lacks_an_undelivered_row_needs_consent(bare_pipeline, database):
    pipeline = bare_pipeline
    adopt(pipeline)
    pipeline.init()
    database.execute(insert("own", 1))
    replace_table(database, "false")
    run_command(pipeline, pipeline.shipper.command("init", status=2).log)
    pipeline.start()
    assert pipeline.numbers(1) == [2]
