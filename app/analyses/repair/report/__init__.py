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

_MOST_FIGURES = 3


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
    grown = _strongest_first(grown_findings(comparison))
    if larger := [each.id for each in grown if not _only_flips_more(each)]:
        sentences.append(f"It now relies more on {some(larger, _MOST_FIGURES)}.")
    if flipping := [each.id for each in grown if _only_flips_more(each)]:
        sentences.append(f"More images now flip under {some(flipping, _MOST_FIGURES)}.")
    return " ".join(sentences)


def growth_warning(grown: Sequence[PairedFinding]) -> str:
    grown = _strongest_first(grown)
    figures = "; ".join(map(_growth, grown[:_MOST_FIGURES]))
    if rest := grown[_MOST_FIGURES:]:
        figures += f"; and also {some((each.id for each in rest), len(rest))}"
    advice = "repair the original again, and remove that one too"
    if any(each.discovered for each in grown):
        advice = "run discover on the repaired model, and repair that"
    return (
        f"Other findings now sway the model more: {figures}. That is to be expected of real "
        f"evidence. If one is a shortcut, {advice}."
    )


def _strongest_first(grown: Sequence[PairedFinding]) -> list[PairedFinding]:
    return sorted(grown, key=lambda each: each.old.flips - each.new.flips)


def _only_flips_more(found: PairedFinding) -> bool:
    """Whether more answers follow a finding whose effect is not shown to be larger."""
    return found.change != "grown" and found.new.flips > found.old.flips


def _growth(found: PairedFinding) -> str:
    name, old, new = found.id, found.old, found.new
    if found.discovered:
        name += " (newly found)"
    if new.flips > old.flips:
        count = f"{new.flips:,} of {new.tested:,} images"
        return f"{name}, which flips {count} where it flipped {old.flips:,}"
    return (
        f"{name}, whose effect grows by {found.difference or 0:.0%} of the gap between the classes"
    )


def report_of(record: RepairRecord, pictures: ComparePictures | None) -> str:
    view = ComparisonView(record.comparison, pictures) if record.comparison and pictures else None
    return templates(__name__).get_template("report.html").render(record=record, view=view)
