"""Doing what a message says, exactly as it is printed."""

import json
import re
from typing import Any

from harness import Pipeline, ShipperProcess

COMMAND = re.compile(r"outbox-shipper ((?:init|drop|maintain)(?: --source \w+| --[a-z-]+)*)")


def refusal(running: ShipperProcess, cause: str) -> str:
    """Waits until the instance is not ready for that cause, and returns all that it says."""

    def reason() -> str | None:
        code, text = running.get("/readyz")
        return text if code == 503 and cause in text else None

    return running.wait_until(reason, f"/readyz to say {cause!r}", ignore=OSError)


def commands(message: str) -> list[list[str]]:
    return [command.split() for command in COMMAND.findall(message)]


def run_command(pipeline: Pipeline, message: str, *options: str, which: int = 0) -> str:
    return pipeline.shipper.command(*commands(message)[which], *options).text


def run_sql(pipeline: Pipeline, message: str) -> None:
    """The statements after "run: ", which end with the line or the sentence."""
    found = re.search(r"run: (.*?)(?:\. [A-Z]| \(it |; then |$)", message, re.MULTILINE)
    assert found, message
    for statement in found[1].split("; "):
        pipeline.database.execute(statement)


def status(pipeline: Pipeline) -> Any:
    return json.loads(pipeline.shipper.command("status", "--json").output)
