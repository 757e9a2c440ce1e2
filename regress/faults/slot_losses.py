"""The ways in which a slot is lost. Each returns once it is."""

from random import Random

import psycopg

from faults.stage import PATIENCE, Stage
from harness import Postgres, wait_for

EVICT = "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = %s"
DROP = "SELECT plugin, pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = %s"


def _has_slot(stage: Stage) -> bool:
    """Whether there is one that is neither invalid nor still being made."""
    query = "SELECT restart_lsn <= confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = %s"
    return bool(stage.database.value(query, [stage.slot]))


def _drop(stage: Stage) -> str:
    """Returns the slot's plugin. After an earlier loss it first waits for there to be a slot."""
    with stage.database.connect() as connection:

        def attempt() -> list[tuple[str, str]]:
            connection.execute(EVICT, [stage.slot])
            return connection.execute(DROP, [stage.slot]).fetchall()

        raced = (psycopg.errors.ObjectInUse, psycopg.errors.UndefinedObject)
        return wait_for(attempt, "the slot to be dropped", PATIENCE, raced)[0][0]


def drop_slot(stage: Stage, _rng: Random) -> None:
    _drop(stage)


def recreate_slot(stage: Stage, _rng: Random) -> None:
    """The shipper is kept away meanwhile, so that it finds a slot that merely looks sound."""
    while True:
        wait_for(lambda: _has_slot(stage), "a slot to replace", PATIENCE)
        stage.proxy.refuse()
        if _has_slot(stage):
            break
        stage.proxy.restore()
    stage.database.execute("SELECT pg_create_logical_replication_slot(%s, %s)", [stage.slot, _drop(stage)])
    stage.proxy.restore()


def invalidate_slot(stage: Stage, _rng: Random) -> None:
    before = stage.postgres.log.count("invalidating")

    def outrun_slot() -> bool:
        if _has_slot(stage):
            stage.database.execute("SELECT pg_switch_wal()")
            stage.database.execute("CHECKPOINT")
        # The log, as the shipper may replace the slot before it can be seen lost.
        return stage.postgres.log.count("invalidating") > before

    with stage.postgres.configured({"max_slot_wal_keep_size": 0}):
        wait_for(outrun_slot, "the slot to be invalidated", PATIENCE)


def promote_standby(stage: Stage, _rng: Random) -> None:
    standby = stage.cleanup.enter_context(stage.postgres.standby())
    streaming = "SELECT true FROM pg_stat_replication WHERE application_name = 'walreceiver' AND state = 'streaming'"
    wait_for(lambda: stage.postgres.admin.value(streaming), "the standby to catch up", PATIENCE)
    # A clean shutdown hands over all WAL, so that no commit is discarded.
    stage.postgres.stop("fast", PATIENCE)
    standby.promote()
    stage.move_to(standby)


def dump_and_restore(stage: Stage, _rng: Random) -> None:
    successor = stage.cleanup.enter_context(Postgres())
    restored = successor.create_database(stage.database.name)
    stage.postgres.stop("fast", PATIENCE)
    stage.postgres.configure({"default_transaction_read_only": "on"}, restart=True)
    dump = successor.directory / "dump.sql"
    stage.postgres.tool("pg_dump", "--no-sync", "--file", dump, stage.database.dsn())
    successor.tool("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", "--file", dump, restored.dsn())
    stage.move_to(successor)

    # Not through the proxy, which other faults may be cutting. A frozen instance can hold the lock for a while.
    def answered() -> bool:
        answer = ["init", "--ship-existing", "--dsn", restored.dsn()]
        return stage.shipper.command(*answer, status=None, timeout=PATIENCE).status == 0

    wait_for(answered, "init to take the answer", PATIENCE)
