"""An outage is waited out: nothing is dead-lettered, lost or reordered."""

import time

import pytest
from confluent_kafka import KafkaError

from harness import Consumer, Kafka, MockKafka, Pipeline, Proxy, stays
from harness.consumer import first_copies

# Three times as long as all the retries of a poison event.
LONG_OUTAGE = 3 * 1.55


def waits_it_out(pipeline, running, seconds=LONG_OUTAGE):
    stays(lambda: running.running and not pipeline.dead_letters(), "the shipper waits", seconds)


@pytest.fixture
def mock(pipeline):
    with MockKafka() as broker:
        broker.create_topic(pipeline.topic, partitions=1)
        pipeline.shipper.options["brokers"] = broker.bootstrap
        yield broker


@pytest.mark.refusals
def test_broker_stopped(pipeline, kafka):
    running = pipeline.start()
    pipeline.emit(0)
    pipeline.records(1)
    kafka.stop()
    pipeline.emit_many(range(1, 1001))
    running.wait_for_log(kafka.bootstrap)
    waits_it_out(pipeline, running)
    kafka.start()
    assert pipeline.numbers(1001) == list(range(1001))
    assert pipeline.dead_letters() == []


@pytest.mark.refusals
@pytest.mark.sources("poll")
def test_cluster_unreachable_from_the_start_is_not_a_missing_topic(pipeline, kafka):
    with kafka.unreachable():
        running = pipeline.start()
        pipeline.emit_many(range(1000))
        waits_it_out(pipeline, running, 13)
    assert pipeline.numbers(1000) == list(range(1000))
    assert pipeline.dead_letters() == []


@pytest.mark.refusals
def test_login_refused(pipeline, kafka):
    login = ["-X", "security.protocol=SASL_PLAINTEXT", "-X", "sasl.mechanism=PLAIN", "-X", "sasl.username=harness"]
    running = pipeline.start("--brokers", kafka.address("INTERNAL"), *login, "-X", "sasl.password=mistyped-secret")
    pipeline.emit_many(range(1000))
    running.wait_for_log("Authentication failed")
    waits_it_out(pipeline, running)
    running.kill()
    assert "mistyped-secret" not in running.text
    pipeline.start()
    assert pipeline.numbers(1000) == list(range(1000))


@pytest.mark.refusals
def test_short_of_replicas(database):
    with Kafka(3) as kafka:
        topic = kafka.create_topic(assignment=[[0, 1]], config={"min.insync.replicas": 2})
        with Pipeline(database, kafka, topic=topic) as pipeline:
            pipeline.init()
            running = pipeline.start()
            kafka.brokers[1].stop()
            first = pipeline.emit_tracked(0)
            pipeline.emit_many(range(1, 1000))
            waits_it_out(pipeline, running)
            assert not pipeline.has_confirmed(first.after)
            kafka.start()
            assert pipeline.numbers(1000) == list(range(1000))
            assert pipeline.dead_letters() == []


def test_frozen_broker_and_lost_acknowledgements_leave_no_gap(pipeline, kafka):
    pipeline.start()
    [broker] = kafka.brokers
    for first in range(0, 90_000, 30_000):
        pipeline.emit_many(range(first, first + 30_000))
        pipeline.consumer().read_until(lambda first=first: len(pipeline.consumer().records) > first, "a flow")
        broker.freeze()
        time.sleep(1)
        broker.proxy.cut()
        broker.thaw()
    assert pipeline.numbers(90_000) == list(range(90_000))


@pytest.mark.refusals
@pytest.mark.parametrize(
    "error",
    ["OUT_OF_ORDER_SEQUENCE_NUMBER", "INVALID_PRODUCER_EPOCH", "UNKNOWN", "INVALID_MSG", "UNKNOWN_TOPIC_OR_PART"],
)
def test_errors_that_are_not_the_events_fault(pipeline, mock, error):
    running = pipeline.start()
    with Consumer(mock.client_config, pipeline.topic) as consumer:
        pipeline.emit(1)
        consumer.wait_for(1)
        # One more than a poison event would be given.
        mock.fail_produce_requests(*[getattr(KafkaError, error)] * 7)
        pipeline.emit(2)
        consumer.wait_for(2)
        pipeline.emit(3)
        assert [record.n for record in first_copies(consumer.wait_for(3))] == [1, 2, 3]
    assert running.running
    assert pipeline.dead_letters() == []


@pytest.mark.refusals
def test_live_topic_briefly_reported_unknown(pipeline, mock):
    running = pipeline.start()
    with Consumer(mock.client_config, pipeline.topic) as consumer:
        pipeline.emit(1)
        consumer.wait_for(1)
    mock.set_topic_error(pipeline.topic, KafkaError.UNKNOWN_TOPIC_OR_PART)
    mock.fail_produce_requests(KafkaError.UNKNOWN_TOPIC_OR_PART)
    pipeline.emit(2)
    waits_it_out(pipeline, running, 3)
    mock.set_topic_error(pipeline.topic, 0)
    with Consumer(mock.client_config, pipeline.topic) as consumer:
        assert [record.n for record in first_copies(consumer.wait_for(2))] == [1, 2]
    assert pipeline.dead_letters() == []


@pytest.mark.sources
@pytest.mark.parametrize("fault", ["cut", "half-open"])
def test_connections_to_postgres_break(pipeline, postgres, fault):
    with Proxy(postgres.port) as proxy:
        running = pipeline.start("--dsn", pipeline.database.dsn(port=proxy.port))
        pipeline.emit(1)
        pipeline.records(1)
        if fault == "cut":
            proxy.cut()
        else:
            proxy.black_hole(new_connections=False)
        pipeline.emit(2)
        assert pipeline.numbers(2, timeout=120) == [1, 2]
        assert running.stop() == 0


def test_connection_to_kafka_is_half_open(pipeline, kafka):
    pipeline.start()
    pipeline.emit(1)
    pipeline.records(1)
    kafka.proxies[0].black_hole(new_connections=False)
    pipeline.emit(2)
    assert pipeline.numbers(2, timeout=120) == [1, 2]
    assert pipeline.dead_letters() == []
