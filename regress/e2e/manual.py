"""The manual's own code blocks, so that the tests run what a reader would."""

import re

from harness import Database
from harness.paths import ROOT


def code_blocks(page: str, heading: str, language: str) -> list[str]:
    """The blocks in that language from the heading on."""
    _, section = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)


def code_block(page: str, heading: str, language: str) -> str:
    return code_blocks(page, heading, language)[0]


def create_shipper_role(database: Database, heading: str) -> str:
    """Applies a section of security.md. Roles span the server, so the role is named after the database."""
    role = f"{database.name}_shipper"
    grants = code_block("security.md", heading, "sql")
    database.execute(grants.replace("outbox_shipper", role).replace("DATABASE shop", f"DATABASE {database.name}"))
    return role
