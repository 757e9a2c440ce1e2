"""Collects what happened from PostgreSQL and Kafka, in the checker's terms."""

from collections.abc import Iterator
from typing import Any

from confluent_kafka import Consumer as Client
from confluent_kafka import KafkaException, TopicPartition

from faults.checker import Copy, Event, Failure, History, Letter
from faults.stage import PARTITIONS, PATIENCE, Stage
from harness import wait_for


def read_history(stage: Stage) -> History:
    with stage.database.connect() as connection:
        with connection.cursor().copy("COPY committed TO STDOUT") as rows:
            rows.set_types(["text", "int4", "int4", "bool"])
            committed = {row[0]: Event(*row[1:]) for row in rows.rows()}
        discards = "SELECT event_id, floor(extract(epoch FROM discarded_at) * 1000)::bigint FROM discards"
        return History(
            committed,
            _read_topic(stage),
            [Letter(*row) for row in connection.execute("SELECT event_id, state FROM outbox_dlq")],
            [Failure(*row) for row in connection.execute("SELECT event_id, corrected FROM failures")],
            dict(connection.execute(discards).fetchall()),
        )


def _read_topic(stage: Stage) -> Iterator[Copy]:
    """Unlike the harness's consumer it keeps nothing, as there are millions of records."""
    own = {"group.id": "checker", "enable.auto.commit": False, "fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 50}
    client = Client({**stage.kafka.client_config, **own})
    try:
        partitions = [TopicPartition(stage.topic, number, 0) for number in range(PARTITIONS)]
        remaining = sum(_end_offset(client, partition) for partition in partitions)
        client.assign(partitions)
        while remaining > 0:
            batch = wait_for(lambda: _read_batch(client), f"{remaining} more records", PATIENCE)
            remaining -= len(batch)
            yield from batch
    finally:
        client.close()


def _end_offset(client: Client, partition: TopicPartition) -> int:
    offsets = wait_for(lambda: client.get_watermark_offsets(partition, 5), "an end offset", PATIENCE, KafkaException)
    return int(offsets[1])


def _read_batch(client: Client) -> list[Copy]:
    messages: list[Any] = client.consume(20_000, 0.2)
    return [
        Copy(
            dict(message.headers())["event_id"].decode(),
            int(message.key()),
            int(message.value().partition(b",")[0].removeprefix(b'{"n": ')),
            message.partition(),
            message.timestamp()[1],
        )
        for message in messages
        if not message.error()
    ]
