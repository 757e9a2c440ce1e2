"""Loopback ports that stay ours while a server is down."""

import random
import socket
from pathlib import Path

HOST = "127.0.0.1"
LOWEST = 10000

_claims: list[socket.socket] = []


def free_port() -> int:
    """A port outside the kernel's ephemeral range, which no other run of the harness gets while this one lives."""
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    candidates: list[int] = [*range(LOWEST, low), *range(high + 1, 65536)]
    for port in random.SystemRandom().sample(candidates, min(len(candidates), 200)):
        if _claim(port):
            return port
    raise RuntimeError("no free port outside the ephemeral range")


def _claim(port: int) -> bool:
    # An abstract socket is a machine-wide lock that needs no file and dies with the process.
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0outbox-harness-port-{port}")
        with socket.socket() as probe:
            probe.bind((HOST, port))
    except OSError:
        claim.close()
        return False
    _claims.append(claim)
    return True


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
