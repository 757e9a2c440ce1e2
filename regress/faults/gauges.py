"""A process's memory and file descriptors over time."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.process import memory_of

MEGABYTE = 1 << 20


def _quarters(samples: Sequence[float]) -> list[float]:
    """Medians, so that a burst or an outage counts only if what it took is never given back."""
    size = len(samples) // 4
    return [statistics.median(samples[quarter * size : (quarter + 1) * size]) for quarter in range(4)]


def growth(samples: Sequence[float]) -> float:
    """From the second quarter to the last. The first is for warming up."""
    quarters = _quarters(samples)
    return quarters[3] - quarters[1]


@dataclass
class Gauge:
    """`memory_field` is a line of /proc/PID/status."""

    name: str
    pid: int
    memory_field: str
    megabytes: list[float] = field(default_factory=list)
    descriptors: list[int] = field(default_factory=list)

    def sample(self) -> None:
        """Fails if the process has ended, as flatness means nothing across a restart."""
        self.megabytes.append(memory_of(self.pid, self.memory_field) / MEGABYTE)
        self.descriptors.append(len(list(Path(f"/proc/{self.pid}/fd").iterdir())))

    def __str__(self) -> str:
        def course(samples: Sequence[float]) -> str:
            return f"{', '.join(f'{median:.1f}' for median in _quarters(samples))} (peak {max(samples):.1f})"

        return (
            f"{self.name}, medians by quarter of {len(self.megabytes)} samples: "
            f"{self.memory_field} {course(self.megabytes)} MB; descriptors {course(self.descriptors)}"
        )
