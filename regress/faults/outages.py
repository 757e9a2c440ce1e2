"""Faults of processes and connections. Each undoes itself before it returns; its sleep is how long it lasts."""

import time
from random import Random

from faults.stage import PATIENCE, Stage
from harness import ShipperProcess, wait_for

# Longer than the shipper's lease, a broker's session, and the time for which the pool keeps an unused client.
PAST_TIMEOUTS = 11


def _victim(stage: Stage, rng: Random) -> ShipperProcess:
    anyone = rng.choice(stage.instances)
    return anyone if rng.random() < 0.15 else stage.leader() or anyone


def kill_shipper(stage: Stage, rng: Random) -> None:
    victim = _victim(stage, rng)
    assert victim.running, f"an instance exited by itself with {victim.status}"
    victim.kill()
    stage.replace(victim)


def terminate_shipper(stage: Stage, rng: Random) -> None:
    victim = _victim(stage, rng)
    assert victim.running, f"an instance exited by itself with {victim.status}"
    assert victim.stop(PATIENCE) == 0
    stage.replace(victim)


def freeze_shipper(stage: Stage, rng: Random) -> None:
    victim = _victim(stage, rng)
    victim.freeze()
    time.sleep(rng.uniform(0.3, 3))
    victim.thaw()


def freeze_leader_until_deposed(stage: Stage, rng: Random) -> None:
    leader = wait_for(stage.leader, "a leader", PATIENCE)
    leader.freeze()
    wait_for(lambda: stage.leader(besides=leader), "a standby to take over", PATIENCE)
    time.sleep(rng.uniform(0, 2))
    leader.thaw()


def kill_broker(stage: Stage, rng: Random) -> None:
    broker = rng.choice(stage.kafka.brokers)
    broker.kill()
    broker.start()


def terminate_broker(stage: Stage, rng: Random) -> None:
    broker = rng.choice(stage.kafka.brokers)
    broker.stop()
    broker.start()


def _freeze_brokers(stage: Stage, rng: Random, count: int, seconds: float) -> None:
    brokers = rng.sample(stage.kafka.brokers, count)
    for broker in brokers:
        broker.freeze()
    time.sleep(seconds)
    for broker in brokers:
        broker.thaw()


def freeze_broker(stage: Stage, rng: Random) -> None:
    _freeze_brokers(stage, rng, 1, rng.uniform(0.5, 3))


def freeze_broker_until_fenced(stage: Stage, rng: Random) -> None:
    _freeze_brokers(stage, rng, 1, PAST_TIMEOUTS)


def freeze_two_brokers(stage: Stage, rng: Random) -> None:
    _freeze_brokers(stage, rng, 2, rng.uniform(1, 5))


def cut_kafka_connections(stage: Stage, rng: Random) -> None:
    for proxy in rng.sample(stage.kafka.proxies, rng.randint(1, 3)):
        proxy.cut()


def lose_kafka_acknowledgements(stage: Stage, rng: Random) -> None:
    """On a slow link the cut nearly always falls between a write and its answer."""
    proxy = rng.choice(stage.kafka.proxies)
    proxy.delay = 0.2
    time.sleep(rng.uniform(0.5, 1.5))
    proxy.cut()
    proxy.restore()


def refuse_kafka_connections(stage: Stage, rng: Random) -> None:
    for proxy in stage.kafka.proxies:
        proxy.refuse()
    time.sleep(rng.uniform(0.5, 4))
    for proxy in stage.kafka.proxies:
        proxy.restore()


def refuse_one_broker(stage: Stage, rng: Random) -> None:
    """The cluster still sees the broker, so its partitions get no new leader while the others flow."""
    proxy = rng.choice(stage.kafka.proxies)
    proxy.refuse()
    time.sleep(rng.uniform(1, 6))
    proxy.restore()


def silence_one_broker(stage: Stage, rng: Random) -> None:
    proxy = rng.choice(stage.kafka.proxies)
    proxy.black_hole()
    time.sleep(rng.uniform(1, 6))
    proxy.cut()
    proxy.restore()


def move_brokers_away(stage: Stage, rng: Random) -> None:
    """The pool grows, and then all its connections lose their acknowledgements at once."""
    for proxy in stage.kafka.proxies:
        proxy.delay = rng.uniform(0.005, 0.03)
    time.sleep(rng.uniform(3, 8))
    for proxy in stage.kafka.proxies:
        proxy.cut()
        proxy.restore()


def move_one_broker_away_and_back(stage: Stage, rng: Random) -> None:
    """As when a zone degrades. The pool grows, and then has the time to shrink."""
    proxy = rng.choice(stage.kafka.proxies)
    proxy.delay = rng.uniform(0.01, 0.1)
    time.sleep(rng.uniform(2, 4))
    proxy.restore()
    time.sleep(PAST_TIMEOUTS + 1)


def kill_postgres(stage: Stage, _rng: Random) -> None:
    assert stage.postgres.process
    stage.postgres.process.kill()

    def start() -> bool:
        stage.postgres.start()
        return True

    # A new postmaster exits for as long as a child of the old one lives.
    wait_for(start, "PostgreSQL to start again", PATIENCE, AssertionError)


def restart_postgres(stage: Stage, _rng: Random) -> None:
    stage.postgres.stop("fast", PATIENCE)
    stage.postgres.start()


def freeze_postgres(stage: Stage, rng: Random) -> None:
    stage.postgres.freeze()
    time.sleep(rng.choice([0.5, 1, 2, 3, PAST_TIMEOUTS]))
    stage.postgres.thaw()


def cut_postgres_connections(stage: Stage, _rng: Random) -> None:
    stage.proxy.cut()


def lose_postgres_answers(stage: Stage, rng: Random) -> None:
    stage.proxy.delay = 0.2
    time.sleep(rng.uniform(0.5, 2))
    stage.proxy.cut()
    stage.proxy.restore()


def silence_postgres_connections(stage: Stage, rng: Random) -> None:
    stage.proxy.black_hole(new_connections=False)
    time.sleep(rng.choice([2, PAST_TIMEOUTS + 2]))
    stage.proxy.cut()
