"""The plugin, built for a later minor release, on the last one that it refuses."""

import psycopg
import psycopg2
import pytest

from harness import Postgres, paths
from harness.process import run
from plugin.stream import Slot, Stream

pytestmark = pytest.mark.ci

REFUSAL = r"refuses PostgreSQL 17\.5.*upgrade the server to 17\.6 or later, or use --source pgoutput"


def pg_config(release):
    return str(paths.TOOLS / f"postgresql-{release}/bin/pg_config")


def switch(server, release):
    server.stop()
    server.bindir = paths.TOOLS / f"postgresql-{release}/bin"
    server.start()


@pytest.fixture
def server():
    run(["make", "-C", paths.ROOT, "decoder", f"BUILD={paths.BUILD}", f"PG_CONFIG={pg_config(17)}"])
    with Postgres(pg_config=pg_config("17.5")) as old:
        yield old


def test_no_slot_is_made_until_the_server_is_upgraded(server):
    database = server.create_database()
    with pytest.raises(psycopg.errors.FeatureNotSupported, match=REFUSAL):
        Slot(database)
    assert database.value("SELECT count(*) FROM pg_replication_slots") == 0

    switch(server, "17.6")
    assert Slot(database).events() == []


def test_a_slot_keeps_its_events_until_the_server_is_upgraded(server):
    database = server.create_database()
    database.execute("CREATE TABLE outbox_events (n int)")
    switch(server, "17.6")
    slot = Slot(database)
    switch(server, "17.5")
    database.execute("INSERT INTO outbox_events VALUES (1)")

    with pytest.raises(psycopg2.errors.FeatureNotSupported, match=REFUSAL), Stream(slot) as stream:
        list(stream.transactions())

    switch(server, "17.6")
    assert slot.events() == [{"n": b"1"}]
