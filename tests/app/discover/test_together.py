"""Two planted marks, of which a model needs either, both, or only the red one."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from gradsight import app
from support.service import tiny_model

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0)}
RULES = {"either": torch.maximum, "both": torch.minimum, "red": lambda red, green: red}


class TwoMarks(nn.Module):
    def __init__(self, rule):
        super().__init__()
        self.rule = rule
        self.cells = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU())
        self.more = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU())
        state = {key: torch.zeros_like(value) for key, value in self.state_dict().items()}
        first = state["cells.0.weight"]
        first[0, 0], first[1, 1], first[:2, 2] = 1 / 16, 1 / 16, -1 / 16
        state["cells.0.bias"][:2] = -1
        state["more.0.weight"] = torch.eye(8)[:, :, None, None]
        self.load_state_dict(state)

    def forward(self, images):
        marks = self.more(self.cells(images)).amax((2, 3))
        score = 8 * RULES[self.rule](marks[:, 0], marks[:, 1]) - 4
        return torch.stack([score, torch.zeros_like(score)], 1)


def model(rule):
    spec = {"size": (64, 64), "mean": 0.5, "std": 0.5, "crop_fraction": 1}
    return tiny_model(TwoMarks(rule).eval(), ["sick", "well"], **spec)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, draws = tmp_path_factory.mktemp("two-marks"), np.random.default_rng(0)
    for label in ("sick", "well"):
        (folder / label).mkdir()
        for n in range(20):
            pixels = draws.integers(110, 130, (64, 64, 3)).astype(np.uint8)
            lefts = draws.permutation([4 * draws.integers(0, 4), 4 * draws.integers(11, 15)])
            for colour, left in zip(COLOURS.values(), lefts, strict=True):
                top = 4 * draws.integers(0, 15)
                if label == "sick":
                    pixels[top : top + 8, left : left + 8] = colour
            Image.fromarray(pixels).save(folder / label / f"{n}.png")
    return folder


def by_colour(found, photos):
    """The cues, by the colour in the middle of their first box."""
    names = {colour: name for name, colour in COLOURS.items()}
    cues = {}
    for cue in found.cues:
        left, top, right, bottom = cue.images[0].box
        middle = (int(left + right) // 2, int(top + bottom) // 2)
        cues.setdefault(names.get(Image.open(photos / cue.images[0].name).getpixel(middle)), cue)
    return cues


def discovered(rule, photos, **keywords):
    return app.discover(photos, model(rule), only="sick", **keywords)


@pytest.fixture(scope="module")
def either(photos):
    return discovered("either", photos)


def test_two_marks_that_stand_in_for_each_other_are_both_confirmed(either, photos):
    cues = by_colour(either, photos)
    for colour, other in (("red", "green"), ("green", "red")):
        assert cues[colour].verdict == "relied_on"
        assert cues[colour].removal.effect == pytest.approx(0, abs=0.01)
        assert cues[colour].together.cues == [cues[other].id]
        assert cues[colour].together.removal.effect > 4


def test_two_marks_that_are_both_needed_are_both_confirmed(photos):
    cues = by_colour(discovered("both", photos), photos)
    for cue in (cues["red"], cues["green"]):
        assert cue.verdict == "relied_on"
        assert cue.paste.effect == pytest.approx(0, abs=0.01)
        assert cue.together.repeated == "paste"
        assert cue.accuracy.after < 0.3


def test_an_unused_mark_gains_nothing_from_a_used_one(photos):
    cues = by_colour(discovered("red", photos), photos)
    assert cues["red"].verdict == "relied_on"
    assert cues["green"].verdict != "relied_on"


def test_a_recheck_repeats_the_trials_with_partners(either, photos):
    again = discovered("either", photos, recheck=either, forbid=["c0-1"])
    assert [cue.verdict for cue in again.record.recheck] == ["relied_on", "relied_on"]
    assert not again.gate.passed
