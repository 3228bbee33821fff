"""The names, flags and fields that a release's user docs show are still there."""

import re
from pathlib import Path

import pytest

from support import ROOT
from support.surface import surface

RELEASES = sorted(Path(__file__).parent.glob("*/surface.txt"))
each_release = pytest.mark.parametrize("recorded", RELEASES, ids=lambda path: path.parent.name)


@pytest.fixture(scope="module")
def offered():
    return set(surface())


def has_only_another_default(line, offered):
    """The option is still there. It is None if left out, or the changelog has its old default."""
    option, _, default = line.partition(" = ")
    listed = re.findall("`([^`]+)`", (ROOT / "CHANGELOG.md").read_text())
    is_there = option in offered or any(each.startswith(f"{option} = ") for each in offered)
    if re.search(
        r" 20\d application/json ", option
    ):  # An answer's field has no default to rely on.
        return is_there
    return f"{option} = None" in offered or (is_there and default.strip("[](),'") in listed)


@each_release
def test_all_that_it_offered_is_still_offered(recorded, offered):
    lines = recorded.read_text().splitlines()
    missing = [line for line in lines if line not in offered]
    assert len(lines) > 1000
    assert [line for line in missing if not has_only_another_default(line, offered)] == []


@each_release
def test_no_flag_or_field_that_was_optional_is_required_now(recorded, offered):
    lines = set(recorded.read_text().splitlines())
    known = {line.partition(" ")[2].partition(":")[0] for line in lines}
    required = [line for line in offered - lines if re.match(r"required (?!gradsight\.)", line)]
    assert [line for line in required if line.partition(" ")[2].partition(":")[0] in known] == []
