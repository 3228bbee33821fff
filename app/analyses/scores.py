"""The `scores` analysis: each method's maps, scored by each benchmark."""

import copy
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from gradsight.app.datasets import Item
from gradsight.app.errors import UserError
from gradsight.app.imaging.erase import Erasure, stored_erasure
from gradsight.app.imaging.reader import Prepared
from gradsight.app.options.analyses import ScoresOptions
from gradsight.app.plain import plain
from gradsight.app.runs.analysis import ANALYSES, Analysis, Case, ImageResult
from gradsight.app.runs.folder import EXCEL_COLUMNS, Results
from gradsight.app.runs.summary import Summary, SummaryBuilder
from gradsight.app.samples import SAMPLES
from gradsight.app.service.questions import resolved, spelled_reference
from gradsight.app.service.served import ServedModel
from gradsight.explain import (
    BENCHMARKS,
    METHODS,
    Batch,
    Benchmark,
    ExplainedBatch,
    Explainer,
    Focus,
    Remarks,
    Score,
)
from gradsight.explain.benchmarks.base import OutputBenchmark
from gradsight.explain.benchmarks.tiles import Tiles
from gradsight.explain.geometry import PixelBox
from gradsight.explain.registry import Registry
from gradsight.explain.settings import Configurable
from gradsight.models.tasks.base import Answer, Subject

TRUTH = "truth"
NO_TRUTH = "The image has no label, which target=truth needs."
NO_TRUTHS = (
    "target=truth needs labels: a CSV file, or folders named after classes. Numbered folders count "
    "once --columns has folders=sorted or folders=indices."
)
NOT_NEEDED = "Not measured, since no verdict depended on it any more."
NEEDS_CLASSES = "target=truth explains a true class, so it needs a classifier"
_MOST_TILES = 64  # Each process decodes and keeps this many images for the mosaics of `focus`.
_SAMPLES_AS_TILES = (
    "the run has no other image, so the mosaics use Gradsight's sample photos; if those are unlike "
    "the model's own images, the score may be too high"
)


class ScoreRow(BaseModel):
    """One image, method and benchmark. Without a score, `error` says why.

    `details` and `warnings` hold what the method reported as well as what the benchmark did.
    """

    position: int = Field(description="The image's place in the batch, from 0.")
    name: str
    method: str
    benchmark: str
    score: float | None = None
    error: str | None = None
    target: int | None = None
    target_label: str | None = None
    predicted: int | None = None
    truth: int | None = None
    details: dict[str, Any] = {}
    warnings: list[str] = []
    truth_label: str | None = None
    predicted_label: str | None = None
    probability: float | None = Field(None, description="Of the predicted class.")
    value: float | None = Field(None, description="The number that was explained.")
    box: PixelBox | None = Field(
        None, description="That was asked about.", exclude_if=lambda box: box is None
    )


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found. `rows` has one for each image, method and benchmark."""

    summary: list[Summary]
    warnings: list[str]
    rows: list[ScoreRow] = field(repr=False)
    sha256: str = ""  #: Of the model's weights.
    notes: list[str] = field(default_factory=list)  #: How the labels and boxes were read.

    @classmethod
    def of(cls, results: Results, summary: list[Summary], sha256: str) -> Self:
        rows = [ScoreRow.model_validate_json(line) for line in results.rows()]
        return cls(summary, results.warnings(), rows, sha256, results.notes())

    def to_dict(self) -> dict[str, Any]:
        return plain(self)


@ANALYSES.register("scores")
class Scores(Analysis):
    """Each method's maps, scored by each benchmark."""

    Options: ClassVar[type] = ScoresOptions
    Row = ScoreRow

    def __init__(self, served: ServedModel, options: ScoresOptions) -> None:
        params = options["params"]
        self._sign = options["sign"] or served.model.task_handler.scored_sign
        self.explainers = {
            name: served.settled_explainer(name, params.get(name), self._sign, options["seed"])
            for name in options["methods"]
        }
        context = {
            "num_labels": len(served.labels),
            "activation_fn": served.activation,
            "seed": options["seed"],
        }
        self.benchmarks = {
            name: BENCHMARKS[name].create(params.get(name), **context)
            for name in options["benchmarks"]
        }
        for name in params.keys() - {*options["methods"], *options["benchmarks"]}:
            raise UserError(f"params has {name!r}, which is not among the methods and benchmarks.")
        for name, benchmark in self.benchmarks.items():
            if benchmark.needs_classes:
                served.require_classifier(f"{name} compares classes, so it needs a classifier")
        if options["target"] == TRUTH:
            served.require_classifier(NEEDS_CLASSES)
        asked = options | {"target": None} if options["target"] == TRUTH else options
        self.erasure = Erasure.of(options["erase"], options["fill"])
        self._ask, warnings = resolved(served, asked)
        spelled_out = {
            **spelled_reference(self._ask),
            **stored_erasure(self.erasure),
            "methods": list(self.explainers),
            "benchmarks": list(self.benchmarks),
            "params": open_settings(METHODS, self.explainers)
            | open_settings(BENCHMARKS, self.benchmarks),
        }
        super().__init__(served, {**options, **spelled_out})
        self.warnings += warnings
        self.count_costs()

    @classmethod
    def plan(cls, served: ServedModel, options: Any, items: Sequence[Item]) -> Self:
        analysis = cls(served, options)
        analysis.check(items)
        return analysis

    @classmethod
    def columns(cls) -> list[str]:
        """Programs may read the columns by place, so newer fields are not among them."""
        newer = (*EXCEL_COLUMNS, "value", "box")
        return [column for column in super().columns() if column not in newer]

    def count_costs(self) -> None:
        size = self.served.model.input.size
        self.rows_per_image = len(self.explainers) * len(self.benchmarks)
        self.passes = sum(
            explainer.passes(size)
            + sum(b.passes(size, explainer) for b in self.benchmarks.values())
            for explainer in self.explainers.values()
        )

    def check(self, items: Sequence[Item]) -> None:
        """Refuse, before any long work, what could only give errors or would hardly end."""
        if self.options["target"] == TRUTH and all(item.truth is None for item in items):
            raise UserError(NO_TRUTHS)
        for name, benchmark in self.benchmarks.items():
            if benchmark.needs_masks and not any(item.boxes for item in items):
                raise UserError(f"{name} needs boxes: a table, COCO, VOC, YOLO or PNG masks.")
        check_methods(self.served, self.explainers)

    def reference_positions(self, total: int) -> Sequence[int]:
        if not self._focuses:
            return ()
        # Of Python's random functions, only `random()` is promised to be the same in every version.
        draw = random.Random(self.options["seed"]).random
        return sorted(sorted(range(total), key=lambda _: draw())[:_MOST_TILES])

    def take_references(self, cases: Sequence[Case]) -> None:
        if len(cases) > 1:
            # torch.stack would start an OpenMP team here.
            images = torch.from_numpy(np.stack([case.prepared.tensor for case in cases]))
            tiles = Tiles(images, [c.item.name for c in cases], [c.item.truth for c in cases])
        else:
            tiles = Tiles(self.served.samples(), list(SAMPLES), warnings=(_SAMPLES_AS_TILES,))
        for benchmark in self._focuses:
            benchmark.tiles = tiles

    def load(self, position: int, item: Item) -> Case:
        if self.options["target"] == TRUTH and item.truth is None:
            raise UserError(NO_TRUTH)
        case = super().load(position, item)
        if self._needs_masks:
            item.boxes_on(case.prepared.size)  # Raises if the boxes cannot belong to this image.
        ask = (
            replace(self._ask, target=item.truth) if self.options["target"] == TRUTH else self._ask
        )
        return replace(
            case, subject=self.served.model.task_handler.subject(ask, case.prepared.frame)
        )

    def measure(self, cases: Sequence[Case], batch: Batch) -> list[ImageResult]:
        return [ImageResult(rows) for rows in self.rows_of(cases, self.explain(cases, batch))]

    def explain(self, cases: Sequence[Case], batch: Batch) -> dict[str, ExplainedBatch]:
        targets = [subject_of(case).target for case in cases]
        masks = [
            _mask(case.item, case.prepared) if case.item.boxes and self._needs_masks else None
            for case in cases
        ]
        run = partial(ExplainedBatch.run, masks=masks, with_remarks=True)
        return {
            name: run(explainer, batch, targets, benchmarks=[self.benchmarks[n] for n in needed])
            for name, explainer in self.explainers.items()
            if (needed := self.benchmarks_for(name, cases))
        }

    def benchmarks_for(self, method: str, cases: Sequence[Case]) -> list[str]:
        """Those that score this method on these images: all, unless their rounds need fewer."""
        return [
            name
            for name in self.benchmarks
            if any(case.needs is None or name in case.needs.get(method, ()) for case in cases)
        ]

    def rows_of(
        self, cases: Sequence[Case], explained: Mapping[str, ExplainedBatch]
    ) -> list[list[ScoreRow]]:
        """Each image's rows, by method and then by benchmark."""
        first, scores = next(iter(explained.values())), dict[tuple[str, str], list[Score]]()
        for name, benchmark in self.benchmarks.items():
            if methods := [m for m in explained if name in self.benchmarks_for(m, cases)]:
                scaled = self._on_scale(benchmark, cases[0], first.batch)
                found = scaled.scores([explained[method] for method in methods])
                scores |= {(m, name): each for m, each in zip(methods, found, strict=True)}
        answers, labels = answers_of(cases, first), self.served.labels

        def row(n: int, method: str, benchmark: str) -> ScoreRow:
            score, remarks = Score.undefined(NOT_NEEDED), Remarks()
            if (method, benchmark) in scores:
                score, remarks = scores[method, benchmark][n], explained[method].remarks[n]
            target, best = answers[n].target, next(iter(answers[n].outcome.found), None)
            truth = cases[n].item.truth_for(best.index) if best else None
            doubts = *cases[n].prepared.warnings, *answers[n].warnings
            return ScoreRow(
                position=cases[n].position,
                name=cases[n].item.name,
                method=method,
                benchmark=benchmark,
                score=None if score.reason else score.value,
                error=score.reason,
                target=target.index,
                target_label=target.label,
                value=target.value,
                box=target.box,
                predicted=best.index if best else None,
                predicted_label=best.label if best else None,
                probability=best.probability if best else None,
                truth=truth,
                truth_label=None if truth is None else labels[truth],
                details=remarks.details | score.details,
                warnings=[*doubts, *remarks.warnings, *score.warnings],
            )

        return [
            [row(n, method, name) for method in self.explainers for name in self.benchmarks]
            for n in range(len(cases))
        ]

    def failed(self, position: int, item: Item, error: str) -> ImageResult:
        about: dict[str, Any] = {
            "position": position,
            "name": item.name,
            "truth": item.truth,
            "truth_label": None if item.truth is None else self.served.labels[item.truth],
            "error": error,
        }
        pairs = ((method, name) for method in self.explainers for name in self.benchmarks)
        return ImageResult([ScoreRow(method=m, benchmark=b, **about) for m, b in pairs])

    @classmethod
    def summarise(cls, options: Mapping[str, Any], rows: Iterable[Any]) -> list[Summary]:
        builders: dict[tuple[str, str], SummaryBuilder] = {}
        for row in rows:
            if (key := (row.method, row.benchmark)) not in builders:
                builders[key] = SummaryBuilder(*key, cls.score_range(row.benchmark, options))
            label, warned = row.target_label or "", bool(row.warnings)
            if row.error != NOT_NEEDED:
                builders[key].add(row.position, row.name, row.score, label, warned=warned)
        return [builder.summary() for builder in builders.values()]

    @classmethod
    def score_range(cls, benchmark: str, options: Mapping[str, Any]) -> tuple[float, float]:
        if benchmark not in BENCHMARKS:  # It is a plugin's, which this process has not loaded.
            return -math.inf, math.inf
        settings = options["params"].get(benchmark)
        any_model = {"num_labels": 2, "activation_fn": nn.Identity()}
        return BENCHMARKS[benchmark].create(settings, **any_model).score_range

    def _on_scale(self, benchmark: Benchmark, case: Case, batch: Batch) -> Benchmark:
        """The benchmark with an activation that suits this image's number."""
        if not isinstance(benchmark, OutputBenchmark):
            return benchmark
        scaled = copy.copy(benchmark)
        scaled.activation_fn = subject_of(case).scale(batch, self._sign)
        return scaled

    @property
    def _focuses(self) -> list[Focus]:
        return [each for each in self.benchmarks.values() if isinstance(each, Focus)]

    @property
    def _needs_masks(self) -> bool:
        return any(benchmark.needs_masks for benchmark in self.benchmarks.values())


def subject_of(case: Case) -> Subject:
    assert case.subject is not None
    return case.subject


def answers_of(cases: Sequence[Case], explained: ExplainedBatch) -> list[Answer]:
    rows = zip(cases, explained.batch.logits().cpu(), explained.weights.cpu(), strict=True)
    return [subject_of(case).answer(logits, weights) for case, logits, weights in rows]


def check_methods(served: ServedModel, explainers: Mapping[str, Explainer]) -> None:
    """Refuse a method that does not apply to the model, or whose one map would hardly end."""
    most = served.settings.max_map_passes
    for name, explainer in explainers.items():
        if (passes := explainer.passes(served.model.input.size)) > most:
            raise UserError(
                f"One {name} map would take {passes:,} model passes, and the limit is {most:,} "
                "(GRADSIGHT_MAX_MAP_PASSES); lower the method's parameters."
            )
        served.check(explainer)


def open_settings(
    registry: Registry[Any], parts: Mapping[str, Configurable]
) -> dict[str, dict[str, Any]]:
    """Each part's settings, defaults included, except for those that its registered name fixes.

    With these written down, a release that has other defaults continues a run on the same terms.
    """
    return {
        name: {
            key: value
            for key, value in part.settings.items()
            if name not in registry or key not in registry[name].preset
        }
        for name, part in parts.items()
    }


def _mask(item: Item, prepared: Prepared) -> Tensor:
    """The input pixels that the item's mask touches, or else any of its boxes."""
    region, (height, width) = prepared.region, prepared.tensor.shape[1:]

    def cells(low: float, high: float, start: float, scale: float) -> slice:
        first, end = (low - start) * scale, (high - start) * scale
        return slice(max(0, math.floor(first)), max(0, math.ceil(end)))

    mask = np.zeros((height, width), bool)  # torch.zeros would start an OpenMP team here.
    if item.mask:
        pixels = item.mask.pixels()
        x, y = prepared.size[0] / item.mask.width, prepared.size[1] / item.mask.height
        squeezed = np.zeros((height, item.mask.width), bool)
        for n, row in enumerate(pixels):
            squeezed[cells(n * y, (n + 1) * y, region.top, height / region.height)] |= row
        for n, column in enumerate(squeezed.T):
            mask.T[cells(n * x, (n + 1) * x, region.left, width / region.width)] |= column
        return torch.from_numpy(mask)
    for box in item.boxes_on(prepared.size):
        rows = cells(box.top, box.bottom, region.top, height / region.height)
        mask[rows, cells(box.left, box.right, region.left, width / region.width)] = True
    return torch.from_numpy(mask)
