"""Runs the pg_regress suite on a throwaway cluster, with the library from the build directory."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from harness import Postgres, interrupt_on_termination, paths
from harness.ports import HOST
from harness.process import run

SUITE = paths.ROOT / "regress"
VALGRIND_MARKER = "VALGRIND-ERROR"
# The server writes padding bytes to its files. The suite compares each byte that the plugin writes.
VALGRIND_SUPPRESSIONS = Path(__file__).with_name("valgrind.supp")


def pg_regress(server: Postgres, topics: list[str]) -> bool:
    program = Path(run([server.pg_config, "--pgxs"])).parents[1] / "test/regress/pg_regress"
    output = paths.BUILD / f"pg{server.major}"
    command = [program, f"--bindir={server.bindir}", f"--inputdir={SUITE}", f"--outputdir={output}"]
    command += [f"--host={HOST}", f"--port={server.port}", "--user=postgres", "--encoding=UTF8", "--no-locale"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    passed = subprocess.run([*map(str, command), *topics], env=environment, check=False).returncode == 0
    if not passed and (differences := output / "regression.diffs").exists():
        print(differences.read_text(errors="replace")[:20000])
    return passed


def restart_under_valgrind(server: Postgres) -> None:
    suppressions = server.directory / VALGRIND_SUPPRESSIONS.name
    suppressions.write_text(VALGRIND_SUPPRESSIONS.read_text())
    suppressions.chmod(0o644)
    server.launcher = ["valgrind", "--quiet", f"--suppressions={suppressions}", f"--error-markers={VALGRIND_MARKER},"]
    server.configure({"autovacuum": "off"}, restart=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--valgrind", action="store_true", help="run the server under Valgrind")
    parser.add_argument("topics", nargs="*", default=sorted(path.stem for path in SUITE.glob("sql/*.sql")))
    arguments = parser.parse_args()
    interrupt_on_termination()
    with Postgres() as server:
        if arguments.valgrind:
            restart_under_valgrind(server)
        passed = pg_regress(server, arguments.topics)
        server.stop()
        reports = server.log.split(VALGRIND_MARKER)[1:]
        for report in reports[:20]:
            print(report[:2000])
        return 0 if passed and not reports else 1


if __name__ == "__main__":
    sys.exit(main())
