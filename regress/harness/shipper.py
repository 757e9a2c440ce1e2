"""Running outbox-shipper."""

import http.client
import itertools
import os
import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import paths
from harness.ports import HOST, free_port
from harness.process import Command, Process, Resource
from harness.waiting import DEADLINE

SANITIZER_REPORT = re.compile(r"ERROR: \w+Sanitizer|runtime error:|GLib-CRITICAL")
CRASH_SIGNALS = {
    signal.SIGSEGV,
    signal.SIGABRT,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGTRAP,
    signal.SIGPIPE,
}


class ShipperProcess(Process):
    """One invocation. `log` is its stderr and `output` its stdout."""

    def __init__(self, command: Command, files: Path, env: Mapping[str, str], port: int | None) -> None:
        self.command = command
        self.port = port
        self._output_file = files.with_suffix(".out")
        super().__init__(command, files.with_suffix(".log"), env=env, output_file=self._output_file)

    @property
    def output(self) -> str:
        return self._output_file.read_text(errors="replace")

    @property
    def text(self) -> str:
        """All that it has printed, on either stream."""
        return self.output + self.log

    @property
    def crashed(self) -> bool:
        return -(self.status or 0) in CRASH_SIGNALS or bool(SANITIZER_REPORT.search(self.log))

    @property
    def sanitized(self) -> bool:
        """Whether it runs under ASan, whose own memory swamps the shipper's."""
        return b"__asan_init" in Path(f"/proc/{self.pid}/exe").read_bytes()

    def get(self, path: str) -> tuple[int, str]:
        connection = http.client.HTTPConnection(HOST, self.port, timeout=DEADLINE)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def metric(self, name: str, **labels: str) -> float | None:
        """The sum of the samples that have these labels, or None if there is none."""
        samples = re.findall(rf"^{re.escape(name)}(\{{.*\}})? (\S+)$", self.get("/metrics")[1], re.MULTILINE)
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        values = [float(value) for found, value in samples if all(label in found for label in wanted)]
        return sum(values) if values else None

    def wait_for_metric(self, name: str, value: float, timeout: float = DEADLINE, **labels: str) -> None:
        self.wait_until(lambda: self.metric(name, **labels) == value, f"{name}{labels} = {value}", timeout, OSError)


class Shipper(Resource):
    """Runs commands with shared `options`, such as {"dsn": ...}, which may be changed at any time.

    An option among a command's own arguments replaces the shared one. Closing kills what still runs, and fails
    if any invocation crashed or printed a sanitizer's report.
    """

    def __init__(self, options: Mapping[str, str] | None = None, *, binary: Path = paths.SHIPPER) -> None:
        super().__init__()
        self.options = dict(options or {})
        self.binary = binary
        self.processes: list[ShipperProcess] = []
        self._serial = itertools.count()

    def open(self) -> None:
        self.directory = self.scratch("shipper")
        self.cleanup.callback(self._fail_on_crash)

    def spawn(
        self, *arguments: str, env: Mapping[str, str] | None = None, wrapper: Sequence[str] = ()
    ) -> ShipperProcess:
        """Starts any command in the background, under `wrapper` if given. A `run` gets a port of its own."""
        port = free_port() if arguments[:1] == ("run",) else None
        options = {**({"listen": f"{HOST}:{port}"} if port else {}), **self.options}
        shared = [f"--{name}={value}" for name, value in options.items() if f"--{name}" not in arguments]
        command: Command = [*wrapper, self.binary, *arguments, *shared]
        files = self.directory / str(next(self._serial))
        process = ShipperProcess(command, files, {**self._environment(), **(env or {})}, port)
        self.processes.append(self.cleanup.enter_context(process))
        return process

    def command(
        self, *arguments: str, status: int | None = 0, env: Mapping[str, str] | None = None, timeout: float = 90
    ) -> ShipperProcess:
        """Runs a command to its end, and fails unless it exits with `status`. None accepts any."""
        process = self.spawn(*arguments, env=env)
        actual = process.wait(timeout)
        if status is not None and actual != status:
            raise AssertionError(f"{arguments} exited with {actual}, not {status}:\n{process.text}")
        return process

    def start(
        self, *arguments: str, until: str | None = "streaming", env: Mapping[str, str] | None = None
    ) -> ShipperProcess:
        """Starts `run`, and waits for `until` in its log."""
        process = self.spawn("run", *arguments, env=env)
        if until:
            process.wait_for_log(until)
        return process

    def report(self) -> str:
        """The end of each invocation's log."""
        return "".join(
            f"$ {' '.join(map(str, process.command))}  [status {process.status}]\n{process.log[-6000:]}"
            for process in self.processes[-12:]
        )

    def _environment(self) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if not name.startswith(("OUTBOX_", "PG"))}
        env.setdefault("UBSAN_OPTIONS", "print_stacktrace=1")
        env.setdefault("LSAN_OPTIONS", f"suppressions={Path(__file__).with_name('leaks.supp')}:print_suppressions=0")
        # Before 2.76 GLib pools small blocks, which hides their misuse from ASan.
        if b"__asan_init" in self.binary.read_bytes():
            env["G_SLICE"] = "always-malloc"
        if paths.LIBRDKAFKA_DIR:
            env["LD_LIBRARY_PATH"] = paths.LIBRDKAFKA_DIR
        return env

    def _fail_on_crash(self) -> None:
        for process in self.processes:
            if process.crashed:
                raise AssertionError(f"{process.command} crashed (status {process.status}):\n{process.log[-12000:]}")
