"""The application: concurrent transactions that lock their aggregates and write events."""

import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from psycopg.types.range import Range

from harness.database import Connection

# Ranges of aggregates. Whoever keeps a lock for long, or backdates events, stays out of the others' way.
BUSY = Range(0, 2980)
STRAGGLING = Range(2980, 2990)
BACKDATED = Range(2990, 3000)

WRITE = "SELECT write_events(%s, %s::text::int4range, %s)"
LARGEST_TRANSACTION = 2000


@dataclass(frozen=True)
class Load:
    """`rate` events a second, and ten times that for the last `burst_seconds` of every `burst_period`."""

    rate: float
    poison_share: float
    burst_period: float = 1
    burst_seconds: float = 0

    def events_due(self, elapsed: float) -> int:
        periods, rest = divmod(elapsed, self.burst_period)
        bursting = periods * self.burst_seconds + max(0, rest - (self.burst_period - self.burst_seconds))
        return int(self.rate * (elapsed + 9 * bursting))


class Writers:
    """They make up for an outage afterwards. `written` leaves out commits whose answer was lost."""

    def __init__(self, load: Load, rng: random.Random) -> None:
        self.load = load
        self.written = 0
        self.rollbacks = 0
        self._rng = rng
        self._claimed = 0
        self._lock = threading.Lock()
        self._started = time.monotonic()

    def jobs(self) -> list[Callable[[Connection], float]]:
        """Each needs a thread and a connection of its own."""
        return [self._write, self._write, self._write, self._straggle]

    def _write(self, connection: Connection) -> float:
        with self._lock:
            owed = self.load.events_due(time.monotonic() - self._started) - self._claimed
            size = max(0, min(owed, self._rng.choice([1, 3, LARGEST_TRANSACTION])))
            self._claimed += size
        committed = 0
        try:
            committed = self._transact(connection, size) if size else 0
        finally:
            with self._lock:
                self._claimed -= size - committed
                self.written += committed
        return 0.06

    def _transact(self, connection: Connection, size: int) -> int:
        arguments = [size, BUSY, self.load.poison_share]
        luck = self._rng.random()
        if luck >= 0.15:
            connection.execute(WRITE, arguments)
            return size
        with connection.transaction(force_rollback=luck < 0.05):
            if luck >= 0.1:
                with connection.transaction(force_rollback=True):
                    connection.execute(WRITE, arguments)
            connection.execute(WRITE, arguments)
            # Lets transactions that began later commit first.
            connection.execute("SELECT pg_sleep(0.02)")
        self.rollbacks += luck < 0.05
        return 0 if luck < 0.05 else size

    def _straggle(self, connection: Connection) -> float:
        """Nearly always has a transaction open, so that one spans each fault."""
        with connection.transaction():
            connection.execute(WRITE, [3, STRAGGLING, 0])
            connection.execute("SELECT pg_sleep(%s)", [self._rng.uniform(0.5, 2.5)])
        return 0
