"""One run: load and faults, then calm until the shipper claims to be done, then the verdict."""

import functools
import os
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from random import Random

from faults.checker import Event, Verdict, check
from faults.history import read_history
from faults.repairs import repair_all, work_dead_letters
from faults.schedule import Plan, Step
from faults.stage import PATIENCE, Stage
from faults.writers import STRAGGLING, WRITE, Load, Writers
from harness import paths, wait_for
from harness.database import Connection

SEED = int(os.environ.get("FAULT_SEED", "1"))
EVIDENCE = paths.BUILD / "faults"

Job = Callable[[Connection], float]


@dataclass
class Outcome:
    source: str
    verdict: Verdict
    committed: int
    rollbacks: int
    failures: int
    letters: Counter[str]
    examples: dict[str, Event | None]

    def __str__(self) -> str:
        counts = (
            f"{self.source}: {self.committed} events, {self.verdict.delivered} delivered, "
            f"{self.verdict.duplicates} duplicates, {self.rollbacks} rollbacks, {self.failures} times failed, "
            f"dead letters {dict(self.letters)}"
        )
        findings = [
            f"  {len(ids)} {violation.value}: {[(id_, self.examples[id_]) for id_ in ids[:5]]}"
            for violation, ids in self.verdict.violations.items()
        ]
        return "\n".join([counts, *findings])


class Trial:
    """Each stage gets `load` for `seconds`, and for as long after that as the plan takes.

    `jobs` run beside the writers of the first stage, as in Stage.repeat.
    """

    def __init__(self, stages: Sequence[Stage], load: Load, plan: Plan, seconds: float, jobs: Sequence[Job] = ()):
        self.stages = {stage.source: stage for stage in stages}
        self.injected: list[Step] = []
        self._load = load
        self._plan = plan
        self._seconds = seconds
        self._jobs = [(stages[0], job) for job in jobs]
        self._writers: dict[str, Writers] = {}
        self._over = threading.Event()

    def run(self) -> list[Outcome]:
        print(f"seed {SEED}")
        clean = False
        try:
            self._strain()
            self._note("calm")
            with ThreadPoolExecutor() as pool:
                list(pool.map(_settle, self.stages.values()))
            self._note("settled")
            outcomes = [self._judge(stage) for stage in self.stages.values()]
            print(f"{len(self.injected)} faults", *outcomes, sep="\n")
            clean = not any(outcome.verdict.violations for outcome in outcomes)
            return outcomes
        finally:
            if not clean:
                self._keep_evidence()

    def _strain(self) -> None:
        rng = Random(SEED)
        jobs = list(self._jobs)
        for source, stage in self.stages.items():
            self._writers[source] = Writers(self._load, Random(rng.random()))
            operator: Job = functools.partial(work_dead_letters, Random(rng.random()))
            jobs += [(stage, job) for job in [*self._writers[source].jobs(), operator]]
        self._started = time.monotonic()
        with ThreadPoolExecutor(len(jobs) + len(self._plan) + 1) as pool:
            try:
                workers = [pool.submit(stage.repeat, job, self._over) for stage, job in jobs]
                lanes = [pool.submit(self._follow, lane) for lane in self._plan]
                _await_all([*lanes, pool.submit(self._await_quota)], workers)
            finally:
                self._over.set()
        for worker in workers:
            worker.result()

    def _follow(self, lane: list[Step]) -> None:
        for step in lane:
            # A lane that is late still lets the shipper get going between two faults.
            if self._over.wait(max(0.5, self._started + step.at - time.monotonic())):
                return
            target = "kafka" if step.fault.part.shared_by_sources else step.source
            self._note(f"{target}: {step.fault.name}")
            step.fault.inject(self.stages[step.source], Random(step.seed))
            self._note(f"{target}: {step.fault.name} is over")
            self.injected.append(step)

    def _await_quota(self) -> None:
        quota = self._load.events_due(self._seconds)
        self._over.wait(self._seconds)
        wait_for(
            lambda: self._over.is_set() or all(writers.written >= quota for writers in self._writers.values()),
            f"{quota} events from each source's writers",
            PATIENCE,
        )

    def _note(self, text: str) -> None:
        print(f"{time.strftime('%T', time.gmtime())} {time.monotonic() - self._started:6.1f} {text}\n", end="")

    def _judge(self, stage: Stage) -> Outcome:
        history = read_history(stage)
        verdict = check(history)
        return Outcome(
            stage.source,
            verdict,
            len(history.committed),
            self._writers[stage.source].rollbacks,
            len(history.failures),
            Counter(row.state for row in history.letters),
            {id_: history.committed.get(id_) for ids in verdict.violations.values() for id_ in ids[:5]},
        )

    def _keep_evidence(self) -> None:
        shutil.rmtree(EVIDENCE, ignore_errors=True)
        for source, stage in self.stages.items():
            stage.keep_evidence(EVIDENCE / source)
        print(f"the logs are in {EVIDENCE}")


def _await_all(awaited: list[Future[None]], watched: list[Future[None]]) -> None:
    """Raises at the first failure of either kind."""
    pending = {*awaited, *watched}
    while not pending.isdisjoint(awaited):
        done, pending = wait(pending, return_when=FIRST_COMPLETED)
        for future in done:
            future.result()


def _settle(stage: Stage) -> None:
    """Takes the shipper's word that it is done, and stops it: whatever is missing then is lost, not late."""
    with stage.database.connect() as connection:
        with connection.transaction():
            connection.execute(WRITE, [1, STRAGGLING, 0])
            last = stage.database.value("SELECT pg_current_wal_insert_lsn()")
        if stage.source == "poll":
            done = "SELECT NOT EXISTS (SELECT FROM polled_events WHERE published_at IS NULL)"
        else:
            done = f"SELECT position > '{last}' AND outbox.slot_loss(slot) IS NULL FROM outbox.slots"

        def settled() -> bool:
            read_to_the_end = connection.execute(done).fetchall()[0][0]
            return repair_all(connection) and bool(read_to_the_end)

        # After a restore the whole table is sent again, poison and all, which takes minutes on a busy machine.
        wait_for(settled, f"the {stage.source} source to settle everything", 4 * PATIENCE)
    for instance in sorted(stage.instances, key=lambda one: one.metric("outbox_leader") or 0):
        assert instance.stop(PATIENCE) == 0
