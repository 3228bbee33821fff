"""From paired outputs to a verdict, on numbers whose truth is known."""

import numpy as np
import pytest
import scipy
import torch

from gradsight.app.analyses.findings.evidence import weigh
from gradsight.app.analyses.findings.observation import Observation, margins
from gradsight.app.analyses.findings.wording import Wording
from gradsight.explain.cues.interventions import ClassScore

WORDS = Wording("the tag", "with it", "with its control")


def observed(change, control=lambda truth, draws: 0, count=60, classes=2, seed=0, **more):
    """The true class leads by about 4. `change` and `control` give what each adds to the logits."""
    draws, made = np.random.default_rng(seed), []
    for number in range(count):
        truth = number % classes
        before = 4 * np.eye(classes)[truth] + draws.normal(0, 0.3, classes)
        arms = (before + move(truth, draws) for move in (control, change))
        made.append(Observation(str(number), before, *arms, truths=(truth,), **more))
    return made


def found(observations, classes=2, **options):
    return weigh(observations, list("abcdefghij"[:classes]), **options).finding("x", WORDS)


def by(*logits):
    return lambda truth, draws: np.array(logits, float)


def harm(size, classes=2):
    return lambda truth, draws: -size * np.eye(classes)[truth]


def jitter(size, classes=2):
    return lambda truth, draws: draws.normal(0, size, classes)


@pytest.mark.parametrize("independent", [False, True])
def test_margins_are_those_of_discovery_even_for_extreme_logits(independent):
    logits = torch.tensor([[1, 2, 3], [900, 0, -900], [5, 5, 5]], dtype=torch.float64)
    expected = torch.stack([ClassScore(n, independent).margins(logits) for n in range(3)], 1)
    np.testing.assert_allclose(margins(logits.numpy(), independent=independent), expected)


def test_a_pull_has_the_t_interval_of_its_images():
    observations = observed(lambda truth, draws: np.array([0, draws.normal(1, 1)]))
    moves = [each.after[1] - each.control[1] for each in observations]
    [pull] = found(observations).pulled_toward
    assert pull.label == "b"
    assert pull.ci95 == pytest.approx(scipy.stats.ttest_1samp(moves, 0).confidence_interval(), 1e-2)


def test_the_sentence_gives_accuracy_and_flips():
    assert found(observed(by(0, 9))).sentence == (
        "The model relies on the tag: with it, its accuracy falls from 100% to 50%, and 30 of 60 "
        "images flip, all to “b”."
    )


@pytest.mark.parametrize(
    ("change", "control", "verdict"),
    [
        pytest.param(by(0, 2), by(0, 0), "relied_on", id="helps one class as it harms the other"),
        pytest.param(harm(2), by(0, 0), "relied_on", id="harms all"),
        pytest.param(by(0, 0.3), by(0, 0), "no_effect", id="sure but small"),
        pytest.param(harm(2), harm(2), "no_effect", id="only what its control does"),
        pytest.param(by(0, 0), harm(9), "no_effect", id="only the control does harm"),
        pytest.param(harm(9), harm(9), "unconfirmed", id="the control hides it"),
        pytest.param(jitter(4), jitter(4), "unconfirmed", id="noisy"),
    ],
)
def test_verdicts(change, control, verdict):
    assert found(observed(change, control)).verdict == verdict


def test_a_shortcut_of_one_class_in_ten_is_not_averaged_away():
    def change(truth, draws):
        return -2 * np.eye(10)[0] * (truth == 0)

    assert found(observed(change, classes=10, count=100), 10).verdict == "relied_on"


@pytest.mark.parametrize(
    ("move", "verdict"), [(8, "relied_on"), (1.2, "unconfirmed"), (0.2, "no_effect")]
)
def test_a_few_flips_count_by_how_far_those_images_moved(move, verdict):
    near = [0, -move / 2]
    rare = [Observation(f"rare {n}", near, near, [0, move / 2]) for n in range(20)]
    assert found(observed(by(0, 0), count=980) + rare).verdict == verdict


@pytest.mark.parametrize(
    ("control", "after", "flips"),
    [
        pytest.param([3, 2, -1], [3, -2, -1], [("b", "not b")], id="a label is lost"),
        pytest.param([3, 2, -1], [2, 3, -1], [], id="only the order changes"),
        pytest.param([3, 2, 1], [3, 2, 1], [], id="the control does the same"),
        pytest.param([3, -2, -1], [3, 2, 1], [("not c", "c")], id="the control alters another"),
    ],
)
def test_a_sigmoid_flips_by_crossing_a_half(control, after, flips):
    finding = found([Observation("x", [3, 2, -1], control, after)], 3, independent=True)
    assert [(flip.before, flip.after) for flip in finding.flipped] == flips


@pytest.mark.parametrize(
    ("change", "control", "verdict"),
    [
        pytest.param(by(0, 0.5), by(0, 0), "relied_on", id="slightly toward"),
        pytest.param(by(0, -0.5), by(0, 0), "no_effect", id="slightly away"),
        pytest.param(by(0, -2), by(0, 0), "relied_on", id="away"),
        pytest.param(by(0, 1), by(0, 2.5), "no_effect", id="the control does more for the class"),
    ],
)
def test_a_reversible_cue(change, control, verdict):
    hosts = observed(change, control, toward=1)[::2]
    assert found(hosts, reversible=True).verdict == verdict


def test_changes_that_are_like_their_controls_are_seldom_accused():
    noise = jitter(2, 10)
    runs = (observed(noise, noise, count=20, classes=10, seed=seed) for seed in range(60))
    assert sum(found(each, 10).verdict == "relied_on" for each in runs) <= 3


def test_too_few_images_show_nothing_either_way():
    assert found(observed(by(0, 9), count=4)).verdict == "unconfirmed"
    assert found(observed(by(0, 0), count=4)).verdict == "unconfirmed"


def test_repeats_of_an_image_count_once():
    assert found(observed(by(0, 9), count=4) * 10).tested == 4


def test_a_move_away_from_the_expected_class_counts_only_either_way():
    observations = observed(by(0, -2), toward=1)
    assert found(observations).verdict != "relied_on"
    assert found(observations, either_way=True).verdict == "relied_on"


def test_trials_with_no_finite_answer_are_left_out():
    observations = observed(lambda truth, draws: np.array([0, np.nan if truth else 0]))
    assert found(observations).tested == 30


def test_moves_of_one_number_in_both_directions_do_not_cancel():
    observations = [Observation(str(n), [1.0], [1.0], [1 + (-1) ** n / 2]) for n in range(200)]
    assert weigh(observations, None).verdict()[0] == "relied_on"


def test_a_number_with_no_origin_is_scaled_by_its_spread():
    observations = [Observation(str(n), [500 + n], [500 + n], [505 + n]) for n in range(20)]
    assert weigh(observations, None, has_origin=False).verdict()[0] == "relied_on"
