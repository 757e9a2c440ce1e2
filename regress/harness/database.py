"""SQL access to one database."""

from collections.abc import Mapping, Sequence
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo
from psycopg.rows import dict_row

from harness.ports import HOST

Query = str | sql.SQL | sql.Composed
Parameters = Sequence[Any] | Mapping[str, Any] | None
Connection = psycopg.Connection[Any]


class Database:
    """Each method uses a connection of its own, so all of them work from any thread and across restarts."""

    def __init__(self, port: int, name: str) -> None:
        self.port = port
        self.name = name

    def dsn(self, **overrides: str | int) -> str:
        defaults: dict[str, str | int] = {"host": HOST, "port": self.port, "dbname": self.name, "user": "postgres"}
        return make_conninfo("", **(defaults | overrides))

    def connect(self, **overrides: str | int) -> Connection:
        """A connection in autocommit mode."""
        settings: dict[str, str | int] = {"client_encoding": "UTF8", "connect_timeout": 30}
        return psycopg.connect(self.dsn(**(settings | overrides)), autocommit=True)

    def execute(self, query: Query, parameters: Parameters = None) -> None:
        with self.connect() as connection:
            connection.execute(query, parameters)

    def rows(self, query: Query, parameters: Parameters = None) -> list[dict[str, Any]]:
        with self.connect() as connection:
            return connection.cursor(row_factory=dict_row).execute(query, parameters).fetchall()

    def column(self, query: Query, parameters: Parameters = None) -> list[Any]:
        with self.connect() as connection:
            return [row[0] for row in connection.execute(query, parameters)]

    def value(self, query: Query, parameters: Parameters = None) -> Any:
        """The first column of the first row, or None if there is no row."""
        return next(iter(self.column(query, parameters)), None)
