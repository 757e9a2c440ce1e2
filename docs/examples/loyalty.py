"""A consumer that credits a point for each euro ordered, exactly once, however often an event is delivered."""

import argparse
import contextlib
import json
import sys
from typing import Any

import psycopg
from confluent_kafka import Consumer, Message
from psycopg.rows import TupleRow

NAME = "loyalty"
SIGN_OF_EVENT = {"OrderPlaced": 1, "OrderCancelled": -1}


def total_cents(payload: dict[str, Any], version: str) -> int:
    """Reads only the fields that it needs, so the checkout may add others at any time."""
    if version == "1":
        return int(payload["total_cents"])
    if version == "2":
        return int(payload["total"]["cents"])
    # Stopping loses nothing, as the offset stays put. Skipping would lose the points.
    raise SystemExit(f"payload version {version} is unknown: upgrade this consumer")


def handle(db: psycopg.Connection[TupleRow], message: Message) -> None:
    headers = {
        name: value.decode() for name, value in dict(message.headers() or []).items() if isinstance(value, bytes)
    }
    sign = SIGN_OF_EVENT.get(headers["event_type"])
    body = message.value()
    if sign is None or body is None:
        return
    payload = json.loads(body)
    points = sign * (total_cents(payload, headers.get("payload_version", "1")) // 100)

    with db.transaction():
        [(is_new,)] = db.execute("SELECT outbox.inbox_claim(%s, %s)", (NAME, headers["event_id"]))
        if is_new:
            db.execute(
                "INSERT INTO loyalty_points AS account (customer_id, points) VALUES (%s, %s)"
                " ON CONFLICT (customer_id) DO UPDATE SET points = account.points + excluded.points",
                (payload["customer_id"], points),
            )
    print(f"{payload['customer_id']} {points:+}" if is_new else f"duplicate {headers['event_id']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dsn", default="", help="the loyalty service's database")
    parser.add_argument("--brokers", default="localhost:9092")
    parser.add_argument("--topic", default="orders.lifecycle.v1")
    parser.add_argument("--group", default=NAME)
    args = parser.parse_args()

    consumer = Consumer(
        {
            "bootstrap.servers": args.brokers,
            "group.id": args.group,
            "auto.offset.reset": "earliest",
            "enable.auto.offset.store": False,
            "session.timeout.ms": 6000,
            "heartbeat.interval.ms": 1000,
        }
    )
    consumer.subscribe([args.topic])
    with contextlib.closing(consumer), psycopg.connect(args.dsn, autocommit=True) as db:
        while True:
            message = consumer.poll(1)
            if message is None:
                continue
            if message.error():
                print(message.error(), file=sys.stderr)
                continue
            handle(db, message)
            # Only after the commit. A crash between the two repeats the event, and the inbox absorbs it.
            consumer.store_offsets(message)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
