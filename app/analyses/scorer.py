"""Scoring each method's maps by each benchmark, for the `scores` analysis and the audit."""

import copy
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from gradsight.app.analyses.subjects import Subjects, check_methods, open_settings, subject_of
from gradsight.app.datasets import Item
from gradsight.app.errors import UserError
from gradsight.app.imaging.reader import Prepared
from gradsight.app.options.analyses import TRUTH, ScoresOptions
from gradsight.app.runs.analysis import Case
from gradsight.app.runs.rows import ImageRow, image_fields
from gradsight.app.runs.summary import Summary, SummaryBuilder
from gradsight.app.samples import SAMPLES
from gradsight.app.service.served import ServedModel
from gradsight.explain import (
    BENCHMARKS,
    METHODS,
    Batch,
    Benchmark,
    ExplainedBatch,
    Explainer,
    Focus,
    Score,
)
from gradsight.explain.benchmarks.base import OutputBenchmark
from gradsight.explain.benchmarks.tiles import Tiles
from gradsight.explain.benchmarks.usable import UsableMap
from gradsight.explain.geometry import PixelBox
from gradsight.models.inputs.volumes.scans import mask_input
from gradsight.models.tasks.base import Answer

USABLE = "usable_map"  #: The benchmark that only an audit has.
_SKIPPED = "Not measured, since no verdict depended on it any more."
_MOST_TILES = 64  # Each process decodes and keeps this many images for the mosaics of `focus`.
_SAMPLES_AS_TILES = (
    "the run has no other image, so the mosaics use Gradsight's sample photos; if those are unlike "
    "the model's own images, the score may be too high"
)


class ScoreRow(ImageRow):
    """One image, method and benchmark. Without a score, `error` says why.

    `details` and `warnings` hold what the method reported as well as what the benchmark did.
    """

    first_columns = (
        *("name", "method", "benchmark", "score", "error", "target", "target_label", "predicted"),
        *("truth", "details", "warnings", "position"),
    )

    method: str
    benchmark: str
    score: float | None = None
    target: int | None = None
    target_label: str | None = None
    details: dict[str, Any] = Field(default_factory=dict)
    warnings: list[str] = Field(default_factory=list)
    value: float | None = Field(None, description="The number that was explained.")
    box: PixelBox | None = Field(
        None, description="That was asked about.", exclude_if=lambda box: box is None
    )


@dataclass(frozen=True)
class _MosaicTiles:
    """The run's images from which `focus` makes its mosaics."""

    served: ServedModel
    benchmarks: Sequence[Focus]
    seed: int

    def positions(self, items: Sequence[Item]) -> Sequence[int]:
        # Of Python's random functions, only `random()` is promised to be the same in every version.
        draw = random.Random(self.seed).random
        return sorted(sorted(range(len(items)), key=lambda _: draw())[:_MOST_TILES])

    def take(self, cases: Sequence[Case]) -> None:
        if len(cases) > 1:
            # torch.stack would start an OpenMP team here.
            images = torch.from_numpy(np.stack([case.prepared.tensor for case in cases]))
            tiles = Tiles(images, [c.item.name for c in cases], [c.item.truth for c in cases])
        else:
            tiles = Tiles(self.served.samples(), list(SAMPLES), warnings=(_SAMPLES_AS_TILES,))
        for benchmark in self.benchmarks:
            benchmark.tiles = tiles


def check_benchmark(served: ServedModel, name: str) -> None:
    """Refuse a benchmark that says nothing about this model's task."""
    if BENCHMARKS[name].cls.needs_classes:
        served.require_classifier(f"{name} compares classes, so it needs a classifier")


class Scorer:
    """The methods and benchmarks that the options name, with any that an analysis adds."""

    def __init__(
        self,
        served: ServedModel,
        options: ScoresOptions,
        added_explainers: Mapping[str, Explainer] = {},
        added_benchmarks: Mapping[str, Benchmark] = {},
    ) -> None:
        params, seed = options["params"], options["seed"]
        self.served = served
        self._sign = options["sign"] or served.model.task_handler.scored_sign
        explainers = {
            name: served.settled_explainer(name, params.get(name), self._sign, seed)
            for name in options["methods"]
        }
        context = {
            "num_labels": len(served.labels),
            "activation_fn": served.activation,
            "seed": seed,
            "input_unit": served.model.input.unit,
        }
        benchmarks = {
            name: BENCHMARKS[name].create(params.get(name), **context)
            for name in options["benchmarks"]
        }
        if strays := [name for name in params if name not in (*explainers, *benchmarks)]:
            raise UserError(
                f"params has {strays[0]!r}, which is not among the methods and benchmarks."
            )
        for name in benchmarks:
            check_benchmark(served, name)
        self.subjects = Subjects(served, options, by_truth=options["target"] == TRUTH)
        #: The options that a run has to store in another form than they were given in.
        self.stored: dict[str, Any] = {
            **self.subjects.stored,
            "methods": list(explainers),
            "benchmarks": list(benchmarks),
            "params": open_settings(METHODS, explainers) | open_settings(BENCHMARKS, benchmarks),
        }
        self.explainers = {**explainers, **added_explainers}
        self.benchmarks = {**added_benchmarks, **benchmarks}
        self.rows_per_image = len(self.explainers) * len(self.benchmarks)
        self._needs_masks = any(each.needs_masks for each in benchmarks.values())
        focuses = [each for each in benchmarks.values() if isinstance(each, Focus)]
        self.references = _MosaicTiles(served, focuses, seed) if focuses else None

    @property
    def passes(self) -> int:
        size = self.served.model.input.size
        return sum(
            explainer.passes(size)
            + sum(benchmark.passes(size, explainer) for benchmark in self.benchmarks.values())
            for explainer in self.explainers.values()
        )

    def check(self, items: Sequence[Item]) -> None:
        """Refuse, before any long work, what could only give errors or would hardly end."""
        self.subjects.check(items)
        for name, benchmark in self.benchmarks.items():
            if benchmark.needs_masks and not any(item.has_objects for item in items):
                if self.served.model.input.is_volume:
                    raise UserError(f"{name} needs label volumes in NIfTI files, given as boxes.")
                raise UserError(f"{name} needs boxes: a table, COCO, VOC, YOLO or PNG masks.")
        check_methods(self.served, self.explainers)

    def load(self, position: int, item: Item) -> Case:
        case = self.subjects.load(position, item)
        if self._needs_masks and item.label_volume:
            _mask(item, case.prepared)  # Raises if the labels do not lie on this scan.
        elif self._needs_masks:
            item.boxes_on(case.prepared.size)  # Raises if the boxes cannot belong to this image.
        return case

    def explain(self, cases: Sequence[Case], batch: Batch) -> dict[str, ExplainedBatch]:
        targets = [subject_of(case).target for case in cases]
        masks = [
            _mask(case.item, case.prepared) if case.item.has_objects and self._needs_masks else None
            for case in cases
        ]
        run = partial(ExplainedBatch.run, masks=masks, with_remarks=True)
        return {
            name: run(explainer, batch, targets, benchmarks=[self.benchmarks[n] for n in needed])
            for name, explainer in self.explainers.items()
            if (needed := self._benchmarks_for(name, cases))
        }

    def rows(
        self, cases: Sequence[Case], explained: Mapping[str, ExplainedBatch]
    ) -> list[list[ScoreRow]]:
        """Score the maps, and give each image's rows, by method and then by benchmark."""
        first = next(iter(explained.values()))
        scores: dict[tuple[str, str], list[Score]] = {}
        for name, benchmark in self.benchmarks.items():
            if methods := [m for m in explained if name in self._benchmarks_for(m, cases)]:
                scaled = self._on_scale(benchmark, cases[0], first.batch)
                found = scaled.scores([explained[method] for method in methods])
                scores |= {(m, name): each for m, each in zip(methods, found, strict=True)}
        answers = answers_of(cases, first)

        def row(n: int, method: str, benchmark: str) -> ScoreRow:
            case, answer = cases[n], answers[n]
            fields = image_fields(
                case.position, case.item, self.served.labels, answer.outcome.found
            )
            warnings = [*case.prepared.warnings, *answer.warnings]
            if (method, benchmark) in scores:
                score, remarks = scores[method, benchmark][n], explained[method].remarks[n]
                warnings += [*remarks.warnings, *score.warnings]
                fields["score"] = None if score.reason else score.value
                fields.update(error=score.reason, details=remarks.details | score.details)
            else:
                fields.update(status="skipped", error=_SKIPPED)
            return ScoreRow(
                method=method,
                benchmark=benchmark,
                target=answer.target.index,
                target_label=answer.target.label,
                value=answer.target.value,
                box=answer.target.box,
                warnings=warnings,
                **fields,
            )

        pairs = list(product(self.explainers, self.benchmarks))
        return [[row(n, *pair) for pair in pairs] for n in range(len(cases))]

    def failed_rows(self, position: int, item: Item, error: str) -> list[ScoreRow]:
        fields = image_fields(position, item, self.served.labels)
        return [
            ScoreRow(method=method, benchmark=benchmark, error=error, **fields)
            for method, benchmark in product(self.explainers, self.benchmarks)
        ]

    def _benchmarks_for(self, method: str, cases: Sequence[Case]) -> list[str]:
        """Name the benchmarks for a method on these images: all, unless their rounds need fewer."""
        return [
            name
            for name in self.benchmarks
            if any(case.needs is None or name in case.needs.get(method, ()) for case in cases)
        ]

    def _on_scale(self, benchmark: Benchmark, case: Case, batch: Batch) -> Benchmark:
        """Give the benchmark an activation that suits this image's number."""
        if not isinstance(benchmark, OutputBenchmark):
            return benchmark
        scaled = copy.copy(benchmark)
        scaled.activation_fn = subject_of(case).scale(batch, self._sign)
        return scaled


def summarise_scores(rows: Iterable[ScoreRow], params: Mapping[str, Any]) -> list[Summary]:
    builders: dict[tuple[str, str], SummaryBuilder] = {}
    for row in rows:
        if (key := (row.method, row.benchmark)) not in builders:
            builders[key] = SummaryBuilder(*key, _score_range(row.benchmark, params))
        if row.status != "skipped":
            label, warned = row.target_label or "", bool(row.warnings)
            builders[key].add(row.position, row.name, row.score, label, warned=warned)
    return [builder.summary() for builder in builders.values()]


def _score_range(benchmark: str, params: Mapping[str, Any]) -> tuple[float, float]:
    if benchmark == USABLE:
        return UsableMap.score_range
    if benchmark not in BENCHMARKS:  # It is a plugin's, which this process has not loaded.
        return -math.inf, math.inf
    any_model = {"num_labels": 2, "activation_fn": nn.Identity()}
    return BENCHMARKS[benchmark].create(params.get(benchmark), **any_model).score_range


def answers_of(cases: Sequence[Case], explained: ExplainedBatch) -> list[Answer]:
    rows = zip(cases, explained.batch.logits().cpu(), explained.weights.cpu(), strict=True)
    return [subject_of(case).answer(logits, weights) for case, logits, weights in rows]


def _mask(item: Item, prepared: Prepared) -> Tensor:
    """The input pixels that the item's mask touches, or else any of its boxes."""
    if item.label_volume and prepared.volume:
        voxels = item.label_volume.on(prepared.volume, prepared.affine)
        return torch.from_numpy(mask_input(voxels, prepared.region, prepared.frame.size))
    region, (height, width) = prepared.region.unflipped(), prepared.tensor.shape[1:]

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
    else:
        for box in item.boxes_on(prepared.size):
            rows = cells(box.top, box.bottom, region.top, height / region.height)
            mask[rows, cells(box.left, box.right, region.left, width / region.width)] = True
    return torch.from_numpy(np.flip(mask, prepared.region.flipped_axes).copy())
