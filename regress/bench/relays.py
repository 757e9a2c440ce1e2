"""The contenders. All get the same partitions, acks=all, no compression and five headers."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import NewTopic, OffsetSpec

from bench import Figures
from bench.outbox import PUBLICATION, Outbox
from bench.rig import RELAY_ROLE, Rig
from harness import Process, ShipperProcess, wait_for
from harness.debezium import Debezium, outbox_connector
from harness.java import Properties
from harness.process import memory_of


class Relay(ABC):
    """One run of a contender. It makes its slot at once, and so ships what is written from then on."""

    process: Process

    def __init__(self, outbox: Outbox) -> None:
        self.outbox = outbox
        self.rig = outbox.rig
        self.slot = self.rig.new_name()
        self.topics = [f"{self.slot}.order{number}" for number in range(outbox.shape.topics)]

    @abstractmethod
    def running(self) -> AbstractContextManager[None]:
        """Starts it, without waiting for it to be ready."""

    @abstractmethod
    def resident_bytes(self) -> int: ...

    def footprint(self) -> Figures:
        connections = self.rig.route.peak_connections(self.process.pid)
        return {"resident_mb": self.resident_bytes() / 1e6, "connections": connections}

    def wait_until_ready(self) -> None:
        self.process.wait_until(lambda: self.outbox.slot_is_active(self.slot), "the stream")

    @contextlib.contextmanager
    def fresh_topics(self) -> Iterator[None]:
        admin = self.rig.kafka.admin
        topics = [NewTopic(name, self.outbox.shape.partitions, len(self.rig.kafka.brokers)) for name in self.topics]
        for created in admin.create_topics(topics).values():
            created.result()
        try:
            # The client would remember a topic as missing if it asked a broker that has yet to hear of it.
            wait_for(lambda: self.rig.kafka.topics().keys() >= set(self.topics), "the topics")
            time.sleep(len(self.rig.kafka.brokers) - 1)
            wait_for(lambda: self.records() == 0, "their leaders", ignore=KafkaException)
            self.rig.route.move(self.rig.route.distance)  # which starts the count of connections anew
            yield
        finally:
            for deleted in admin.delete_topics(self.topics).values():
                deleted.result()

    def records(self) -> int:
        """How many its topics hold."""
        partitions = range(self.outbox.shape.partitions)
        latest = OffsetSpec.latest()  # type: ignore[no-untyped-call]
        ends = {TopicPartition(name, number): latest for name in self.topics for number in partitions}
        return sum(end.result().offset for end in self.rig.kafka.admin.list_offsets(ends).values())


class ShipperRelay(Relay):
    """At its defaults, but for `arguments` to `run`."""

    process: ShipperProcess

    def __init__(self, outbox: Outbox, source: str = "decoder", *arguments: str) -> None:
        super().__init__(outbox)
        self.options = ["--slot", self.slot, "--source", source]
        self.arguments = ["--topic", f"{self.slot}.{{aggregate_type}}", *arguments]
        if certificate := self.rig.route.certificate:
            self.arguments += ["-X", "security.protocol=SSL", "-X", f"ssl.ca.location={certificate}"]
        outbox.shipper.command("init", "--skip-existing", *self.options)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.outbox.shipper.spawn("run", *self.options, *self.arguments) as self.process:
            yield
            self.process.stop()

    def wait_until_ready(self) -> None:
        self.process.wait_for_log("streaming")

    def resident_bytes(self) -> int:
        return self.process.peak_rss()


class DebeziumRelay(Relay):
    """On the rig's warm worker, unless given another."""

    def __init__(self, outbox: Outbox, tuning: Properties, worker: Debezium | None = None) -> None:
        super().__init__(outbox)
        self.worker = worker or self.rig.worker
        self.process = self.worker.process
        headers = ("aggregate_type", "event_type", "created_at", "traceparent")
        self.settings = {
            **outbox_connector(outbox.database, outbox.table, self.slot, PUBLICATION),
            "database.user": RELAY_ROLE,
            "extended.headers.enabled": "false",
            "transforms.outbox.table.field.event.id": "event_id",
            "transforms.outbox.table.field.event.key": "aggregate_id",
            "transforms.outbox.route.by.field": "aggregate_type",
            "transforms.outbox.route.topic.replacement": self.slot + ".${routedByValue}",
            "transforms.outbox.table.fields.additional.placement": ",".join(f"{name}:header" for name in headers),
            "producer.override.bootstrap.servers": self.rig.route.brokers,
            **tuning,
        }
        if certificate := self.rig.route.certificate:
            self.settings["producer.override.security.protocol"] = "SSL"
            self.settings["producer.override.ssl.truststore.type"] = "PEM"
            self.settings["producer.override.ssl.truststore.location"] = str(certificate)
        outbox.create_slot(self.slot, "pgoutput")

    def running(self) -> AbstractContextManager[None]:
        return self.worker.connector(self.settings)

    def resident_bytes(self) -> int:
        # Not its peak, which could be that of an earlier run.
        return memory_of(self.process.pid, "VmRSS")


def tuning(poll_ms: int, linger_ms: int, batch: int = 2048, producer_batch_bytes: int = 16384) -> Properties:
    """The settings that move Debezium's speed."""
    return {
        "poll.interval.ms": poll_ms,
        "max.batch.size": batch,
        "max.queue.size": 8 * batch,
        "statistics.metrics.enabled": "false",
        "producer.override.linger.ms": linger_ms,
        "producer.override.batch.size": producer_batch_bytes,
        "producer.override.buffer.memory": 256 << 20,
        "producer.override.max.request.size": 8 << 20,
        "producer.override.enable.idempotence": "true",
        "producer.override.max.in.flight.requests.per.connection": 5,
    }


# For the sections on loopback. The grid tries candidates in each cell.
RATE_TUNING = tuning(poll_ms=5, linger_ms=20, batch=1024, producer_batch_bytes=256 << 10)
LATENCY_TUNING = tuning(poll_ms=1, linger_ms=0)

DECODER = "Shipper, decoder"
BASELINE = "Baseline"
PGOUTPUT = "Shipper, pgoutput"
POLL = "Shipper, poll"
DEBEZIUM_DEFAULTS = "Debezium, defaults"
DEBEZIUM_FOR_RATE = "Debezium, tuned for rate"
DEBEZIUM_FOR_LATENCY = "Debezium, tuned for latency"

Contender = Callable[[Outbox], Relay]
Entries = list[tuple[str, Contender]]
CONTENDERS: dict[str, Contender] = {
    DECODER: ShipperRelay,
    BASELINE: ShipperRelay,
    PGOUTPUT: partial(ShipperRelay, source="pgoutput"),
    POLL: partial(ShipperRelay, source="poll"),
    DEBEZIUM_FOR_RATE: partial(DebeziumRelay, tuning=RATE_TUNING),
    DEBEZIUM_FOR_LATENCY: partial(DebeziumRelay, tuning=LATENCY_TUNING),
    DEBEZIUM_DEFAULTS: partial(DebeziumRelay, tuning={}),
}


def entered(rig: Rig, *labels: str) -> Entries:
    """Those of these contenders that take part in this run."""
    absent = ("Debezium",) * (not rig.with_debezium) + (BASELINE,) * (not rig.baseline)
    return [(label, CONTENDERS[label]) for label in labels if not label.startswith(absent)]
