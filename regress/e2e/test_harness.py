"""The harness itself: the other tests lean on its faults being real and on its alarms going off."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness import Proxy, Shipper, free_port, paths, scratch_directory, wait_for
from harness.ports import HOST, is_listening

HOLD_A_SERVER = """
import time, harness
harness.interrupt_on_termination()
with harness.Postgres() as server:
    print(server.port, server.directory, flush=True)
    time.sleep(300)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_servers_end_with_the_run(number, shared_tmp):
    env = {**os.environ, "PYTHONPATH": str(paths.ROOT / "regress"), "TMPDIR": shared_tmp}
    with subprocess.Popen([sys.executable, "-c", HOLD_A_SERVER], env=env, stdout=subprocess.PIPE, text=True) as run:
        port, directory = run.stdout.readline().split()
        run.send_signal(number)
    wait_for(lambda: not is_listening(int(port)), "the server to end")
    assert Path(directory).exists() == (number == signal.SIGKILL)


@pytest.fixture
def shared_tmp():
    with scratch_directory("harness") as directory:
        yield directory


@pytest.mark.parametrize("script", ["kill -SEGV $$", "echo '==1==ERROR: LeakSanitizer: detected memory leaks' >&2"])
def test_a_crash_or_a_sanitizer_report_fails_the_test(script):
    with pytest.raises(AssertionError, match="crashed"), Shipper(binary=Path("/bin/sh")) as shipper:
        shipper.command("-c", script, status=None)


def test_a_black_hole_passes_neither_data_nor_a_close():
    port = free_port()
    with socket.create_server((HOST, port)) as listener, Proxy(port) as proxy:
        client = socket.create_connection((HOST, proxy.port))
        with client, listener.accept()[0] as server:
            client.sendall(b"before")
            assert server.recv(100) == b"before"
            proxy.black_hole()
            client.sendall(b"after")
            client.close()
            server.settimeout(0.5)
            with pytest.raises(TimeoutError):
                server.recv(100)
        proxy.refuse()
        assert not is_listening(proxy.port)
