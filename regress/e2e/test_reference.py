"""The manual's reference tables say what the program does."""

import json
import re

from harness import Shipper, wait_for
from harness.paths import ROOT


def section(page, heading):
    return (ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1].split("\n## ")[0]


def rows(text):
    return [line.strip("|").split("|") for line in text.splitlines() if line.startswith("| `")]


def names(table):
    return {name for row in table for name in re.findall(r"`(.+?)`", row[0])}


def test_commands_options_and_defaults():
    with Shipper() as shipper:
        usage = shipper.command("--help").output
    documented = rows(section("configuration.md", "Options"))
    lines = dict(re.findall(r"^  (?:-\w, )?(--[a-z-]+)(.*)$", usage, re.MULTILINE))
    assert names(documented) == set(lines)
    for option, default, _ in documented:
        stated = re.findall(r"\(default (.*)\)", lines[option.strip(" `")])
        assert re.findall(r"`(.+?)`", default) == stated, option
    commands = rows(section("operations.md", "Commands").split("`status --json`")[0])[1:]
    assert names(commands) == set(re.findall(r"^  ([a-z]+)  ", usage, re.MULTILINE))


def test_metrics_status_and_dead_letter_columns(pipeline):
    running = pipeline.start()
    wait_for(lambda: running.metric("outbox_dead_letters") is not None, "the database's metrics")
    served = set(re.findall(r"^# TYPE (\S+)", running.get("/metrics")[1], re.MULTILINE))
    assert names(rows(section("operations.md", "Metrics"))) == served

    members = rows(section("operations.md", "Commands").split("`status --json`")[1])
    assert names(members) == set(json.loads(pipeline.shipper.command("status", "--json").output))

    query = "SELECT column_name FROM information_schema.columns WHERE table_name = 'outbox_dlq'"
    assert names(rows(section("sql.md", "outbox_dlq"))) == set(pipeline.database.column(query))


def test_allowed_kafka_properties():
    source = (ROOT / "shipper/kafka/properties.c").read_text()
    allowed = re.findall(r'"(.+?)"', source.split("allowed[] = {")[1].split("};")[0])
    assert set(re.findall(r"`(.+?)`", section("configuration.md", "Kafka properties").split("| --- |")[1])) == set(
        allowed
    )


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
                assert anchor in slugs, f"{page.name} links to {path}#{anchor}"
