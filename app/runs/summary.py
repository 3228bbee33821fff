"""The means of a run's scores. Every route, command and call shows this one summary."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict

from pydantic import BaseModel, Field

from gradsight.explain.benchmarks.statistics import estimate

_WORST = 5


class Mean(BaseModel):
    count: int = Field(description="Images with a score.")
    mean: float | None
    ci95: tuple[float, float] | None = Field(
        description="The mean's 95% interval. It needs two scores."
    )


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
    worst: list[ScoredImage] = Field(description="The five images with the lowest scores.")


class SummaryBuilder:
    """Takes scores one at a time, so that no caller has to hold the rows in memory."""

    def __init__(self, method: str, benchmark: str, score_range: tuple[float, float]) -> None:
        self._method, self._benchmark, self._range = method, benchmark, score_range
        self._failed = self._warned = 0
        self._by_class: dict[str, list[float]] = defaultdict(list)
        self._worst: list[tuple[float, int, str]] = []

    def add(
        self, position: int, name: str, score: float | None, label: str, *, warned: bool = False
    ) -> None:
        if score is None:
            self._failed += 1
            return
        self._warned += warned
        self._by_class[label].append(score)
        self._worst = heapq.nsmallest(_WORST, [*self._worst, (score, position, name)])

    def summary(self) -> Summary:
        overall = self._mean(score for scores in self._by_class.values() for score in scores)
        return Summary(
            method=self._method,
            benchmark=self._benchmark,
            **dict(overall),
            failed=self._failed,
            warned=self._warned,
            by_class={label: self._mean(each) for label, each in sorted(self._by_class.items())},
            worst=[ScoredImage(score=s, position=p, name=name) for s, p, name in self._worst],
        )

    def _mean(self, scores: Iterable[float]) -> Mean:
        return Mean(**asdict(estimate(list(scores)).within(*self._range)))
