"""While it is far behind, the walsender holds frames back to send them in batches."""

import pytest

from harness import wait_for
from plugin.stream import Slot, Stream

pytestmark = pytest.mark.core


@pytest.fixture
def slot(database):
    database.execute("CREATE TABLE outbox_events (n int, payload text)")
    return Slot(database)


@pytest.mark.parametrize("cork", ["on", "off"])
def test_a_held_frame_is_sent_although_no_event_follows(database, slot, cork):
    slot.options["cork"] = cork
    database.execute("INSERT INTO outbox_events VALUES (1)")
    database.execute("CREATE TABLE noise AS SELECT generate_series(1, 20000)")

    assert slot.events() == [{"n": b"1", "payload": None}]


def test_frames_do_not_pile_up_for_a_slow_reader(database, slot):
    database.execute("""
        DO $$ BEGIN
            FOR n IN 1..5000 LOOP
                INSERT INTO outbox_events VALUES (n, repeat('x', 20000));
                COMMIT;
            END LOOP;
        END $$
    """)

    with Stream(slot) as stream:
        waiting = "SELECT wait_event ILIKE 'WalSenderWriteData' FROM pg_stat_activity WHERE pid = %s"
        wait_for(lambda: database.value(waiting, [stream.pid]), "the walsender to wait for its reader")
        numbers = [int(event["n"]) for transaction in stream.transactions() for event in transaction.events]
        assert numbers == list(range(1, 5001))
        assert stream.memory() < 16 << 20
