"""The demo tells its story, on the embedded broker and on a real one."""

import os
import re
import subprocess
import sys

import pytest

from harness import paths


@pytest.mark.parametrize("real_broker", [False, True])
def test_demo_shows_events_arriving_and_a_repair(kafka, real_broker):
    env = {**os.environ, "BROKERS": kafka.bootstrap if real_broker else ""}
    demo = subprocess.run([sys.executable, paths.ROOT / "regress/demo.py"], env=env, capture_output=True, check=False)
    assert demo.returncode == 0, demo.stderr.decode()
    arrivals = re.findall(r'kafka  orders\.lifecycle\.v1\S+ Order(\w+) .*"order-(\d)"', demo.stdout.decode())
    assert [f"{kind} {order}" for kind, order in arrivals] == [
        *("Placed 1", "Placed 2", "Placed 3", "Placed 4", "Cancelled 2"),
        *("Placed 6", "Placed 5", "Cancelled 5"),
    ]
