"""Accepted means it works: init refuses a generated table by name, or each row arrives once and whole from each source.

To run one seed, pass -m '' -k '[SEED]'.
"""

import contextlib
import re
import uuid

import pytest

from column_types import EXTENSIONS, OWN_TYPES
from harness import SOURCES, Consumer, Postgres, Shipper, wait_for
from outboxes import ROWS, UNORDERED, Outbox

QUICK = {*range(34), 77, 367}  # the last two have a regclass key, and a backslash in a sequence's name
SEEDS = [pytest.param(seed, marks=[] if seed in QUICK else [pytest.mark.soak]) for seed in range(500)]
RELAYS = [*SOURCES, "recovered"]

FURNITURE = """
    CREATE SEQUENCE shared_sequence;
    CREATE SEQUENCE cached_sequence CACHE 20;
    CREATE TABLE audit_log (at timestamptz DEFAULT now());
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN INSERT INTO audit_log DEFAULT VALUES; RETURN NEW; END'
"""


@contextlib.contextmanager
def furnished(server):
    """A database that all cases share. Its owner, who is no superuser, is named like it."""
    with server.database() as database:
        role = database.name
        database.execute(f"""
            CREATE ROLE {role} LOGIN REPLICATION; ALTER DATABASE {role} OWNER TO {role}; {EXTENSIONS};
            CREATE FOREIGN DATA WRAPPER nothing; CREATE SERVER nowhere FOREIGN DATA WRAPPER nothing;
            GRANT USAGE ON FOREIGN SERVER nowhere TO {role}; SET ROLE {role}; {OWN_TYPES}; {FURNITURE}
        """)
        with Shipper({"dsn": database.dsn(user=role), "slot": role}) as shipper:
            shipper.command("init", "--no-upkeep")
            shipper.command("drop")
        yield database


@pytest.fixture(scope="module")
def databases():
    """Indexed by whether the server tracks commit timestamps."""
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Postgres({"track_commit_timestamp": on})) for on in ("off", "on")]
        yield [(stack.enter_context(furnished(server)), server.major) for server in servers]


@pytest.fixture(scope="module")
def consumers(shared_kafka):
    with contextlib.ExitStack() as stack:
        topics = {relay: shared_kafka.create_topic(partitions=1) for relay in RELAYS}
        yield {relay: stack.enter_context(Consumer(shared_kafka.client_config, topics[relay])) for relay in RELAYS}


class Case:
    """One generated table with a slot for each relay."""

    def __init__(self, outbox, database, shipper, consumers):
        self.outbox, self.database, self.shipper, self.consumers = outbox, database, shipper, consumers
        self.prefix = f"s{uuid.uuid4().hex[:8]}_"
        self.sources = {source: source for source in SOURCES}
        self.consent = []

    def spawn(self, command, relay, *arguments):
        own = ["--slot", self.prefix + relay, "--source", self.sources[relay], "--topic", self.consumers[relay].topic]
        return self.shipper.spawn(command, *own, *self.outbox.options, "--no-upkeep", *arguments)

    def settle_the_order(self, source):
        """Takes one of the ways out that the refusal prints."""
        refusal = self.spawn("init", source)
        assert refusal.wait() == 2
        assert UNORDERED in refusal.log
        assert "track_commit_timestamp" in refusal.log
        if self.outbox.chance(0.4):
            self.consent = [UNORDERED]
        else:
            self.database.execute(re.search(r"run: (ALTER TABLE .*)", refusal.log)[1])

    def init(self):
        """Returns the sources that accept the table."""
        refusals = self.outbox.refusals
        accepting = [source for source in SOURCES if not refusals[source]]
        if not self.outbox.is_ordered and accepting:
            self.settle_the_order(accepting[0])
        elif not self.outbox.is_ordered:
            self.consent = [UNORDERED]
        for source in SOURCES:
            init = self.spawn("init", source, *self.consent)
            assert init.wait() == (2 if refusals[source] else 0), f"{source}: {init.text}"
            assert not refusals[source] or any(text in init.log for text in refusals[source]), f"{source}: {init.log}"
        return accepting

    def dead_letters(self, relay):
        return self.database.value("SELECT count(*) FROM outbox_dlq WHERE slot = %s", [self.prefix + relay])

    def ship(self, relays, expected):
        for relay in relays:
            self.consumers[relay].drain()
            self.consumers[relay].records.clear()
        running = {relay: self.spawn("run", relay) for relay in relays}
        for relay in relays:
            consumer = self.consumers[relay]
            consumer.read_until(lambda c=consumer: len(c.records) >= len(expected), f"the records of {relay}")
            wait_for(lambda r=relay: self.dead_letters(r) == ROWS - len(expected), f"the dead letters of {relay}")
        for relay in relays:
            assert running[relay].stop() == 0
            shipped = [(record.key, record.value, record.header_list) for record in self.consumers[relay].drain()]
            if self.consent and relay in ("poll", "recovered"):
                shipped.sort(key=lambda record: record[2][-1])
            assert sorted(shipped, key=key_of) == sorted(expected, key=key_of), relay

    def clean_up(self):
        for process in self.shipper.processes:
            process.kill()
        self.database.execute("DELETE FROM outbox.slots")
        drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT active"
        wait_for(lambda: self.database.execute(drop) or not self.database.rows("TABLE pg_replication_slots"), "slots")
        for publication in self.database.column("SELECT pubname FROM pg_publication"):
            self.database.execute(f"DROP PUBLICATION {publication}")
        self.database.execute(f"DROP SCHEMA IF EXISTS {self.outbox.schema} CASCADE")


def key_of(record):
    return record[0]


@pytest.fixture
def shipper(shared_kafka):
    with Shipper({"brokers": shared_kafka.bootstrap}) as fresh:
        yield fresh


@pytest.fixture
def case(seed, databases, shipper, consumers):
    has_commit_times = seed % 3 == 0
    database, major = databases[has_commit_times]
    shipper.options["dsn"] = database.dsn(user=database.name)
    made = Case(Outbox(seed, major, has_commit_times), database, shipper, consumers)
    yield made
    made.clean_up()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_table_is_refused_by_name_or_delivered_whole(case):
    outbox, database = case.outbox, case.database
    print(";\n".join(outbox.statements), outbox.zone, outbox.options, sep="\n")
    database.execute(f"ALTER DATABASE {database.name} SET TimeZone = '{outbox.zone}'")
    database.execute(";".join([f"SET ROLE {database.name}", *outbox.statements]))
    accepting = case.init()
    if not accepting:
        return
    outbox.write_rows(database)
    expected = outbox.expected(database)

    # Polling comes last, as its marks rewrite the rows.
    if streams := [source for source in accepting if source != "poll"]:
        case.sources["recovered"] = outbox.random.choice(streams)
        assert case.spawn("init", "recovered", "--ship-existing", *case.consent).wait() == 0
        case.ship([*streams, "recovered"], expected)
    if "poll" in accepting:
        case.ship(["poll"], expected)
        marked = database.value(f"SELECT count(*) FROM {outbox.table} WHERE concat({outbox.mark_sql}) !~ '^(|f|0)$'")
        assert marked == ROWS
