"""What a reviewer reads: the costs, the order, the sentences and the next step."""

import json
import re
import shlex
import shutil

import pytest
import torch
from PIL import Image

from gradsight.app.analyses.discover.report.render import chance
from gradsight.app.cli import main


def test_the_first_sentence_has_the_stickers_cost(found):
    cue = found.cues[0]
    assert found.summary.startswith(cue.sentence)
    assert f"falls from {cue.accuracy.before:.0%} to {cue.accuracy.after:.0%}" in cue.sentence
    assert cue.accuracy.control - cue.accuracy.after > 0.5
    assert cue.pulled_toward[0].label == "cat"
    assert [each.label for each in cue.classes] == ["coffee"]


def test_a_cues_accuracy_before_is_the_plain_networks(found, model, project):
    cue = found.cues[0]
    hosts = {trial.host for trial in cue.trials} - {None}
    inputs = [model.preprocess(Image.open(project / "photos" / name))[0] for name in hosts]
    right = model.network(torch.stack(inputs)).argmax(1) == 1
    assert cue.tested == len(hosts)
    assert cue.accuracy.before == pytest.approx(float(right.float().mean()), abs=0.001)


def test_only_suspects_are_red_and_they_come_first(found):
    own_part = next(cue for cue in found.cues if cue.verdict == "relied_on" and not cue.signs)
    cards = re.findall("<article.*?</article>", found.html, re.S)
    (card,) = (each for each in cards if f'id="{own_part.id}"' in each)
    assert 'id="c0-1" class="suspect"' in cards[0]
    assert "badge fail" not in card


def test_extreme_probabilities_do_not_read_alike():
    assert [chance(margin) for margin in (0, -9, -12, 12, 400)] == [
        "50.0%",
        "odds of 1 to 8,100",
        "odds of 1 to 160,000",
        "odds of 160,000 to 1",
        "odds of 10^174 to 1",
    ]


def test_the_printed_next_step_runs_whatever_the_folder_is_called(
    project, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(project / "photos", folder := "it's $(here); x")
    line = ["discover", folder, "--model", str(project / "first.toml"), "--only", "cat"]
    assert main([*line, "--out", "the result"]) == 0
    (step,) = re.findall("^  gradsight (whatif .*)$", capsys.readouterr().out, re.M)
    assert main(shlex.split(step)) == 0
    tried = json.loads((tmp_path / "the result/c0-1/whatif.json").read_text())
    assert tried["verdict"] == "relied_on"
    assert tried["pulled_toward"][0]["class"] == "cat"
