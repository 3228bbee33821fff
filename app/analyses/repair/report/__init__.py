"""A repair's summary and its page, which shows the comparison as compare's own report does."""

from collections.abc import Sequence

from gradsight.app.analyses.compare.measured import ComparePictures
from gradsight.app.analyses.compare.record import CompareRecord, PairedFinding
from gradsight.app.analyses.compare.report.view import ComparisonView
from gradsight.app.analyses.gate.counts import LARGE_FALL
from gradsight.app.analyses.pages import templates
from gradsight.app.analyses.repair.judging import grown_findings
from gradsight.app.analyses.repair.record import RepairCheck, RepairRecord
from gradsight.app.analyses.repair.training_record import Training
from gradsight.models.errors import some


def summary_of(
    training: Training, checks: Sequence[RepairCheck], comparison: CompareRecord | None
) -> str:
    if training.layers is None or comparison is None:
        return f"Not repaired. {training.reason}"
    if failed := [check.reason for check in checks if check.verdict == "fail"]:
        return f"Not repaired. {failed[0]}"
    removals = [check.reason for check in checks if check.name.startswith("remove ")]
    layers = training.layers.replace("_", " ")
    trained = layers if training.layers == "all_layers" else f"the {layers}"
    sentences = [f"Repaired, by training {trained}.", *removals]
    if (accuracy := comparison.accuracy) and (accuracy.difference or 0) < -LARGE_FALL:
        sentences.append(
            f"On the images as they are, its accuracy falls from {accuracy.old:.0%} to "
            f"{accuracy.new:.0%}."
        )
    if grown := grown_findings(comparison):
        sentences.append(f"It now relies more on {some(each.id for each in grown)}.")
    return " ".join(sentences)


def growth_warning(grown: Sequence[PairedFinding]) -> str:
    strongest_first = sorted(grown, key=lambda each: each.old.flips - each.new.flips)
    figures = "; ".join(map(_growth, strongest_first))
    advice = "add it to --remove and repair the original again"
    if any(each.discovered for each in grown):
        advice = "run discover on the repaired model, and repair that"
    return (
        f"The repaired model relies more on {figures}. That is to be expected of real evidence. If "
        f"one is a shortcut, {advice}."
    )


def _growth(found: PairedFinding) -> str:
    name, old, new = found.id, found.old, found.new
    if found.discovered:
        name += " (newly found, and pictured in the report)"
    if new.flips > old.flips:
        count = f"{new.flips:,} of {new.tested:,} images"
        return f"{name}, which flips {count} where it flipped {old.flips:,}"
    return (
        f"{name}, whose effect goes from {abs(old.share or 0):.0%} to {abs(new.share or 0):.0%} of "
        "the gap between the classes"
    )


def report_of(record: RepairRecord, pictures: ComparePictures | None) -> str:
    view = ComparisonView(record.comparison, pictures) if record.comparison and pictures else None
    return templates(__name__).get_template("report.html").render(record=record, view=view)
