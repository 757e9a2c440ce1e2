"""Waiting for a condition rather than for a time."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Generous, as it is only ever reached by a failure. Shorten it while debugging.
DEADLINE = float(os.environ.get("TEST_DEADLINE", "60"))


def wait_for(
    condition: Callable[[], T | None],
    what: str = "a condition",
    timeout: float = DEADLINE,
    ignore: type[Exception] | tuple[type[Exception], ...] = (),
) -> T:
    """Returns the first true result of `condition`. The exceptions in `ignore` count as false."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while True:
        last: object
        try:
            if result := condition():
                return result
            last = result
        except ignore as error:
            last = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}; last saw {last!r}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)


def stays(condition: Callable[[], object], what: str, seconds: float) -> None:
    """Fails unless `condition` is true throughout: for showing that something does not happen."""
    deadline = time.monotonic() + seconds
    while condition():
        if time.monotonic() > deadline:
            return
        time.sleep(0.1)
    raise AssertionError(f"no longer true: {what}")
