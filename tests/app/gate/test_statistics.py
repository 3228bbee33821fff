"""The gate's statistics, against brute force and a simulation."""

from itertools import product

import numpy as np
import pytest
from gate import Pairs, chances, fewest_failures, outcomes
from scipy import optimize, stats

from gradsight.app.analyses.gate.counts import PairedCounts, corrected_chances_of_fall


@pytest.mark.parametrize(
    ("same", "broken", "fixed"), [(80, 15, 5), (30, 0, 4), (7, 3, 0), (50, 0, 0)]
)
def test_the_interval_ends_where_the_score_test_rejects(same, broken, fixed):
    images = same + broken + fixed
    for end in PairedCounts(same, broken, fixed, 0).ci95():

        def misfit(share, end=end):
            shares = np.array([1 - 2 * share - end, share, share + end]).clip(1e-300)
            return -np.dot([same, broken, fixed], np.log(shares))

        bounds = max(0, -end), (1 - end) / 2
        share = optimize.minimize_scalar(misfit, bounds=bounds, options={"xatol": 1e-10}).x
        score = (fixed - broken - images * end) / (images * (2 * share + end - end**2)) ** 0.5
        assert abs(score) == pytest.approx(1.96, abs=1e-3)


def test_the_interval_covers_the_true_difference():
    draws = np.random.default_rng(0).multinomial(40, [0.8, 0.08, 0.02, 0.1], 500)
    intervals = [PairedCounts(*each).ci95() for each in draws.tolist()]
    assert np.mean([low <= -0.06 <= high for low, high in intervals]) >= 0.94


def test_the_chance_of_a_fall_is_the_exact_binomial_tail():
    expected = stats.binomtest(9, 11, alternative="greater").pvalue
    assert PairedCounts(50, 9, 2, 4).chance_of_fall == pytest.approx(expected)


def test_the_correction_for_classes_holds_its_level_over_every_outcome():
    differing, level, rejected = (3, 6, 7, 9), 0.05, 0.0
    for broken in product(*(range(each + 1) for each in differing)):
        classes = [PairedCounts(0, k, n - k, 0) for k, n in zip(broken, differing, strict=True)]
        if min(corrected_chances_of_fall(classes)) <= level:
            rejected += np.prod(stats.binom.pmf(broken, differing, 0.5))
    assert level / 2 < rejected <= level


def test_classes_in_which_nothing_differs_cost_no_power():
    lost = PairedCounts(0, 7, 0, 0)
    chances = corrected_chances_of_fall([lost, *[PairedCounts(7, 0, 0, 0)] * 99])
    assert chances[0] == pytest.approx(0.5**7)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 100])
def test_at_most_5_percent_of_equally_good_pairs_fail(classes):
    failed, _ = Pairs(classes, 200, accuracy=0.9, shared=0.6).rates(500, seed=2)
    assert failed <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 100])
def test_90_percent_of_pairs_that_are_10_points_worse_are_stopped(classes):
    stopped, _ = Pairs(classes, 200, accuracy=0.9, shared=0.6, fall=0.1).rates(300, seed=2)
    assert stopped >= 0.9


def passing(images):
    """Mark each possible outcome that rules out a large fall."""
    pairs = zip(*(each.tolist() for each in outcomes(images)), strict=True)
    return [PairedCounts(images - b - f, b, f, 0).rules_out_large_fall() for b, f in pairs]


@pytest.mark.parametrize("images", [10, 21, 22, 25, 36, 50, 63, 100])
def test_a_fall_of_10_points_is_ruled_out_at_most_once_in_ten(images):
    passes = passing(images)
    for differing in (0.1, 0.11, 0.14, 0.2, 0.3, 0.5):
        assert chances(images, differing, 0.1)[passes].sum() <= 0.1


def test_no_test_fails_many_fewer_equal_pairs():
    failed = 1 - chances(100, 0.2, 0)[passing(100)].sum()
    assert failed - 0.03 < fewest_failures(100, 0.2) <= failed


def test_as_many_images_as_it_asks_for_do():
    needed = PairedCounts(30, 4, 4, 2).images_needed()
    draws = np.random.default_rng(4).multinomial(needed, [0.75, 0.1, 0.1, 0.05], 1000).tolist()
    assert np.mean([PairedCounts(*each).rules_out_large_fall() for each in draws]) >= 0.93
