"""Memory stays bounded, and the slot keeps moving, whatever the size of a transaction or a value."""

import time

import pytest

from harness import wait_for

MEMORY_LIMIT = 64 << 20
WAL_SOURCES = pytest.mark.sources("decoder", "pgoutput")


def expect_in_order(pipeline, count, timeout):
    """Reads events 0..count-1 of one aggregate without keeping them."""
    consumer, expected, deadline = pipeline.consumer(), 0, time.monotonic() + timeout
    while expected < count:
        assert time.monotonic() < deadline, f"only {expected} events arrived"
        for record in consumer.poll():
            assert record.n == expected
            expected += 1


def assert_small(running):
    assert running.sanitized or running.peak_rss() < MEMORY_LIMIT


@WAL_SOURCES
@pytest.mark.parametrize("count", [200_000, pytest.param(1_000_000, marks=pytest.mark.soak)])
def test_kafka_pauses_in_a_large_transaction(pipeline, postgres, kafka, count):
    with postgres.configured({"wal_sender_timeout": "3s"}):
        running = pipeline.start()
        walsender = pipeline.slot_state()["active_pid"]
        with kafka.unreachable():
            pipeline.emit_many(range(count), padding=300)
            # Longer than the server's timeout and the shipper's own.
            wait_for(lambda: running.metric("outbox_oldest_undelivered_age_seconds") > 13, "a long pause")
        expect_in_order(pipeline, count, timeout=200)
        assert pipeline.slot_state()["active_pid"] == walsender
    assert_small(running)


@pytest.mark.sources
@pytest.mark.parametrize("count", [1000, pytest.param(12_000, marks=pytest.mark.soak)])
def test_many_large_events_in_one_transaction(pipeline, postgres, count):
    pipeline.database.execute(f"ALTER DATABASE {pipeline.database.name} SET logical_decoding_work_mem = '64kB'")
    running = pipeline.start()
    pipeline.emit_many(range(count), padding=100_000)
    expect_in_order(pipeline, count, timeout=250)
    assert_small(running)
    spilled = postgres.data / "pg_replslot" / pipeline.slot
    wait_for(lambda: not list(spilled.glob("*.spill")), "the spill files to go")


@pytest.mark.sources("decoder", "poll")
def test_a_value_too_large_to_print_does_not_block_the_stream(pipeline):
    running = pipeline.start()
    pipeline.emit(1, "giant", payload="[" + ",".join(["1e100000"] * 11_000) + "]")
    pipeline.emit(2)
    assert pipeline.numbers(1, timeout=200) == [2]
    [row] = pipeline.wait_for_dead_letters("failed", timeout=200)
    assert (row["aggregate_id"], row["payload"], row["payload_omitted"]) == ("giant", None, True)
    assert_small(running)
