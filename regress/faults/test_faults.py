"""The guarantees hold under faults. The three sources run side by side, so that they share the brokers' faults."""

import contextlib
from random import Random

import pytest

from faults.schedule import ALL_FAULTS, QUICK_FAULTS, make_plan
from faults.stage import Stage
from faults.trial import SEED, Trial
from faults.writers import Load
from harness import SOURCES


def withstand(cluster, load, faults, seconds, count=0):
    with contextlib.ExitStack() as stack:
        stages = [stack.enter_context(Stage(cluster, source)) for source in SOURCES]
        trial = Trial(stages, load, make_plan(Random(SEED), faults, SOURCES, seconds, count), seconds)
        outcomes = trial.run()
    assert not [str(outcome) for outcome in outcomes if outcome.verdict.violations]
    assert {step.fault for step in trial.injected} == set(faults)
    for outcome in outcomes:
        assert outcome.rollbacks > 0
        assert outcome.failures > 0
        assert outcome.letters["delivered"] > 0
    return trial, outcomes


@pytest.mark.timeout(900)
def test_each_quick_fault_once(cluster):
    withstand(cluster, Load(rate=300, poison_share=1 / 800), QUICK_FAULTS, seconds=60)


@pytest.mark.soak
@pytest.mark.timeout(2400)
def test_200_faults_over_a_million_events(cluster):
    trial, outcomes = withstand(cluster, Load(rate=800, poison_share=1 / 3000), ALL_FAULTS, seconds=420, count=200)
    assert len(trial.injected) == 200
    assert sum(outcome.committed for outcome in outcomes) >= 1_000_000
    assert all(outcome.letters["discarded"] > 0 for outcome in outcomes)
