"""Judging in looks: its error rates by simulation, and what it asks to be measured."""

import numpy as np
import pytest
import scipy.stats

from gradsight.explain.benchmarks import statistics
from gradsight.explain.benchmarks.sequential import judge_in_looks, look_sizes
from gradsight.explain.benchmarks.statistics import bootstrap, estimate, wilson_lower_bound
from gradsight.explain.benchmarks.verdicts import MAX_SIMILARITY, MIN_LEAD, GateInputs, judge

ALL_GATES = ["usable_maps", "depends_on_model", "beats_controls"]


def inputs(gain, similarity=0.0, unusable=()):
    usable = ~np.isin(np.arange(len(gain)), unusable)
    return GateInputs(usable, (similarity + np.zeros(len(gain)))[:, None], gain)


def with_control(**methods):
    count = len(next(iter(methods.values())).gain)
    return methods | {"control": inputs(np.zeros(count), 1.0)}


def after(count, scores):
    total = len(scores["control"].gain)
    seen = {name: own.first(count) for name, own in scores.items()}
    return judge_in_looks(seen, ["control"], MIN_LEAD, total=total, left=total - count)


def at_the_end(scores):
    return after(len(scores["control"].gain), scores).judged


def swinging(mean, by, count=64):
    return mean + by * (-1.0) ** np.arange(count)


def test_looks_double_and_end_with_every_image():
    sizes = [look_sizes(total) for total in (1, 16, 17, 64, 100)]
    assert sizes == [[1], [16], [16, 17], [16, 32, 64], [16, 32, 64, 100]]


def test_the_wider_intervals_are_scipys():
    values, level = np.random.default_rng(0).normal(size=20), 1 - 0.05 / 3
    student = scipy.stats.ttest_1samp(values, 0).confidence_interval(level)
    assert estimate(values, looks=3).ci95 == pytest.approx(student)
    wilson = scipy.stats.binomtest(7, 40).proportion_ci(level, method="wilson")
    assert wilson_lower_bound(7, 40, looks=3) == pytest.approx(wilson.low)


@pytest.mark.parametrize("shape", ["normal", "skewed"])
def test_a_method_at_both_limits_is_seldom_decided_however_often_it_is_judged(shape, monkeypatch):
    """Any verdict on it is an error. Judged at each look as a full audit is, it gets too many."""
    monkeypatch.setattr(statistics, "_RESAMPLES", 200)
    random, trials = np.random.default_rng(0), 400
    if shape == "normal":
        noises = random.normal(size=(trials, 128))
    else:  # Its skewness is 0.6.
        noises = scipy.stats.beta(2, 5).rvs((trials, 128), random) * 6 - 12 / 7
    errors, unadjusted = {"depends_on_model": 0, "beats_controls": 0}, 0
    for noise in noises:
        at_lead, at_similarity = MIN_LEAD + 0.2 * noise, MAX_SIMILARITY + 0.05 * noise
        scores = {"method": inputs(at_lead, at_similarity), "control": inputs(0 * noise, np.nan)}
        gates = at_the_end(scores)["method"].gates
        for gate in errors:
            errors[gate] += gates[gate].verdict != "inconclusive"
        ends = (bootstrap(noise[:size]).ci95 for size in look_sizes(128))
        unadjusted += any(not low < 0 < high for low, high in ends)
    assert max(errors.values()) <= 0.05 * trials < unadjusted / 2


def test_no_verdict_is_the_opposite_of_the_full_audits(monkeypatch):
    monkeypatch.setattr(statistics, "_RESAMPLES", 200)
    random, pairs = np.random.default_rng(1), []
    for _ in range(200):
        gain = random.uniform(-0.2, 0.4) + random.normal(0, 0.2, 64)
        scores = with_control(method=inputs(gain, random.random() + random.normal(0, 0.1, 64)))
        pairs.append(
            {j["method"].verdict for j in (at_the_end(scores), judge(scores, ["control"]))}
        )
    assert {"pass", "fail"} not in pairs
    assert min(pairs.count({"pass"}), pairs.count({"fail"})) > 40


def test_only_open_gates_are_measured_further():
    scores = with_control(
        good=inputs(swinging(0.5, 0.1)),
        close=inputs(swinging(0.13, 0.2)),
        blind=inputs(swinging(0.0, 0.2), 1.0),
    )
    start, first, second = (after(count, scores) for count in (0, 16, 32))
    assert start.open_gates == dict.fromkeys(scores, ALL_GATES)
    assert start.more_images == 16
    gain_only = ["usable_maps", "beats_controls"]
    assert first.open_gates == {"close": gain_only, "control": gain_only}
    assert first.more_images == 16
    assert second.open_gates == {}
    assert second.more_images == 0
    found = {name: (j.verdict, j.gain.count, j.rank) for name, j in second.judged.items()}
    assert found == {
        "good": ("pass", 16, None),
        "close": ("pass", 32, None),
        "blind": ("fail", 16, None),
        "control": ("fail", 32, None),
    }
    assert list(second.judged["close"].images.values()) == [32, 16, 32]


def test_the_similarity_alone_needs_no_controls():
    scores = with_control(method=inputs(swinging(0.5, 0.1), swinging(0.7, 0.1)))
    assert after(16, scores).open_gates == {"method": ["usable_maps", "depends_on_model"]}


def test_a_gate_that_gets_no_scores_is_given_up():
    found = after(16, with_control(method=inputs(swinging(0.5, 0.1), np.nan)))
    assert found.judged["method"].verdict == "inconclusive"
    assert found.more_images == 0


@pytest.mark.parametrize(("later", "verdict"), [([], "pass"), (range(16, 64, 2), "fail")])
def test_one_empty_map_in_the_first_look_leaves_that_gate_open(later, verdict):
    scores = with_control(method=inputs(swinging(0.5, 0.1), unusable=[3, *later]))
    assert "usable_maps" in after(16, scores).open_gates["method"]
    assert at_the_end(scores)["method"].verdict == verdict


def test_with_one_look_the_gates_are_the_full_audits():
    scores = with_control(method=inputs(swinging(0.1, 0.2, 16), swinging(0.3, 0.1, 16)))
    assert at_the_end(scores)["method"].gates == judge(scores, ["control"])["method"].gates
