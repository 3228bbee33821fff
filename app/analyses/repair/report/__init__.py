"""A repair's summary and its page, which shows the comparison as compare's own report does."""

from collections.abc import Sequence

from gradsight.app.analyses.compare.measured import ComparePictures
from gradsight.app.analyses.compare.record import PairedFinding
from gradsight.app.analyses.compare.report.view import ComparisonView
from gradsight.app.analyses.pages import templates
from gradsight.app.analyses.repair.record import RepairCheck, RepairRecord
from gradsight.app.analyses.repair.training_record import Training


def summary_of(training: Training, checks: Sequence[RepairCheck]) -> str:
    if training.layers is None:
        return f"Not repaired. {training.reason}"
    if failed := [check.reason for check in checks if check.verdict == "fail"]:
        return f"Not repaired. {failed[0]}"
    removals = [check.reason for check in checks if check.name.startswith("remove ")]
    layers = training.layers.replace("_", " ")
    trained = layers if training.layers == "all_layers" else f"the {layers}"
    return " ".join([f"Repaired, by training {trained}.", *removals])


def growth_warning(grown: Sequence[PairedFinding]) -> str:
    figures = "; ".join(
        f"{each.id}, which flips {each.new.flips:,} of {each.new.tested:,} images where it flipped "
        f"{each.old.flips:,}"
        for each in sorted(grown, key=lambda each: each.old.flips - each.new.flips)
    )
    advice = "add it to --remove and repair the original again"
    if any(each.discovered for each in grown):
        advice = "run discover on the repaired model, and repair that"
    return (
        f"The repaired model relies more on {figures}. That is to be expected of real evidence. If "
        f"one is a shortcut, {advice}."
    )


def report_of(record: RepairRecord, pictures: ComparePictures | None) -> str:
    view = ComparisonView(record.comparison, pictures) if record.comparison and pictures else None
    return templates(__name__).get_template("report.html").render(record=record, view=view)
