"""What trouble costs the events that have no part in it, and how the cost of dead letters grows."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial

from bench import Figures, Table
from bench.measure import cpu_seconds, latency_figures
from bench.rig import Rig
from harness import Pipeline, ShipperProcess, wait_for
from harness.events import STRICT_TOPIC_LIMIT, TOO_LARGE

PATIENCE = 600
# The first `failed` rows each stop an aggregate, and the others are held behind them in turn.
DEAD_LETTERS = """
    INSERT INTO outbox_dlq (slot, event_id, aggregate_id, topic, payload, headers, state, attempts, error,
                            aggregate_key, identity)
    SELECT %(slot)s, n, key, %(topic)s, json_build_object('n', n), jsonb_build_object('event_id', n::text),
           CASE WHEN n <= %(failed)s THEN 'failed' ELSE 'held' END, 0, '[]', key::bytea, int4send(n)
    FROM generate_series(1, %(rows)s::int) n, concat(n %% %(failed)s) key
"""

# Writes what stands ahead of the healthy event: sick events, or as many healthy ones of the same size.
Obstacle = Callable[[Pipeline, bool], None]


@contextlib.contextmanager
def _pipeline(rig: Rig, source: str = "decoder") -> Iterator[Pipeline]:
    with rig.postgres.database() as database, Pipeline(database, rig.kafka, source) as pipeline:
        pipeline.shipper.options["brokers"] = rig.kafka.bootstrap
        pipeline.route_by_type()
        pipeline.init()
        yield pipeline


def _wait_of_healthy_event(pipeline: Pipeline, running: ShipperProcess) -> Figures:
    """From its commit to its append."""
    pipeline.emit(0, "bystander", aggregate_type=pipeline.topic)
    committed = time.time()
    [record] = pipeline.records(1, timeout=PATIENCE)
    return {"wait_s": max(0, record.timestamp_ms / 1000 - committed), "resident_mb": running.peak_rss() / 1e6}


def _poison(count: int, aggregates: int, size: int, pipeline: Pipeline, sick: bool) -> None:
    limit = STRICT_TOPIC_LIMIT if sick else 4 << 20
    topic = pipeline.kafka.create_topic(config={"max.message.bytes": limit})
    pipeline.emit_many(range(count), spread=aggregates, padding=size, aggregate_type=topic)


def _missing_topic(count: int, pipeline: Pipeline, sick: bool) -> None:
    topic = f"{pipeline.topic}.missing" if sick else pipeline.kafka.create_topic()
    pipeline.emit_many(range(count), spread=count, padding=350, aggregate_type=topic)


def _missing_topics(count: int, pipeline: Pipeline, sick: bool) -> None:
    if not sick:
        _missing_topic(count, pipeline, sick)
        return
    pipeline.database.execute(
        """INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload)
           SELECT concat(%s::text, '.', n), n, 'OrderPlaced', to_jsonb(repeat('x', 350))
           FROM generate_series(1, %s::int) n""",
        [pipeline.topic, count],
    )


def _behind(rig: Rig, obstacle: Obstacle, *arguments: str) -> Figures:
    runs = {}
    for sick in (False, True):
        with _pipeline(rig) as pipeline:
            running = pipeline.start(*arguments)
            obstacle(pipeline, sick)
            runs[sick] = _wait_of_healthy_event(pipeline, running)
    return runs[True] | {"control_s": runs[False]["wait_s"]}


def _behind_locked_row(rig: Rig) -> Figures:
    with _pipeline(rig, "poll") as pipeline, pipeline.database.connect() as locker:
        pipeline.emit_many(range(1000), spread=1000, aggregate_type=rig.kafka.create_topic())
        locker.execute(f"BEGIN; SELECT FROM {pipeline.table} LIMIT 1 FOR UPDATE")
        running = pipeline.start()
        running.wait_for_metric("outbox_events_delivered_total", 1000)
        return _wait_of_healthy_event(pipeline, running)


def _add_dead_letters(pipeline: Pipeline, rows: int, failed: int) -> None:
    values = {"slot": pipeline.slot, "topic": pipeline.kafka.create_topic(), "rows": rows, "failed": failed}
    pipeline.database.execute(DEAD_LETTERS, values)


def _beside_held_rows(rig: Rig) -> Figures:
    """The time in all is that of retrying one failed row, with the rows behind it."""
    with _pipeline(rig) as pipeline:
        _add_dead_letters(pipeline, rig.events(8_000_000), 500)
        running = pipeline.start()
        # The stream first has to pass the gigabytes of WAL that adding the rows wrote.
        written = pipeline.database.value("SELECT pg_current_wal_lsn()::text")
        passed = "SELECT confirmed_flush_lsn >= %s::pg_lsn FROM pg_replication_slots WHERE slot_name = %s"
        wait_for(lambda: pipeline.database.value(passed, [written, pipeline.slot]), "the stream", timeout=PATIENCE)
        figures = _wait_of_healthy_event(pipeline, running)
        began = time.monotonic()
        pipeline.shipper.command("dlq", "retry", "1", timeout=PATIENCE)
        return figures | {"total_s": time.monotonic() - began}


def bystanders(rig: Rig) -> Table:
    """How long one healthy event for another topic waits behind trouble, and behind as much that is healthy."""
    skip = ("--on-poison", "skip")
    return {
        "100 poison events of 1.5 MB": _behind(rig, partial(_poison, rig.events(100), 100, 1_500_000)),
        "300 poison events of one aggregate, skipped": _behind(rig, partial(_poison, 300, 1, TOO_LARGE), *skip),
        "10,000 missing topics": _behind(rig, partial(_missing_topics, rig.events(10_000))),
        "130,000 aggregates of a missing topic": _behind(rig, partial(_missing_topic, rig.events(130_000))),
        "A locked row of a polled table": _behind_locked_row(rig),
        "8,000,000 held rows behind 500 failed ones": _beside_held_rows(rig),
    }


def _discard(rig: Rig, scale: int) -> float:
    with _pipeline(rig) as pipeline:
        _add_dead_letters(pipeline, rig.events(20_200) * scale, 200 * scale)
        began = time.monotonic()
        pipeline.shipper.command("dlq", "discard", *map(str, range(1, 30 * scale + 1)))
        return time.monotonic() - began


def _resend_beside_snapshot(rig: Rig, scale: int) -> float:
    """CPU seconds of the backend that resends."""
    rows = rig.events(50_000) * scale
    resender = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND query ~ '^SELECT outbox.dlq_w'"
    with _pipeline(rig) as pipeline, pipeline.database.connect() as reader:
        _add_dead_letters(pipeline, rows, 2)
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM outbox.slots")
        running = pipeline.start()
        pipeline.database.execute("SELECT outbox.dlq_retry(1, 2)")
        backend = wait_for(lambda: pipeline.database.value(resender), "the first write")
        running.wait_for_metric("outbox_events_delivered_total", rows, PATIENCE)
        return cpu_seconds(backend)


def dead_letter_costs(rig: Rig) -> Table:
    """Each at one size and at ten times that."""
    jobs = {
        "`dlq discard` of 30 ids among 20,200 rows": _discard,
        "Database CPU to resend 50,000 rows beside an open snapshot": _resend_beside_snapshot,
    }
    return {label: {"small_s": job(rig, 1), "large_s": job(rig, 10)} for label, job in jobs.items()}


def _delays_after_commit(rig: Rig, source: str) -> Figures:
    count = rig.events(5000)
    with _pipeline(rig, source) as pipeline, pipeline.database.connect() as writer:
        pipeline.start()
        returned = []
        for n in range(count):
            pipeline.emit(n, str(n), aggregate_type=pipeline.topic, connection=writer)
            returned.append(time.time())
        # The broker's stamp is cut off at the millisecond.
        delays = [(record.timestamp_ms + 0.5) / 1000 - returned[record.n] for record in pipeline.records(count)]
    return {"order_rate": count / (returned[-1] - returned[0])} | latency_figures(delays[count // 10 :])


def synchronous_standby(rig: Rig) -> Table:
    """From the return of the writer's COMMIT to the append, with one writer that never pauses."""
    table: Table = {}
    with rig.postgres.standby():
        for source in ("decoder", "pgoutput"):
            table[f"`{source}`, asynchronous standby"] = _delays_after_commit(rig, source)
            with rig.postgres.configured({"synchronous_standby_names": "walreceiver"}):
                table[f"`{source}`, synchronous standby"] = _delays_after_commit(rig, source)
    return table
