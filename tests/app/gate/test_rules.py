"""What a comparison concludes from made-up answers, scores and trials."""

import numpy as np
import pytest
from scipy import stats

from gradsight.app.analyses.compare.measured import ScoreSeries
from gradsight.app.analyses.compare.minimums import check_minimums, parse_minimums
from gradsight.app.analyses.compare.record import ModelAnswer
from gradsight.app.errors import UserError
from support.comparisons import answers, compared, image, mark, mark_trials

RIGHT = answers("a", 30) + answers("b", 30)
FAILED = ModelAnswer(error="NaN")


def reasons(record):
    return " ".join(record.gate.reasons)


def many_classes(images):
    return [each for n in range(99) for each in answers(f"c{n}", images)]


@pytest.mark.parametrize(
    ("images", "reason"),
    [
        (answers("a", 2, 48) + answers("b", 3, 47), "it was 100.0% and is 5.0%"),
        (answers("a", 40, 10) + answers("b", 30, fixed=20), "on 'a' fell: it was 100.0%"),
        (answers("a", 500) + answers("b", 3, 3), "too few images of 'b'"),
        (many_classes(8) + answers("a", 0, 8) + answers("b", 0, 0, 8), "on 'a' fell"),
        (many_classes(3) + answers("a", 0, 3), "too few images of 'a'"),
        (answers("a", 990, 10) + answers("b", 990, 10), "20 became wrong"),
        (answers("a", 10, 2) + answers("b", 10, 1), "too few images"),
        (answers("a", 5) + answers("b", 5), "too few images"),
        (answers("a", 50), "fewer than two classes"),
        ([], "fewer than two classes"),
        ([*RIGHT, image("odd.png", "a", "a", FAILED)], "could not be measured: odd.png"),
        (RIGHT + [image(f"{n}", "a", FAILED, "a") for n in range(9)], "could not be compared"),
    ],
)
def test_a_model_that_is_not_shown_to_be_as_good_fails(images, reason):
    record = compared(images)
    assert not record.gate.passed
    assert reason in reasons(record)


def test_a_change_that_chance_explains_passes():
    record = compared(answers("a", 45, 3, 2) + answers("b", 47, 2, 1))
    assert record.gate.passed
    assert record.accuracy.old == 0.97
    assert record.accuracy.new == 0.95
    assert record.fixed == ["a/48.png", "a/49.png", "b/49.png"]
    assert len(record.broken) == 5
    assert record.model_dump()["classes"][0]["class"] == "a"


def test_too_few_images_say_how_many_would_do():
    record = compared(answers("a", 5) + answers("b", 5))
    needed = record.checks[0].images_needed
    assert f"about {needed} images would do" in record.summary
    assert compared(answers("a", needed // 2) + answers("b", needed // 2)).gate.passed


def test_the_same_model_passes_on_any_images():
    record = compared(answers("a", 1, wrong=2), identical=True)
    assert record.gate.passed
    assert record.accuracy.ci95 == (0, 0)


def test_copies_are_in_the_mean_but_are_no_evidence():
    few = answers("a", 4, wrong=1) + answers("b", 5)
    record = compared(few * 20 + few[:1] * 50)
    assert record.accuracy.new == 230 / 250
    assert record.accuracy.ci95[0] < -0.2
    assert "too few images" in reasons(record)


def test_one_broken_image_is_not_a_fall_however_often_it_is_copied():
    assert compared(RIGHT + [image("again.png", "a", "a", "b")] * 20).gate.passed


def test_a_lacking_class_fails_only_if_an_image_has_it():
    assert "only the old model has: 'c'" in reasons(
        compared(RIGHT + answers("c", 0, 1), only_old=["c"])
    )
    record = compared(RIGHT, only_old=["c"])
    assert record.gate.passed
    assert "The new model lacks 1 of the other's classes: 'c'." in record.warnings


def test_with_no_labels_the_answers_must_stay():
    def gate(changed):
        pairs = [("a", "a")] * 20 + [("b", "b")] * 20 + [("a", "b")] * changed
        return compared([image(str(n), None, *pair) for n, pair in enumerate(pairs)])

    assert gate(0).gate.passed
    assert gate(0).accuracy is None
    assert "give labels" in reasons(gate(10))


def test_a_lost_second_label_fails():
    old, new = (ModelAnswer(predicted="a", present=each) for each in (["a", "c"], ["a"]))
    both = [image(str(n), "a", old, new) for n in range(10)]
    for each in both:
        each.truths.append("c")
    assert "Whether an image has 'c' is answered worse" in reasons(compared(RIGHT + both))


@pytest.mark.parametrize(("lost", "passes"), [(2, True), (10, False)])
def test_with_no_labels_a_second_label_must_stay(lost, passes):
    both, one = (ModelAnswer(predicted="a", present=each) for each in (["a", "c"], ["a"]))
    pairs = [("b", "b")] * 30 + [(both, both)] * (30 - lost) + [(both, one)] * lost
    record = compared([image(str(n), None, *pair) for n, pair in enumerate(pairs)])
    assert record.gate.passed == passes
    assert ("as the old one does on 58 of 60" in record.summary) == passes


def test_a_pass_says_what_changed_among_the_images_with_no_label():
    record = compared([*RIGHT, image("x", None, "a", "b"), image("y", None, "a", "a")])
    assert "differs on 1 of the 2 images with no label" in record.summary


def test_images_that_could_not_be_compared_are_the_headline():
    assert compared([image("x", "a", FAILED, "a")]).summary.startswith("1 of 1 images could not")


def test_a_model_against_itself_does_not_meet_a_minimum_on_the_images_that_it_can_answer():
    images = RIGHT + [image(str(n), "a", FAILED, FAILED) for n in range(60)]
    record = compared(images, plan={"minimums": {"accuracy": 0.9}}, identical=True)
    assert "60 of 120 images could not be compared" in reasons(record)


def test_a_sigmoid_that_agrees_with_a_softmax_changes_no_answer():
    same = image("x.png", "a", "a", ModelAnswer(predicted="a", present=["a"]))
    assert compared([*RIGHT, same]).changed == []


def scored(change):
    draws = np.random.default_rng(0)
    old = draws.uniform(0.4, 0.8, len(RIGHT))
    return compared(RIGHT, [ScoreSeries("auto", "robustness", list(old), list(change(old, draws)))])


@pytest.mark.parametrize(
    ("change", "passes"),
    [
        (lambda old, draws: old + 0.1, True),
        (lambda old, draws: old - 1e-4, True),
        (lambda old, draws: old - 0.02, True),
        (lambda old, draws: draws.permutation(old), True),
        (lambda old, draws: old - draws.uniform(0, 0.1, len(old)), False),
        (lambda old, draws: [*old[:40], *[None] * 20], False),
        (lambda old, draws: [None] * 60, False),
    ],
    ids=["better", "rounding", "slight", "equal", "worse", "partly undefined", "undefined"],
)
def test_a_score_fails_if_it_is_worse(change, passes):
    assert scored(change).gate.passed == passes


def test_a_scores_interval_is_students_on_the_differences():
    old, new = np.random.default_rng(0).uniform(size=(2, len(RIGHT)))
    (score,) = compared(RIGHT, [ScoreSeries("auto", "robustness", old, new)]).scores
    assert score.ci95 == pytest.approx(tuple(stats.ttest_rel(new, old).confidence_interval()))


def of_task(task, pairs):
    images = [image(str(n), None, *pair) for n, pair in enumerate(pairs)]
    level = [0.5] * len(images)
    return compared(images, [ScoreSeries("auto", "robustness", level, level)], task=task)


@pytest.mark.parametrize(("slope", "passes"), [(1.1, True), (0, False), (-1, False), (12, False)])
def test_another_tasks_outputs_may_not_be_constant_reversed_or_in_other_units(slope, passes):
    pairs = [[ModelAnswer(values={"age": by * n}) for by in (1, slope)] for n in range(30)]
    record = of_task("regression", pairs)
    assert record.gate.passed == passes
    assert record.outputs[0].difference == pytest.approx(14.5 * (slope - 1))


@pytest.mark.parametrize(
    ("year", "reason"),
    [
        (lambda n: {"year": 1990 + n + n % 3}, "holds"),
        (lambda n: {"year": 2004.5}, "'year' is far"),
        (lambda n: {"year": 2003 + n / 10}, "'year' is far"),
        (lambda n: {"year": 1990 + 7 * n % 30}, "'year' is far"),
        (lambda n: {"year": 1990 + n} if n else {}, "a finite 'year': that is so on 0."),
        (lambda n: {}, "a finite 'year'"),
    ],
    ids=["noisy", "constant", "collapsed", "unrelated", "once not finite", "lacking"],
)
def test_each_of_a_regressions_outputs_has_to_follow_the_old_one(year, reason):
    values = [({"age": n, "year": 1990 + n}, {"age": n, **year(n)}) for n in range(30)]
    record = of_task("regression", [[ModelAnswer(values=v) for v in pair] for pair in values])
    assert record.gate.passed == (reason == "holds")
    assert reason in reasons(record)


def detected(*classes):
    return ModelAnswer(present=sorted(classes), values={"objects": len(classes)})


@pytest.mark.parametrize(
    ("new", "passes"),
    [
        ([detected("a")] * 15 + [detected("b")] * 15, True),
        ([detected("a")] * 15 + [detected("b")] * 11 + [detected()] * 4, True),
        ([detected("a")] * 15 + [detected()] * 15, False),
        ([detected("b")] * 15 + [detected("a")] * 15, False),
    ],
    ids=["one object in each", "some missed", "a lost class", "swapped classes"],
)
def test_a_detector_has_to_find_the_old_ones_classes(new, passes):
    old = [detected("a", "b")] + [detected("a")] * 14 + [detected("b")] * 15
    assert of_task("detection", zip(old, new, strict=True)).gate.passed == passes


@pytest.mark.parametrize(
    ("given", "passes"),
    [
        ("accuracy=0.95", True),
        ("accuracy=96%", False),
        ("accuracy:a=0.91", False),
        ("accuracy:b=1", True),
        ("robustness=0.3", True),
        ("robustness=0.5", False),
        ("robustness:gradient=0.5", True),
    ],
)
def test_a_minimum_has_to_be_met(given, passes):
    images = answers("a", 27, wrong=3) + answers("b", 30)
    levels = {"auto": 0.4, "gradient": 0.6}
    scores = [ScoreSeries(name, "robustness", [x] * 60, [x] * 60) for name, x in levels.items()]
    assert compared(images, scores, plan={"minimums": parse_minimums(given)}).gate.passed == passes


def test_a_few_lucky_images_do_not_meet_a_minimum():
    record = compared(answers("a", 3), plan={"minimums": {"accuracy": 0.9}}, identical=True)
    assert "too few images" in reasons(record)


@pytest.mark.parametrize(
    "given", ["accuracy", "=1", "accuracy=", "accuracy=nan", "accuracy=95", ""]
)
def test_a_malformed_minimum_is_refused(given):
    with pytest.raises(UserError, match=r"min takes NAME=VALUE|share from 0 to 1"):
        parse_minimums(given)


@pytest.mark.parametrize(
    ("name", "advice"), [("robustnes", "Did you mean 'robustness'"), ("a", "accuracy:a=VALUE")]
)
def test_a_minimum_of_what_is_not_measured_is_refused(name, advice):
    with pytest.raises(UserError, match=advice):
        check_minimums([name], ["a", "b"], [("auto", "robustness")])


def forbidding(new, images=RIGHT, old=None, **fields):
    finding = mark(old or mark_trials(8), new, **fields)
    return compared(images, findings=[finding], plan={"forbid": ["c0-1"]})


@pytest.mark.parametrize(
    ("new", "change"),
    [
        (mark_trials(0, seed=1), "gone"),
        (mark_trials(0, scale=100, seed=1), "gone"),
        (mark_trials(0.6, seed=1), "gone"),
        (mark_trials(-2, seed=1), "gone"),
        (mark_trials(-3, margin=3.5, seed=1), "unclear"),
        (mark_trials(1.3, seed=1), "reduced"),
        (mark_trials(8, seed=1), "unchanged"),
        (mark_trials(8, scale=0.001, seed=1), "unchanged"),
        (mark_trials(2, seed=1), "reduced"),
        (mark_trials(14, seed=1), "grown"),
        (mark_trials(-8, seed=1), "unclear"),
        (mark_trials(0, images=50, seed=1), "unclear"),
    ],
    ids=[
        "twin",
        "bold twin",
        "a trace",
        "a harmless pull the other way",
        "an overcorrection",
        "more than a trace",
        "seed",
        "timid",
        "partial",
        "worse",
        "reversed",
        "unanswered",
    ],
)
def test_a_forbidden_finding_passes_only_when_it_is_gone(new, change):
    record = forbidding(new)
    assert record.findings[0].change == change
    assert record.gate.passed == (change == "gone")


def test_what_is_not_shown_to_be_relied_on_is_not_relied_on_more():
    def scattered(mean):
        trials = mark_trials(mean + 20, margin=30)
        trials.observations[::2] = mark_trials(mean - 20, margin=30).observations[::2]
        return trials

    [found] = forbidding(scattered(3), old=scattered(0)).findings
    assert found.ci95[0] > 0.04
    assert (found.change, found.new.verdict) == ("unclear", "unconfirmed")


@pytest.mark.parametrize("is_new_the_stronger", [False, True])
def test_more_or_less_reliance_is_not_claimed_against_the_flips(is_new_the_stronger):
    """The stronger effect is on images that are too far from the boundary for all to flip."""
    weaker, stronger = mark_trials(9, margin=5), mark_trials(40, margin=10)
    stronger.observations[::2] = mark_trials(9, margin=10).observations[::2]
    old, new = (weaker, stronger) if is_new_the_stronger else (stronger, weaker)
    [found] = forbidding(new, old=old).findings
    assert (found.difference > 0) == (found.new.flips < found.old.flips) == is_new_the_stronger
    assert found.change == "unclear"
    assert "images flip. Its effect differs" in found.reason


@pytest.mark.parametrize(
    "images",
    [answers("a", 30) + answers("b", 0, 30), answers("a", 0, 30) + answers("b", 0, 30)],
    ids=["constant", "negated"],
)
def test_a_finding_is_not_gone_from_a_broken_model(images):
    record = forbidding(mark_trials(0, seed=1), images)
    assert record.findings[0].change == "unclear"
    assert not record.findings[0].no_effect


def test_a_model_that_any_pasted_patch_misleads_is_not_cured():
    record = forbidding(mark_trials(8, control=8, seed=1))
    assert not record.findings[0].no_effect


def test_a_cured_model_may_be_replaced_by_one_that_is_as_cured():
    record = forbidding(mark_trials(-2, seed=1), old=mark_trials(-1.5))
    assert record.gate.passed
    assert record.findings[0].change == "unchanged"
    assert record.new_findings == []


def test_half_of_a_weak_effect_is_no_trace():
    assert not forbidding(mark_trials(0.7, seed=1), old=mark_trials(1.4)).gate.passed


def test_an_obstacle_keeps_a_finding_from_being_gone():
    record = forbidding(mark_trials(0, seed=1), obstacle="It lies outside the crop.")
    assert "not shown to be gone. It lies outside the crop." in reasons(record)


def test_a_finding_on_too_few_images_says_how_many_would_do():
    record = forbidding(mark_trials(0, images=3), old=mark_trials(8, images=3))
    assert not record.gate.passed
    assert f"About {record.checks[0].images_needed} images" in reasons(record)


def test_a_finding_that_neither_relies_on_passes_with_a_warning():
    record = forbidding(mark_trials(0, seed=1), old=mark_trials(0))
    assert record.gate.passed
    assert record.findings[0].change == "unchanged"
    assert "does not rely on c0-1 either" in record.warnings[0]


def test_a_finding_that_only_the_new_model_relies_on_is_shown_to_be_detectable():
    assert forbidding(mark_trials(8, seed=1), old=mark_trials(0)).warnings == []


def test_a_sentence_whose_flips_are_equal_says_what_has_grown():
    [found] = forbidding(mark_trials(24, seed=1), old=mark_trials(12)).findings
    assert found.sentence.startswith("The new model relies more on")
    assert found.sentence.endswith("; the margins move more.")


def test_only_what_the_old_model_did_not_rely_on_is_new():
    new = mark_trials(8, seed=1)
    findings = [mark(mark_trials(0), new, "c0-2"), mark(mark_trials(8), new, "c0-3")]
    record = compared(RIGHT, findings=findings)
    assert record.new_findings == ["c0-2"]
    assert "it alone relies on c0-2" in record.summary


def test_a_cured_model_that_is_less_accurate_fails_and_is_told_what_may_be_why():
    record = forbidding(mark_trials(0, seed=1), answers("a", 20, 10) + answers("b", 30))
    assert record.findings[0].change == "gone"
    assert not record.gate.passed
    assert "A shortcut also helps" in record.warnings[0]


@pytest.mark.parametrize(
    ("of_a", "of_b", "obeys", "passes"),
    [
        (answers("a", 70, 0, 20, 10), answers("b", 85, 15), 0, True),
        (answers("a", 70, 0, 20, 10), answers("b", 85, 15), 2, False),
        (answers("a", 70, 0, 30), answers("b", 65, 35), 0, False),
        (answers("a", 70, wrong=30) + answers("c", 70, 0, 20), answers("b", 85, 15), 0, False),
        (answers("a", 20, 0, 80), answers("b", 60, 40), 0, False),
        (answers("a", 50, 0, 3, 47), answers("b", 75, 25) + answers("c", 60, 0, 40), 0, False),
    ],
    ids=[
        "a shift of bias",
        "not cured",
        "now the worst class",
        "the cue's class did not gain",
        "the bias turned round",
        "more lost than regained",
    ],
)
def test_a_class_may_lose_only_what_the_shortcut_gave_it(of_a, of_b, obeys, passes):
    record = forbidding(mark_trials(obeys, seed=1), of_a + of_b)
    check = next(each for each in record.checks if each.name == "accuracy:b")
    assert check.passed == passes
    assert record.gate.passed == passes
    assert ("on 'b' it has lost" in record.summary) == passes


def test_a_class_that_took_none_of_the_cues_images_has_no_excuse():
    cured = answers("a", 10, 0, 80, 10) + answers("b", 100)
    record = forbidding(mark_trials(0, seed=1), cured + answers("c", 85, 15))
    assert [check.name for check in record.checks if not check.passed] == ["accuracy:c"]


def test_a_retraining_may_move_a_score_by_more_than_it_varies_between_images():
    old = np.random.default_rng(0).normal(0.9, 0.01, len(RIGHT))
    assert compared(RIGHT, [ScoreSeries("auto", "robustness", old, old - 0.03)]).gate.passed


@pytest.mark.parametrize(("fall", "passes"), [(0.08, True), (0.2, False)])
def test_a_cured_models_maps_may_score_somewhat_lower(fall, passes):
    old = np.random.default_rng(0).normal(0.85, 0.02, len(RIGHT))
    scores = [ScoreSeries("auto", "robustness", old, old - fall)]
    cured = [mark(mark_trials(8), mark_trials(0, seed=1))]
    assert compared(RIGHT, scores, cured, {"forbid": ["c0-1"]}).gate.passed == passes
    assert not compared(RIGHT, scores).gate.passed
