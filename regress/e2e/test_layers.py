"""The shipper's folders include each other one way, in the order that the manual lists them."""

import re

from harness.paths import ROOT


def test_a_folder_includes_only_those_listed_before_it():
    order = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    files = list((ROOT / "shipper").glob("*/*.[ch]"))
    assert {file.parent.name for file in files} == set(order)
    upward = [
        f"{file.parent.name}/{file.name} includes {folder}/"
        for file in files
        for folder in re.findall(r'^#include "(\w+)/', file.read_text(), re.MULTILINE)
        if order.index(folder) > order.index(file.parent.name)
    ]
    assert upward == []
