"""A stream that PostgreSQL cannot decode, and servers and plugins that must not be asked to."""

import pytest

from advice import refusal, run_command, status
from harness import Pipeline, Postgres, paths, wait_for
from losses import FINISHED
from replication_proxy import UNDECODABLE, ReplicationProxy

RENAMES = "ALTER TABLE own RENAME TO aside; ALTER TABLE aside RENAME TO own;" * 60


def emit_around_the_error(pipeline):
    pipeline.emit(0)
    pipeline.emit(1, UNDECODABLE)
    pipeline.emit(2)


def server_of(release):
    return Postgres(pg_config=str(paths.TOOLS / f"postgresql-{release}/bin/pg_config"))


def test_the_prefilter_is_left_out_and_comes_back(pipeline):
    emit_around_the_error(pipeline)
    with ReplicationProxy(pipeline, blames_prefilter=True) as proxy:
        running = pipeline.start(until="trying without the prefilter")
        pipeline.records(3)
        pipeline.emit(3)
        wait_for(lambda: proxy.prefiltered[-2:] == [False, True], "the prefilter to come back")
        pipeline.emit(4)
        assert sorted(record.n for record in pipeline.records(5)) == [0, 1, 2, 3, 4]
        assert FINISHED not in running.log
        assert status(pipeline)["decoding_error"] is None
        assert running.stop() == 0


@pytest.mark.sources("decoder", "pgoutput")
def test_an_error_that_stays_is_healed_from_the_table(pipeline, source):
    emit_around_the_error(pipeline)
    with ReplicationProxy(pipeline) as proxy:
        running = pipeline.start(until=FINISHED)
        pipeline.emit(3)
        assert sorted(pipeline.numbers(4)) == [0, 1, 2, 3]
        assert "cannot decode it: unexpected state" in running.log
        assert (False in proxy.prefiltered) == (source == "decoder")
        assert proxy.prefiltered[-1]
        assert status(pipeline)["possible_loss"] is None


def test_where_rows_are_deleted_it_asks_first(pipeline, database):
    pipeline.emit(-1)
    database.execute("DELETE FROM outbox_events")
    emit_around_the_error(pipeline)
    with ReplicationProxy(pipeline) as proxy:
        running = pipeline.start(until=None)
        question = refusal(running, "cannot decode it")
        assert "cannot decode it" in pipeline.shipper.command("check", status=1).text
        assert "unexpected state" in pipeline.shipper.command("status").output

        tries = len(proxy.prefiltered)
        database.execute("UPDATE outbox.slots SET decoding_error_at = now() - interval '2 minutes'")
        wait_for(lambda: len(proxy.prefiltered) > tries, "decoding to be tried again")
        refusal(running, "cannot decode it")
        assert FINISHED not in running.log
        run_command(pipeline, question)
        assert sorted(pipeline.numbers(4)) == [-1, 0, 1, 2]


def test_a_plugin_that_is_older_than_the_shipper(pipeline):
    pipeline.emit(1)
    with ReplicationProxy(pipeline, unknown_option=True) as proxy:
        refusal(pipeline.start(until=None), "install the plugin of release")
        assert "the plugin is older" in pipeline.shipper.command("check", status=1).text
        proxy.unknown_option = False
        assert pipeline.numbers(1) == [1]


@pytest.mark.ci
def test_postgresqls_own_error_is_healed(kafka):
    with server_of("17.6") as server, Pipeline(server.create_database(), kafka) as pipeline:
        database = pipeline.database
        database.execute("CREATE TABLE own (id bigserial PRIMARY KEY, aggregate_id text, payload jsonb)")
        pipeline.use_table("public.own")
        pipeline.init()
        with database.connect() as connection:
            connection.execute(f"BEGIN; SAVEPOINT s; {RENAMES} ROLLBACK TO s; CREATE TEMP TABLE t ()")
            pipeline.writer.insert(connection, aggregate_id="a", payload='{"n": 1}')
            database.execute("VACUUM (INDEX_CLEANUP ON) pg_class")
            connection.execute(f"{RENAMES} COMMIT")
        running = pipeline.start(until=FINISHED)
        pipeline.writer.insert(aggregate_id="a", payload='{"n": 2}')
        assert pipeline.numbers(2) == [1, 2]
        assert "unexpected duplicate" in running.log


@pytest.mark.ci
def test_an_old_minor_release_is_refused_and_pgoutput_works(kafka):
    with server_of("17.5") as server, Pipeline(server.create_database(), kafka) as pipeline:
        assert "17.6 or later" in pipeline.shipper.command("check", status=1).output
        message = pipeline.shipper.command("init", status=2).log
        assert pipeline.slot_state() is None
        run_command(pipeline, message)
        pipeline.start("--source", "pgoutput")
        pipeline.emit(1)
        assert pipeline.numbers(1) == [1]
