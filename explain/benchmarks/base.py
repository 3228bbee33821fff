"""What every benchmark shares. A new benchmark implements `scores` and `passes`."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from gradsight.explain.backend.batch import Batch, check_images
from gradsight.explain.backend.devices import precise
from gradsight.explain.backend.runner import Runner
from gradsight.explain.backend.variants import Variant
from gradsight.explain.errors import ExplanationWarning, NotApplicableError, SettingError
from gradsight.explain.methods.base import Activation, Explainer, Remarks, Sign, map_faults
from gradsight.explain.methods.custom import as_explainer, as_maps
from gradsight.explain.registry import Registry
from gradsight.explain.settings import Configurable
from gradsight.explain.targets import Target, targets_for, weights_for


@dataclass(frozen=True)
class Score:
    """One image's result. Higher is better. An undefined one is NaN, and has a `reason`."""

    value: float
    details: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    reason: str | None = None

    @classmethod
    def undefined(cls, reason: str) -> "Score":
        return cls(math.nan, reason=reason)


@dataclass(frozen=True)
class ExplainedBatch:
    """One explainer's maps for one batch, which every benchmark then scores.

    `ExplainedBatch.run(explainer, batch, [Target(index), ...])` makes one for other classes.
    """

    explainer: Explainer
    batch: Batch
    weights: Tensor  #: (N, K): the weighting of the logits that was explained.
    sign: Sign
    maps: Tensor  #: (N, 1, H, W).
    masks: Sequence[Tensor | None] = ()  #: For each image, where its object is: (H, W) booleans.
    #: The method's remarks on each image, if `with_remarks` was set.
    remarks: Sequence[Remarks] = ()
    #: Maps that benchmarks will ask for, made with these so that the two share their passes.
    ahead: Sequence[tuple[Variant, Tensor]] = ()

    @classmethod
    def run(
        cls,
        explainer: Explainer,
        batch: Batch,
        targets: Sequence[Target],
        *,
        maps: Tensor | None = None,
        masks: Sequence[Tensor | None] = (),
        with_remarks: bool = False,
        benchmarks: Iterable["Benchmark"] = (),
    ) -> "ExplainedBatch":
        """Explain a batch. Naming the `benchmarks` that will score it only saves passes."""
        explainer = explainer.on(batch.runner)
        logits = batch.logits(explainer.probe(batch) if maps is None else None)
        weights, sign = weights_for(targets, logits), explainer.sign_for(targets, logits)
        remarks: list[Remarks] = []
        ahead: list[tuple[Variant, Tensor]] = []
        if maps is None:
            others = _worth_making_ahead(explainer, batch, weights, benchmarks)
            variants = [Variant(batch.runner, weights), *others]
            values, *more = explainer.attribute_each(batch, variants)
            maps, *other_maps = (explainer.to_maps(each, sign, batch) for each in (values, *more))
            ahead = list(zip(others, other_maps, strict=True))
            remarks = explainer.remarks(batch, weights, values) if with_remarks else []
        return cls(explainer, batch, weights, sign, maps.to(batch.inputs), masks, remarks, ahead)

    def maps_for(self, copies: Batch, rows: list[int]) -> Tensor:
        """Maps for altered copies of these rows' images, with the same method, targets and sign."""
        return self.explainer.maps(copies, self.weights[rows], self.sign)

    def variant_maps(self, batch: Batch, weights: Tensor) -> Tensor:
        """Maps of these same images for `weights`, on the network of `batch`."""
        known = [(Variant(self.batch.runner, self.weights), self.maps), *self.ahead]
        for variant, maps in known:
            if variant.asks(batch.runner, weights):
                return maps
        return self.explainer.maps(batch, weights, self.sign)


@dataclass(eq=False)
class Benchmark(Configurable, ABC):
    """Scores an explainer's maps, one score an image. Scaling a map does not change its score.

    `evaluate` gives the scores, and `measure` their details too. `aggregate` collects scores, and
    `performance` is the mean of the finite ones.

    A benchmark of your own is a subclass of this, or of `OutputBenchmark` to get `num_labels` and
    `activation_fn`. Only the first two of its members are required.

    - `scores` gives a `Score` for each image of each method's `ExplainedBatch`. Higher is better,
      and `Score.undefined(reason)` stands for none. `each_image` does that for a function of one
      map, and leaves out the maps that are empty or not finite.
    - `passes` is the most that one image costs, beyond its own map.
    - `score_range` is the range to which intervals are cut, and `paper` is its source.
    - `needs_masks` is true if it reads the objects' masks, and `needs_classes` if it suits only a
      classifier.
    - A field that is made by `setting` is a parameter that users may set.
    """

    paper: ClassVar[str] = ""
    needs_masks: ClassVar[bool] = False
    #: Whether it compares one class with others, which only a classifier can be asked to do.
    needs_classes: ClassVar[bool] = False
    #: The lowest and highest possible score. A mean's confidence interval is clipped to it.
    score_range = (-math.inf, math.inf)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.reset()

    @abstractmethod
    def scores(self, trials: Sequence[ExplainedBatch]) -> list[list[Score]]:
        """One list of per-image scores for each `ExplainedBatch` in `trials`.

        All of them explain the same `Batch`, so a benchmark may share passes between them.
        """

    @abstractmethod
    def passes(self, size: Sequence[int], explainer: Explainer) -> int:
        """The most passes that one image costs, beyond its own map."""

    def variants(self, batch: Batch, weights: Tensor) -> list[Variant]:
        """What `scores` will ask `ExplainedBatch.variant_maps` for, given these `weights`."""
        return []

    def wants_ahead(self, explainer: Explainer) -> bool:
        """Whether this explainer should make the maps of `variants` together with its own."""
        return True

    def evaluate(
        self,
        explainer: Any,
        inputs: Tensor,
        targets: Any = None,
        saliency: Any = None,
        *,
        further: Mapping[str, Any] | None = None,
    ) -> NDArray[np.float64]:
        """The (N,) scores. `targets` default to the predictions; `saliency` replaces the maps.

        `further` is as for an explainer. An image's values are held fixed while it is changed.
        """
        return as_array(self.measure(explainer, inputs, targets, saliency, further=further))

    def measure(
        self,
        explainer: Any,
        inputs: Tensor,
        targets: Any = None,
        saliency: Any = None,
        **per_image: Any,
    ) -> list[Score]:
        """Score as `evaluate` does, and keep each score's details, warnings and reason."""
        explainer = as_explainer(explainer)
        check_images(inputs)
        self.check_network(explainer.runner)
        wanted = targets_for(len(inputs), targets)
        maps = None if saliency is None else as_maps(saliency, inputs).mean(1, keepdim=True)

        further = per_image.pop("further", None)

        def measure_rows(own: Explainer, rows: range) -> list[Score]:
            part = slice(rows.start, rows.stop)
            batch = Batch(own.runner, inputs[part])
            given = None if maps is None else maps[part]
            explained = ExplainedBatch.run(own, batch, wanted[part], maps=given, benchmarks=[self])
            self.check_classes(batch.logits())
            return self.score_given(
                explained, **{name: value[part] for name, value in per_image.items()}
            )

        caveats, chunks = explainer.in_parts(inputs, further, measure_rows)
        return [replace(s, warnings=(*caveats, *s.warnings)) for chunk in chunks for s in chunk]

    def score_given(self, trial: ExplainedBatch, **per_image: Any) -> list[Score]:
        """Score one `ExplainedBatch`, with the per-image values that were passed to `measure`."""
        return self.scores([replace(trial, **per_image)])[0]

    def check_network(self, runner: Runner) -> None:
        """Raise if this benchmark says nothing about this kind of network."""
        if self.needs_classes and runner.quantity is not None:
            raise NotApplicableError(
                "this benchmark compares the maps of several classes, so it needs a classifier"
            )

    def check_classes(self, logits: Tensor) -> None:
        """Raise if the network does not have the classes that this benchmark was built for."""

    def aggregate(self, result: ArrayLike, targets: Any = None) -> None:
        """Add scores to `performance`."""
        self._scores += np.ravel(result).astype(float).tolist()

    @property
    def performance(self) -> float:
        """The mean of the finite aggregated scores, or 0 if there are none."""
        return _finite_mean(self._scores)

    def reset(self) -> None:
        self._scores: list[float] = []
        self._classes: list[int] = []


@dataclass(eq=False)
class LabelledBenchmark(Benchmark):
    """A benchmark whose scores can be averaged by class. A single logit counts as two classes."""

    num_labels: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.num_labels, int | np.integer) or self.num_labels < 1:
            raise SettingError(f"num_labels must be a whole number from 1, not {self.num_labels!r}")
        self._width = max(2, int(self.num_labels))

    def check_classes(self, logits: Tensor) -> None:
        if logits.shape[1] not in (self._width, self.num_labels):
            raise ValueError(
                f"num_labels is {self.num_labels}, but the network has {logits.shape[1]} classes"
            )

    def aggregate(self, result: ArrayLike, targets: Any = None) -> None:
        """Add scores to `performance` and, under their targets, to `class_performances`."""
        classes = [target.index for target in targets_for(np.size(result), targets)]
        known = [index for index in classes if index is not None and 0 <= index < self._width]
        if len(known) < len(classes):
            raise ValueError(f"give each score's target, from 0 to {self._width - 1}")
        super().aggregate(result)
        self._classes += known

    @property
    def class_performances(self) -> list[float]:
        by_class: list[list[float]] = [[] for _ in range(self._width)]
        for index, score in zip(self._classes, self._scores, strict=True):
            by_class[index].append(score)
        return [_finite_mean(scores) for scores in by_class]


@dataclass(eq=False)
class OutputBenchmark(LabelledBenchmark):
    """A benchmark that looks at the network's activated outputs."""

    activation_fn: Activation = field(repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.activation_fn):
            raise TypeError("activation_fn must be callable, as torch.nn.Softmax(-1) is")


BENCHMARKS: Registry[Benchmark] = Registry("benchmark")


def each_image(
    explained_batches: Sequence[ExplainedBatch], score: Callable[[ExplainedBatch, int], Score]
) -> list[list[Score]]:
    """Call `score(explained, row)` for each map. An all-zero or non-finite map is undefined."""
    return [
        [
            Score.undefined(fault) if fault else _checked(score(explained, row))
            for row, fault in enumerate(map_faults(explained.maps))
        ]
        for explained in explained_batches
    ]


def as_array(scores: Sequence[Score]) -> NDArray[np.float64]:
    """The scores' values. Their warnings and reasons are issued as `ExplanationWarning`."""
    messages = [f"a score is undefined: {score.reason}" for score in scores if score.reason]
    for message in dict.fromkeys(messages + [w for score in scores for w in score.warnings]):
        warnings.warn(message, ExplanationWarning, stacklevel=3)
    return np.array([score.value for score in scores], dtype=np.float64)


def unit_map(explained: ExplainedBatch, row: int) -> Tensor:
    """One (H, W) map in float64, with a largest magnitude of 1."""
    saliency = precise(explained.maps[row, 0])
    return saliency / saliency.abs().max()


def _worth_making_ahead(
    explainer: Explainer, batch: Batch, weights: Tensor, benchmarks: Iterable[Benchmark]
) -> list[Variant]:
    """The benchmarks' variants whose maps can share passes with the explainer's own.

    A method with a probe shares its one recorded pass among weightings, but not with a copy.
    """
    if not (explainer.shares_with_copies or explainer.probe(batch)):
        return []
    return [
        variant
        for benchmark in benchmarks
        if benchmark.wants_ahead(explainer)
        for variant in benchmark.variants(batch, weights)
        if not variant.asks(batch.runner, weights)
        and (explainer.shares_with_copies or variant.runner is batch.runner)
    ]


def _checked(score: Score) -> Score:
    if score.reason or math.isfinite(score.value):
        return score
    return Score.undefined("the network's output is not finite on an altered image")


def _finite_mean(scores: Sequence[float]) -> float:
    finite = [score for score in scores if math.isfinite(score)]
    return math.fsum(finite) / len(finite) if finite else 0.0
