"""Building images and running them without a container engine."""

import json
import os
import shlex
import signal
from pathlib import Path
from typing import Any

from harness import paths
from harness.ports import HOST
from harness.process import Command, Process, Resource, run

BASE = "localhost/debian-13"

# What a container runtime does, less the network namespace: a root of its own, in which the command is PID 1.
# A change of user clears the signal that ends it with `unshare`, unless setpriv keeps it.
ENTER = """#!/bin/sh
exec unshare --pid --ipc --mount --kill-child sh -ec '
    root=$1 shared=$2 mode=$3 user=$4
    shift 4
    mount --bind -o "$mode" "$root" "$root"
    mount --bind -o ro "$shared" "$root/mnt"
    mount --rbind /dev "$root/dev"
    mount -t proc proc "$root/proc"
    export PATH=/usr/sbin:/usr/bin
    unset HOME
    exec chroot "$root" setpriv --reuid="${{user%:*}}" --regid="${{user#*:}}" --clear-groups --pdeathsig=keep "$@"
' enter {} "$@"
"""


def pid_1_of(unshare: Process) -> Path:
    """The /proc entry of the command that `unshare --pid` runs."""
    [child] = Path(f"/proc/{unshare.pid}/task/{unshare.pid}/children").read_text().split()
    entry = Path("/proc", child)
    assert f"NSpid:\t{child}\t1\n" in (entry / "status").read_text()
    return entry


def stop_pid_1(unshare: Process) -> int:
    """Sends that command SIGTERM, and returns its exit status."""
    os.kill(int(pid_1_of(unshare).name), signal.SIGTERM)
    return unshare.wait()


class Images(Resource):
    """A Buildah store that starts with BASE. The directory `shared` is /mnt in every container. Needs root."""

    def open(self) -> None:
        self._directory = self.scratch("images")
        self.shared = self.scratch("shared")
        self._buildah = ["buildah", f"--root={self._directory}/store", f"--runroot={self._directory}/run"]
        self.cleanup.callback(self.buildah, "rm", "--all")
        container = self.create("scratch")
        self.buildah("add", container, paths.TOOLS / "debian-13", "/")
        self.buildah("commit", container, BASE)

    def buildah(self, *arguments: str | Path) -> str:
        return run([*self._buildah, *arguments])

    def make(self, target: str, *variables: str) -> None:
        build = shlex.join([*self._buildah, "build", "--isolation=chroot"])
        run(["make", "-C", paths.ROOT, target, f"CONTAINER_BUILD={build}", *variables])

    def create(self, image: str) -> str:
        return self.buildah("from", "--pull-never", image)

    def config(self, image: str) -> Any:
        return json.loads(self.buildah("inspect", "--type=image", image))["OCIv1"]["config"]

    def root(self, container: str) -> Path:
        return Path(self.buildah("mount", container))

    def shell(self, container: str, script: str) -> str:
        """Runs a script as root, with the source tree at /src."""
        options = [
            f"--volume={paths.ROOT}:/src:ro",
            f"--volume={self.shared}:/mnt",
            "--env=DEBIAN_FRONTEND=noninteractive",
        ]
        return self.buildah("run", "--isolation=chroot", *options, container, "--", "sh", "-ec", script)

    def launcher(self, container: str, command: Command, user: str = "0:0", mode: str = "rw") -> Path:
        """A program that runs the command, and any further arguments, in the container."""
        root = self.root(container)
        (root / "etc/hosts").write_text(f"{HOST} localhost {os.uname().nodename}\n")
        arguments = [root, self.shared, mode, user, *command]
        program = self.scratch("launcher") / "enter"
        program.write_text(ENTER.format(shlex.join(map(str, arguments))))
        program.chmod(0o755)
        return program
