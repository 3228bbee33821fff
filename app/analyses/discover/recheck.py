"""Repeating an earlier discovery's tests on another model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from gradsight.app.analyses.discover import ruling
from gradsight.app.analyses.discover.background import Background
from gradsight.app.analyses.discover.earlier import (
    Earlier,
    EarlierBackground,
    EarlierCue,
    EarlierFinding,
    class_of,
    trials_on,
)
from gradsight.app.analyses.discover.experiment import Experiment, Photo
from gradsight.app.analyses.discover.probes import Difference, tests_of
from gradsight.app.analyses.discover.record import (
    Cost,
    Effect,
    Effects,
    FolderAccuracy,
    ProbeRecheck,
    Recheck,
    Rechecked,
    TrialRecord,
    hints_at_shortcut,
)
from gradsight.app.analyses.discover.trials import CueTest, Tested, as_effect, restored
from gradsight.app.analyses.findings.record import Finding, Verdict
from gradsight.app.analyses.findings.swap import Swap
from gradsight.app.analyses.findings.wording import OPENINGS, Wording, cost, cost_against
from gradsight.app.analyses.gate import Check, GateResult
from gradsight.app.analyses.gate.accuracy import PairedImage, accuracy_checks, breakage
from gradsight.explain.cues.evidence import MeanEffect, holm
from gradsight.models.errors import some

#: By whether the earlier model relied on it, and the verdict now.
RECHECK_OPENINGS: dict[tuple[bool, Verdict], str] = {
    (True, "relied_on"): "The model still relies on",
    (True, "no_effect"): "The model no longer relies on",
    (True, "unconfirmed"): "The model may still rely on",
    (False, "relied_on"): "The model now relies on",
}


class Rechecks(BaseModel):
    cues: list[Recheck]
    probes: list[ProbeRecheck]
    background: Rechecked | None
    accuracy_before: FolderAccuracy | None

    def named(self, ids: Sequence[str]) -> list[Rechecked]:
        found = [*self.cues, *self.probes, self.background]
        return [each for each in found if each and each.id in ids]


def recheck(experiment: Experiment, earlier: Earlier, background: Background | None) -> Rechecks:
    """Test the earlier findings. `background` is this run's own test of it."""
    return Rechecks(
        cues=list(_cues(experiment, earlier)),
        probes=list(_probes(experiment, earlier)),
        background=_background(earlier.background, background) if earlier.background else None,
        accuracy_before=earlier.errors,
    )


def _corrected(p_values: Sequence[float], verdicts: Sequence[Verdict]) -> list[float]:
    """Correct as the earlier run did, except for what it confirmed, which is now a planned test.

    So a model that is rechecked against itself gets the verdicts that it had.
    """
    rows = zip(p_values, holm(p_values), verdicts, strict=True)
    return [p if verdict == "relied_on" else corrected for p, corrected, verdict in rows]


def _compared(
    now: Finding, then: EarlierFinding, wording: Wording, small: ruling.Ruling
) -> dict[str, Any]:
    """Give the fields of a `Rechecked`, but for `suspected`."""
    return dict(now) | {
        "sentence": _sentence(now, then, wording),
        "verdict_before": then.verdict,
        "cost_before": Cost(**dict(then)) if then.tested else None,
        "no_effect": small.passed,
        "no_effect_reason": small.reason,
    }


def _sentence(now: Finding, then: EarlierFinding, wording: Wording) -> str:
    key = then.verdict == "relied_on", now.verdict
    claim = f"{RECHECK_OPENINGS.get(key, OPENINGS[now.verdict])} {wording.subject}"
    if not now.tested:
        return f"{claim}: it could not be tested as before."
    if not then.tested:
        return f"{claim}: {wording.condition}, {cost(now, wording)}."
    figures = cost_against(now, then.flips, then.tested, then.accuracy)
    return f"{claim}: {wording.condition}, {figures}."


def _cues(experiment: Experiment, earlier: Earlier) -> Iterator[Recheck]:
    photos, cues = earlier.photos(experiment), earlier.all_cues
    tests = [_repeated(experiment, cue, photos) for cue in cues]
    p_values = _corrected([test.p for test in tests], [cue.verdict for cue in cues])
    for cue, test, p in zip(cues, tests, p_values, strict=True):
        verdict, small = test.verdict(p), test.no_effect()
        if obstacle := _obstacle(cue, test, photos):
            small = ruling.Ruling(False, obstacle)
            verdict = verdict if verdict[0] == "relied_on" else ("unconfirmed", obstacle)
        elif not small.passed and (trace := test.trace(cue.share)):
            verdict, small = ("no_effect", trace), ruling.Ruling(True, trace)
        then = cue
        if not cue.tested:  # Its pastes say much the same.
            then = cue.model_copy(update={"tested": cue.paste.trials, "flips": cue.paste.flips})
        wording = test.wording(experiment, cue.id, cue.signs)
        now = test.finding(experiment, cue.id, wording, verdict)
        yield Recheck(
            **_compared(now, then, wording, small),
            suspected="relied_on" in (cue.verdict, now.verdict) and hints_at_shortcut(cue.signs),
            label=cue.label,
            class_index=test.group,
            before=Effects(paste=cue.paste, removal=cue.removal),
            now=test.alone.effects,
            difference=_difference(test.alone, cue, photos),
            found_share=cue.share,
            together=test.together_record(experiment, cue.together.cues if cue.together else ()),
            signs=cue.signs,
            trials=test.alone.records(experiment),
        )


def _repeated(experiment: Experiment, cue: EarlierCue, photos: Mapping[str, Photo]) -> CueTest:
    group = class_of(cue, experiment.served.labels)

    def run(records: Sequence[TrialRecord]) -> Tested:
        trials = [restored(each, photos) for each in trials_on(records, {None, *photos})]
        return Tested.run(experiment, group, trials)

    return CueTest(group, run(cue.trials), run(cue.together.trials) if cue.together else None)


def _difference(now: Tested, cue: EarlierCue, photos: Mapping[str, Photo]) -> Effects:
    records = trials_on(cue.trials, {None, *photos})
    before = {restored(each, photos): each.effect for each in records}

    def of_kind(*, pasted: bool) -> Effect:
        results = now.of_kind(pasted=pasted)
        changes = [(r.trial.source, r.outcome.effect - before[r.trial]) for r in results]
        return as_effect(MeanEffect.of(changes), len(changes))

    return Effects(paste=of_kind(pasted=True), removal=of_kind(pasted=False))


def _obstacle(cue: EarlierCue, test: CueTest, photos: Mapping[str, Photo]) -> str | None:
    """Say why the repeated trials cannot show that a cue is gone, whatever their figures."""
    records = trials_on(cue.trials, {None, *photos})
    if cue.needs_more_than(records):
        return f"Only {len(records)} of its {len(cue.trials)} trials have their images here."
    tried, answered = len(records), len(test.alone.results)
    if cue.together and test.repeated:
        tried += len(trials_on(cue.together.trials, {None, *photos}))
        answered += len(test.repeated.results)
    if answered < tried:
        return f"The model gives no finite answer on {tried - answered} of its {tried} trials."
    if _is_out_of_view(cue, photos):
        return "It often lies outside this model's crop of the photos, where it cannot be tested."
    return None


def _probes(experiment: Experiment, earlier: Earlier) -> Iterator[ProbeRecheck]:
    labels = experiment.served.labels
    probes = [probe for probe in earlier.all_probes if probe.label in labels]
    differences = [Difference.stored(experiment, p, class_of(p, labels)) for p in probes]
    tests = tests_of(experiment, differences)
    p_values = _corrected([test.estimate.p for test in tests], [each.verdict for each in probes])
    for probe, test, p in zip(probes, tests, p_values, strict=True):
        now, wording = test.result(experiment, p), test.difference.wording(probe.label)
        fields = _compared(now, EarlierFinding(**dict(probe)), wording, test.no_effect())
        yield ProbeRecheck(**fields, suspected=probe.suspect or now.suspect)


def _background(then: EarlierBackground, tested: Background | None) -> Rechecked:
    """A swap of other regions than before cannot show that the model has stopped using those."""
    now: Finding
    if tested and (tested.regions == then.regions or tested.verdict == "relied_on"):
        now, regions = tested, tested.regions
    else:
        reason = f"Its earlier regions, “{then.regions}”, cannot be swapped in these images."
        now, regions = Finding(id=then.id, verdict="unconfirmed", reason=reason), then.regions
    small = ruling.Ruling(now.verdict == "no_effect", now.reason)
    fields = _compared(now, then, Swap(regions=regions).wording, small)
    return Rechecked(**fields, suspected="relied_on" in (then.verdict, now.verdict))


def gate_of(experiment: Experiment, earlier: Earlier, forbidden: Sequence[Rechecked]) -> GateResult:
    """Decide whether the forbidden findings are gone, and the accuracy holds.

    The accuracy is paired with the earlier run's answers, so the earlier model is not needed. An
    image that is missing or changed counts as wrong, and a new one is left out. With no label the
    earlier answer counts as right, so a model that corrects many answers passes only with labels.
    """
    failed_before = {image.name for image in earlier.images if image.predicted is None}
    failed = [
        row.name for row in experiment.run.rows() if row.error and row.name not in failed_before
    ]
    answered = {image.sha256 for image in earlier.images if image.predicted is not None}
    new_images = {photo.sha256 for photo in experiment.photos} - answered
    images, scope = list(_paired(experiment, earlier)), ""
    if new_images:
        scope = (
            f" This covers only the earlier run's {len(images):,} images, and not the "
            f"{len(new_images):,} here that the earlier model has not answered."
        )
    checks = [
        Check.of_forbidden(
            each.id,
            gone=each.no_effect,
            relied_on=each.verdict == "relied_on",
            why=each.no_effect_reason,
        )
        for each in forbidden
    ]
    if broken := breakage(images):
        checks.append(Check(name="answers", passed=False, reason=f"{broken}.{scope}"))
    cured = {
        each.id: each.label
        for each in forbidden
        if isinstance(each, Recheck) and each.no_effect and each.verdict_before == "relied_on"
    }
    checks += accuracy_checks(images, scope, cured)
    if failed:
        checks.append(Check.of_failed_images(failed))
    return GateResult.of(checks)


def _paired(experiment: Experiment, earlier: Earlier) -> Iterator[PairedImage]:
    """Pair the two models' answers on each different image. Today's labels judge both."""
    labels, photos = experiment.served.labels, earlier.photos(experiment)
    known = set(labels)
    for image in {image.sha256: image for image in earlier.images}.values():
        if image.predicted is None:
            continue
        photo = photos.get(image.name)
        truths = tuple(labels[index] for index in photo.item.truths) if photo else ()
        then = image.predicted if image.truth is None else image.truth
        # An answer under a name that this model lacks can only be judged by its own run's label.
        judges = truths if truths and image.predicted in known else (then,)
        yield PairedImage(
            name=image.name,
            classes=truths or (then,),
            labelled=bool(truths) or image.truth is not None,
            was_right=image.predicted in judges,
            predicted=labels[photo.predicted] if photo else None,
            predicted_before=image.predicted,
        )


def _is_out_of_view(cue: EarlierCue, photos: Mapping[str, Photo]) -> bool:
    boxes = [photos[t.source].region.to_unit(t.box) for t in cue.trials if t.source in photos]
    centres = [((box[0] + box[2]) / 2, (box[1] + box[3]) / 2) for box in boxes]
    return sum(min(centre) < 0 or max(centre) > 1 for centre in centres) > 0.1 * len(boxes)


def out_of_view(experiment: Experiment, earlier: Earlier) -> list[str]:
    """A warning if this model's crop is tighter, and leaves out cues that the earlier one saw."""
    photos = earlier.photos(experiment)
    hidden = [cue.id for cue in earlier.all_cues if _is_out_of_view(cue, photos)]
    if not hidden:
        return []
    return [
        f"Earlier cues often lie outside this model's crop of the photos: {some(hidden)}. Such a "
        "trial tests the nearest patch instead, so a smaller effect may come from the crop alone."
    ]
