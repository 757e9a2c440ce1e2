"""Reads one history of churn with the prefilter and without it."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from harness import Database
from plugin.churn import OUTBOX, Churn
from plugin.stream import Slot, Stream, Transaction


class Readings(NamedTuple):
    unfiltered: list[Transaction]
    lagging: list[Transaction]  # filtered, and read at the end
    live: list[Transaction]  # filtered, and read meanwhile over many connections


def read_a_few(slot: Slot, dice: random.Random) -> list[Transaction]:
    with Stream(slot) as stream:
        return list(itertools.islice(stream.transactions(), dice.randint(1, 60)))


def read_under_churn(database: Database, seed: int) -> Readings:
    """An even seed has partitions, and an odd one children by INHERITS."""
    churn = Churn(database, inherits=seed % 2 == 1)
    dice = random.Random(seed)
    live = Slot(database, "live", table=OUTBOX, prefilter="on")
    unfiltered = Slot(database, "unfiltered", table=OUTBOX, prefilter="off")
    lagging = Slot(database, "lagging", table=OUTBOX, prefilter="on")

    followed = []
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(churn.write, dice.getrandbits(32), stop.is_set) for _ in range(3)]
        try:
            while not all(writer.done() for writer in writers):
                followed += read_a_few(live, dice)
        finally:
            stop.set()
    for writer in writers:
        writer.result()
    return Readings(unfiltered.read(), lagging.read(), followed + live.read())
