"""Checks what a relay put into Kafka, through witness.c."""

import array
import subprocess
from collections.abc import Collection, Sequence
from typing import Literal

from bench.cluster import PROGRAMS
from bench.relays import Relay
from harness.process import Resource


class Witness(Resource):
    """Times each event by its `arrival` at this consumer, or by its `append` to the broker's log."""

    def __init__(self, relay: Relay, clock: Literal["arrival", "append"]) -> None:
        super().__init__()
        self._relay = relay
        self._clock = clock

    def open(self) -> None:
        relay = self._relay
        arguments = [self._clock, relay.rig.kafka.bootstrap, str(relay.outbox.shape.partitions), *relay.topics]
        child = subprocess.Popen([PROGRAMS / "witness", *arguments], 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._child = self.cleanup.enter_context(child)
        self.cleanup.callback(child.kill)
        if not child.stdout or child.stdout.readline() != b"ready\n":
            raise RuntimeError("the witness did not start")

    def times(self, numbers: Collection[int]) -> Sequence[int]:
        """In microseconds, event n's at n - 1. Fails unless the topics hold exactly these events, at full size."""
        output, _ = self._child.communicate(b"%d\n" % self._relay.records(), timeout=300)
        if self._child.returncode != 0:
            raise RuntimeError(f"the witness exited with {self._child.returncode}")
        times = array.array("q", output)
        value_bytes = times.pop(0)
        found = len(times) - times.count(0)
        if found != len(numbers) or max(numbers) != len(times) or not all(times[number - 1] for number in numbers):
            raise AssertionError(f"the {found} events in Kafka are not the {len(numbers)} that were committed")
        if value_bytes != found * self._relay.outbox.shape.payload_bytes:
            raise AssertionError(f"{found} events have {value_bytes} bytes of payload")
        return times
