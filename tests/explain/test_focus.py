import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsight import explain as gs
from gradsight.explain.benchmarks.tiles import Tiles
from gradsight.explain.methods.controls import CentreControl, EdgeControl
from support.networks import SOFTMAX, Function, images, with_cue

# The class is the brightest channel, and the input times the gradient is that channel.
BY_COLOUR = Function(lambda x: x.mean((2, 3)))


def flat(*colours, size=(8, 8)):
    return torch.tensor(colours).float()[:, :, None, None].repeat(1, 1, *size)


def focus(inputs, targets=None, explainer=None, activation=SOFTMAX, **given):
    explainer = explainer or gs.InputXGradient(BY_COLOUR)
    return gs.Focus(3, activation, **given).measure(explainer, inputs, targets)


@pytest.mark.parametrize("mosaics", [1, 4])
def test_the_share_in_closed_form_with_negative_relevance_left_out(mosaics):
    score = focus(flat([6, 0, 0], [1, 5, 0], [2, 0, 5], [-3, 5, 0]), mosaics=mosaics)[0]
    assert score.value == pytest.approx(6 / (6 + 1 + 2))
    assert sorted(score.details["tiles"]) == [1, 2, 3]


def test_tiles_of_the_targets_own_class_are_passed_over_and_the_rest_repeated():
    score = focus(flat([6, 0, 0], [5, 0, 0], [4, 1, 0], [1, 5, 0]))[0]
    assert score.value == pytest.approx(6 / 9)
    assert score.details == {"tiles": [3]}


def test_a_tile_has_the_class_by_its_label_or_as_one_of_several():
    red, others = flat([6, 0, 0]), flat([1, 5, 0], [-1, 0, 5])
    assert focus(red, tiles=Tiles(others, labels=[None, 0]))[0].details["tiles"] == [0]
    assert focus(red, tiles=others, activation=torch.sigmoid)[0].details["tiles"] == [1]


@pytest.mark.parametrize("colours", [[[6, 0, 0]], [[6, 0, 0], [5, 1, 0]]])
def test_with_no_other_class_there_is_no_score(colours):
    score = focus(flat(*colours))[0]
    assert math.isnan(score.value)
    assert "no image of another class" in score.reason


def test_an_image_is_not_its_own_tile_even_for_a_class_that_it_lacks():
    assert focus(flat([6, 1, 0], [6, 1, 0], [0, 1, 5]), 1)[0].details["tiles"] == [2]


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.integers(2, 15), st.integers(2, 15), st.integers(0, 99))
def test_any_map_that_ignores_the_image_scores_exactly_chance(height, width, seed):
    fixed = images(1, 1, height, width, seed=seed).abs()
    blind = gs.CustomExplainer(BY_COLOUR, lambda x, _: fixed.expand(len(x), -1, -1, -1))
    inputs = flat([1, 0, 0], [0, 1, 0], size=(height, width))
    for explainer in blind, CentreControl(BY_COLOUR):
        assert focus(inputs, explainer=explainer, seed=seed)[0].value == pytest.approx(0.25)


def test_order_and_batches_change_nothing_but_the_seed_does():
    inputs, explainer = images(12, 3, 8, 8), gs.InputXGradient(BY_COLOUR)
    explainer.runner.max_pixels = 64
    whole = [score.value for score in focus(inputs)]
    backwards = [score.value for score in focus(inputs.flip(0), explainer=explainer)]
    assert backwards[::-1] == pytest.approx(whole)
    assert focus(inputs[3:4], tiles=inputs)[0].value == pytest.approx(whole[3])
    assert [score.value for score in focus(inputs, seed=1)] != pytest.approx(whole)


def test_a_mosaic_with_nothing_positive_counts_as_chance():
    top_left = torch.zeros(8, 8)
    top_left[:4, :4] = 1
    explainer = gs.CustomExplainer(BY_COLOUR, lambda x, _: x[:, :1] * top_left)
    score = focus(flat([1, 0, 0], [0, 1, 0]), explainer=explainer)[0]
    assert score.value == pytest.approx((1 + 3 * 0.25) / 4)
    assert "counts as chance" in score.warnings[0]


def test_a_method_that_heeds_the_class_beats_one_that_does_not(cue_network):
    inputs, classes, _ = with_cue(6, seed=2)
    benchmark = gs.Focus(3, SOFTMAX)
    heeding = benchmark.evaluate(gs.Occlusion(cue_network, SOFTMAX, window=4), inputs, classes)
    blind = benchmark.evaluate(EdgeControl(cue_network), inputs, classes)
    assert heeding.mean() > 0.8 > 0.35 > blind.mean()


def test_bad_arguments():
    inputs, explainer = flat([1, 0, 0]), gs.Gradient(BY_COLOUR)
    with pytest.raises(ValueError, match="cannot score a saliency"):
        gs.Focus(3, SOFTMAX).evaluate(explainer, inputs, saliency=inputs)
    with pytest.raises(ValueError, match="the tiles have shape"):
        focus(inputs, tiles=flat([0, 1, 0], size=(4, 4)))
