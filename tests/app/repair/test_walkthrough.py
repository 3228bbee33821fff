"""docs/walkthrough.md, run as it is written."""

import re
import shlex
import shutil

import pytest

from gradsight.app.cli import main
from support import ROOT
from support.pets import planted_project


@pytest.mark.slow
def test_find_repair_compare(tmp_path_factory, tmp_path, monkeypatch, capsys):
    project = planted_project(tmp_path_factory.getbasetemp())
    results = shutil.ignore_patterns("first", "second", "same")  # Other tests may have run there.
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "pets", ignore=results))
    page = (ROOT / "docs/walkthrough.md").read_text()
    assert re.findall("^python (.*)$", page, re.M) == ["pets.py"]
    find, repair, compare = re.findall("^gradsight (.*)$", page, re.M)
    assert [main(shlex.split(line)) for line in (find, repair, compare)] == [0, 0, 0]
    assert "gradsight repair photos --model first.toml" in capsys.readouterr().out
    unrepaired = compare.replace("repaired/model.toml", "first.toml")
    assert main([*shlex.split(unrepaired), "--overwrite"]) == 3
