"""From what was measured of two models to their record, with its verdict."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from gradsight.app.analyses.compare.differences import Pairing
from gradsight.app.analyses.compare.findings import favoured_class, paired_finding
from gradsight.app.analyses.compare.gate import breakage_of, checks_of
from gradsight.app.analyses.compare.measured import Measurements
from gradsight.app.analyses.compare.minimums import ACCURACY
from gradsight.app.analyses.compare.record import CompareRecord, PairedFinding
from gradsight.app.analyses.gate import Check, GateResult
from gradsight.models.errors import some

_CURED = ("gone", "reduced")
_HELPED = (
    "A shortcut also helps on images that share it, so the old model's accuracy may be too high "
    "here. Compare on images where the forbidden finding does not go with one class."
)


def conclude(measured: Measurements) -> CompareRecord:
    pairing = Pairing(measured)
    findings, cured = [], {}
    for trials in measured.findings:
        favoured = favoured_class(trials)
        findings.append(found := paired_finding(trials, breakage_of(pairing, favoured)))
        if found.id in measured.plan.forbid and found.change == "gone":
            cured[found.id] = favoured
    checks = checks_of(pairing, findings, cured)
    record = CompareRecord(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        summary="",
        gate=GateResult.of(checks),
        checks=checks,
        accuracy=pairing.accuracy(),
        classes=pairing.classes(),
        scores=[pairing.score(series) for series in measured.scores],
        outputs=pairing.outputs,
        fixed=[each.name for each in pairing.labelled if each.is_right and not each.was_right],
        broken=[each.name for each in pairing.labelled if each.was_right and not each.is_right],
        changed=pairing.changed,
        findings=findings,
        new_findings=[each.id for each in findings if _is_new(each)],
        models=measured.models,
        environment=measured.environment,
        old_environment=measured.old_environment,
        plan=measured.plan,
        warnings=list(dict.fromkeys([*measured.warnings, *_warnings(pairing, findings)])),
        notes=list(measured.notes),
        images=list(measured.images),
    )
    is_cured = any(each.id in record.plan.forbid and each.change in _CURED for each in findings)
    if is_cured and any(c.name.startswith(ACCURACY) and not c.passed for c in checks):
        record.warnings.append(_HELPED)
    record.summary = _passed(record, pairing) if record.gate.passed else _failed(checks)
    return record


def _is_new(finding: PairedFinding) -> bool:
    """An effect that is merely less sure on the old model is not new, so it has to have grown."""
    if (
        finding.no_effect
        or finding.new.verdict != "relied_on"
        or finding.old.verdict == "relied_on"
    ):
        return False
    return finding.change == "grown" or finding.old.verdict == "no_effect"


def _passed(record: CompareRecord, pairing: Pairing) -> str:
    if pairing.is_same_model:
        return "The new model passes: it is the same as the old one, and no answer differs."
    if (accuracy := record.accuracy) and accuracy.ci95:
        low, high = (f"{100 * end:+z.1f}" for end in accuracy.ci95)
        claim = (
            f"its accuracy is {accuracy.new:.1%}, where the old one's is {accuracy.old:.1%} "
            f"({low} to {high} points)"
        )
        unlabelled = [image for image in pairing.answered if not image.truths]
        if differing := sum(image.old.differs_from(image.new) for image in unlabelled):
            claim += (
                f", though its answer differs on {differing:,} of the {len(unlabelled):,} images "
                "with no label"
            )
    elif pairing.is_classifier:
        agreed = sum(not image.old.differs_from(image.new) for image in pairing.answered)
        claim = f"it answers as the old one does on {agreed:,} of {len(pairing.answered):,} images"
    else:
        claim = "no score is significantly worse"
        if record.changed:
            counts = f"{len(record.changed):,} of {len(record.images):,}"
            claim += f", though its answer differs on {counts} images"
    if record.plan.forbid:
        forbidden = some(dict.fromkeys(record.plan.forbid))
        claim += f", and it does not rely on the forbidden {forbidden}"
    # A class has a check of its own only if it fell.
    names = {check.name for check in record.checks}
    if fallen := [each.label for each in record.classes if f"{ACCURACY}:{each.label}" in names]:
        claim += f", though on {some(map(repr, fallen))} it has lost what the shortcut gave"
    if record.new_findings:
        claim += f", but it alone relies on {some(record.new_findings)}"
    return f"The new model passes: {claim}."


def _failed(checks: Sequence[Check]) -> str:
    """State the first failure. Those that more images may lift count only if there is no other."""
    failed = [check for check in checks if not check.passed]
    certain = [check for check in failed if check.images_needed is None]
    if not certain:
        first = max(failed, key=lambda check: check.images_needed or 0)
        return (
            f"{first.claim}, so the new model cannot pass yet; about {first.images_needed:,} "
            "images would do."
        )
    count = f" on this and {len(failed) - 1:,} more of its checks" if len(failed) > 1 else ""
    return f"{certain[0].claim}, so the new model fails{count}."


def _warnings(pairing: Pairing, findings: Sequence[PairedFinding]) -> Iterator[str]:
    models, images = pairing.measured.models, pairing.measured.images
    for model, lacking in (("new", models.only_old), ("old", models.only_new)):
        if lacking:
            yield (
                f"The {model} model lacks {len(lacking):,} of the other's classes: "
                f"{some(map(repr, lacking))}."
            )
    if left_out := [each for each in images if each.old.error]:
        yield (
            f"{len(left_out):,} of {len(images):,} images could not be compared, such as "
            f"{left_out[0].name}: {left_out[0].old.error}"
        )
    if failed := [each for each in images if each.new.error and not each.old.error]:
        yield (
            f"The new model alone fails on {len(failed):,} images, which count as wrong, such as "
            f"{failed[0].name}: {failed[0].new.error}"
        )
    if copies := pairing.is_first.count(False):
        yield (
            f"{copies:,} images are copies of others. The means count every file, and the "
            "intervals and the gate count each image once."
        )
    for finding in findings:
        is_forbidden = finding.id in pairing.measured.plan.forbid
        if is_forbidden and finding.no_effect and finding.old.verdict == "no_effect":
            yield (
                f"The old model does not rely on {finding.id} either, so these trials are not "
                "shown to be able to detect it."
            )
