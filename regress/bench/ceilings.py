"""How fast a slot can be read when its data is thrown away."""

import json
import time

from bench import Figures, Table
from bench.cluster import PROGRAMS
from bench.outbox import PUBLICATION, Outbox
from bench.rig import medians
from harness.process import run

PGOUTPUT_OPTIONS = {"proto_version": "1", "publication_names": PUBLICATION}
# The ways to read each plugin: a label, a style of drain.c, and the plugin's options.
Reader = tuple[str, str, dict[str, str]]
PLAIN_READERS: list[Reader] = [("eager", "eager", {}), ("gulping", "gulping", {})]
READERS: dict[str, list[Reader]] = {
    "null_decoder": PLAIN_READERS,
    "outbox_decoder": PLAIN_READERS,
    "pgoutput": [
        ("eager", "eager", PGOUTPUT_OPTIONS),
        ("gulping", "gulping", PGOUTPUT_OPTIONS),
        ("gulping, binary", "gulping", {**PGOUTPUT_OPTIONS, "binary": "true"}),
    ],
}


def create_drain_slots(outbox: Outbox) -> None:
    """Each is named like its plugin."""
    for plugin in READERS:
        outbox.create_slot(plugin, plugin)


def drain_all(outbox: Outbox) -> Table:
    """Tries every reader once, and repeats the one that suits each plugin best."""
    table: Table = {}
    for plugin, readers in READERS.items():
        runs = [[_drain(outbox, plugin, reader)] for reader in readers]
        best = min(range(len(readers)), key=lambda index: runs[index][0]["database_cpu_us"])
        runs[best] += [_drain(outbox, plugin, readers[best]) for _ in range(outbox.rig.repeats - 1)]
        table |= {f"Drain {plugin}, {reader[0]}": medians(own) for reader, own in zip(readers, runs, strict=True)}
    return table


def _drain(outbox: Outbox, plugin: str, reader: Reader) -> Figures:
    _, style, options = reader
    listed = ", ".join(f"{name} '{value}'" for name, value in options.items())
    command = f"START_REPLICATION SLOT {plugin} LOGICAL 0/0" + (f" ({listed})" if listed else "")
    dsn = outbox.database.dsn(replication="database")
    result = json.loads(run([PROGRAMS / "drain", dsn, command, str(outbox.backlog_end), style]))
    outbox.wait_for_release(plugin)
    if plugin != "null_decoder":
        _require_all_payloads(outbox, result["bytes"])
    if plugin == "pgoutput" and result["inserts"] != outbox.backlog:
        raise AssertionError(f"pgoutput sent {result['inserts']} of {outbox.backlog} events")
    return {
        "events": outbox.backlog,
        "rate": outbox.backlog / result["seconds"],
        "database_cpu_us": result["walsender_seconds"] / outbox.backlog * 1e6,
    }


def peek_all(outbox: Outbox) -> Table:
    """Through the SQL interface, summed up in the server."""
    query = "SELECT sum(length(data)) FROM pg_logical_slot_peek_binary_changes(%s, NULL, NULL, VARIADIC %s::text[])"
    table: Table = {}
    for plugin, options in {"outbox_decoder": {}, "pgoutput": PGOUTPUT_OPTIONS}.items():
        began = time.monotonic()
        size = outbox.database.value(query, [plugin, [word for option in options.items() for word in option]])
        rate = outbox.backlog / (time.monotonic() - began)
        _require_all_payloads(outbox, size)
        table[f"SQL interface, {plugin}"] = {"events": outbox.backlog, "rate": rate, "runs": 1}
    return table


def _require_all_payloads(outbox: Outbox, stream_bytes: int) -> None:
    if stream_bytes < outbox.backlog * outbox.shape.payload_bytes:
        raise AssertionError(f"{stream_bytes} bytes cannot hold {outbox.backlog} events")
