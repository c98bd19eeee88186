"""docs/operators.md says what the code does."""

import re

from firmstep._compiler.from_torch.table import RULES
from support.pages import ROOT

PAGE = ROOT / "docs/operators.md"


def names_in_the_table_of(heading):
    section = PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|.*", section, re.MULTILINE))))


def source_of(folder, pattern):
    return "".join(path.read_text() for path in (ROOT / folder).rglob(pattern))


def test_the_operators_are_those_that_have_rules():
    public = {name.partition(".")[0] for name in RULES if not name.startswith("_")}
    assert names_in_the_table_of("Operators") == public


def test_every_layer_is_compared_with_torch():
    tested = set(re.findall(r"nn\.(\w+)\(", source_of("tests/engine", "test_torch_[lm]*.py")))
    assert set() < names_in_the_table_of("Layers") <= tested
