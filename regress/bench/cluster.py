"""The Kafka clusters, and the ways to them: straight over loopback, or through far.c."""

import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from harness import Kafka, paths
from harness.ports import HOST
from harness.process import Resource, run

PROGRAMS = paths.BUILD / "bench"


@dataclass(frozen=True)
class Distance:
    """The round trip to a broker, and how long it holds each write for its replicas."""

    round_trip_ms: float = 0
    hold_ms: float = 0


class Far(Resource):
    """One far.c before one listener of one broker."""

    def __init__(self, protocol: str, port: int, broker_port: int) -> None:
        super().__init__()
        self._command = [str(PROGRAMS / "far"), protocol, str(port), str(broker_port)]

    def open(self) -> None:
        child = subprocess.Popen(self._command, 1, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._child = self.cleanup.enter_context(child)
        self.move(Distance())

    def move(self, distance: Distance) -> int:
        """Returns the most connections that were open at once since the last call."""
        assert self._child.stdin
        assert self._child.stdout
        self._child.stdin.write(f"{distance.round_trip_ms * 1000:.0f} {distance.hold_ms * 1000:.0f}\n")
        return int(self._child.stdout.readline())


@dataclass
class Route:
    """How a relay reaches a cluster. With a `certificate` to trust, it is over TLS."""

    kafka: Kafka
    listener: str
    fars: list[Far] = field(default_factory=list)
    certificate: Path | None = None
    distance: Distance = field(default_factory=Distance)

    @property
    def brokers(self) -> str:
        return self.kafka.address(self.listener)

    def move(self, distance: Distance) -> None:
        self.distance = distance
        for far in self.fars:
            far.move(distance)

    def peak_connections(self, pid: int) -> int:
        """To one broker, since the last call. With no far.c to count them, those that the process has now."""
        if self.fars:
            return max(far.move(self.distance) for far in self.fars)
        sockets = {link.resolve().name for link in Path(f"/proc/{pid}/fd").iterdir()}
        tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
        rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
        ports = [int(row[2].split(":")[1], 16) for row in rows if f"socket:[{row[9]}]" in sockets]
        return max(ports.count(broker.ports[self.listener]) for broker in self.kafka.brokers)


class Cluster(Resource):
    """Brokers at full strength, with three routes to them: `direct`, `far` and `tls`."""

    def __init__(self, brokers: int) -> None:
        super().__init__()
        self._broker_count = brokers

    def open(self) -> None:
        directory = self.scratch("tls")
        certificate, key = directory / "broker.pem", directory / "broker.key"
        subject = ["-subj", "/CN=broker", "-addext", f"subjectAltName=IP:{HOST}"]
        run(["openssl", "req", "-x509", *subject, "-newkey", "rsa:2048", "-noenc", "-keyout", key, "-out", certificate])
        self.kafka = self.cleanup.enter_context(
            Kafka(
                self._broker_count,
                properties={
                    "log.message.timestamp.type": "LogAppendTime",
                    "log.segment.delete.delay.ms": 0,
                    "log.initial.task.delay.ms": 0,
                    "min.insync.replicas": 1,
                    "ssl.keystore.type": "PEM",
                    "ssl.keystore.key": key.read_text(),
                    "ssl.keystore.certificate.chain": certificate.read_text(),
                },
                listeners={"FAR": "PLAINTEXT", "TLS": "SSL"},
                fronted=["FAR", "TLS"],
                authorizer=True,
                full_strength=True,
            )
        )
        self.direct = Route(self.kafka, "CLIENT")
        self.far = Route(self.kafka, "FAR", self._start_fars("FAR", "kafka"))
        self.tls = Route(self.kafka, "TLS", self._start_fars("TLS", "tls"), certificate)

    def _start_fars(self, listener: str, protocol: str) -> list[Far]:
        fars = [Far(protocol, broker.front_ports[listener], broker.ports[listener]) for broker in self.kafka.brokers]
        return [self.cleanup.enter_context(far) for far in fars]
