"""The rows of a comparison, which join the rows of two evaluations."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field

from gradsight.app.analyses.compare.measured import ScoreSeries
from gradsight.app.analyses.compare.record import ComparedImage
from gradsight.app.analyses.scorer import ScoreRow

#: Stands in the place of a benchmark, so that the gallery can sort by it. It is 1 less the
#: disagreement of the two maps.
AGREEMENT = "map_agreement"


class ComparisonRow(ScoreRow):
    """The fields of a `ScoreRow` are the new model's. A class's index is one among both models'."""

    first_columns = (
        *("name", "truth_label", "old_predicted_label", "predicted_label", "change"),
        *("method", "benchmark", "old_score", "score", "old_error", "error", "target_label"),
    )

    change: Literal["fixed", "broken", "changed"] | None = Field(
        None, description="Of the prediction, if there is any."
    )
    old_predicted_label: str | None = None
    old_probability: float | None = None
    old_score: float | None = None
    old_error: str | None = None
    old_target_label: str | None = None
    old_value: float | None = None


def joined_row(image: ComparedImage, old: ScoreRow, new: ScoreRow, **fields: Any) -> ComparisonRow:
    warnings = [*new.warnings, *(f"Old: {w}" for w in old.warnings if w not in new.warnings)]
    both: dict[str, Any] = {
        "predicted_label": image.new.predicted,
        "probability": new.probability or image.new.probability,
        "warnings": warnings,
        "change": _change(image),
        "old_predicted_label": image.old.predicted,
        "old_probability": old.probability or image.old.probability,
        "old_score": old.score,
        "old_error": old.error,
        "old_target_label": old.target_label,
        "old_value": old.value,
    }
    return ComparisonRow(**dict(new) | both | fields)


def agreement_fields(distance: float | None, old: ScoreRow, new: ScoreRow) -> dict[str, Any]:
    """Make the row of two maps' agreement out of the rows that say whether each is usable."""
    fields = {"benchmark": AGREEMENT, "old_score": None}
    if distance is not None:
        return fields | {"score": 1 - distance}
    reason = new.error or old.error or "A map is empty, or the models see no common part."
    return fields | {"score": None, "error": reason, "status": "failed"}


def score_series(rows: Iterable[ComparisonRow]) -> list[ScoreSeries]:
    old, new = defaultdict(list), defaultdict(list)
    for row in rows:
        if row.benchmark != AGREEMENT:
            old[row.method, row.benchmark].append(row.old_score)
            new[row.method, row.benchmark].append(row.score)
    return [ScoreSeries(*key, old[key], new[key]) for key in new]


def _change(image: ComparedImage) -> str | None:
    was_right, is_right = (each.predicted in image.truths for each in (image.old, image.new))
    if was_right != is_right:
        return "fixed" if is_right else "broken"
    return "changed" if image.old.predicted != image.new.predicted else None
