"""Which fault strikes when. The seed fixes that; how they interleave with the servers' own work is left to chance."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from faults import outages, slot_losses
from faults.stage import Stage


class Part(enum.Enum):
    """Faults of one part follow each other, and overlap with those of the other parts."""

    SHIPPERS = enum.auto()
    POSTGRES = enum.auto()
    BROKERS = enum.auto()
    KAFKA_LINKS = enum.auto()

    @property
    def shared_by_sources(self) -> bool:
        return self in (Part.BROKERS, Part.KAFKA_LINKS)


@dataclass(frozen=True)
class Fault:
    inject: Callable[[Stage, Random], None]
    part: Part
    weight: float = 1
    needs_slot: bool = False

    @property
    def name(self) -> str:
        return self.inject.__name__


@dataclass(frozen=True)
class Step:
    at: float
    fault: Fault
    source: str
    seed: int


# A lane is the steps of one part, in order.
Plan = list[list[Step]]

SHIPPER_FAULTS = [
    Fault(outages.kill_shipper, Part.SHIPPERS, 6),
    Fault(outages.terminate_shipper, Part.SHIPPERS, 3),
    Fault(outages.freeze_shipper, Part.SHIPPERS, 2),
    Fault(outages.freeze_leader_until_deposed, Part.SHIPPERS),
]
POSTGRES_FAULTS = [
    Fault(outages.kill_postgres, Part.POSTGRES),
    Fault(outages.restart_postgres, Part.POSTGRES),
    Fault(outages.freeze_postgres, Part.POSTGRES),
    Fault(outages.cut_postgres_connections, Part.POSTGRES, 2),
    Fault(outages.lose_postgres_answers, Part.POSTGRES, 2),
    Fault(outages.silence_postgres_connections, Part.POSTGRES, 0.5),
]
KAFKA_FAULTS = [
    Fault(outages.kill_broker, Part.BROKERS),
    Fault(outages.terminate_broker, Part.BROKERS, 0.5),
    Fault(outages.freeze_broker, Part.BROKERS, 3),
    Fault(outages.freeze_broker_until_fenced, Part.BROKERS),
    Fault(outages.freeze_two_brokers, Part.BROKERS),
    Fault(outages.cut_kafka_connections, Part.KAFKA_LINKS, 4),
    Fault(outages.lose_kafka_acknowledgements, Part.KAFKA_LINKS, 4),
    Fault(outages.refuse_kafka_connections, Part.KAFKA_LINKS, 3),
    Fault(outages.refuse_one_broker, Part.KAFKA_LINKS, 2),
    Fault(outages.silence_one_broker, Part.KAFKA_LINKS, 2),
    Fault(outages.move_brokers_away, Part.KAFKA_LINKS, 3),
    Fault(outages.move_one_broker_away_and_back, Part.KAFKA_LINKS),
]
SLOT_FAULTS = [
    Fault(slot_losses.drop_slot, Part.POSTGRES, needs_slot=True),
    Fault(slot_losses.recreate_slot, Part.POSTGRES, 0.5, needs_slot=True),
    Fault(slot_losses.invalidate_slot, Part.POSTGRES, needs_slot=True),
]
MOVES = [
    Fault(slot_losses.promote_standby, Part.POSTGRES, 0.2),
    Fault(slot_losses.dump_and_restore, Part.POSTGRES, 0.1),
]
QUICK_FAULTS = [*SHIPPER_FAULTS, *POSTGRES_FAULTS, *KAFKA_FAULTS, *SLOT_FAULTS]
ALL_FAULTS = [*QUICK_FAULTS, *MOVES]


def make_plan(rng: Random, faults: Sequence[Fault], sources: Sequence[str], seconds: float, count: int = 0) -> Plan:
    """Each fault once for each source that it applies to, and then random ones until there are `count`."""
    choices = [
        (fault, source)
        for fault in faults
        for source in (sources[:1] if fault.part.shared_by_sources else sources)
        if source != "poll" or not fault.needs_slot
    ]
    chosen = choices + rng.choices(choices, [fault.weight for fault, _ in choices], k=max(0, count - len(choices)))
    rng.shuffle(chosen)
    lanes: dict[tuple[Part, str], list[Fault]] = {}
    for fault, source in chosen:
        lanes.setdefault((fault.part, source), []).append(fault)
    return [
        [
            Step((turn + rng.uniform(0.1, 0.9)) * seconds / len(lane), fault, source, rng.getrandbits(32))
            for turn, fault in enumerate(lane)
        ]
        for (_, source), lane in lanes.items()
    ]
