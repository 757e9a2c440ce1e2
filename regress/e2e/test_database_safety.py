"""The shipper does not pile up WAL, keep the database busy, or stand in for a synchronous standby."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Writer, stays, wait_for
from harness.process import memory_of

WAL_SOURCES = pytest.mark.sources("decoder", "pgoutput")


@WAL_SOURCES
@pytest.mark.parametrize("elsewhere", [False, True], ids=["same database", "another database"])
def test_a_quiet_outbox_lets_wal_go(pipeline, postgres, elsewhere):
    pipeline.start()
    admin = postgres.admin
    first_segment = admin.value("SELECT pg_walfile_name(pg_current_wal_insert_lsn())")

    def segment_is_gone():
        noise.noise(10)
        admin.execute("CHECKPOINT")
        time.sleep(0.5)
        return first_segment not in admin.column("SELECT name FROM pg_ls_waldir()")

    with postgres.database() as other:
        noise = Writer(other if elsewhere else pipeline.database)
        wait_for(segment_is_gone, "the old WAL to be removed")
    assert pipeline.slot_state()["wal_status"] == "reserved"


def test_a_silent_walsender_is_asked_how_far_it_has_come(pipeline, postgres):
    """Unasked, it would tell only at the end of a long stretch of other tables' WAL, and the slot would stand still."""
    pipeline.database.execute(f"ALTER DATABASE {pipeline.database.name} SET log_min_messages = debug2")
    pipeline.start()
    request = re.compile(rf"\[{pipeline.slot_state()['active_pid']}\].*\(reply requested\)")
    wait_for(lambda: len(request.findall(postgres.log)) >= 2, "repeated requests")


@pytest.mark.sources
def test_an_idle_shipper_stops_writing(pipeline):
    pipeline.start()
    pipeline.emit(1)
    pipeline.records(1)

    def quiet_for_three_seconds():
        versions = "SELECT xmin::text FROM outbox.slots"
        before = pipeline.database.column(versions)
        time.sleep(3)
        return pipeline.database.column(versions) == before

    wait_for(quiet_for_three_seconds, "the shipper to leave its row alone", 30)


def test_the_walsender_does_not_grow_on_what_it_filters_out(pipeline):
    pipeline.database.execute("CREATE TABLE unrelated (n int)")
    pipeline.database.execute(f"ALTER DATABASE {pipeline.database.name} SET logical_decoding_work_mem = '1MB'")
    pipeline.start()
    walsender = pipeline.slot_state()["active_pid"]
    sizes = []
    for n in range(4):
        pipeline.database.execute("INSERT INTO unrelated SELECT generate_series(1, 200000)")
        pipeline.database.execute("""
            DO $$ BEGIN
                FOR i IN 1..5000 LOOP INSERT INTO unrelated VALUES (i); COMMIT; END LOOP;
                FOR i IN 1..100 LOOP
                    CREATE TABLE passing PARTITION OF outbox_events FOR VALUES FROM ('2001-01-01') TO ('2001-01-02');
                    INSERT INTO passing VALUES (DEFAULT, 'order', 'a', 'Old', '{}', '', '2001-01-01');
                    COMMIT;
                    DROP TABLE passing;
                    COMMIT;
                END LOOP;
            END $$
        """)
        assert len(pipeline.records(100 * (n + 1))) == 100 * (n + 1)
        sizes.append(memory_of(walsender, "RssAnon"))
    assert sizes[-1] - sizes[1] < 2 << 20, sizes


@WAL_SOURCES
@pytest.mark.parametrize("names", ["*", 'ANY 1 (replica, "outbox-shipper")'])
def test_it_never_releases_a_commit_that_waits_for_a_standby(pipeline, postgres, names):
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query LIKE 'INSERT%OrderPlaced%'"
    insert = """INSERT INTO outbox_events VALUES (DEFAULT, 'order', 'a', 'OrderPlaced', '{"n": 1}')"""
    with ThreadPoolExecutor() as pool, postgres.configured({"synchronous_standby_names": names}):
        pipeline.start(until="synchronous_standby_names")
        pool.submit(pipeline.database.execute, insert)
        wait_for(lambda: pipeline.database.value(waiting), "the commit to wait")
        stays(lambda: pipeline.database.value(waiting), "the commit waits", 2)
        assert pipeline.records() == []
    assert pipeline.numbers(1) == [1]


def test_it_stops_streaming_when_it_is_named_a_synchronous_standby_later(pipeline, postgres):
    running = pipeline.start()
    with postgres.configured({"synchronous_standby_names": "*"}):
        running.wait_for_log("synchronous_standby_names")
        wait_for(lambda: not pipeline.slot_state()["active"], "the stream to close")
    pipeline.emit(1)
    assert pipeline.numbers(1) == [1]
