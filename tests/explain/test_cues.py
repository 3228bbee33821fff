"""The parts of discovery, against closed forms and scipy."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torch import nn

from gradsight.app.samples import SAMPLES
from gradsight.explain import Batch
from gradsight.explain.backend.runner import Runner
from gradsight.explain.cues.detectors import offset_to_middle
from gradsight.explain.cues.evidence import MeanEffect, holm
from gradsight.explain.cues.features import Depths
from gradsight.explain.cues.grouping import Examples, find_groups
from gradsight.explain.cues.interventions import ClassScore, Trial
from gradsight.explain.cues.properties import PROPERTIES
from gradsight.explain.cues.stamps import Edges
from gradsight.explain.geometry import UnitBox, overlap


def test_an_estimate_is_a_t_test_on_each_images_mean():
    effects = np.random.default_rng(0).normal(0.4, 1, (12, 3))
    found = MeanEffect.of([*((n, e) for n, row in enumerate(effects) for e in row), (99, np.nan)])
    means = effects.mean(1)
    assert found.images == 12
    assert found.mean == pytest.approx(means.mean())
    assert found.p == pytest.approx(stats.ttest_1samp(means, 0, alternative="greater").pvalue)
    assert found.ci95 == pytest.approx(tuple(stats.ttest_1samp(means, 0).confidence_interval()))


def test_many_trials_of_few_images_prove_nothing():
    assert MeanEffect.of((n % 4, 5 + n / 1000) for n in range(400)).p == 1


def test_pastes_on_a_few_hosts_are_only_as_sure_as_those_hosts():
    hosts = [3.0, -1.0, 2.0, -2.0, 4.0]
    by_source = MeanEffect.of((n, hosts[n % 5]) for n in range(35))
    found = by_source.no_surer_than(MeanEffect.of((n % 5, hosts[n % 5]) for n in range(35)))
    expected = stats.ttest_1samp(hosts, 0)
    assert found.ci95 == pytest.approx(tuple(expected.confidence_interval()))
    assert by_source.p < 0.01
    assert found.p == pytest.approx(expected.pvalue / 2)


def test_holms_correction():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([]) == []


@pytest.mark.parametrize("independent", [False, True])
def test_a_margin_is_the_log_odds_and_its_weights_are_its_gradient(independent):
    logits = torch.randn(5, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    odds = (logits.sigmoid() if independent else logits.softmax(1))[:, 2].logit()
    score = ClassScore(2, independent)
    torch.testing.assert_close(score.margins(logits), odds)
    torch.testing.assert_close(score.weights(logits), torch.autograd.grad(odds.sum(), logits)[0])


@pytest.mark.parametrize("seed", range(20))
def test_the_arms_differ_only_in_the_cue_and_its_control(seed):
    draws = random.Random(seed)
    x, y, side = draws.uniform(0, 0.7), draws.uniform(0, 0.7), draws.uniform(0.02, 0.25)
    images = torch.rand(2, 3, 40, 56, generator=torch.Generator().manual_seed(seed))
    paste = Trial.drawn(0, UnitBox(x, y, x + side, y + side), 1, draws)
    assert overlap(paste.box, paste.control) == 0
    cue, control = (arm != images[1] for arm in paste.arms(images.__getitem__))
    assert torch.equal(cue, control)
    sharp, _ = Trial(0, paste.box, paste.control, 1, faded=False).arms(images.__getitem__)
    assert torch.equal(sharp[cue], images[0][cue])
    kept, removed = Trial(0, paste.box, paste.control).arms(images.__getitem__)
    assert torch.equal(removed != images[0], cue)
    assert (kept != images[0]).sum() == cue.sum()


@pytest.mark.parametrize("about", PROPERTIES, ids=lambda about: about.name)
def test_changing_a_property_moves_its_measure_the_stated_way(about):
    pixels = np.asarray(Image.open(SAMPLES["coffee"]).resize((160, 160)), np.float32) / 255
    amounts = about.amounts[len(about.amounts) // 2], about.amounts[-1]
    measures = [about.measure(pixels), *(about.measure(about.changed(pixels, a)) for a in amounts)]
    assert all(np.diff(measures) > 0 if about.raises else np.diff(measures) < 0)


def test_pushes_have_a_closed_form_before_a_linear_head():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 5, 3, 2, 1), nn.ReLU(), nn.Conv2d(5, 6, 3, 2, 1), nn.ReLU())
    network = nn.Sequential(body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2)).eval()
    runner, images = Runner(network), torch.randn(3, 3, 24, 32)
    depths = Depths.of(runner, images)
    assert {(12, 16), (6, 8)} <= set(depths.grids)
    pushes = Batch(runner, images).gradient(torch.eye(2)[[0, 0, 0]], depths)
    features = body(images).detach()
    torch.testing.assert_close(depths.features(runner, images)[-1], features)
    centred = features - features.mean((2, 3), keepdim=True)
    expected = torch.einsum("nchw,c->nhw", centred, network[-1].weight[0].detach()) / 48
    torch.testing.assert_close(depths.split(pushes)[-1], expected)


def test_boxes_beside_a_cue_are_led_to_its_middle():
    torch.manual_seed(0)
    cells, cue = torch.randn(40, 20, 30, 32), 2 * torch.randn(1, 3, 32)
    cells[:, :, 0] += 3 * torch.randn(32)  # As the padding of a network leaves in every image.
    places = [(int(torch.randint(4, 16, ())), int(torch.randint(3, 8, ()))) for _ in range(20)]
    for image, (row, column) in enumerate(places):
        cells[image, row : row + 1, column - 1 : column + 2] += cue
    boxes = [(column / 30, (row - 3) / 20, (column + 3) / 30, row / 20) for row, column in places]
    offset = offset_to_middle(cells[:20], boxes, cells[20:])
    assert offset == pytest.approx((-1 / 30, 2 / 20), abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_a_planted_descriptor_is_one_group_with_its_places(seed):
    torch.manual_seed(seed)
    cells, pushes, cue = torch.randn(40, 8, 8, 64), torch.rand(24, 8, 8), 3 * torch.randn(64)
    places = {image: tuple(torch.randint(8, (2,)).tolist()) for image in range(0, 24, 2)}
    for image, (row, column) in places.items():
        cells[image, row, column] += cue
        pushes[image, row, column] += 1
    cells = nn.functional.normalize(cells, dim=-1)
    edges = Edges.of(torch.rand(40, 3, 32, 32))
    groups = find_groups(Examples([cells[:24]], [pushes], [cells[24:]], edges))
    (group,) = (each for each in groups if each.typical > 0.5)  # Chance reaches about 0.35.
    peaks = {image: match.peak for image, match in group.members.items()}
    assert {image: (int(8 * y), int(8 * x)) for image, (x, y) in peaks.items()} == places
