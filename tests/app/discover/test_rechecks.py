"""What a recheck says of the walkthrough's two models, and what becomes of ids."""

import json

import pytest

from gradsight import app
from gradsight.app.errors import UserError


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


def test_a_damaged_probe_is_refused(project, model, found, tmp_path):
    document = found.to_dict()
    document["probes"][0]["change"]["amount"] = 1e9
    (file := tmp_path / "damaged.json").write_text(json.dumps(document))
    with pytest.raises(UserError, match="damaged or unknown"):
        app.discover(project / "photos", model, recheck=file)
