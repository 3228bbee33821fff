"""An audit's rows and summaries, streamed from disk and kept as a few numbers an image."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsight.app.analyses.audit.image_summary import ImageSummary
from gradsight.app.analyses.audit.options import GAIN, RANDOMISATION
from gradsight.app.analyses.audit.record import (
    UNUSED,
    Exclusion,
    GateReport,
    ImageRecord,
    MethodReport,
)
from gradsight.app.analyses.audit.remarks import RemarksTally
from gradsight.app.analyses.scorer import USABLE, Scorer, ScoreRow
from gradsight.app.datasets import Item
from gradsight.app.runs.analysis import StageInput
from gradsight.app.runs.summary import Mean
from gradsight.explain.benchmarks.statistics import Estimate, bootstrap
from gradsight.explain.benchmarks.verdicts import GateInputs, Judgement
from gradsight.explain.methods.controls import CONTROLS

_NOT_MEASURED = "The image could not be measured."
_NOT_FINITE = "the network's output is not finite"
_CURVES = ("most_first", "least_first")
_Numbers = NDArray[np.float64]


class Tally:
    """Arrays here have an entry for each position. `counted` marks the images that verdicts use."""

    def __init__(self, run: StageInput, order: Sequence[int]) -> None:
        """`order` has the positions of the images that the audit took, as it took them."""
        items, taken, self.order = run.items, set(order), order
        self.images = [_image(item, taken=n in taken) for n, item in enumerate(items)]
        self.targets, self.probabilities = np.zeros(len(items), int), np.zeros(len(items))
        self._remarks = RemarksTally()
        for summary in run.artefacts():
            if summary.position in taken:
                self._see(summary)
        self._exclude_copies()
        self.counted = np.array([image.excluded is None for image in self.images], dtype=bool)
        for summary in run.artefacts():
            if self.counted[summary.position]:
                self._remarks.add_image(summary)

        self.scores: dict[tuple[str, str], _Numbers] = defaultdict(self._unknown)
        self.randomised_from: list[str] = []
        self._similarity: dict[tuple[str, int], _Numbers] = defaultdict(self._unknown)
        self._curves: dict[str, dict[str, _Numbers]] = defaultdict(dict)
        self._missing: Counter[tuple[str, str, str]] = Counter()
        for row in run.rows():
            if self.counted[row.position] and row.status != "skipped":
                self._add(row)

    def gate_inputs(self, names: Iterable[str]) -> dict[str, GateInputs]:
        """Of the images that count, in the order in which they were taken."""
        positions = [position for position in self.order if self.counted[position]]
        return {name: self._gated(name, positions) for name in names}

    def findings(
        self,
        judged: Mapping[str, Judgement],
        scorer: Scorer,
        params: Mapping[str, dict[str, Any]],
        looks: int,
    ) -> dict[str, MethodReport]:
        """Passing methods by rank, then undecided ones, failed ones and the controls."""

        def order(name: str) -> tuple[bool, int, int, float]:
            each = judged[name]
            standing = ("pass", "inconclusive", "fail").index(each.verdict)
            return name in CONTROLS, standing, each.rank or 0, -(each.gain.mean or 0)

        return {
            n: self._finding(n, judged[n], scorer, params.get(n, {}), looks)
            for n in sorted(judged, key=order)
        }

    def exclusions(self) -> list[Exclusion]:
        return [
            Exclusion(method=method, benchmark=benchmark, reason=reason, count=count)
            for (method, benchmark, reason), count in sorted(self._missing.items())
        ]

    def warnings(self) -> list[str]:
        methods = [name for name, key in self.scores if key == USABLE and name not in CONTROLS]
        counted_as_zero = [
            f"{count} of {name}'s maps are empty, flat or not finite. Its verdict and its gain in "
            "the report count each as a gain of 0; the rows, and the summary of them, do not."
            for name in methods
            if (count := self._unusable(name))
        ]
        return [*counted_as_zero, *self._remarks.warnings()]

    def _unusable(self, method: str) -> int:
        return int((self.scores[method, USABLE] == 0).sum())

    def _unknown(self) -> _Numbers:
        return np.full(len(self.images), math.nan)

    def _see(self, summary: ImageSummary) -> None:
        image = self.images[summary.position]
        image.sha256, image.predicted = summary.sha256, summary.predicted
        image.excluded = summary.error
        self.targets[summary.position] = summary.target or 0
        self.probabilities[summary.position] = summary.probability

    def _exclude_copies(self) -> None:
        """A copy would narrow the intervals without adding evidence."""
        originals: dict[tuple[str, int], ImageRecord] = {}
        for position in self.order:
            if (image := self.images[position]).excluded is None and image.sha256:
                original = originals.setdefault((image.sha256, self.targets[position]), image)
                if original is not image:
                    image.excluded = f"The file is a copy of {original.name}."

    def _add(self, row: ScoreRow) -> None:
        if row.method not in CONTROLS and row.benchmark != USABLE:
            self._remarks.add_row(row)
        if row.score is None:
            self._missing[row.method, row.benchmark, row.error or _NOT_FINITE] += 1
            return
        self.scores[row.method, row.benchmark][row.position] = row.score
        if row.benchmark == RANDOMISATION:
            self.randomised_from = row.details["randomised_from"]
            for stage, value in enumerate(row.details["similarity"]):
                self._similarity[row.method, stage][row.position] = value
        elif row.benchmark == GAIN:
            sums = self._curves[row.method]
            for name in _CURVES:
                sums[name] = sums.get(name, 0) + np.array(row.details[name])

    def _gated(self, name: str, positions: list[int]) -> GateInputs:
        stages = range(len(self.randomised_from))
        similarity = np.array([self._similarity[name, stage] for stage in stages])
        return GateInputs(
            usable=self.scores[name, USABLE][positions] == 1,
            similarity=similarity.reshape(len(stages), len(self.images)).T[positions],
            gain=self.scores[name, GAIN][positions],
        )

    def _finding(
        self, name: str, judged: Judgement, scorer: Scorer, params: dict[str, Any], looks: int
    ) -> MethodReport:
        scores = {
            key: bootstrap(self.scores[name, key], looks).within(*benchmark.score_range)
            for key, benchmark in scorer.benchmarks.items()
            if key != GAIN
        }
        drawn = np.isfinite(self.scores[name, GAIN]).sum()
        return MethodReport(
            verdict=judged.verdict,
            reasons=judged.reasons,
            control=name in CONTROLS,
            rank=judged.rank,
            tied_with=list(judged.tied_with),
            gates={
                key: GateReport(**asdict(gate), images=judged.images[key])
                for key, gate in judged.gates.items()
            },
            scores={key: _mean(value) for key, value in ({GAIN: judged.gain} | scores).items()},
            similarity=[_mean(stage) for stage in judged.similarity],
            advantage={control: _mean(lead) for control, lead in judged.advantage.items()},
            curves={key: (total / drawn).tolist() for key, total in self._curves[name].items()},
            passes=scorer.explainers[name].passes(scorer.served.model.input.size),
            params=params,
            details=self._remarks.details(name),
            unusable=self._unusable(name),
        )


def _image(item: Item, *, taken: bool) -> ImageRecord:
    excluded = item.error or (_NOT_MEASURED if taken else UNUSED)
    return ImageRecord.of(item, sha256=None, excluded=excluded)


def _mean(found: Estimate) -> Mean:
    return Mean(**asdict(found))
