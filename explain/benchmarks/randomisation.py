"""Randomisation: whether a map depends on what the network has learnt."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.variants import Variant
from gradsight.explain.benchmarks.base import (
    BENCHMARKS,
    Benchmark,
    ExplainedBatch,
    Score,
    each_image,
)
from gradsight.explain.benchmarks.cascade import Stage, cascade, with_randomised_weights
from gradsight.explain.benchmarks.correlation import rings_around, spearman, spearman_within
from gradsight.explain.errors import NotApplicableError
from gradsight.explain.methods.base import Explainer
from gradsight.explain.methods.custom import CustomExplainer
from gradsight.explain.methods.integrated_gradients import IntegratedGradients
from gradsight.explain.settings import setting

_ROUNDING = 1e-5
# If two runs of a method correlate less than this, its map is mostly noise, and dividing by that
# correlation would amplify chance.
_MIN_REPEATABILITY = 0.5
# Fewer steps add noise to a map, which lowers a correlation in proportion to its size. From this
# correlation on, that could matter to a verdict.
_NEEDS_ALL_STEPS = 0.5


@BENCHMARKS.register("randomisation")
@dataclass(eq=False, kw_only=True)
class Randomisation(Benchmark):
    """How much the map changes when the network's weights are randomised, from the output down.

    `(1 - maxₖ rₖ) / 2`, where rₖ is the rank correlation of the map with that of stage k: 0 for a
    map that some stage leaves unchanged, 0.5 for unrelated maps. The first stage usually decides
    the score, because randomising the first layer destroys even a map that only redraws the image.

    A segmenter's or a detector's map fades with distance from the place that is asked about,
    whatever the weights. So there, ranks are compared only among pixels at one distance from it,
    and each distance counts by its share of the map.

    A `CustomExplainer` cannot be handed a copy of the network, so the network itself takes each
    stage's weights while it runs. Its noise cannot be seeded either, so each rₖ is divided by the
    correlation between two of its runs on the trained network.

    With `first_steps`, integrated gradients takes only that many steps on the stages at first. An
    image gets all of them if some rₖ then reaches 0.5.

    >>> scores = Randomisation(stages=4).evaluate(Gradient(network), images)
    """

    stages: int = setting(4, "Equal shares of the layers, randomised one by one.", low=1, high=64)
    seed: int = 0
    first_steps: int | None = None

    paper = "Adebayo et al. 2018, arXiv:1810.03307"
    score_range = (0.0, 1.0)

    def scores(self, trials: Sequence[ExplainedBatch]) -> list[list[Score]]:
        lowest: list[str] = []
        # Indexed by explainer, stage and row.
        found: list[list[list[float]]] = [[] for _ in trials]
        refusals: dict[int, str] = {}
        try:
            trials = [self.with_stage_maps(explained) for explained in trials]
            for stage, copies in self.copies(trials[0].batch):
                lowest.append(stage.lowest)
                for which, explained in enumerate(trials):
                    try:
                        found[which].append(_similarities(explained, stage, copies))
                    except NotApplicableError as error:
                        refusals[which] = str(error)
        except NotApplicableError as error:
            refusals = dict.fromkeys(range(len(trials)), str(error))
        return [
            [Score.undefined(refusals[which])] * len(explained.batch)
            if which in refusals
            else _scores(explained, found[which], lowest)
            for which, explained in enumerate(trials)
        ]

    def passes(self, size: Sequence[int], explainer: Explainer) -> int:
        explainer = self._with_fewer_steps(explainer) or explainer
        return (self.stages + _is_custom(explainer)) * max(1, explainer.passes(size))

    def variants(self, batch: Batch, weights: Tensor) -> list[Variant]:
        with suppress(NotApplicableError):  # The scores will give the reason.
            return [Variant(stage.runner, weights) for stage in self._stages(batch)]
        return []

    def wants_ahead(self, explainer: Explainer) -> bool:
        return self._with_fewer_steps(explainer) is None

    def with_stage_maps(self, explained: ExplainedBatch) -> ExplainedBatch:
        """Add the stages' maps of a method that takes `first_steps`. Others are left as is."""
        if (coarse := self._with_fewer_steps(explained.explainer)) is None:
            return explained
        batch = explained.batch
        variants = [Variant(stage.runner, explained.weights) for stage in self._stages(batch)]

        def maps_of(explainer: Explainer, rows: list[int]) -> Tensor:
            part = batch.subset(rows)
            asked = [Variant(each.runner, each.weights[rows]) for each in variants]
            values = explainer.attribute_each(part, asked)
            return torch.stack([explainer.to_maps(each, explained.sign, part) for each in values])

        batch.release()
        maps, rings = maps_of(coarse, list(range(len(batch)))), _rings(batch)
        if similar := [
            row
            for row, own in enumerate(explained.maps)
            if any(similarity(own, other, rings) >= _NEEDS_ALL_STEPS for other in maps[:, row])
        ]:
            maps[:, similar] = maps_of(explained.explainer, similar)
        return replace(explained, ahead=[*explained.ahead, *zip(variants, maps, strict=True)])

    def copies(self, batch: Batch) -> Iterator[tuple[Stage, Batch]]:
        """Each stage, with a batch of the same images on that stage's network.

        The images keep their keys, so a method that draws noise draws the same noise.
        """
        batch.release()
        for stage in self._stages(batch):
            copies = Batch(stage.runner, batch.inputs, batch.keys)
            yield stage, copies
            copies.release()

    def _with_fewer_steps(self, explainer: Explainer) -> Explainer | None:
        """The explainer with `first_steps`, or None if that does not apply to it."""
        if self.first_steps is None or type(explainer) is not IntegratedGradients:
            return None
        # A tensor of baselines has a row for each image, and would not fit some of the images.
        if explainer.steps <= 2 * self.first_steps or not isinstance(explainer.baseline, str):
            return None
        coarse = copy.copy(explainer)
        coarse.steps = self.first_steps
        return coarse

    def _stages(self, batch: Batch) -> list[Stage]:
        key = "stages", self.stages, self.seed
        return batch.shared(
            key, lambda: cascade(batch.runner, batch.inputs, self.stages, self.seed)
        )


def randomised_maps(explained: ExplainedBatch, stage: Stage, copies: Batch) -> Tensor:
    """The maps that the same method and targets give on a stage's randomised network."""
    runner, custom = explained.batch.runner, _is_custom(explained.explainer)
    if custom and runner.network is not runner.original:
        raise NotApplicableError(
            "a custom explainer's accelerated network cannot be randomised; give it the plain one"
        )
    with with_randomised_weights(stage, runner.original) if custom else nullcontext():
        return explained.variant_maps(copies, explained.weights)


def similarity(a: Tensor, b: Tensor, rings: Sequence[Tensor] = ()) -> float:
    """Spearman's correlation of two maps, or of their magnitudes if that is higher.

    A signed map whose signs are scrambled still looks the same, so that is not counted as change.
    With `rings`, only pixels of the same ring are compared.
    """
    if not (a.isfinite().all() and b.isfinite().all()):
        return torch.nan
    if torch.equal(a, b):
        return 1.0
    signed = bool(a.min() < 0 or b.min() < 0)
    pairs = [(a, b), (a.abs(), b.abs())] if signed else [(a, b)]
    return max(spearman_within(*pair, rings) if rings else spearman(*pair) for pair in pairs)


def _rings(batch: Batch) -> list[Tensor]:
    """Group the pixels by their distance from the place that is asked about, if there is one."""
    quantity = batch.runner.quantity
    place = None if quantity is None else quantity.place(tuple(batch.inputs.shape[2:]))
    return [] if place is None else batch.shared("rings", partial(rings_around, place))


def _scores(
    explained: ExplainedBatch, by_stage: list[list[float]], lowest: list[str]
) -> list[Score]:
    again = explained.maps
    if _is_custom(explained.explainer):
        again = explained.explainer.maps(explained.batch, explained.weights, explained.sign)

    def score(_: ExplainedBatch, row: int) -> Score:
        repeat = similarity(explained.maps[row], again[row], _rings(explained.batch))
        if not repeat >= _MIN_REPEATABILITY:
            return Score.undefined("the map changes from run to run even on the trained network")
        found = (torch.tensor(by_stage, dtype=torch.float64)[:, row] / repeat).clamp(-1, 1)
        if found.isnan().any():
            return Score.undefined("a randomised network ignores its input, or is not finite")
        details = {"similarity": found.tolist(), "randomised_from": lowest}
        return Score((1 - float(found.max())) / 2, details)

    return each_image([explained], score)[0]


def _similarities(explained: ExplainedBatch, stage: Stage, copies: Batch) -> list[float]:
    """The similarity of each map to its randomised one, or NaN where the stage ignores the image.

    On a network that ignores its input every map changes, so any method would pass.
    """
    maps, runner = randomised_maps(explained, stage, copies), copies.runner
    blank = runner.remember("blank", lambda: runner.logits(torch.zeros_like(copies.inputs[:1])))
    logits = copies.logits()
    responsive = ((logits - blank).abs().amax(1) > _ROUNDING * logits.abs().amax(1)).tolist()
    pairs = zip(explained.maps, maps, responsive, strict=True)
    rings = _rings(explained.batch)
    return [similarity(a, b, rings) if ok else torch.nan for a, b, ok in pairs]


def _is_custom(explainer: Explainer) -> bool:
    return isinstance(getattr(explainer, "inner", explainer), CustomExplainer)
