"""The comparison in test_prefilter.py notices when the prefilter lacks one of its guards."""

import shutil

import psycopg2
import pytest

from harness import Postgres, paths
from harness.process import run
from plugin.differential import read_under_churn

# The file and the text of each guard, and what disarms it. Churn does not reach the guards on transactions that began
# before the stream or that span a rename, so those have tests of their own.
GUARDS = {
    "own changes": ("prefilter.c", "return harmless != KEEP_ALL;", "return true;"),
    "others' changes": ("tree.c", "!same_definition(", "false && !same_definition("),
    "renamed schemas": ("prefilter.c", "message->id == NAMESPACEOID", "false"),
    "subtransactions": ("prefilter.c", "txn->toptxn != NULL ? txn->toptxn : txn", "txn"),
    "toast tables": ("tree.c", "OidIsValid(member->definition.toast_table)", "false"),
}
# Writers interleave freely, so one history may miss the gap.
HISTORIES = 20


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    copy = tmp_path_factory.mktemp("sources")
    for directory in ["outbox_decoder", "proto"]:
        shutil.copytree(paths.ROOT / directory, copy / directory)
    return copy / "outbox_decoder"


def build_without(guard, sources):
    name, text, replacement = GUARDS[guard]
    for guarded in {name for name, _, _ in GUARDS.values()}:
        shutil.copyfile(paths.ROOT / "outbox_decoder" / guarded, sources / guarded)
    original = (sources / name).read_text()
    assert original.count(text) == 1
    (sources / name).write_text(original.replace(text, replacement))
    run(["make", "-C", sources, f"BUILD={sources / 'build'}", f"PG_CONFIG={paths.PG_CONFIG}", "CFLAGS=-O0"])
    return next(sources.glob("build/*/outbox_decoder.so"))


def readings_differ(server, seed):
    with server.database() as database:
        try:
            readings = read_under_churn(database, seed)
        except psycopg2.InternalError:  # the server got only some of a row's records
            return True
    return not readings.unfiltered == readings.lagging == readings.live


@pytest.mark.parametrize("guard", GUARDS)
def test_a_missing_guard_is_noticed(guard, sources):
    library = build_without(guard, sources)
    with Postgres() as server:
        shutil.copyfile(library, server.directory / library.name)
        assert any(readings_differ(server, seed) for seed in range(HISTORIES))
