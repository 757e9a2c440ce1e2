"""Shippers with a planted bug, built from a patched copy of the source."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from harness import paths
from harness.process import run


@dataclass(frozen=True)
class Mutation:
    file: str
    original: str
    replacement: str

    def apply(self, text: str) -> str:
        if text.count(self.original) != 1:
            raise LookupError(f"{self.file} no longer has exactly one {self.original!r}; update the mutation")
        return text.replace(self.original, self.replacement)

    def build(self, directory: Path) -> Path:
        for part in ("shipper", "proto", "sql"):
            shutil.copytree(paths.ROOT / part, directory / part)
        shutil.copy(paths.ROOT / "Makefile", directory)
        patched = directory / self.file
        patched.write_text(self.apply(patched.read_text()))
        run(["make", "-C", directory, "shipper", f"BUILD={directory / 'build'}", "CFLAGS=-O0"])
        return directory / "build" / "outbox-shipper"


# A position counts as settled as soon as it has been read.
CONFIRMS_EARLY = Mutation(
    "shipper/pipeline/ledger.c",
    "checkpoints_mark(&ledger->checkpoints, position);",
    "ledger->checkpoints.settled = MAX(ledger->checkpoints.settled, position);",
)
IGNORES_HOLDS = Mutation(
    "shipper/pipeline/ledger.c",
    "bool held = event->aggregate->held && !event->precedes_hold;",
    "bool held = false;",
)
