"""What is particular to --source pgoutput: its publication."""

import uuid

import pytest

from harness import Pipeline, Postgres, Writer

pytestmark = pytest.mark.sources("pgoutput")

DAMAGE = {
    "dropped": "DROP PUBLICATION {0}",
    "table removed": "ALTER PUBLICATION {0} DROP TABLE outbox_events",
    "inserts left out": "ALTER PUBLICATION {0} SET (publish = 'delete')",
    "rows filtered": "ALTER PUBLICATION {0} SET TABLE outbox_events WHERE (aggregate_id = 'other')",
}


def test_needs_neither_the_plugin_nor_a_superuser(kafka, source):
    with Postgres({"output_plugin_libraries": None}, built_plugin=False) as server:
        database, role = server.create_database(), f"role_{uuid.uuid4().hex}"
        database.execute(f"CREATE ROLE {role} LOGIN REPLICATION; ALTER DATABASE {database.name} OWNER TO {role}")
        with Pipeline(database, kafka, source) as pipeline:
            pipeline.shipper.options["dsn"] = database.dsn(user=role)
            pipeline.init()
            pipeline.start()
            pipeline.emit(1)
            assert pipeline.numbers(1) == [1]
            assert pipeline.slot_state()["plugin"] == "pgoutput"


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_publication_is_reported_at_the_start(pipeline, damage):
    pipeline.database.execute(DAMAGE[damage].format(pipeline.slot))
    running = pipeline.start(until="publication")
    assert running.get("/readyz")[0] == 503


@pytest.mark.parametrize("damage", ["dropped", "table removed"])
def test_damage_while_streaming_is_reported_and_loses_nothing(pipeline, damage):
    running = pipeline.start()
    pipeline.emit(1)
    pipeline.records(1)
    pipeline.database.execute(DAMAGE[damage].format(pipeline.slot))
    pipeline.emit(2)
    running.wait_for_log("publication")
    pipeline.init()
    pipeline.emit(3)
    assert pipeline.numbers(3) == [1, 2, 3]


def test_other_tables_and_changes_in_the_publication_are_ignored(pipeline):
    pipeline.database.execute(f"""
        CREATE TABLE lookalike (LIKE outbox_events INCLUDING ALL);
        ALTER PUBLICATION {pipeline.slot} ADD TABLE lookalike;
        ALTER PUBLICATION {pipeline.slot} SET (publish = 'insert, update, delete, truncate')
    """)
    pipeline.start()
    pipeline.emit(1)
    Writer(pipeline.database, "lookalike").emit(-1)
    pipeline.database.execute("UPDATE outbox_events SET payload = '{}'; DELETE FROM outbox_events; TRUNCATE lookalike")
    pipeline.emit(2)
    assert [record.n for record in pipeline.records(2)] == [1, 2]


def test_a_slot_is_not_read_with_the_wrong_source(pipeline):
    running = pipeline.start("--source", "decoder", until="pgoutput")
    assert running.get("/readyz")[0] == 503
