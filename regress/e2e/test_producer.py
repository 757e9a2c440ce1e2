"""The pool of clients, and trouble with one partition or topic that must not reach the others."""

import pytest

from harness import Consumer, Kafka, Pipeline, stays, wait_for
from harness.consumer import first_copies, numbers_by_key
from losses import FINISHED, drop_slot, wait_for_watermark

# With a kilobyte each, a twelfth of these is more than the read-ahead near a broker.
MANY = 60_000
KEYS = 600


def in_order(numbers, spread):
    return {f"a{key}": [n for n in numbers if n % spread == key] for key in range(spread)}


@pytest.fixture(scope="module")
def three_brokers():
    with Kafka(3, cluster_id="YW5vdGhlci1jbHVzdGVyLQ") as cluster:
        yield cluster


@pytest.fixture
def lopsided(database, three_brokers):
    """Broker 2 alone has partition 0, which is one of twelve. A shipper runs, and has written to every partition."""
    topic = three_brokers.create_topic(assignment=[[2], *[[number % 2] for number in range(11)]])
    with Pipeline(database, three_brokers, topic=topic) as pipeline:
        pipeline.init()
        pipeline.running = pipeline.start()
        pipeline.emit_many(range(KEYS), spread=KEYS)
        pipeline.keys_of_the_first = sum(record.partition == 0 for record in pipeline.records(KEYS))
        yield pipeline
    three_brokers.heal()


@pytest.mark.refusals
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_dead_partition_stops_no_other(lopsided, fault):
    running = lopsided.running
    getattr(lopsided.kafka.brokers[2], fault)()
    lopsided.emit_many(range(KEYS, KEYS + MANY), spread=KEYS, padding=1000)
    flowing = (KEYS - lopsided.keys_of_the_first) * MANY // KEYS
    running.wait_for_metric("outbox_events_delivered_total", KEYS + flowing)
    running.wait_for_log(f"waiting for Kafka to acknowledge events of topic {lopsided.topic}")

    lopsided.kafka.heal()
    assert numbers_by_key(first_copies(lopsided.records(KEYS + MANY))) == in_order(range(KEYS + MANY), KEYS)
    assert lopsided.dead_letters() == []


@pytest.mark.refusals
def test_partitions_are_added_while_one_is_dead(lopsided):
    running, kafka = lopsided.running, lopsided.kafka
    kafka.brokers[2].kill()
    lopsided.emit_many(range(KEYS, 2 * KEYS), spread=KEYS)
    running.wait_for_metric("outbox_events_delivered_total", 2 * KEYS - lopsided.keys_of_the_first)
    running.wait_for_log("partition 0 has no leader")
    kafka.add_partitions(lopsided.topic, [[0], [1], [0]])

    written = 2 * KEYS
    with Consumer(kafka.client_config, lopsided.topic) as consumer:

        def reaches_a_new_partition():
            nonlocal written
            lopsided.emit_many(range(written, written + KEYS), spread=KEYS)
            written += KEYS
            return any(record.partition >= 12 for record in consumer.poll(0.5))

        wait_for(reaches_a_new_partition, "a record in a new partition")

    kafka.heal()
    with Consumer(kafka.client_config, lopsided.topic) as consumer:
        records = first_copies(consumer.wait_for(written))
    # A key's events are now in two partitions, and only the time of sending orders them.
    by_time = sorted(records, key=lambda record: (record.timestamp_ms, record.n))
    assert numbers_by_key(by_time) == in_order(range(written), KEYS)


@pytest.mark.refusals
def test_a_partition_short_of_replicas_stops_no_other_on_its_broker(database, three_brokers):
    """The leader holds the request until it gives up on the replica, and with it the connection."""
    kafka = three_brokers
    sick = kafka.create_topic(assignment=[[0, 2]], config={"min.insync.replicas": 2})
    with Pipeline(database, kafka, topic=kafka.create_topic(assignment=[[0]])) as pipeline:
        pipeline.route_by_type()
        pipeline.init()
        running = pipeline.start()
        for topic in (sick, pipeline.topic):
            pipeline.emit(0, aggregate_type=topic)
        running.wait_for_metric("outbox_events_delivered_total", 2)
        kafka.brokers[2].freeze()
        try:
            pipeline.emit_many(range(1, 5000), aggregate_type=sick, padding=1000)
            pipeline.emit(1, aggregate_type=pipeline.topic)
            assert pipeline.numbers(2) == [0, 1]
            running.wait_for_metric("outbox_events_delivered_total", 3)
        finally:
            kafka.heal()
        assert pipeline.numbers(5000, sick) == list(range(5000))


def keep_writing(pipeline, until, what, first=0):
    """Returns how many events there are."""
    written = first

    def write():
        nonlocal written
        pipeline.emit_many(range(written, written + 100), spread=KEYS)
        written += 100
        return until()

    wait_for(write, what)
    return written


@pytest.fixture
def wide(database, kafka):
    with Pipeline(database, kafka, topic=kafka.create_topic(partitions=48)) as pipeline:
        pipeline.init()
        yield pipeline


def test_the_pool_grows_with_the_distance_and_shrinks_again(wide, kafka):
    [proxy] = kafka.proxies
    proxy.cut()
    wide.start()
    wide.emit_many(range(KEYS), spread=KEYS)
    wide.records(KEYS)
    proxy.delay = 0.02
    written = keep_writing(wide, lambda: proxy.connections > 16, "the pool to grow", KEYS)
    proxy.delay = 0
    records = wide.records(written)
    assert len(records) == written
    assert numbers_by_key(records) == in_order(range(written), KEYS)
    wait_for(lambda: proxy.connections <= 4, "the pool to shrink")


@pytest.mark.refusals
def test_max_connections_holds_while_clients_are_replaced(wide, kafka):
    """Each client has two, as the bootstrap address is not the advertised one. A standby needs the last two."""
    [proxy] = kafka.proxies
    kafka.configure_topic(wide.topic, {"max.message.bytes": 2000})
    proxy.cut()
    proxy.peak_connections = 0
    proxy.delay = 0.005
    by_name = ["--brokers", kafka.bootstrap.replace("127.0.0.1", "localhost"), "-X", "broker.address.family=v4"]
    wide.start("--max-connections", "16", *by_name)
    wide.emit_many(range(6000), spread=KEYS)
    assert numbers_by_key(first_copies(wide.records(6000))) == in_order(range(6000), KEYS)
    assert 4 < proxy.peak_connections <= 16


@pytest.mark.refusals
def test_a_topic_with_tiny_batches(pipeline, kafka):
    kafka.configure_topic(pipeline.topic, {"max.message.bytes": 2000})
    pipeline.emit_many(range(48_000), spread=KEYS)
    pipeline.start()
    assert numbers_by_key(pipeline.records(48_000)) == in_order(range(48_000), KEYS)
    assert pipeline.dead_letters() == []


@pytest.mark.refusals
def test_ten_thousand_missing_topics(pipeline, kafka):
    pipeline.route_by_type()
    running = pipeline.start()
    pipeline.database.execute(
        """INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload)
           SELECT %s || '.' || n, 'a', 'OrderPlaced', jsonb_build_object('n', n) FROM generate_series(1, 10000) AS n""",
        [pipeline.topic],
    )
    pipeline.emit(0, aggregate_type=pipeline.topic)
    assert pipeline.numbers(1) == [0]
    held = "SELECT count(*) FROM outbox_dlq WHERE state = 'held'"
    running.wait_until(lambda: pipeline.database.value(held) == 10_000, "all to be held")

    for number in (17, 9001):
        assert pipeline.numbers(1, kafka.create_topic(f"{pipeline.topic}.{number}")) == [number]
    assert running.log.count("streaming") == 1


def test_nothing_goes_to_another_cluster_at_the_same_address(pipeline, kafka, three_brokers):
    [proxy] = kafka.proxies
    running = pipeline.start()
    pipeline.emit(1)
    pipeline.records(1)
    three_brokers.create_topic(pipeline.topic)
    home = proxy.target_port
    try:
        proxy.target_port = three_brokers.brokers[0].ports["CLIENT"]
        proxy.cut()
        running.wait_for_log("Kafka cluster")
        pipeline.emit(2)
        with Consumer(three_brokers.client_config, pipeline.topic) as consumer:
            stays(lambda: not consumer.drain() and not pipeline.dead_letters(), "the event waits", 2)
    finally:
        proxy.target_port = home
        proxy.cut()
    assert pipeline.numbers(2) == [1, 2]


@pytest.mark.refusals
def test_a_full_stuck_buffer_pauses_reading_and_order_holds(lopsided):
    assert lopsided.running.stop() == 0
    running = lopsided.start("--stuck-buffer", "1MB")
    lopsided.kafka.brokers[2].freeze()
    count = MANY // 2
    lopsided.emit_many(range(KEYS, KEYS + count), spread=KEYS, padding=1000)
    running.wait_for_log("fill --stuck-buffer")
    assert running.metric("outbox_stuck_buffer_bytes") >= running.metric("outbox_stuck_buffer_limit_bytes") == 1 << 20
    assert running.get("/readyz")[0] == 503

    lopsided.kafka.heal()
    assert numbers_by_key(first_copies(lopsided.records(KEYS + count))) == in_order(range(KEYS + count), KEYS)
    running.wait_for_metric("outbox_stuck_buffer_bytes", 0)
    assert lopsided.dead_letters() == []


@pytest.mark.refusals
def test_a_stuck_event_does_not_keep_a_recovery_from_streaming(lopsided):
    wait_for_watermark(lopsided)
    assert lopsided.running.stop() == 0
    lopsided.kafka.brokers[2].freeze()
    lopsided.emit_many(range(KEYS, 2 * KEYS), spread=KEYS)
    drop_slot(lopsided)
    running = lopsided.start()
    lopsided.emit_many(range(2 * KEYS, 3 * KEYS), spread=KEYS)
    running.wait_for_metric("outbox_events_delivered_total", 2 * (KEYS - lopsided.keys_of_the_first))
    assert lopsided.database.value("SELECT recovering FROM outbox.slots")

    lopsided.kafka.heal()
    running.wait_for_log(FINISHED)
    lopsided.wait_until_confirmed(lopsided.emit_tracked(3 * KEYS, "a0"))
    assert numbers_by_key(first_copies(lopsided.records(3 * KEYS + 1))) == in_order(range(3 * KEYS + 1), KEYS)
