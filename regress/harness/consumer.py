"""Reads topics back with a client that shares nothing with the shipper."""

import json
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import confluent_kafka

from harness.process import Resource
from harness.waiting import DEADLINE, wait_for


@dataclass(frozen=True, slots=True)
class Record:
    topic: str
    partition: int
    offset: int
    timestamp_ms: int
    key: bytes | None
    value: bytes | None
    header_list: list[tuple[str, bytes | None]]

    @property
    def headers(self) -> dict[str, str | None]:
        return {name: None if value is None else value.decode() for name, value in self.header_list}

    @property
    def event_id(self) -> str | None:
        return next((value.decode() for name, value in self.header_list if name == "event_id" and value), None)

    @property
    def json(self) -> Any:
        return json.loads(self.value or b"null")

    @property
    def n(self) -> int:
        """The number that a Writer put in the payload."""
        return int(self.json["n"])


def first_copies(records: Iterable[Record]) -> list[Record]:
    """The records without the repeats of an event id."""
    firsts: dict[str | None, Record] = {}
    for record in records:
        firsts.setdefault(record.event_id, record)
    return list(firsts.values())


def numbers_by_key(records: Iterable[Record]) -> dict[str, list[int]]:
    numbers: dict[str, list[int]] = {}
    for record in records:
        numbers.setdefault((record.key or b"").decode(), []).append(record.n)
    return numbers


class Consumer(Resource):
    """Reads a topic from its start into `records`, which are in order within each partition."""

    def __init__(self, config: Mapping[str, Any], topic: str) -> None:
        super().__init__()
        self.topic = topic
        self.records: list[Record] = []
        self._config = config
        self._next_offsets: dict[int, int] = {}

    def open(self) -> None:
        own = {
            "group.id": uuid.uuid4().hex,
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
            "fetch.wait.max.ms": 50,
            "fetch.error.backoff.ms": 50,
            "fetch.queue.backoff.ms": 10,
        }
        self._client = confluent_kafka.Consumer({**own, **self._config})
        self.cleanup.callback(self._client.close)
        numbers = self._client.list_topics(self.topic, timeout=DEADLINE).topics[self.topic].partitions
        if not numbers:
            raise LookupError(f"there is no topic {self.topic}")
        self._partitions = [confluent_kafka.TopicPartition(self.topic, number, 0) for number in numbers]
        self._client.assign(self._partitions)

    def poll(self, timeout: float = 0.02) -> list[Record]:
        """Returns what arrives within `timeout`, without adding it to `records`."""
        messages: list[Any] = self._client.consume(10000, timeout)
        batch = [
            Record(self.topic, m.partition(), m.offset(), m.timestamp()[1], m.key(), m.value(), m.headers() or [])
            for m in messages
            if not m.error()
        ]
        self._next_offsets.update((record.partition, record.offset + 1) for record in batch)
        return batch

    def read_until(self, done: Callable[[], object], what: str, timeout: float = DEADLINE) -> list[Record]:
        deadline = time.monotonic() + timeout
        while not done():
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {timeout:g} s for {what}; {self.topic} has {len(self.records)} records")
            self.records += self.poll()
        return self.records

    def drain(self, timeout: float = DEADLINE) -> list[Record]:
        """All that the topic holds now."""
        ends = {p.partition: self._end_offset(p) for p in self._partitions}
        return self.read_until(
            lambda: all(self._next_offsets.get(number, 0) >= end for number, end in ends.items()), "the end", timeout
        )

    def wait_for(self, count: int, timeout: float = DEADLINE) -> list[Record]:
        """Waits for `count` distinct event ids, then returns all that the topic holds, repeats included."""
        seen: set[str | None] = set()
        counted = 0

        def enough() -> bool:
            nonlocal counted
            seen.update(record.event_id for record in self.records[counted:])
            counted = len(self.records)
            return len(seen) >= count

        self.read_until(enough, f"{count} events", timeout)
        return self.drain(timeout)

    def _end_offset(self, partition: confluent_kafka.TopicPartition) -> int:
        # A broker that has just started, or just got the partition, is not yet its leader.
        offsets = wait_for(
            lambda: self._client.get_watermark_offsets(partition, timeout=5),
            f"the end offset of {self.topic}",
            ignore=confluent_kafka.KafkaException,
        )
        return int(offsets[1])
