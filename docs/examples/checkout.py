"""A checkout that places and cancels orders. It knows nothing of Kafka: it writes each event beside its order."""

import argparse
import random
import time
from uuid import UUID, uuid4

import psycopg
from psycopg.rows import TupleRow
from psycopg.types.json import Jsonb

# Version 1 had "total_cents"; version 2 has "total": {"cents", "currency"}.
PAYLOAD_VERSION = 2


def write_event(db: psycopg.Connection[TupleRow], event_type: str, order_id: UUID, customer: str, cents: int) -> None:
    payload = {"order_id": str(order_id), "customer_id": customer, "total": {"cents": cents, "currency": "EUR"}}
    db.execute(
        "INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload, payload_version)"
        " VALUES ('order', %s, %s, %s, %s)",
        (str(order_id), event_type, Jsonb(payload), PAYLOAD_VERSION),
    )


def place_order(db: psycopg.Connection[TupleRow], customer: str, cents: int) -> UUID:
    order_id = uuid4()
    with db.transaction():
        db.execute("INSERT INTO orders (id, customer_id, total_cents) VALUES (%s, %s, %s)", (order_id, customer, cents))
        write_event(db, "OrderPlaced", order_id, customer, cents)
    return order_id


def cancel_order(db: psycopg.Connection[TupleRow], order_id: UUID) -> None:
    with db.transaction():
        # The row first: its lock puts the events of one order in sequence, and a second cancellation finds nothing.
        cancelled = db.execute(
            "UPDATE orders SET status = 'cancelled' WHERE id = %s AND status = 'placed'"
            " RETURNING customer_id, total_cents",
            (order_id,),
        ).fetchone()
        if cancelled:
            write_event(db, "OrderCancelled", order_id, *cancelled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dsn", default="", help="the shop's database")
    parser.add_argument("--orders", type=int, default=20, help="how many to place; about one in five is cancelled")
    parser.add_argument("--pause", type=float, default=0.05, help="seconds between orders")
    args = parser.parse_args()

    with psycopg.connect(args.dsn, autocommit=True) as db:
        for _ in range(args.orders):
            order_id = place_order(db, f"customer-{random.randrange(10)}", random.randrange(100, 20_000))
            print("placed", order_id, flush=True)
            if random.random() < 0.2:
                cancel_order(db, order_id)
                print("cancelled", order_id, flush=True)
            time.sleep(args.pause)


if __name__ == "__main__":
    main()
