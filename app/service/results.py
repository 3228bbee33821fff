"""An evaluation's rows, as a summary and as CSV. Neither holds the rows in memory."""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field

from pydantic import BaseModel, Field

from gradsight.app.datasets import csv_lines
from gradsight.app.service.evaluation import Row
from gradsight.explain.benchmarks.statistics import estimate

_WORST = 5


class Mean(BaseModel):
    count: int = Field(description="Images with a score.")
    mean: float | None
    ci95: tuple[float, float] | None


class ScoredImage(BaseModel):
    position: int
    name: str
    score: float


class Summary(Mean):
    """One method under one benchmark."""

    method: str
    benchmark: str
    failed: int = Field(description="Images without a score.")
    warned: int = Field(description="Images whose score carries a warning.")
    by_class: dict[str, Mean] = Field(description="By the label of the explained class.")
    worst: list[ScoredImage]


@dataclass
class _Tally:
    failed: int = 0
    warned: int = 0
    by_class: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    worst: list[tuple[float, int, str]] = field(default_factory=list)

    def add(self, row: Row) -> None:
        if row.score is None:
            self.failed += 1
            return
        self.warned += bool(row.warnings)
        self.by_class[row.target_label or ""].append(row.score)
        self.worst = heapq.nsmallest(_WORST, [*self.worst, (row.score, row.position, row.name)])


def summarise(rows: Iterable[Row]) -> list[Summary]:
    tallies: dict[tuple[str, str], _Tally] = defaultdict(_Tally)
    for row in rows:
        tallies[row.method, row.benchmark].add(row)
    return [
        Summary(
            method=method,
            benchmark=benchmark,
            **asdict(estimate([score for scores in tally.by_class.values() for score in scores])),
            failed=tally.failed,
            warned=tally.warned,
            by_class={
                label: Mean(**asdict(estimate(s))) for label, s in sorted(tally.by_class.items())
            },
            worst=[ScoredImage(score=s, position=p, name=name) for s, p, name in tally.worst],
        )
        for (method, benchmark), tally in tallies.items()
    ]


def as_csv(rows: Iterable[Row]) -> Iterator[str]:
    columns = [name for name in Row.model_fields if name != "position"]
    cells = (
        row.model_dump()
        | {
            "details": json.dumps(row.details) if row.details else None,
            "warnings": "; ".join(row.warnings),
        }
        for row in rows
    )
    return csv_lines([*columns, "position"], cells)
