"""A discovery.json of e95b2d3 has its cues' boxes and no crops, and still serves as --findings."""

import shutil
import tarfile
from pathlib import Path

import pytest

from gradsight import app
from gradsight.app.errors import UserError

FINDINGS = {"findings": "first/discovery.json"}


@pytest.fixture(autouse=True)
def release(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("e95b2d3") / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")


@pytest.mark.slow
@pytest.mark.parametrize(("model", "verdict"), [("first", "relied_on"), ("second", "no_effect")])
def test_its_cue_is_cut_from_the_folder_again(model, verdict):
    assert app.what_if("photos", f"{model}.toml", finding="c0-1", **FINDINGS).verdict == verdict


def test_a_folder_without_the_cues_images_is_refused_with_the_way_out():
    shutil.rmtree("photos/cat")
    with pytest.raises(UserError, match=r"not here, such as 'cat/006.png'.*as recheck"):
        app.what_if("photos", "first.toml", finding="c0-1", **FINDINGS)


@pytest.mark.slow
def test_its_cue_gates_a_comparison():
    keywords = {"against": "first.toml", "forbid": ["c0-1"], "benchmarks": []}
    found = app.compare("photos", "second.toml", **keywords, **FINDINGS)
    assert found.findings[0].change == "gone"
    assert found.gate.passed
