"""The operator: corrects, retries and discards dead letters while the faults go on."""

import random

from harness.database import Connection

FAILED = "SELECT id FROM outbox_dlq WHERE resolved_at IS NULL AND state = 'failed' ORDER BY id"
HELD_BEHIND = """
    SELECT held.id FROM outbox_dlq failed JOIN outbox_dlq held USING (slot, aggregate_key)
    WHERE failed.id = %s AND held.resolved_at IS NULL AND held.state = 'held' LIMIT 1
"""


def _correct(connection: Connection, row: int) -> None:
    connection.execute("UPDATE outbox_dlq SET payload = (payload::jsonb - 'poison')::text WHERE id = %s", [row])


def _retry(connection: Connection, row: int) -> None:
    connection.execute("SELECT outbox.dlq_retry(%s)", [row])


def _discard(connection: Connection, row: int) -> None:
    connection.execute("SELECT count(*) FROM outbox.dlq_discard(%s)", [row])
    connection.execute("INSERT INTO discards SELECT event_id FROM outbox_dlq WHERE id = %s", [row])


def _correct_and_retry(connection: Connection, row: int) -> None:
    _correct(connection, row)
    _retry(connection, row)


def _correct_and_discard(connection: Connection, row: int) -> None:
    """Kafka would now take it, so that sending it would show."""
    _correct(connection, row)
    _discard(connection, row)


def _discard_one_behind(connection: Connection, row: int) -> None:
    for (held,) in connection.execute(HELD_BEHIND, [row]).fetchall():
        _discard(connection, held)


def _leave(_connection: Connection, _row: int) -> None:
    """The hold then lasts through more faults."""


ACTIONS = {_correct_and_retry: 4, _correct_and_discard: 1, _discard: 1, _discard_one_behind: 1, _retry: 1, _leave: 4}


def work_dead_letters(rng: random.Random, connection: Connection) -> float:
    for (row,) in connection.execute(FAILED).fetchall():
        [action] = rng.choices(list(ACTIONS), list(ACTIONS.values()))
        with connection.transaction():
            action(connection, row)
    return rng.uniform(0.2, 2)


def repair_all(connection: Connection) -> bool:
    """Retries what has failed, and tells whether every row is resolved."""
    for (row,) in connection.execute(FAILED).fetchall():
        with connection.transaction():
            _correct_and_retry(connection, row)
    return not connection.execute("SELECT 1 FROM outbox_dlq WHERE resolved_at IS NULL LIMIT 1").fetchall()
