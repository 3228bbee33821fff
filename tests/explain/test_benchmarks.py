import math

import captum.attr
import captum.metrics
import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsight import explain as gs
from gradsight.explain.backend.batch import Batch
from gradsight.explain.benchmarks.base import ExplainedBatch
from gradsight.explain.benchmarks.correlation import spearman
from gradsight.explain.benchmarks.statistics import estimate, shown
from gradsight.explain.targets import Target
from support.networks import (
    SOFTMAX,
    Counted,
    Function,
    fingerprint,
    images,
    linear,
    tiny_cnn,
    with_cue,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:captum")
X, TARGETS = images(3, 3, 24, 24), [1, 4, 0]
TILES = 30 * images(8, 3, 1, 1, seed=1).expand(-1, -1, 24, 24)  # Colours of several classes.
MASK = torch.zeros(3, 1, 24, 24)
MASK[..., 2:6, 14:20] = 1


def run(name, explainer, rows=slice(None)):
    benchmark = gs.BENCHMARKS[name].create(num_labels=5, activation_fn=SOFTMAX, tiles=TILES)
    masks = {"masks": list(MASK[rows, 0] > 0)} if benchmark.needs_masks else {}
    return benchmark, benchmark.measure(explainer, X[rows], TARGETS[rows], **masks)


def values(scores):
    return np.array([score.value for score in scores])


@pytest.mark.parametrize("name", gs.BENCHMARKS)
class TestEveryBenchmark:
    def test_batch_equals_singles_and_leaves_the_network_alone(self, cnn, name):
        explainer = gs.SmoothGrad(cnn.train(), samples=2)
        before = fingerprint(cnn)
        together = values(run(name, explainer)[1])
        alone = [run(name, explainer, slice(i, i + 1))[1][0].value for i in range(3)]
        assert together == pytest.approx(alone, abs=1e-4)
        assert fingerprint(cnn) == before

    def test_scale_changes_nothing(self, cnn, name):
        class Scaled(gs.Gradient):
            def attribute(self, batch, weights):
                return 100 * super().attribute(batch, weights)

        expected = values(run(name, gs.Gradient(cnn))[1])
        assert values(run(name, Scaled(cnn))[1]) == pytest.approx(expected, abs=1e-5)

    @pytest.mark.parametrize(("fill", "reason"), [(0.0, "all zero"), (math.inf, "not finite")])
    def test_a_map_that_says_nothing_has_no_score(self, cnn, name, fill, reason):
        _, scores = run(name, gs.CustomExplainer(cnn, lambda x, _: torch.full_like(x, fill)))
        assert all(math.isnan(s.value) and reason in s.reason for s in scores)

    @pytest.mark.parametrize("method", [gs.Gradient, gs.InputXGradient])
    def test_scores_lie_in_the_stated_range(self, cnn, name, method):
        benchmark, scores = run(name, method(cnn))
        low, high = benchmark.score_range
        finite = [score.value for score in scores if math.isfinite(score.value)]
        assert finite
        assert -math.inf < low <= min(finite) <= max(finite) <= high < math.inf

    def test_the_stated_cost_is_a_bound(self, cnn, name):
        network = Counted(cnn)
        explainer = gs.Gradient(network)
        benchmark, _ = run(name, explainer, slice(0, 1))
        assert network.forwards + network.backwards <= 2 + benchmark.passes((24, 24), explainer)


class TestRobustness:
    def test_matches_captum_on_the_same_perturbations(self, cnn):
        perturbed = X[:, None] + 0.1 * images(3, 10, 3, 24, 24, seed=1)
        saliency = captum.attr.Saliency(cnn)
        sensitivity = captum.metrics.sensitivity_max(
            lambda x, target: (saliency.attribute(x, target=target)[0].amax(1, keepdim=True),),
            (X,),
            perturb_func=lambda *_: (perturbed.flatten(0, 1),),
            target=torch.tensor(TARGETS),
        )
        ours = gs.Robustness(5, SOFTMAX).evaluate(gs.Gradient(cnn), X, TARGETS, perturbed=perturbed)
        assert -np.log(ours) == pytest.approx(sensitivity.numpy(), rel=1e-4)

    def test_a_linear_model_is_perfectly_robust(self):
        explainer = gs.Gradient(linear(3, 24, 24)[0])
        assert gs.Robustness(3, SOFTMAX, threshold=None).evaluate(explainer, X, 0) == pytest.approx(
            1
        )

    def test_the_threshold_filters_and_the_noise_is_bounded(self):
        """The output is the mean noise, and the map is the input itself."""
        network, explained = Function(lambda x: x.mean((2, 3))), []
        explainer = gs.CustomExplainer(network, lambda x, _: explained.append(x) or x)
        strict = gs.Robustness(3, lambda z: z, threshold=0.005, max_attempts=100)
        (score,) = strict.measure(explainer, X[:1], 0)
        noise = torch.cat(explained[1:]) - X[0]
        assert score.details["accepted"] == 10
        assert len(noise) == 10
        assert score.warnings == ()
        assert noise.mean((2, 3)).norm(dim=1).max() <= 0.005
        assert 0.199 < noise.abs().max() <= 0.2 + 1e-6
        change = noise.sum(1).flatten(1).norm(dim=1).max() / X[0].sum(0).norm()
        assert score.value == pytest.approx(math.exp(-change))

    def test_the_last_attempt_is_used_but_not_counted(self, cnn):
        network = Counted(cnn)
        benchmark = gs.Robustness(5, SOFTMAX, threshold=0)
        assert benchmark.measure(gs.Gradient(network), X[:1], 0)[0].details["accepted"] == 0
        assert network.forwards == 1 + 30
        assert network.backwards == 1 + 10
        with pytest.warns(gs.ExplanationWarning, match="10 of 10 perturbations"):
            assert 0 < benchmark.evaluate(gs.Gradient(cnn), X[:1], 0)[0] < 1

    def test_the_threshold_costs_no_pass_of_its_own(self, cnn):
        network = Counted(cnn)
        gs.Robustness(5, SOFTMAX, threshold=2).evaluate(gs.Gradient(network), X)
        assert network.forwards == 33
        assert network.backwards == 33

    @pytest.mark.parametrize("method", [gs.Gradient, gs.HiResCAM])
    def test_partly_accepted_batches_give_the_scores_of_single_passes(self, cnn, method):
        benchmark = gs.Robustness(5, SOFTMAX, threshold=0.004)
        one_by_one = method(cnn, sign="signed")
        one_by_one.runner.max_pixels = 1
        together, alone = (
            benchmark.measure(e, X) for e in (method(cnn, sign="signed"), one_by_one)
        )
        assert 0 < sum(s.details["accepted"] for s in together) < 30
        assert values(together) == pytest.approx(values(alone), abs=1e-5)

    def test_a_random_method_reuses_the_clean_noise(self):
        explainer = gs.SmoothGrad(tiny_cnn(), samples=2)
        assert gs.Robustness(4, SOFTMAX, radius=1e-6).evaluate(explainer, X).min() > 0.98

    def test_methods_share_perturbations_and_passes(self, cnn):
        network, benchmark = Counted(cnn), gs.Robustness(5, SOFTMAX, threshold=None)
        explainers = [gs.Gradient(network), gs.InputXGradient(network)]
        batch = Batch(explainers[0].runner, X)
        shared = benchmark.scores(
            [ExplainedBatch.run(e, batch, [Target()] * 3) for e in explainers]
        )
        assert network.forwards == 33
        assert network.backwards == 33
        assert values(shared[1]) == pytest.approx(benchmark.evaluate(explainers[1], X))

    def test_bad_arguments(self, cnn):
        with pytest.raises(ValueError, match="num_labels is 4, but the network has 5"):
            gs.Robustness(4, SOFTMAX).evaluate(gs.Gradient(cnn), X, 0)
        with pytest.raises(ValueError, match="perturbed must have shape"):
            gs.Robustness(5, SOFTMAX).evaluate(gs.Gradient(cnn), X, 0, perturbed=X)
        with pytest.raises(gs.SettingError, match="radius must be a number above 0"):
            gs.Robustness(5, SOFTMAX, radius=0)


@pytest.mark.parametrize(
    "metric", ["NaiveFaithfulness", "DeletionAUC", "InsertionAUC", "SymmetricRelevanceGain"]
)
def test_the_true_cue_is_more_faithful_than_its_opposite(metric, cue_network):
    inputs, classes, masks = with_cue(4, seed=2)
    benchmark, explainer = gs.Faithfulness(3, SOFTMAX, metric), gs.Gradient(cue_network)
    right = benchmark.evaluate(explainer, inputs, classes, masks + 0.1)
    wrong = benchmark.evaluate(explainer, inputs, classes, 1.1 - masks)
    assert (right > wrong + 0.1).all()
    assert (right <= 1).all()


@pytest.mark.parametrize("metric", ["DeletionAUC", "InsertionAUC"])
@pytest.mark.parametrize("steps", [2, 4, 8])
def test_the_area_under_a_straight_curve_does_not_depend_on_the_steps(metric, steps):
    """The output is the share of pixels left. Half of them go, so its mean change is a quarter."""
    explainer = gs.Gradient(Function(lambda x: x.mean((2, 3)).expand(-1, 3)))
    benchmark = gs.Faithfulness(3, lambda z: z, metric, steps=steps)
    assert benchmark.evaluate(explainer, torch.ones(1, 1, 4, 4), 0) == pytest.approx(1.25 / 2)


def test_relevance_gain_in_closed_form():
    """The output is the sum of four pixels, so each removal subtracts one of them."""
    x = torch.tensor([[[[4.0, 1], [2, 3]]]])
    explainer = gs.InputXGradient(Function(lambda x: x.sum((2, 3)).expand(-1, 3)))
    (score,) = gs.Faithfulness(3, lambda z: z, "SymmetricRelevanceGain").measure(explainer, x, 0)
    assert score.details == {"most_first": [10, 6, 3, 1, 0], "least_first": [10, 9, 7, 4, 0]}
    assert score.value == (3 + 4 + 3) / 4


@pytest.mark.parametrize("visible", [4, 0], ids=["clean", "blank"])
def test_relevance_gain_is_undefined_if_either_end_of_its_curves_is_not_finite(visible):
    """The two ends cancel in the score, which would otherwise be finite and hide the fault."""

    def logits(x):
        broken = x.flatten(1).count_nonzero(1) == visible
        return torch.where(broken[:, None], math.nan, x.sum((2, 3)).expand(-1, 3))

    x = torch.tensor([[[[4.0, 1], [2, 3]]]])
    benchmark = gs.Faithfulness(3, lambda z: z, "SymmetricRelevanceGain")
    (score,) = benchmark.measure(gs.Gradient(Function(logits)), x, 0, saliency=x)
    assert math.isnan(score.value)
    assert "not finite on the whole or the blank image" in score.reason


@pytest.mark.parametrize(("fill", "reason"), [(0.0, "all zero"), (1.0, "flat")])
@pytest.mark.parametrize("pick", [torch.argmax, torch.argmin], ids=["likeliest", "least likely"])
def test_class_sensitivity_is_undefined_if_either_map_says_nothing(cnn, pick, fill, reason):
    """Such a map has a correlation of 0 with any other, which would score a respectable 0.5."""
    spoilt = pick(cnn(X[:1]))
    explainer = gs.CustomExplainer(
        cnn, lambda x, classes: torch.where(classes.view(-1, 1, 1, 1) == spoilt, fill, x)
    )
    (score,) = gs.ClassSensitivity().measure(explainer, X[:1])
    assert math.isnan(score.value)
    assert reason in score.reason


def test_infidelity_matches_captum(cnn):
    benchmark, explainer = gs.Infidelity(5, side=0.4), gs.Occlusion(cnn, lambda z: z, window=4)
    x, maps = X[:1], explainer(X[:1], 1)
    rows, columns = benchmark.squares(Batch(explainer.runner, x), 0)
    squares = (rows[:, :, None] & columns[:, None])[:, None].expand(-1, 3, -1, -1).float()
    theirs = captum.metrics.infidelity(
        cnn,
        lambda v: (squares, v * (1 - squares)),
        x,
        maps.expand(-1, 3, -1, -1),
        target=1,
        n_perturb_samples=32,
        normalize=True,
    )
    (ours,) = benchmark.measure(explainer, x, 1)
    assert ours.details["infidelity"] == pytest.approx(theirs.item(), rel=1e-3)


def test_infidelity_is_perfect_for_an_exact_map_and_nothing_for_its_negative():
    explainer = gs.InputXGradient(linear(3, 24, 24)[0])
    assert gs.Infidelity(3).evaluate(explainer, X, 0) == pytest.approx(1)
    assert gs.Infidelity(3).evaluate(explainer, X, 0, -explainer(X, 0)) == pytest.approx(0)


def test_sparseness_in_closed_form(cnn):
    scores = gs.Sparseness().evaluate(
        gs.Gradient(cnn), X[:2], saliency=MASK[:2] + torch.tensor([0, 1e6]).view(2, 1, 1, 1)
    )
    assert scores == pytest.approx([1 - 24 / 576, 0], abs=1e-6)


class TestLocalization:
    @pytest.mark.parametrize(("column", "hit"), [(44, 1), (45, 0)])
    def test_the_tolerance_on_a_wide_image(self, column, hit):
        x, (mask, saliency) = images(1, 3, 8, 64), torch.zeros(2, 1, 1, 8, 64)
        mask[..., 2, 30], saliency[..., 2, column] = 1, 1
        assert gs.Localization(4).evaluate(gs.Gradient(tiny_cnn()), x, 0, saliency, mask)[0] == hit

    def test_relevance_mass_counts_what_is_positive(self, cnn):
        saliency = 3 * MASK + MASK.flip(3) - 5 * MASK.flip(2)
        scores = gs.Localization(5, "RelevanceMass").evaluate(
            gs.Gradient(cnn), X, 0, saliency, MASK
        )
        assert scores == pytest.approx(0.75)

    @pytest.mark.parametrize("metric", ["PointingGame", "IoSR", "RelevanceMass"])
    def test_a_flat_map_or_an_empty_mask_is_never_a_hit(self, cnn, metric):
        benchmark, ones = gs.Localization(5, metric), torch.ones_like(MASK)
        with pytest.warns(gs.ExplanationWarning, match="flat"):
            assert not benchmark.evaluate(gs.Gradient(cnn), X, 0, ones, ones).any()
        with pytest.warns(gs.ExplanationWarning, match="no part of the object"):
            assert np.isnan(benchmark.evaluate(gs.Gradient(cnn), X, 0, mask=0 * ones)).all()


def test_aggregation():
    benchmark = gs.Robustness(3, SOFTMAX)
    assert benchmark.performance == 0
    benchmark.aggregate(np.array([0.2, 0.4, np.nan]), torch.tensor([0, 0, 1]))
    benchmark.aggregate(0.9, 2)
    with pytest.raises(ValueError, match="from 0 to 2"):
        benchmark.aggregate(0.1, 3)
    assert benchmark.performance == pytest.approx(0.5)
    assert benchmark.class_performances == pytest.approx([0.3, 0, 0.9])
    benchmark.reset()
    assert benchmark.class_performances == [0, 0, 0]


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=30))
def test_spearman_with_ties_matches_scipy(pairs):
    a, b = torch.tensor([(0, 1), (1, 0), *pairs]).T
    assert spearman(a, b) == pytest.approx(scipy.stats.spearmanr(a, b).statistic)


@pytest.mark.parametrize("count", [2, 3, 5, 6, 40, 1200])
def test_the_interval_matches_scipy(count):
    sample = np.random.default_rng(0).beta(4, 2, count)
    low, high = estimate([*sample, None]).ci95
    expected = scipy.stats.ttest_1samp(sample, 0).confidence_interval()
    assert (low + high) / 2 == pytest.approx(sample.mean())
    assert high - low == pytest.approx(expected.high - expected.low, rel=1.5e-3)


def test_a_small_value_is_not_shown_as_zero():
    assert [shown(x) for x in (0.456, 0.0026, -1e-9)] == ["0.46", "0.0026", "0.00"]


def test_estimates_of_too_few_scores():
    assert estimate([None, math.nan]).mean is None
    assert estimate([0.5, None]).mean == 0.5
    assert estimate([0.5]).ci95 is None
