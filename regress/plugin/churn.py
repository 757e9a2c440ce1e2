"""Concurrent writers that do everything to an outbox that could fool the prefilter.

The seed fixes each writer's dice, not how the writers interleave. A statement that fails, as many do on a lock or on
a table that has just gone, only rolls its transaction back.
"""

import contextlib
import itertools
import random
from collections import Counter
from collections.abc import Callable

import psycopg

from harness import Database
from harness.database import Connection
from harness.events import incompressible

OUTBOX = "app.outbox"
LOOKALIKES = ["app.spare", "other.outbox", "other.spare"]
COLUMNS = "(id bigint, key int, body text, PRIMARY KEY (id, key))"
ENOUGH_OF_EACH = 4


class Churn:
    """Table `pool.leaf_N` takes the rows whose key is N. It is a partition, or with `inherits` a child."""

    def __init__(self, database: Database, inherits: bool) -> None:
        self.database = database
        self.inherits = inherits
        self.numbers = itertools.count(1)
        self.committed: Counter[str] = Counter()
        database.execute(f"CREATE SCHEMA app; CREATE SCHEMA other; CREATE SCHEMA pool; CREATE TABLE noise {COLUMNS}")
        for root in [OUTBOX, *LOOKALIKES]:
            database.execute(f"CREATE TABLE {root} {COLUMNS} {'' if inherits else 'PARTITION BY LIST (key)'}")

    @property
    def done(self) -> bool:
        return all(self.committed[step.__name__] >= ENOUGH_OF_EACH for step in [*STEPS, *STEPS_OUTSIDE_TRANSACTIONS])

    def write(self, seed: int, stopped: Callable[[], bool]) -> None:
        with self.database.connect(options="-c lock_timeout=10ms") as connection:
            writer = (InheritanceWriter if self.inherits else Writer)(self, connection, random.Random(seed))
            while not self.done and not stopped():
                with contextlib.suppress(psycopg.DatabaseError):
                    self.committed.update(writer.transaction())
                connection.rollback()


class Writer:
    """Each step that changes the catalog goes on to write where the change matters."""

    def __init__(self, churn: Churn, connection: Connection, dice: random.Random) -> None:
        self.churn = churn
        self.connection = connection
        self.run = connection.execute
        self.dice = dice

    def transaction(self) -> list[str]:
        """Returns the names of the steps that were committed."""
        if self.dice.random() < 0.2:
            step = self.dice.choice(STEPS_OUTSIDE_TRANSACTIONS)
            getattr(self, step.__name__)()
            return [step.__name__]
        self.run("BEGIN")
        steps = self.dice.choices(list(STEPS), list(STEPS.values()), k=self.dice.randint(1, 4))
        if self.run("SELECT count(to_regclass('app.parked'))").fetchone() == (1,):
            steps = [self.dice.choice([Writer.unpark, Writer.write_noise])]
        kept = [step.__name__ for step in steps if self.take(step)]
        commits = self.dice.random() < 0.9
        self.run("COMMIT" if commits else "ROLLBACK")
        return kept if commits else []

    def take(self, step: "Step") -> bool:
        ending = self.dice.choices([None, "RELEASE step", "ROLLBACK TO step"], [6, 3, 1])[0]
        if ending:
            self.run("SAVEPOINT step")
        getattr(self, step.__name__)()
        if ending:
            self.run(ending)
        return ending != "ROLLBACK TO step"

    def root(self) -> str:
        return OUTBOX if self.dice.random() < 0.7 else self.dice.choice(LOOKALIKES)

    def leaf(self, root: str) -> int:
        query = """
            WITH RECURSIVE tree (member) AS (
                SELECT %s::regclass::oid UNION SELECT inhrelid FROM pg_inherits, tree WHERE inhparent = member
            )
            SELECT substr(relname, 6)::int FROM tree JOIN pg_class ON oid = member WHERE relname ^@ 'leaf_' ORDER BY 1
        """
        keys = [key for (key,) in self.run(query, [root])]
        return self.dice.choice(keys) if keys else self.create_partition(root)

    def body(self) -> str:
        return incompressible(self.dice.choice([10, 10, 3000, 9000]), self.dice.randrange(100))

    def fill(self, table: str, key: int) -> None:
        """Writes rows in one of the ways that WAL tells apart."""
        row = [next(self.churn.numbers), key, self.body()]
        insert = f"INSERT INTO {table} (id, key, body) VALUES (%s, %s, %s)"
        savepoint = self.dice.random() < 0.3
        if savepoint:
            self.run("SAVEPOINT fill")
        match self.dice.randrange(4):
            case 0:
                self.run(insert, row)
            case 1:
                self.run(f"{insert} ON CONFLICT DO NOTHING", row)
                self.run(f"{insert} ON CONFLICT (id, key) DO UPDATE SET body = %s", [*row, self.body()])
            case 2:
                with self.connection.cursor().copy(f"COPY {table} (id, key, body) FROM STDIN") as copy:
                    for _ in range(3):
                        copy.write_row([next(self.churn.numbers), key, self.body()])
            case _:
                self.run(insert, row)
                self.run(f"UPDATE {table} SET body = %s WHERE id = %s AND key = %s", [self.body(), *row[:2]])
                self.run(f"DELETE FROM {table} WHERE id = %s AND key = %s", row[:2])
        if savepoint:
            self.run("RELEASE fill")

    def fill_leaf(self, key: int) -> None:
        self.fill(f"pool.leaf_{key}", key)

    def write_through_root(self, root: str | None = None) -> None:
        root = root or self.root()
        self.fill(root, self.leaf(root))

    def write_to_leaf(self) -> None:
        self.fill_leaf(self.leaf(self.root()))

    def write_noise(self) -> None:
        self.fill("noise", 0)

    def create_partition(self, root: str | None = None) -> int:
        key = next(self.churn.numbers)
        self.run(f"CREATE TABLE pool.leaf_{key} PARTITION OF {root or self.root()} FOR VALUES IN ({key})")
        self.fill_leaf(key)
        return key

    def attach(self) -> None:
        key = next(self.churn.numbers)
        self.run(f"CREATE TABLE pool.middle_{key} {COLUMNS} PARTITION BY LIST (key)")
        self.run(f"CREATE TABLE pool.leaf_{key} PARTITION OF pool.middle_{key} FOR VALUES IN ({key})")
        self.fill_leaf(key)
        self.run(f"ALTER TABLE {self.root()} ATTACH PARTITION pool.middle_{key} FOR VALUES IN ({key})")
        self.fill_leaf(key)

    def detach(self, how: str = "") -> None:
        root = self.root()
        key = self.leaf(root)
        self.run(f"ALTER TABLE {root} DETACH PARTITION pool.leaf_{key} {how}")
        self.fill_leaf(key)

    def drop(self) -> None:
        key = self.leaf(self.root())
        self.fill_leaf(key)
        self.run(f"DROP TABLE pool.leaf_{key}")

    def truncate(self) -> None:
        key = self.leaf(self.root())
        self.run(f"TRUNCATE pool.leaf_{key}")
        self.fill_leaf(key)

    def rewrite(self) -> None:
        key = self.leaf(self.root())
        self.run(f"CLUSTER pool.leaf_{key} USING leaf_{key}_pkey")
        self.fill_leaf(key)

    def alter_noise(self) -> None:
        self.run(self.dice.choice(["TRUNCATE noise", "ALTER TABLE noise ALTER id TYPE bigint USING id + 0"]))
        self.write_noise()

    def rename(self, kind: str, *renames: tuple[str, str]) -> None:
        # Without the lock, whether a concurrent insert is an event would have no one right answer.
        self.run(f"LOCK {', '.join([OUTBOX, *LOOKALIKES])}")
        for old, new in renames:
            self.run(f"ALTER {kind} {old} RENAME TO {new}")

    def swap_tables(self) -> None:
        self.rename("TABLE", (OUTBOX, "aside"), ("app.spare", "outbox"), ("app.aside", "spare"))
        self.write_through_root(OUTBOX)

    def swap_schemas(self) -> None:
        self.rename("SCHEMA", ("app", "aside"), ("other", "app"), ("aside", "other"))
        self.write_through_root(OUTBOX)

    def unpark(self) -> None:
        self.run("LOCK app.parked; ALTER TABLE app.parked RENAME TO outbox")
        self.write_through_root(OUTBOX)

    def park(self) -> None:
        """Leaves the database without an outbox."""
        with self.connection.transaction():
            self.rename("TABLE", (OUTBOX, "parked"))

    def detach_concurrently(self) -> None:
        """First finishes those that a lock timeout has left pending."""
        pending = "SELECT inhparent::regclass, inhrelid::regclass FROM pg_inherits WHERE inhdetachpending"
        for parent, leaf in self.run(pending).fetchall():
            self.run(f"ALTER TABLE {parent} DETACH PARTITION {leaf} FINALIZE")
        self.detach("CONCURRENTLY")

    def analyze(self) -> None:
        self.run(f"ANALYZE pool.leaf_{self.leaf(self.root())}")

    def vacuum_full(self) -> None:
        self.run(f"VACUUM FULL pool.leaf_{self.leaf(self.root())}")

    def forget_history(self) -> None:
        """Lets slots move their restart point, and removes the catalog rows that they no longer hold."""
        self.run("CHECKPOINT")
        self.run("VACUUM pg_class, pg_inherits, pg_namespace")


class InheritanceWriter(Writer):
    """Children have columns of their own, in an order of their own, and some have two parents."""

    def create_partition(self, root: str | None = None) -> int:
        key = next(self.churn.numbers)
        parents = ", ".join(sorted({root or self.root(), self.root()}))
        self.run(f"CREATE TABLE pool.leaf_{key} (extra int DEFAULT {key}, PRIMARY KEY (id, key)) INHERITS ({parents})")
        self.fill_leaf(key)
        return key

    def attach(self) -> None:
        key = next(self.churn.numbers)
        self.run(f"CREATE TABLE pool.middle_{key} (body text, key int NOT NULL, id bigint NOT NULL)")
        self.run(f"CREATE TABLE pool.leaf_{key} (PRIMARY KEY (id, key)) INHERITS (pool.middle_{key})")
        self.fill_leaf(key)
        self.run(f"ALTER TABLE pool.middle_{key} INHERIT {self.root()}")
        self.fill_leaf(key)

    def detach(self, how: str = "") -> None:
        key = self.leaf(self.root())
        parents = "SELECT inhparent::regclass FROM pg_inherits WHERE inhrelid = %s::regclass ORDER BY inhseqno LIMIT 1"
        for (parent,) in self.run(parents, [f"pool.leaf_{key}"]).fetchall():
            self.run(f"ALTER TABLE pool.leaf_{key} NO INHERIT {parent}")
        self.fill_leaf(key)


Step = Callable[[Writer], object]

# With their weights.
STEPS: dict[Step, int] = {
    Writer.write_through_root: 6,
    Writer.write_to_leaf: 4,
    Writer.write_noise: 8,
    Writer.create_partition: 1,
    Writer.attach: 1,
    Writer.detach: 1,
    Writer.drop: 1,
    Writer.truncate: 1,
    Writer.rewrite: 1,
    Writer.alter_noise: 1,
    Writer.swap_tables: 1,
    Writer.swap_schemas: 1,
    Writer.unpark: 0,
}
STEPS_OUTSIDE_TRANSACTIONS: list[Step] = [
    Writer.park,
    Writer.detach_concurrently,
    Writer.analyze,
    Writer.vacuum_full,
    Writer.forget_history,
]
