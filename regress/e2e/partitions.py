"""Making and inspecting the daily partitions of an outbox. A day is a number of days from today, in UTC."""

import contextlib
from collections.abc import Iterator
from datetime import datetime

from harness import Database, wait_for
from harness.database import Connection

STOCK_DAYS = list(range(-7, 31))


def days(database: Database, table: str = "outbox_events") -> list[int]:
    return database.column(
        "SELECT day - current_date FROM outbox.partitions(%s) WHERE day IS NOT NULL ORDER BY 1", [table]
    )


def name_of(database: Database, day: int, table: str = "outbox_events") -> str:
    return table + str(database.value("""SELECT to_char(current_date + %s, '"_y"YYYY"m"MM"d"DD')""", [day]))


def noon(database: Database, day: int) -> datetime:
    moment: datetime = database.value("SELECT (current_date + %s + time '12:00')::timestamptz", [day])
    return moment


def add_day(database: Database, day: int, table: str = "outbox_events") -> str:
    database.execute("SELECT outbox.create_partitions(%s, current_date + %s, current_date + %s)", [table, day, day])
    return name_of(database, day, table)


def remove_days(database: Database, doomed: range) -> None:
    query = "SELECT partition::text FROM outbox.partitions('outbox_events') WHERE day - current_date = ANY (%s)"
    database.execute("DROP TABLE " + ", ".join(database.column(query, [list(doomed)])))


def exists(database: Database, table: str) -> bool:
    return bool(database.value("SELECT to_regclass(%s) IS NOT NULL", [table]))


def wait_until_detaching(database: Database) -> None:
    wait_for(lambda: database.value("SELECT bool_or(inhdetachpending) FROM pg_inherits"), "a detach to begin")


@contextlib.contextmanager
def long_reader(database: Database) -> Iterator[Connection]:
    """A transaction that has the outbox open, as a report or a dump would."""
    with database.connect() as connection, connection.transaction():
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM outbox_events")
        yield connection
