"""sql/inbox.sql, and the example that joins the writer's half to the consumer's."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg import errors

from harness import Process, wait_for
from harness.paths import ROOT

EXAMPLES = ROOT / "docs/examples"
CLAIM = "SELECT outbox.inbox_claim(%s, %s)"


@pytest.fixture
def inbox(postgres):
    """A consumer's database, which has nothing else of ours."""
    with postgres.database() as database:
        database.execute((ROOT / "sql/inbox.sql").read_text())
        yield database


@pytest.mark.core
def test_each_consumer_claims_an_event_once(inbox):
    assert inbox.value(CLAIM, ["loyalty", "e1"]) is True
    inbox.execute((ROOT / "sql/inbox.sql").read_text())
    assert inbox.value(CLAIM, ["loyalty", "e1"]) is False
    assert inbox.value(CLAIM, ["loyalty", "e2"]) is True
    assert inbox.value(CLAIM, ["billing", "e1"]) is True
    with pytest.raises(errors.NotNullViolation):
        inbox.value(CLAIM, ["loyalty", None])


@pytest.mark.parametrize(("ending", "second_wins"), [("COMMIT", False), ("ROLLBACK", True)])
def test_of_two_racing_consumers_exactly_one_takes_effect(inbox, ending, second_wins):
    with ThreadPoolExecutor() as pool, inbox.connect() as first:
        first.execute("BEGIN")
        assert first.execute(CLAIM, ["loyalty", "e1"]).fetchone() == (True,)
        second = pool.submit(inbox.value, CLAIM, ["loyalty", "e1"])
        wait_for(lambda: inbox.value("SELECT count(*) FROM pg_locks WHERE NOT granted"), "the second to wait")
        first.execute(ending)
        assert second.result() is second_wins


def test_prune_forgets_only_old_claims(inbox):
    inbox.execute("SELECT outbox.inbox_claim('loyalty', id) FROM unnest('{old,new}'::text[]) AS id")
    inbox.execute("UPDATE outbox.inbox SET claimed_at = now() - interval '31 days' WHERE event_id = 'old'")
    with pytest.raises(errors.InvalidParameterValue, match="older_than must be zero or more"):
        inbox.execute("SELECT outbox.inbox_prune('-30 days')")
    assert inbox.value("SELECT outbox.inbox_prune('30 days')") == 1
    assert inbox.column("SELECT event_id FROM outbox.inbox") == ["new"]


class Example:
    def __init__(self, pipeline, inbox):
        self.pipeline = pipeline
        self.inbox = inbox
        pipeline.database.execute((EXAMPLES / "shop.sql").read_text())
        inbox.execute((EXAMPLES / "loyalty.sql").read_text())
        pipeline.shipper.options["header"] = "payload_version"

    def _start(self, script, *arguments):
        log = self.pipeline.scratch("example") / "log"
        return self.pipeline.cleanup.enter_context(Process([sys.executable, EXAMPLES / script, *arguments], log))

    def checkout(self, *arguments):
        return self._start("checkout.py", "--dsn", self.pipeline.database.dsn(), *arguments)

    def loyalty(self, group):
        kafka = ["--brokers", self.pipeline.kafka.bootstrap, "--topic", self.pipeline.topic]
        return self._start("loyalty.py", "--dsn", self.inbox.dsn(), *kafka, "--group", f"{self.inbox.name}-{group}")

    def points(self):
        return dict(self.inbox.column("SELECT ARRAY[customer_id, points::text] FROM loyalty_points"))

    def points_due(self):
        due = "coalesce(sum(total_cents / 100) FILTER (WHERE status = 'placed'), 0)"
        query = f"SELECT ARRAY[customer_id, {due}::text] FROM orders GROUP BY customer_id"
        return dict(self.pipeline.database.column(query))


def test_points_are_exact_with_consumer_and_shipper_killed_at_random(pipeline, inbox):
    example = Example(pipeline, inbox)
    chance = random.Random(7)
    checkouts = [example.checkout("--orders", "1000000", "--pause", "0.02") for _ in range(2)]

    def wait_for_work(consumer):
        done = inbox.value("SELECT count(*) FROM outbox.inbox") + chance.randrange(1, 30)
        consumer.wait_until(lambda: inbox.value("SELECT count(*) FROM outbox.inbox") >= done, "more points")

    # Each consumer has a new group, so it need not wait out a killed member, and is given every event again.
    shipper = pipeline.start()
    consumers = [example.loyalty("a"), example.loyalty("b")]
    for turn in range(8):
        wait_for_work(consumers[-1])
        shipper.kill()
        shipper = pipeline.start()
        wait_for_work(consumers[-1])
        consumers.pop(chance.randrange(2)).kill()
        consumers.append(example.loyalty(turn))
    for checkout in checkouts:
        assert checkout.running, checkout.log
        checkout.kill()

    # A killed checkout's last commit may still be on its way.
    def settled():
        written = pipeline.database.value("SELECT count(*) FROM outbox_events")
        return inbox.value("SELECT count(*) FROM outbox.inbox") == written and example.points() == example.points_due()

    consumers[-1].wait_until(settled, "every customer's points to be right")
    consumers[-1].wait_for_log("duplicate")
    assert example.points() == example.points_due() != {}


def test_the_consumer_reads_old_and_grown_payloads_and_stops_at_an_unknown_version(pipeline, inbox):
    example = Example(pipeline, inbox)
    pipeline.database.execute("SELECT outbox.unrequire_events('orders')")
    for version, event_type, fields in [
        (1, "OrderPlaced", {"total_cents": 1000}),
        (2, "OrderPlaced", {"total": {"cents": 250, "vat": 40}, "gift": True}),
        (2, "OrderShipped", {}),
        (3, "OrderPlaced", {"total": {"cents": 9900}}),
    ]:
        payload = json.dumps({"customer_id": "ada", **fields})
        pipeline.emit(0, event_type=event_type, payload=payload, payload_version=version)
    pipeline.start()

    consumer = example.loyalty("only")
    assert consumer.wait() == 1
    assert "payload version 3 is unknown" in consumer.log
    assert example.points() == {"ada": "12"}
