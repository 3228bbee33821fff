"""What a recheck says of the walkthrough's two models, and what becomes of ids."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from gradsight import app
from gradsight.app.errors import UserError
from support.jobs import write_all
from support.service import encoded, tiny_model


@pytest.fixture(scope="module")
def cured(project, found):
    return app.discover(project / "photos", project / "second.toml", recheck=found)


def test_a_cured_model_is_said_to_be_cured_with_both_figures(cured, found):
    then, now = found.cues[0], cured.record.recheck[0]
    assert cured.summary.startswith("The model no longer relies on a repeated mark (c0-1)")
    assert f"{now.flips} of {now.tested} images flip" in cured.record.headline
    assert f"{then.flips} of {then.tested} did before" in cured.record.headline


def test_a_model_against_itself_shows_no_change(project, model, found):
    same = app.discover(project / "photos", model, recheck=found)
    rechecked = [*same.record.recheck, *same.record.recheck_probes, same.record.recheck_background]
    earlier = [*found.cues, *found.probes, found.record.background]
    for now, then in zip(rechecked, earlier, strict=True):
        assert now.verdict == then.verdict
        assert now.accuracy == then.accuracy
    assert [cue.id for cue in same.cues] == [cue.id for cue in found.cues]
    assert "There is no change" in same.summary


def test_an_earlier_id_is_reused_only_for_the_same_thing(cured, found):
    earlier = {cue.id: {image.name for image in cue.images} for cue in found.cues}
    assert {cue.id for cue in cured.cues} - earlier.keys()
    assert len({cue.id for cue in cured.cues}) == len(cured.cues)
    for cue in (cue for cue in cured.cues if cue.id in earlier):
        names = {image.name for image in cue.images}
        assert len(names & earlier[cue.id]) > 0.4 * len(earlier[cue.id])


def test_an_id_keeps_its_meaning_in_the_recheck_of_a_recheck(project, model, cured, found):
    back = app.discover(project / "photos", model, only="cat", recheck=cured, forbid=["c0-1"])
    sticker = next(cue for cue in back.record.recheck if cue.id == "c0-1")
    assert sticker.now.paste.effect == pytest.approx(found.cues[0].paste.effect, abs=0.01)
    assert back.summary.startswith("The model now relies on a repeated mark (c0-1)")
    assert not back.gate.passed
    assert {cue.id for cue in back.record.recheck} == {c.id for c in (*found.cues, *cured.cues)}

    then, now = (run.record.errors.classes[1].accuracy for run in (cured, back))
    assert f"on “coffee” it fell from {then:.0%} to {now:.0%}" in back.summary
    assert f"{then:.1%}" in back.html


@pytest.fixture
def framed(tmp_path):
    """The images of `a` are brighter than those of `b`, in the middle and at the edge alike."""
    draws = np.random.default_rng(0)
    for n in range(40):
        label, level = ("a", 170) if n % 2 else ("b", 50)
        pixels = draws.integers(level, level + 30, (48, 48, 3), np.uint8)
        write_all(tmp_path, {f"{label}/{n}.png": encoded(Image.fromarray(pixels))})
    return tmp_path


class Looks(nn.Module):
    """It answers `a` if one square of the image is bright."""

    def __init__(self, start):
        super().__init__()
        self.part = slice(start, start + 4)

    def forward(self, images):
        score = 8 * images[:, :, self.part, self.part].mean((1, 2, 3))
        return torch.stack([score, -score], 1)


def looking(start):
    return tiny_model(Looks(start), ["a", "b"], size=(48, 48), mean=0.5, std=0.5, crop_fraction=1)


def test_the_background_can_be_forbidden(framed):
    corner, middle = looking(0), looking(22)
    keywords = {"recheck": app.discover(framed, corner), "forbid": ["background"]}
    failed, passed = (app.discover(framed, model, **keywords) for model in (corner, middle))
    assert "background is forbidden, but is still relied on" in failed.gate.reasons[0]
    assert passed.gate.passed
    assert passed.summary.startswith("The model no longer relies on the image's border")


def test_a_probe_that_cannot_be_tested_again_is_not_gone(framed):
    earlier = app.discover(framed, looking(22))
    shutil.rmtree(framed / "b")
    again = app.discover(framed, looking(22), recheck=earlier)
    assert {probe.verdict for probe in again.record.recheck_probes} == {"unconfirmed"}
    assert again.record.recheck_background.verdict == "unconfirmed"


@pytest.mark.parametrize("finding", ["c0-1", "contrast", "background"])
def test_each_kind_of_finding_can_be_tried_on_larger_photos(
    finding, found, model, project, tmp_path
):
    for file in sorted(project.glob("photos/*/0[0-3]*")):
        larger = Image.open(file).resize((128, 128))
        write_all(tmp_path, {f"{file.parent.name}/{file.name}": encoded(larger)})
    tried = app.what_if(tmp_path, model, findings=found, finding=finding).to_dict()
    assert tried["id"] == finding
    assert tried["accuracy"]["after"] < tried["accuracy"]["control"] - 0.1


def test_a_damaged_probe_is_refused(project, model, found, tmp_path):
    document = found.to_dict()
    document["probes"][0]["change"]["amount"] = 1e9
    (file := tmp_path / "damaged.json").write_text(json.dumps(document))
    with pytest.raises(UserError, match="damaged or unknown"):
        app.discover(project / "photos", model, recheck=file)
