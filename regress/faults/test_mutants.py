"""The suite has teeth: it fails a shipper with a planted bug, in a run that the true one passes."""

import time

import pytest

from faults.checker import Violation
from faults.mutants import CONFIRMS_EARLY, IGNORES_HOLDS
from faults.schedule import Fault, Part, Step
from faults.stage import PATIENCE, Stage
from faults.trial import Trial
from faults.writers import Load
from harness import paths, wait_for


def kill_leader_during_an_outage(stage, _rng):
    leader = wait_for(stage.leader, "a leader", PATIENCE)
    leader.wait_until(lambda: leader.metric("outbox_events_delivered_total"), "a delivery", PATIENCE)
    with stage.kafka.unreachable():
        time.sleep(3)
        leader.kill()
    stage.replace(leader)


def violations_of(cluster, binary):
    fault = Fault(kill_leader_during_an_outage, Part.SHIPPERS)
    # Out of step with the position, which is stored once a second: an outage just before a store would lose nothing.
    plan = [[Step(at, fault, "decoder", 0) for at in (5, 10.3, 15.9, 21.2)]]
    with Stage(cluster, "decoder", binary=binary) as stage:
        [outcome] = Trial([stage], Load(rate=300, poison_share=1 / 200), plan, seconds=25).run()
    return set(outcome.verdict.violations)


@pytest.mark.parametrize("mutation", [CONFIRMS_EARLY, IGNORES_HOLDS], ids=["confirms early", "ignores holds"])
def test_the_mutation_still_applies(mutation):
    source = (paths.ROOT / mutation.file).read_text()
    assert mutation.apply(source) != source


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_the_true_shipper_passes(cluster):
    assert violations_of(cluster, paths.SHIPPER) == set()


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_shipper_that_confirms_early_is_caught(cluster, tmp_path):
    assert Violation.LOST in violations_of(cluster, CONFIRMS_EARLY.build(tmp_path))


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_shipper_that_ignores_holds_is_caught(cluster, tmp_path):
    assert Violation.OUT_OF_ORDER in violations_of(cluster, IGNORES_HOLDS.build(tmp_path))
