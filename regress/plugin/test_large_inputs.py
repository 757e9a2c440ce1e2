"""Large values, large transactions and long streams get through a walsender whose memory stays bounded."""

import pytest

from harness import wait_for
from harness.events import incompressible
from plugin.stream import Fault, Slot, Stream

MIB = 1 << 20


@pytest.fixture
def slot(database):
    database.execute("CREATE TABLE outbox_events (n int, payload jsonb) PARTITION BY LIST (n)")
    database.execute("CREATE TABLE rest PARTITION OF outbox_events DEFAULT")
    return Slot(database)


def compress(database, method):
    """With pglz instead, on a server that was built without the method."""
    if method in database.value("SELECT enumvals FROM pg_settings WHERE name = 'default_toast_compression'"):
        database.execute(f"ALTER TABLE rest ALTER payload SET COMPRESSION {method}")


def test_a_transaction_of_over_a_gigabyte_gets_through(postgres, database, slot):
    database.execute("CREATE TABLE source AS SELECT to_jsonb(repeat('x', 100000)) AS payload")
    database.execute("INSERT INTO outbox_events SELECT n, payload FROM source, generate_series(1, 12000) n")
    payload = b'"' + b"x" * 100000 + b'"'

    numbers = []
    with Stream(slot) as stream:
        for frame in stream.frames():
            assert len(frame.rows) <= 1
            numbers += [int(row.values[0]) for row in frame.rows if row.values[1] == payload]
            if len(numbers) % 1000 == 0:
                assert stream.memory() < 32 * MIB
    assert numbers == list(range(1, 12001))
    assert slot.spilled_bytes() > 0
    wait_for(lambda: not list((postgres.data / "pg_replslot" / slot.name).glob("*.spill")), "spill files to go")


@pytest.mark.parametrize(
    "giant",
    [
        pytest.param("('[' || repeat('1e100000,', 20000) || '0]')::jsonb", id="2 GB of digits"),
        pytest.param("to_jsonb(repeat('x', 150000000))", id="150 MB compressed"),
    ],
)
def test_a_giant_value_becomes_a_fault_without_being_built(database, slot, giant):
    without_payload = Slot(database, "without_payload", columns="n")
    compress(database, "lz4")
    database.execute(f"INSERT INTO outbox_events VALUES (1, {giant})")
    database.execute("INSERT INTO outbox_events VALUES (2, '2')")

    # The server itself allocates a toasted value's full size, whatever the plugin does with it.
    with Stream(without_payload) as baseline, Stream(slot) as stream:
        assert len(list(baseline.transactions())) == 2
        assert [transaction.events for transaction in stream.transactions()] == [
            [{"n": b"1", "payload": Fault("TOO_LARGE")}],
            [{"n": b"2", "payload": b"2"}],
        ]
        assert stream.memory("VmHWM") - baseline.memory("VmHWM") < 32 * MIB


def test_the_densest_jsonb_within_the_limit_is_not_refused_for_its_stored_size(database, slot):
    ones = 16 * MIB // len("1, ")
    compress(database, "lz4")
    database.execute("INSERT INTO outbox_events VALUES (1, ('[' || repeat('1,', %s) || '1]')::jsonb)", [ones - 1])

    assert slot.events() == [{"n": b"1", "payload": b"[" + b"1, " * (ones - 1) + b"1]"}]


@pytest.mark.core
@pytest.mark.parametrize("compression", ["pglz", "lz4"])
def test_toasted_values_arrive_after_their_partition_is_gone(database, slot, compression):
    texts = [
        text for size in (3000, 100000, 800000) for text in (incompressible(size), incompressible(100) * (size // 100))
    ]
    compress(database, compression)
    database.execute("INSERT INTO outbox_events SELECT 1, to_jsonb(unnest(%s::text[]))", [texts])
    database.execute("INSERT INTO outbox_events SELECT 2, payload FROM outbox_events")
    for statement in ["UPDATE rest SET n = 3", "DELETE FROM rest", "VACUUM rest", "DROP TABLE rest"]:
        database.execute(statement)

    peek = "SELECT sum(length(data)) FROM pg_logical_slot_peek_binary_changes(%s, NULL, NULL)"
    assert database.value(peek, [slot.name]) > 2 * sum(map(len, texts))
    assert slot.events() == [{"n": n, "payload": f'"{text}"'.encode()} for n in (b"1", b"2") for text in texts]


def churn_without_events(database):
    """A quarter of: two million rows in small and large transactions, and a thousand partitions."""
    database.execute("""
        DO $$ BEGIN
            FOR i IN 1..250 LOOP
                CREATE TABLE brief PARTITION OF outbox_events FOR VALUES IN (1);
                INSERT INTO noise SELECT generate_series(1, 1000);
                COMMIT;
                INSERT INTO noise VALUES (0);
                COMMIT;
                DROP TABLE brief;
            END LOOP;
            INSERT INTO noise SELECT generate_series(1, 250000);
        END $$
    """)
    database.execute("TRUNCATE noise")


def test_rows_that_are_filtered_out_cost_no_memory_and_no_frames(database, slot):
    database.execute("CREATE TABLE noise (n int)")
    with Stream(slot) as filtered, Stream(Slot(database, "unfiltered", prefilter="off")) as unfiltered:
        samples = {filtered: [], unfiltered: []}
        for _ in range(4):
            churn_without_events(database)
            for stream, memory in samples.items():
                assert list(stream.frames()) == []
                memory.append(stream.memory())
    for memory in samples.values():
        assert memory[-1] - memory[0] < MIB
