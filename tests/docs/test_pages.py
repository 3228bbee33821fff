"""The manual's links lead somewhere, and its reference is the code's."""

import re
import runpy

import pytest

from support import ROOT
from support.manual import PAGES, PROJECT


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    broken = []
    for link in re.findall(r"\]\(([^):]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[[^]]+\]\(docs/([\w-]+\.md)\)", PAGES[0].read_text())
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_the_first_page_lists_every_extra_for_users():
    table = (ROOT / "docs/getting-started.md").read_text().partition("| Extra |")[2]
    named = re.findall(r"(?m)^\|([^|]*)\|", table.partition("\n\n")[0])
    assert set(re.findall("`(.*?)`", "".join(named))) == {*PROJECT["optional-dependencies"]} - {
        "dev",
        "bench",
    }


def test_the_settings_are_those_of_the_schema():
    table = runpy.run_path(str(ROOT / "docs/write_settings.py"))["table"]()
    assert table in (ROOT / "docs/running.md").read_text(), "Run docs/write_settings.py."
