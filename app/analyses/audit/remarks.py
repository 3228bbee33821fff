"""The details and warnings of an audit's images, gathered into a few lines for its report."""

import math
import re
from collections import Counter, defaultdict
from statistics import fmean

from gradsight.app.analyses.audit.image_summary import ImageSummary
from gradsight.app.analyses.audit.record import Spread
from gradsight.app.analyses.scorer import ScoreRow

_MOST_KINDS = 5
_DECODING = "Decoding"


class RemarksTally:
    """Warnings that differ only in their numbers are of one kind, and one example is shown."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._texts: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)  # By source, then by kind.
        self._examples: dict[tuple[str, str], str] = {}

    def add_image(self, summary: ImageSummary) -> None:
        self._count(_DECODING, summary.warnings)
        for method, remarks in summary.remarks.items():
            self._count(method, remarks.warnings)
            for key, value in remarks.details.items():
                if isinstance(value, str):
                    self._texts[method][key].add(value)
                elif isinstance(value, int | float) and math.isfinite(value):
                    self._numbers[method][key].append(value)

    def add_row(self, row: ScoreRow) -> None:
        """Add the images first, since a row repeats its image's and its method's warnings."""
        known = {*self._counts.get(_DECODING, ()), *self._counts.get(row.method, ())}
        own = [warning for warning in row.warnings if _kind(warning) not in known]
        self._count(f"{row.benchmark} of {row.method}", own)

    def details(self, method: str) -> dict[str, Spread | str]:
        numbers, texts = self._numbers[method].items(), self._texts[method].items()
        return {
            **{key: Spread(mean=fmean(v), min=min(v), max=max(v)) for key, v in numbers},
            **{key: ", ".join(sorted(values)[:_MOST_KINDS]) for key, values in texts},
        }

    def warnings(self) -> list[str]:
        return [
            f"{source} warned on {count:,} {'image' if count == 1 else 'images, such as'}: "
            + self._examples[source, kind]
            for source, counts in self._counts.items()
            for kind, count in counts.most_common(_MOST_KINDS)
        ]

    def _count(self, source: str, warnings: list[str]) -> None:
        for warning in warnings:
            self._counts[source][_kind(warning)] += 1
            self._examples.setdefault((source, _kind(warning)), warning)


def _kind(warning: str) -> str:
    return re.sub(r"-?\d[\d.,]*", "", warning)
