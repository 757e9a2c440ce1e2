"""Times outbox.require_events in large transactions, and takeovers. Run by `make figures`."""

import signal
import statistics
import time

from harness import Database, Kafka, Pipeline, Postgres, Shipper, interrupt_on_termination

ORDERS = "CREATE TABLE {0} (id uuid PRIMARY KEY, customer_id text NOT NULL, total_cents int NOT NULL)"
EVENT = "INSERT INTO {0} (aggregate_type, aggregate_id, event_type, payload) SELECT 'order', {1}, 'OrderPlaced', {2}"
TABLES = {"free": ("free_orders", "free_events"), "bound": ("orders", "outbox_events")}


def create_shop(database: Database) -> None:
    """Two copies of the tables, of which one is bound."""
    with Shipper({"dsn": database.dsn(), "slot": database.name}) as shipper:
        shipper.command("init")
    database.execute("""
        CREATE TABLE free_events (LIKE outbox_events INCLUDING ALL) PARTITION BY RANGE (created_at);
        SELECT outbox.create_partitions('free_events', current_date - 7, current_date + 30)
    """)
    for orders, _ in TABLES.values():
        database.execute(ORDERS.format(orders))
    database.execute("SELECT outbox.require_events('orders', 'order', 'id')")


def bulk_cost(database: Database) -> None:
    """The events are in another order than the rows, which is the slower case."""
    for size in (10_000, 100_000, 1_000_000):
        for name, (orders, outbox) in TABLES.items():
            database.execute(f"SET LOCAL outbox.require_events = off; TRUNCATE {orders}, {outbox}")
            started = time.monotonic()
            database.execute(
                f"INSERT INTO {orders} SELECT gen_random_uuid(), 'c', 1 FROM generate_series(1, {size});"
                + EVENT.format(outbox, "id", f"'{{}}' FROM {orders} ORDER BY id")
            )
            print(f"{size} orders in one transaction, {name}: {time.monotonic() - started:.2f} s")


def takeover_time(pipeline: Pipeline, fault: signal.Signals) -> float:
    """From the signal to the leader until an event committed just after it is in Kafka, shipped by the standby."""
    leader = pipeline.start()
    standby = pipeline.start(until="standby")
    sent = len(pipeline.numbers())
    started = time.monotonic()
    leader.signal(fault)
    if fault != signal.SIGSTOP:
        leader.wait()
    pipeline.emit(sent)
    pipeline.numbers(sent + 1)
    elapsed = time.monotonic() - started
    leader.kill()
    standby.stop()
    return elapsed


def main() -> None:
    interrupt_on_termination()
    with Postgres({"fsync": "on"}) as postgres:
        with postgres.database() as database:
            create_shop(database)
            bulk_cost(database)
        with Kafka() as kafka, postgres.database() as database, Pipeline(database, kafka) as pipeline:
            pipeline.init()
            for fault in (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP):
                times = [takeover_time(pipeline, fault) for _ in range(5)]
                print(f"takeover after {fault.name}: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")


if __name__ == "__main__":
    main()
