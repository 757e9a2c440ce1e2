"""Writing numbered events into an outbox."""

import base64
import json
import random
from typing import Any

from psycopg import sql

from harness.database import Connection, Database, Parameters, Query

STRICT_TOPIC_LIMIT = 20_000
TOO_LARGE = 50_000


def incompressible(size: int, seed: int = 0) -> str:
    """`size` characters that compression shrinks by a quarter at most."""
    return base64.b64encode(random.Random(seed).randbytes(size))[:size].decode()


class Writer:
    """Inserts events whose payload is {"n": number}. Each call commits, unless given a connection in a transaction."""

    def __init__(self, database: Database, table: str = "public.outbox_events") -> None:
        self.database = database
        self.table = sql.Identifier(*table.split("."))

    def insert(self, connection: Connection | None = None, /, **columns: Any) -> None:
        """Inserts exactly these columns, into a table of any shape."""
        names = sql.SQL(", ").join(map(sql.Identifier, columns))
        values = sql.SQL(", ").join(sql.Placeholder() * len(columns))
        query = sql.SQL("INSERT INTO {} ({}) VALUES ({})").format(self.table, names, values)
        self._execute(connection, query, list(columns.values()))

    def emit(
        self, n: int, aggregate: str = "a", *, padding: int = 0, connection: Connection | None = None, **columns: Any
    ) -> None:
        """One event, grown by `padding` incompressible bytes. `columns` go over the defaults."""
        payload = {"n": n, "padding": incompressible(padding, n)} if padding else {"n": n}
        defaults = {"aggregate_type": "order", "event_type": "OrderPlaced", "payload": json.dumps(payload)}
        self.insert(connection, **{"aggregate_id": aggregate, **defaults, **columns})

    def emit_many(
        self,
        numbers: range,
        aggregate: str = "a",
        *,
        spread: int = 1,
        padding: int = 0,
        aggregate_type: str = "order",
        connection: Connection | None = None,
    ) -> None:
        """One statement. With a `spread`, event n belongs to the aggregate f"{aggregate}{n % spread}"."""
        query = sql.SQL("""
            INSERT INTO {} (aggregate_type, aggregate_id, event_type, payload)
            SELECT %(type)s, %(aggregate)s || CASE WHEN %(spread)s > 1 THEN (n %% %(spread)s)::text ELSE '' END,
                   'OrderPlaced', jsonb_strip_nulls(jsonb_build_object('n', n, 'padding', nullif(%(padding)s, '')))
            FROM generate_series(%(first)s::int, %(last)s::int, %(step)s::int) AS n
        """).format(self.table)
        bounds = {"first": numbers.start, "last": numbers[-1], "step": numbers.step}
        values = {"type": aggregate_type, "aggregate": aggregate, "spread": spread, "padding": incompressible(padding)}
        self._execute(connection, query, {**bounds, **values})

    def noise(self, megabytes: float = 0.1) -> None:
        """Writes about that much WAL for an unrelated table."""
        self.database.execute("CREATE TABLE IF NOT EXISTS noise (filler text)")
        rows = int(megabytes * 1000)
        self.database.execute("INSERT INTO noise SELECT repeat('x', 1000) FROM generate_series(1, %s::int)", [rows])

    def _execute(self, connection: Connection | None, query: Query, parameters: Parameters) -> None:
        if connection:
            connection.execute(query, parameters)
        else:
            self.database.execute(query, parameters)
