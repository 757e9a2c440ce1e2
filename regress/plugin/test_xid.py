"""Frames name their transaction while its commit may be waiting for a synchronous standby."""

import pytest

from harness import wait_for
from plugin.stream import Slot, Stream, frame_type

pytestmark = pytest.mark.core

STANDBY = {"synchronous_standby_names": "away"}


@pytest.fixture
def slot(database):
    database.execute("CREATE TABLE outbox_events (payload text)")
    return Slot(database)


def commit_three_frames(database):
    """Returns the id of the top transaction, which itself writes no row."""
    with database.connect(options="-c synchronous_commit=local") as writer, writer.transaction():
        with writer.transaction():
            writer.execute("INSERT INTO outbox_events VALUES (repeat('a', 70000)), (repeat('b', 70000))")
        return int(writer.execute("SELECT pg_current_xact_id()::xid::text").fetchone()[0])


def test_a_stream_follows_the_setting(postgres, database, slot):
    with Stream(slot) as stream:
        commit_three_frames(database)
        assert [frame.xid for frame in stream.frames()] == [0, 0, 0]

        with postgres.configured(STANDBY):
            xid = commit_three_frames(database)
            assert [frame.xid for frame in stream.frames()] == [xid, xid, xid]

        def xids_are_gone():
            commit_three_frames(database)
            return [frame.xid for frame in stream.frames()] == [0, 0, 0]

        wait_for(xids_are_gone, "the walsender to reload")


def test_a_reload_counts_before_the_decoding_process_has_carried_it_out(postgres, database, slot):
    """A backend reloads only between statements, so one that waits for a lock shows this without a race."""
    peek = f"""
        SELECT pg_advisory_lock(1);
        SELECT current_setting('synchronous_standby_names'), data
        FROM pg_logical_slot_peek_binary_changes('{slot.name}', NULL, NULL)
    """
    waiting = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    with database.connect() as gate, database.connect() as reader:
        gate.execute("SELECT pg_advisory_lock(1)")
        reader.pgconn.send_query(peek.encode())
        wait_for(lambda: database.value(waiting), "the reader to wait")
        with postgres.configured(STANDBY):
            xid = commit_three_frames(database)
            gate.execute("SELECT pg_advisory_unlock(1)")
            _, result = iter(reader.pgconn.get_result, None)

    assert result.get_value(0, 0) == b""
    assert frame_type().FromString(bytes.fromhex(result.get_value(0, 1)[2:].decode())).xid == xid
