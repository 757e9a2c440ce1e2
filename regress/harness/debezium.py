"""Debezium's PostgreSQL connector and outbox router, on a Kafka Connect worker."""

import contextlib
import json
import urllib.request
from collections.abc import Iterator, Sequence
from typing import Any

from psycopg import sql

from harness import paths
from harness.connect import Connect
from harness.database import Database
from harness.java import QUICK_JVM, Properties, java
from harness.kafka import START_DEADLINE, Kafka
from harness.ports import HOST
from harness.process import Process

DEBEZIUM_VERSION = "3.8.0.Final"


def create_publication(database: Database, name: str, table: str) -> None:
    """It must be older than the slots that are read through it."""
    create = "CREATE PUBLICATION {} FOR TABLE {} WITH (publish = 'insert', publish_via_partition_root = true)"
    database.execute(sql.SQL(create).format(sql.Identifier(name), sql.Identifier(*table.split("."))))


def outbox_connector(database: Database, table: str, slot: str, publication: str) -> Properties:
    """The least that routes an outbox, given its slot and publication. The router's settings are transforms.outbox.*"""
    return {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "database.hostname": HOST,
        "database.port": database.port,
        "database.user": "postgres",
        "database.dbname": database.name,
        "topic.prefix": slot,
        "plugin.name": "pgoutput",
        "slot.name": slot,
        "publication.name": publication,
        "publication.autocreate.mode": "disabled",
        "table.include.list": table,
        "snapshot.mode": "no_data",
        "transforms": "outbox",
        "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
    }


class Debezium(Connect):
    """A worker that starts empty. Connectors come and go without a new JVM."""

    def __init__(self, kafka: Kafka, *, worker: Properties | None = None, jvm: Sequence[str] = QUICK_JVM) -> None:
        plugin = paths.TOOLS / f"debezium-{DEBEZIUM_VERSION}"
        if not plugin.is_dir():
            raise FileNotFoundError(f"{plugin} is missing: run regress/harness/install.sh debezium")
        super().__init__(kafka, {}, plugin=plugin, worker=worker, jvm=jvm)

    def start(self) -> None:
        main = "org.apache.kafka.connect.cli.ConnectStandalone"
        command = java(self._kafka.version, self._jvm, main, self.directory / "worker.properties")
        self.process = self.cleanup.enter_context(Process(command, self.directory / "connect.log"))
        self.process.wait_until(lambda: self.request("GET", "/connectors") == [], "Connect", START_DEADLINE, OSError)

    def request(self, method: str, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://{HOST}:{self.port}{path}", data, headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            return json.loads(response.read() or b"null")

    @contextlib.contextmanager
    def connector(self, settings: Properties) -> Iterator[None]:
        """Runs a connector, named like its slot, for the length of a `with` block. Its offsets outlive it."""
        path = f"/connectors/{settings['slot.name']}"
        self.request("PUT", f"{path}/config", {name: str(value) for name, value in settings.items()})
        try:
            yield
        finally:
            self.request("DELETE", path)
