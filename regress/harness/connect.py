"""A standalone Kafka Connect worker."""

import json
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.java import QUICK_JVM, Properties, java, write_properties
from harness.kafka import START_DEADLINE, Kafka
from harness.ports import HOST, free_port
from harness.process import Process, Resource

STRING_CONVERTER = "org.apache.kafka.connect.storage.StringConverter"


class Connect(Resource):
    """Runs one connector, whose jars are in the directory `plugin`. `worker` goes over the worker's defaults."""

    process: Process

    def __init__(
        self,
        kafka: Kafka,
        connector: Properties,
        *,
        plugin: Path | None = None,
        worker: Properties | None = None,
        jvm: Sequence[str] = QUICK_JVM,
    ) -> None:
        super().__init__()
        self.port = free_port()
        self._kafka = kafka
        self._connector = connector
        self._plugin = plugin
        self._worker = worker or {}
        self._jvm = jvm

    def open(self) -> None:
        self.directory = self.scratch("connect")
        plugins = self.directory / "plugins"
        plugins.mkdir()
        if self._plugin:
            (plugins / self._plugin.name).symlink_to(self._plugin)
        defaults = {
            "bootstrap.servers": self._kafka.bootstrap,
            "listeners": f"http://{HOST}:{self.port}",
            "key.converter": STRING_CONVERTER,
            "value.converter": STRING_CONVERTER,
            "offset.storage.file.filename": str(self.directory / "offsets"),
            "plugin.path": str(plugins),
            "plugin.discovery": "service_load",
        }
        self._files = [
            write_properties(self.directory / "worker.properties", {**defaults, **self._worker}),
            write_properties(self.directory / "connector.properties", self._connector),
        ]
        self.start()

    def start(self) -> None:
        """Returns when the connector's task runs. After `process.stop()`, it resumes from the stored offsets."""
        command = java(self._kafka.version, self._jvm, "org.apache.kafka.connect.cli.ConnectStandalone", *self._files)
        self.process = self.cleanup.enter_context(Process(command, self.directory / "connect.log"))
        self.process.wait_until(self._task_is_running, "the connector's task", START_DEADLINE, OSError)

    def status(self) -> Any:
        url = f"http://{HOST}:{self.port}/connectors/{self._connector['name']}/status"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as response:
            return json.load(response)

    def _task_is_running(self) -> bool:
        tasks = self.status()["tasks"]
        if failed := [task["trace"] for task in tasks if task["state"] == "FAILED"]:
            raise RuntimeError(f"the connector failed: {failed[0]}")
        return any(task["state"] == "RUNNING" for task in tasks)
