"""A throwaway PostgreSQL cluster."""

import contextlib
import os
import shutil
import signal
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

import psycopg
from psycopg import sql

from harness import paths
from harness.database import Database
from harness.ports import HOST, free_port
from harness.process import Process, Resource, run, unprivileged_user, without_root
from harness.waiting import DEADLINE, wait_for

Settings = Mapping[str, str | int | None]
StopMode = Literal["smart", "fast", "immediate"]

STOP_SIGNALS = {"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": signal.SIGQUIT}
DEFAULT_SETTINGS: Settings = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "wal_level": "logical",
    "max_slot_wal_keep_size": "20GB",
    "max_replication_slots": 20,
    "max_wal_senders": 20,
    "max_prepared_transactions": 5,
    "timezone": "UTC",
    # Tests crash the server, never the machine. A benchmark turns this back on.
    "fsync": "off",
}


class Postgres(Resource):
    """`settings` go over the defaults; None leaves one out. The superuser is `postgres`, and loopback is trusted.

    The plugin is loaded from the build directory, unless `built_plugin` is false.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        pg_config: str = paths.PG_CONFIG,
        built_plugin: bool = True,
        primary: "Postgres | None" = None,
    ) -> None:
        super().__init__()
        self.pg_config = pg_config
        self.bindir = Path(run([pg_config, "--bindir"]))
        self.major = int(run([pg_config, "--version"]).split()[1].split(".")[0])
        self.port = free_port()
        self.admin = Database(self.port, "postgres")
        self.settings = dict(settings or {})
        self.launcher: list[str] = []  # a command that `start` runs the server under, such as valgrind
        self._built_plugin = built_plugin
        self._primary = primary
        self._frozen: list[int] = []
        self.process: Process | None = None

    def open(self) -> None:
        self.directory = self.scratch("postgres")
        self.data = self.directory / "data"
        user = unprivileged_user()
        os.chown(self.directory, user.pw_uid, user.pw_gid)
        if self._primary:
            source = self._primary.admin.dsn()
            self.tool("pg_basebackup", "-d", source, "-D", self.data, "-R", "--checkpoint=fast", "--no-sync")
        else:
            self.tool("initdb", "-D", self.data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "-N")
        self.settings = {**DEFAULT_SETTINGS, **self._provide_plugin(), "port": self.port, **self.settings}
        self._write_settings()
        self.cleanup.callback(self.stop, "immediate")
        self.start()

    def tool(self, name: str, *arguments: str | Path) -> str:
        """Runs one of this version's programs as the cluster's owner."""
        return run(without_root([self.bindir / name, *arguments]))

    def upgrade_from(self, old: "Postgres") -> None:
        """Moves another cluster's data into this empty one with pg_upgrade."""
        old.stop()
        self.stop()
        arguments: list[str | Path] = ["-b", old.bindir, "-d", old.data, "-D", self.data, "-U", "postgres", "--no-sync"]
        arguments += ["-p", str(old.port), "-P", str(self.port)]
        run(without_root(["env", "--chdir", self.directory, self.bindir / "pg_upgrade", *arguments]))
        self.start()

    def _provide_plugin(self) -> Settings:
        settings = {}
        if "output_plugin_libraries" in self.tool("postgres", "--describe-config") + self._sample_settings():
            settings["output_plugin_libraries"] = "pgoutput, test_decoding, outbox_decoder"
        built = paths.BUILD / f"pg{self.major}" / "outbox_decoder.so"
        if self._built_plugin and built.exists():
            # A copy, as the server's user may be unable to enter the source tree.
            Path(shutil.copy(built, self.directory)).chmod(0o755)
            settings["dynamic_library_path"] = f"{self.directory}:$libdir"
        return settings

    def _sample_settings(self) -> str:
        return (Path(run([self.pg_config, "--sharedir"])) / "postgresql.conf.sample").read_text()

    def _write_settings(self) -> None:
        quoted = {name: str(value).replace("'", "''") for name, value in self.settings.items() if value is not None}
        (self.data / "postgresql.conf").write_text("".join(f"{name} = '{text}'\n" for name, text in quoted.items()))

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.running

    @property
    def log(self) -> str:
        return (self.directory / "postgres.log").read_text(errors="replace")

    def start(self) -> None:
        """Returns when the server takes connections. Does nothing if it is running."""
        if self.running:
            return
        command = without_root([*self.launcher, self.bindir / "postgres", "-D", self.data])
        self.process = Process(command, self.directory / "postgres.log", orphan_signal=signal.SIGQUIT)
        self.process.wait_until(lambda: self.admin.value("SELECT true"), "PostgreSQL", 180, psycopg.OperationalError)

    def stop(self, mode: StopMode = "fast", timeout: float = DEADLINE) -> None:
        """Raises subprocess.TimeoutExpired if the shutdown does not complete."""
        if self.process:
            self.thaw()
            self.process.signal(STOP_SIGNALS[mode])
            self.process.wait(timeout)

    def restart(self, mode: StopMode = "fast") -> None:
        self.stop(mode)
        self.start()

    def configure(self, settings: Settings, *, restart: bool = False) -> None:
        """Changes postgresql.conf, and returns when new connections see it."""
        self.settings.update(settings)
        self._write_settings()
        if restart:
            self.restart()
            return
        loaded = self.admin.value("SELECT pg_conf_load_time()")
        self.admin.execute("SELECT pg_reload_conf()")
        wait_for(lambda: self.admin.value("SELECT pg_conf_load_time()") > loaded, "the reload")

    @contextlib.contextmanager
    def configured(self, settings: Settings) -> Iterator[None]:
        """Applies reloadable settings for the length of a `with` block."""
        before = {name: self.settings.get(name) for name in settings}
        self.configure(settings)
        try:
            yield
        finally:
            self.start()
            self.configure(before)

    def freeze(self) -> None:
        """Suspends the postmaster and all its children."""
        assert self.process
        self.process.freeze()
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text()
        self._frozen = [self.process.pid, *map(int, children.split())]
        self._signal_frozen(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal_frozen(signal.SIGCONT)
        self._frozen = []

    def _signal_frozen(self, number: signal.Signals) -> None:
        for pid in reversed(self._frozen):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def standby(self, settings: Settings | None = None) -> "Postgres":
        """A streaming standby of this server, to be entered with `with`."""
        own = {"port", "dynamic_library_path"}
        inherited = {name: value for name, value in self.settings.items() if name not in own}
        return Postgres(
            {**inherited, **(settings or {})}, pg_config=self.pg_config, built_plugin=self._built_plugin, primary=self
        )

    def catch_up(self) -> None:
        """Waits until this standby has replayed all that its primary has flushed."""
        assert self._primary
        position = self._primary.admin.value("SELECT pg_current_wal_flush_lsn()")
        wait_for(lambda: self.admin.value("SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", [position]), "the standby")

    def promote(self) -> None:
        if not self.admin.value("SELECT pg_promote()"):
            raise TimeoutError("the standby was not promoted")

    def create_database(self, name: str | None = None, encoding: str = "UTF8") -> Database:
        name = name or f"test_{uuid.uuid4().hex[:12]}"
        create = sql.SQL("CREATE DATABASE {} TEMPLATE template0 ENCODING {}")
        self.admin.execute(create.format(sql.Identifier(name), encoding))
        return Database(self.port, name)

    def drop_database(self, database: Database) -> None:
        """Drops it with its slots, whoever is connected."""

        def drop() -> bool:
            in_use = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s"
            self.admin.execute(in_use, [database.name])
            self.admin.execute(sql.SQL("DROP DATABASE {} (FORCE)").format(sql.Identifier(database.name)))
            return True

        wait_for(drop, f"{database.name} to be dropped", ignore=psycopg.errors.ObjectInUse)

    @contextlib.contextmanager
    def database(self, encoding: str = "UTF8") -> Iterator[Database]:
        """A fresh database for the length of a `with` block, which leaves the server running."""
        database = self.create_database(encoding=encoding)
        try:
            yield database
        finally:
            self.thaw()
            self.start()
            self.drop_database(database)
