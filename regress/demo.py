"""`make demo`: an order service, its outbox and the shipper, on throwaway servers."""

import contextlib
import json
import os
import time

from confluent_kafka import admin

from harness import Consumer, Database, MockKafka, Postgres, Shipper, Writer, interrupt_on_termination, wait_for

TOPIC = "orders.lifecycle.v1"
OVER_THE_LIMIT = 17 << 20


class Shop:
    """The application: each change to an order commits together with its event."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.outbox = Writer(database)
        database.execute("CREATE TABLE orders (id text PRIMARY KEY, status text NOT NULL)")

    def change(self, order: str, event_type: str, *, commit: bool = True, **details: object) -> None:
        print(f"  shop   {event_type} {order}{'' if commit else ', rolled back'}")
        with self.database.connect() as connection, connection.transaction(force_rollback=not commit):
            connection.execute(
                "INSERT INTO orders VALUES (%s, %s) ON CONFLICT (id) DO UPDATE SET status = excluded.status",
                [order, event_type.removeprefix("Order").lower()],
            )
            payload = json.dumps({"order": order, **details})
            self.outbox.insert(
                connection, aggregate_type="order", aggregate_id=order, event_type=event_type, payload=payload
            )


class Demo:
    def __init__(self, shop: Shop, shipper: Shipper, consumer: Consumer) -> None:
        self.shop = shop
        self.shipper = shipper
        self.consumer = consumer
        self.shown = len(consumer.drain())

    def show_arrivals(self, count: int) -> None:
        records = self.consumer.read_until(lambda: len(self.consumer.records) >= self.shown + count, "events")
        for record in records[self.shown :]:
            place = f"{record.topic}[{record.partition}]@{record.offset}"
            print(f"  kafka  {place} {record.headers['event_type']} {json.dumps(record.json)}")
        self.shown = len(records)

    def show_command(self, *arguments: str) -> None:
        print(f"\n$ outbox-shipper {' '.join(arguments)}")
        print(self.shipper.command(*arguments).text, end="")

    def place_orders(self) -> None:
        print("\nEach committed order event reaches Kafka. One that is rolled back does not.")
        self.shop.change("order-0", "OrderPlaced", cents=990, commit=False)
        for number in range(1, 5):
            self.shop.change(f"order-{number}", "OrderPlaced", cents=number * 1250)
            self.show_arrivals(1)
            time.sleep(0.3)
        self.shop.change("order-2", "OrderCancelled", reason="changed my mind")
        self.show_arrivals(1)

    def poison_an_order(self) -> None:
        print("\nA bug puts a 17 MiB attachment into an event. Its order is held back; the others go on.")
        self.shop.change("order-5", "OrderPlaced", cents=4200, attachment="x" * OVER_THE_LIMIT)
        self.shop.change("order-5", "OrderCancelled", reason="out of stock")
        self.shop.change("order-6", "OrderPlaced", cents=7500)
        self.show_arrivals(1)
        wait_for(lambda: self.shop.database.value("SELECT count(*) FROM outbox_dlq") == 2, "two dead letters")
        self.show_command("dlq", "list")

    def repair_it(self) -> None:
        repair = """UPDATE outbox_dlq SET payload = '{"order": "order-5", "cents": 4200}' WHERE state = 'failed'"""
        print(f"\nAn operator corrects the payload and retries. The held event follows, in order.\n\n=# {repair};")
        self.show_command("dlq", "retry", str(self.shop.database.value(f"{repair} RETURNING id")))
        self.show_arrivals(2)


def provide_brokers(stack: contextlib.ExitStack) -> str:
    """Those of $BROKERS, or else librdkafka's embedded one; in either case with the topic."""
    if brokers := os.environ.get("BROKERS"):
        client = admin.AdminClient({"bootstrap.servers": brokers})
        if TOPIC not in client.list_topics(timeout=15).topics:
            print(f"Creating the topic {TOPIC} on {brokers}")
            client.create_topics([admin.NewTopic(TOPIC, 3)])[TOPIC].result()
            wait_for(lambda: TOPIC in client.list_topics(timeout=15).topics, "the topic")
        return brokers
    mock = stack.enter_context(MockKafka())
    mock.create_topic(TOPIC)
    return mock.bootstrap


def main() -> None:
    interrupt_on_termination()
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(Postgres()).create_database("shop")
        brokers = provide_brokers(stack)
        print(f"PostgreSQL is on port {database.port} and Kafka on {brokers}.")
        shipper = stack.enter_context(Shipper({"dsn": database.dsn(), "brokers": brokers, "topic": TOPIC}))
        consumer = stack.enter_context(Consumer({"bootstrap.servers": brokers, "log_level": 0}, TOPIC))
        demo = Demo(Shop(database), shipper, consumer)
        demo.show_command("init")
        print("\n$ outbox-shipper run &")
        running = shipper.start()
        demo.place_orders()
        demo.poison_an_order()
        demo.repair_it()
        running.stop()
    print("\nDone. Everything that the demo started is gone.")


if __name__ == "__main__":
    main()
