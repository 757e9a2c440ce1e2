"""Judges a history by the guarantees alone. It does no I/O, and imports nothing of the product or the harness."""

import enum
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Event(NamedTuple):
    """What a writer committed. `sequence` counts within the aggregate."""

    aggregate: int
    sequence: int
    poison: bool = False


class Copy(NamedTuple):
    """A record in Kafka."""

    event_id: str
    aggregate: int
    sequence: int
    partition: int = 0
    produced_ms: int = 0


class Letter(NamedTuple):
    """A row of outbox_dlq."""

    event_id: str
    state: str


class Failure(NamedTuple):
    """A row became `failed`; `corrected` if its payload was then free of poison."""

    event_id: str
    corrected: bool = False


@dataclass
class History:
    """`copies` is read once, and is in order within each partition. `discards` gives the time of each, in ms."""

    committed: Mapping[str, Event]
    copies: Iterable[Copy]
    letters: Sequence[Letter] = ()
    failures: Sequence[Failure] = ()
    discards: Mapping[str, int] = field(default_factory=dict)


class Violation(enum.Enum):
    LOST = "neither in Kafka nor accounted for in outbox_dlq"
    UNCOMMITTED = "never committed"
    ALTERED = "sent with another event's key or payload"
    SCATTERED = "sent to another partition than the rest of its aggregate"
    OUT_OF_ORDER = "first sent after a later event of its aggregate"
    OVERTAKEN = "overtaken while it was an unresolved dead letter"
    HEALTHY_FAILED = "marked failed though healthy"
    DOUBLED_ROW = "in outbox_dlq more than once"
    SENT_AFTER_DISCARD = "sent after it was discarded"
    WRONG_DISCARD = "discarded by nobody, or reopened after its discard"


Finding = tuple[Violation, str]


@dataclass
class Verdict:
    """`violations` lists event ids."""

    violations: dict[Violation, list[str]]
    delivered: int
    duplicates: int


class _Topic:
    """What one pass over the copies leaves behind."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.unsent = set(history.committed)
        self.duplicates = 0
        self._partitions: dict[int, int] = {}
        self._latest: dict[int, int] = {}
        # For each aggregate, the events that nothing may pass, and until when.
        self._barriers: dict[int, list[tuple[str, int, float]]] = defaultdict(list)
        unresolved = {row.event_id: math.inf for row in history.letters if row.state not in ("delivered", "discarded")}
        for event_id, until in {**unresolved, **history.discards}.items():
            if event := history.committed.get(event_id):
                self._barriers[event.aggregate].append((event_id, event.sequence, until))

    def read(self) -> Iterator[Finding]:
        for copy in self.history.copies:
            event = self.history.committed.get(copy.event_id)
            if event is None:
                yield Violation.UNCOMMITTED, copy.event_id
                continue
            if copy.aggregate != event.aggregate or copy.sequence != event.sequence:
                yield Violation.ALTERED, copy.event_id
            if self._partitions.setdefault(event.aggregate, copy.partition) != copy.partition:
                yield Violation.SCATTERED, copy.event_id
            if copy.produced_ms > self.history.discards.get(copy.event_id, math.inf):
                yield Violation.SENT_AFTER_DISCARD, copy.event_id
            if copy.event_id in self.unsent:
                yield from self._read_first_copy(copy, event)
            else:
                self.duplicates += 1

    def _read_first_copy(self, copy: Copy, event: Event) -> Iterator[Finding]:
        self.unsent.remove(copy.event_id)
        if event.sequence < self._latest.get(event.aggregate, 0):
            yield Violation.OUT_OF_ORDER, copy.event_id
        else:
            self._latest[event.aggregate] = event.sequence
        # A replay can put an event that Kafka already has into outbox_dlq, and that one bars nothing.
        for event_id, sequence, until in self._barriers.get(event.aggregate, ()):
            if sequence < event.sequence and copy.produced_ms < until and event_id in self.unsent:
                yield Violation.OVERTAKEN, event_id


def _judge_letters(history: History) -> Iterator[Finding]:
    for event_id, rows in Counter(row.event_id for row in history.letters).items():
        if event_id not in history.committed:
            yield Violation.UNCOMMITTED, event_id
        if rows > 1:
            yield Violation.DOUBLED_ROW, event_id
    for row in history.letters:
        if (row.state == "discarded") != (row.event_id in history.discards):
            yield Violation.WRONG_DISCARD, row.event_id
    still_failed = [Failure(row.event_id) for row in history.letters if row.state == "failed"]
    for failure in [*history.failures, *still_failed]:
        event = history.committed.get(failure.event_id)
        if event and (failure.corrected or not event.poison):
            yield Violation.HEALTHY_FAILED, failure.event_id


def check(history: History) -> Verdict:
    topic = _Topic(history)
    findings = [*topic.read(), *_judge_letters(history)]
    excused = {row.event_id for row in history.letters if row.state != "delivered"} | set(history.discards)
    findings += [(Violation.LOST, event_id) for event_id in topic.unsent - excused]
    violations: dict[Violation, list[str]] = {}
    for violation, event_id in dict.fromkeys(findings):
        violations.setdefault(violation, []).append(event_id)
    return Verdict(violations, len(history.committed) - len(topic.unsent), topic.duplicates)
