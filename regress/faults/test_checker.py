"""The checker on hand-made histories: it catches each violation, and allows what the guarantees allow."""

import pytest

from faults.checker import Copy, Event, Failure, History, Letter, Violation, check

COMMITTED = {"a1": Event(0, 1), "a2": Event(0, 2, poison=True), "a3": Event(0, 3), "b1": Event(1, 1)}
A1, A2, A3, B1 = (Copy(event_id, event.aggregate, event.sequence) for event_id, event in COMMITTED.items())
ALL = [A1, A2, A3, B1]


def at(copy, produced_ms):
    return copy._replace(produced_ms=produced_ms)


def history(copies, letters=(), **rest):
    return History(COMMITTED, iter(copies), [Letter(*text.split()) for text in letters], **rest)


SOUND = {
    "all in order": history(ALL),
    "aggregates interleaved, on partitions of their own": history([A1, B1._replace(partition=1), A2, A3]),
    "repeats out of order": history([A1, A2, A1, A3, A2, B1]),
    "poison holds its aggregate": history([A1, B1], ["a2 failed", "a3 held"], failures=[Failure("a2")]),
    "a retry under way": history([A1, A2, B1], ["a2 retrying", "a3 held"]),
    "poison corrected": history(ALL, ["a2 delivered", "a3 delivered"], failures=[Failure("a2"), Failure("a2")]),
    "a discard lifts the hold": history([A1, at(A3, 10), B1], ["a2 discarded"], discards={"a2": 10}),
    "a discarded row pruned": history([A1, at(A3, 11), B1], discards={"a2": 10}),
    "a replayed event held, then discarded": history(ALL, ["a1 discarded"], discards={"a1": 10}),
}

UNSOUND = {
    "last of an aggregate missing": (history([A1, A2, B1]), Violation.LOST, "a3"),
    "a gap": (history([A2, A3, B1]), Violation.LOST, "a1"),
    "delivered only by its row": (history([A1, A2, B1], ["a3 delivered"]), Violation.LOST, "a3"),
    "rolled back, in Kafka": (history([*ALL, Copy("x", 1, 2)]), Violation.UNCOMMITTED, "x"),
    "rolled back, in outbox_dlq": (history(ALL, ["x failed"]), Violation.UNCOMMITTED, "x"),
    "wrong key": (history([A1, A2, A3, B1._replace(aggregate=0)]), Violation.ALTERED, "b1"),
    "wrong payload in a repeat": (history([*ALL, A1._replace(sequence=2)]), Violation.ALTERED, "a1"),
    "two partitions": (history([A1, A2, A3._replace(partition=1), B1]), Violation.SCATTERED, "a3"),
    "swapped": (history([A1, A3, A2, B1]), Violation.OUT_OF_ORDER, "a2"),
    "swapped, then repeated in order": (history([A2, *ALL]), Violation.OUT_OF_ORDER, "a1"),
    "passed a failed row": (history([A1, A3, B1], ["a2 failed"]), Violation.OVERTAKEN, "a2"),
    "passed a row before its discard": (
        history([A1, at(A3, 9), B1], ["a2 discarded"], discards={"a2": 10}),
        Violation.OVERTAKEN,
        "a2",
    ),
    "healthy and failed": (history([A1, A2, A3], ["b1 failed"]), Violation.HEALTHY_FAILED, "b1"),
    "healthy, failed for a time": (
        history(ALL, ["b1 delivered"], failures=[Failure("b1")]),
        Violation.HEALTHY_FAILED,
        "b1",
    ),
    "failed after its correction": (
        history(ALL, ["a2 delivered"], failures=[Failure("a2", corrected=True)]),
        Violation.HEALTHY_FAILED,
        "a2",
    ),
    "two rows": (history(ALL, ["a2 delivered", "a2 delivered"]), Violation.DOUBLED_ROW, "a2"),
    "discarded, then sent": (
        history([A1, at(A2, 11), at(A3, 12), B1], ["a2 discarded"], discards={"a2": 10}),
        Violation.SENT_AFTER_DISCARD,
        "a2",
    ),
    "discarded, then repeated": (
        history([*ALL, at(A1, 11)], ["a1 discarded"], discards={"a1": 10}),
        Violation.SENT_AFTER_DISCARD,
        "a1",
    ),
    "discarded by nobody": (history([A1, A2, B1], ["a3 discarded"]), Violation.WRONG_DISCARD, "a3"),
    "reopened": (history([A1, A2, B1], ["a3 held"], discards={"a3": 10}), Violation.WRONG_DISCARD, "a3"),
}


@pytest.mark.parametrize("name", SOUND)
def test_allows(name):
    assert check(SOUND[name]).violations == {}


@pytest.mark.parametrize("name", UNSOUND)
def test_catches(name):
    unsound, violation, event_id = UNSOUND[name]
    assert check(unsound).violations == {violation: [event_id]}


def test_every_violation_has_a_history():
    assert {violation for _, violation, _ in UNSOUND.values()} == set(Violation)


def test_counts_events_and_duplicates():
    verdict = check(history([A1, A1, A1, B1], ["a2 failed", "a3 held"]))
    assert (verdict.delivered, verdict.duplicates) == (2, 2)
