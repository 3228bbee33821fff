"""Small cases of `benchmarks/whatif.py`."""

import tracemalloc

import numpy as np
import pytest

from gradsight.app import what_if
from gradsight.app.analyses.findings.evidence import weigh
from gradsight.app.analyses.findings.observation import Observation
from support import DATA, RESNET18, needs_data
from support.whatif import CORNER, RED, grays, tagged_model


@needs_data
@pytest.mark.slow
def test_a_watermark_favours_carton(monkeypatch):
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    found = what_if(DATA / "photos", RESNET18, paste=DATA / "watermark.png")
    assert found.verdict == "relied_on"
    assert "carton" in [pull.label for pull in found.pulled_toward[:5]]


def test_a_further_image_costs_three_passes():
    model, sizes = tagged_model(), []
    model.network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))

    def passes(count):
        sizes.clear()
        what_if(grays(count), model, paste=RED, at=CORNER)
        return sum(sizes)

    passes(1)  # The first call studies the network.
    assert passes(30) - passes(10) == 3 * 20


def test_the_evidence_keeps_no_images_logits():
    classes, draws = 2000, np.random.default_rng(0)

    def peak(count):
        stream = (Observation(str(n), *draws.normal(size=(3, classes))) for n in range(count))
        tracemalloc.start()
        try:
            weigh(stream, ["class"] * classes)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)  # The first call imports what it needs.
    assert peak(300) - peak(30) < 270 * classes  # Under a byte for each further logit.
