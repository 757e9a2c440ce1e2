"""Child processes and scratch directories that never outlive the run."""

import contextlib
import os
import pwd
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeVar

from harness.waiting import DEADLINE, wait_for

T = TypeVar("T")
Command = Sequence[str | Path]

# The kernel sends the parent-death signal when the parent *thread* ends, so one lasting thread starts every child.
_launcher = ThreadPoolExecutor(max_workers=1, thread_name_prefix="launcher")


def interrupt_on_termination() -> None:
    """Makes SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that everything is cleaned up."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


def scratch_directory(name: str) -> tempfile.TemporaryDirectory[str]:
    """A temporary directory that other users, PostgreSQL's among them, can read."""
    directory = tempfile.TemporaryDirectory(prefix=f"outbox-{name}-", ignore_cleanup_errors=True)
    Path(directory.name).chmod(0o755)
    return directory


def unprivileged_user() -> pwd.struct_passwd:
    return pwd.getpwnam("nobody") if os.getuid() == 0 else pwd.getpwuid(os.getuid())


def without_root(command: Command) -> Command:
    if os.getuid() != 0:
        return command
    user = unprivileged_user()
    return [
        "setpriv",
        f"--reuid={user.pw_uid}",
        f"--regid={user.pw_gid}",
        "--clear-groups",
        "--pdeathsig=keep",
        *command,
    ]


def run(command: Command) -> str:
    """Runs a program to its end and returns its output. A failure quotes what it printed."""
    result = subprocess.run(command, capture_output=True, text=True, cwd="/", check=False)
    if result.returncode != 0:
        raise RuntimeError(f"{command} exited with {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stdout.strip()


def memory_of(pid: int, field: str) -> int:
    """A line of /proc/PID/status, such as VmHWM or RssAnon, in bytes."""
    lines = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(lines[field].split()[0]) * 1024


class Resource:
    """Something that `with` starts and closes, also when the start fails half-way."""

    def __init__(self) -> None:
        self.cleanup = contextlib.ExitStack()

    def open(self) -> None:
        """Does the work of entering, and registers its undoing with `cleanup`."""

    def close(self) -> None:
        self.cleanup.close()

    def scratch(self, name: str) -> Path:
        return Path(self.cleanup.enter_context(scratch_directory(name)))

    def __enter__(self) -> Self:
        try:
            self.open()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Process(Resource):
    """A running program. Its output is appended to `log_file`, and stdout to `output_file` instead if there is one.

    It gets `orphan_signal` from the kernel should the harness be killed outright.
    """

    def __init__(
        self,
        command: Command,
        log_file: Path,
        *,
        env: Mapping[str, str] | None = None,
        output_file: Path | None = None,
        orphan_signal: signal.Signals = signal.SIGKILL,
    ) -> None:
        super().__init__()
        self.log_file = log_file
        self.killed = False
        with log_file.open("ab") as log, (output_file or log_file).open("ab") as output:
            self._log_start = log.tell()
            self._child = _launcher.submit(
                lambda: subprocess.Popen(
                    ["setpriv", f"--pdeathsig={orphan_signal.name}", *command],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=log,
                    env=env,
                    cwd=log_file.parent,
                    start_new_session=True,
                )
            ).result()
        self.pid = self._child.pid
        self.cleanup.callback(self.kill)

    @property
    def status(self) -> int | None:
        """The exit status, the negated signal that ended it, or None while it runs."""
        return self._child.poll()

    @property
    def running(self) -> bool:
        return self.status is None

    @property
    def log(self) -> str:
        return self.log_file.read_bytes()[self._log_start :].decode(errors="replace")

    def signal(self, number: signal.Signals) -> None:
        self._child.send_signal(number)

    def wait(self, timeout: float = DEADLINE) -> int:
        return self._child.wait(timeout)

    def stop(self, timeout: float = DEADLINE) -> int:
        """Sends SIGTERM and returns the exit status."""
        self.signal(signal.SIGTERM)
        return self.wait(timeout)

    def kill(self) -> None:
        if self.running:
            self.killed = True
            self._child.kill()
            self.wait()

    def freeze(self) -> None:
        self.signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.signal(signal.SIGCONT)

    def peak_rss(self) -> int:
        return memory_of(self.pid, "VmHWM")

    def wait_until(
        self,
        condition: Callable[[], T | None],
        what: str,
        timeout: float = DEADLINE,
        ignore: type[Exception] | tuple[type[Exception], ...] = (),
    ) -> T:
        """Like `wait_for`, but gives up at once if the process ends. A failure quotes its log."""

        def check() -> T | None:
            status = self.status
            result = condition() if status is None else _last_look(condition)
            if not result and status is not None:
                raise AssertionError(f"exited with {status} before {what}:\n{self.log[-4000:]}")
            return result

        try:
            return wait_for(check, what, timeout, ignore)
        except TimeoutError as error:
            raise TimeoutError(f"{error}\n{self.log[-4000:]}") from None

    def wait_for_log(self, text: str, count: int = 1, timeout: float = DEADLINE) -> None:
        self.wait_until(lambda: self.log.count(text) >= count, f"{text!r} in the log", timeout)


def _last_look(condition: Callable[[], T | None]) -> T | None:
    with contextlib.suppress(Exception):
        return condition()
    return None
