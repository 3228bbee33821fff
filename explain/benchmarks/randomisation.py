"""Randomisation: whether a map depends on what the network has learnt."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsight.explain.backend.batch import Batch
from gradsight.explain.benchmarks.base import BENCHMARKS, Benchmark, Score, Trial, each_image
from gradsight.explain.benchmarks.cascade import Stage, cascade, standing_in
from gradsight.explain.benchmarks.correlation import spearman
from gradsight.explain.benchmarks.removal import blank_logits
from gradsight.explain.errors import NotApplicableError
from gradsight.explain.methods.base import Explainer
from gradsight.explain.methods.custom import CustomExplainer
from gradsight.explain.settings import setting

_REPEATABLE = 0.5  # Below this, most of a map is noise, and dividing by it would amplify chance.


@BENCHMARKS.register("randomisation")
@dataclass(eq=False, kw_only=True)
class Randomisation(Benchmark):
    """How much the map changes when the network's weights are randomised, from the output down.

    `(1 - maxₖ rₖ) / 2`, where rₖ is the rank correlation of the map with that of stage k: 0 for a
    map that survives some stage whole, 0.5 for unrelated ones. The first stage is usually the
    telling one, since even a map that only redraws the image is lost once the first layer is.

    A `CustomExplainer` may hold the network anywhere, so the network itself stands in for each
    stage while it runs. Its noise cannot be seeded either, so each rₖ is divided by the
    correlation between two of its runs on the trained network.
    """

    stages: int = setting(4, "Equal shares of the layers, randomised one by one.", low=1, high=64)
    seed: int = 0

    paper = "Adebayo et al. 2018, arXiv:1810.03307"

    def scores(self, trials: Sequence[Trial]) -> list[list[Score]]:
        lowest: list[str] = []
        found: list[list[list[float]]] = [[] for _ in trials]  # By trial, stage and row.
        try:
            for stage, copies in self.copies(trials[0].batch):
                lowest.append(stage.lowest)
                maps = [randomised_maps(trial, stage, copies) for trial in trials]
                alive = _responds(copies)
                for trial, randomised, by_stage in zip(trials, maps, found, strict=True):
                    pairs = zip(trial.maps, randomised, alive, strict=True)
                    by_stage.append([similarity(a, b) if ok else torch.nan for a, b, ok in pairs])
        except NotApplicableError as error:
            reason = str(error)
            return each_image(trials, lambda *_: Score.undefined(reason))
        return [_scores(t, by_stage, lowest) for t, by_stage in zip(trials, found, strict=True)]

    def passes(self, size: Sequence[int], explainer: Explainer) -> int:
        return (self.stages + _is_custom(explainer)) * explainer.passes(size) + 1

    def copies(self, batch: Batch) -> Iterator[tuple[Stage, Batch]]:
        """Each stage, with the same images on its network. A random method keeps its noise."""
        batch.release()
        for stage in cascade(batch.runner, batch.inputs, self.stages, self.seed):
            yield stage, Batch(stage.runner, batch.inputs, batch.keys)


def randomised_maps(trial: Trial, stage: Stage, copies: Batch) -> Tensor:
    """The trial's question, put to a stage's network."""
    runner, custom = trial.batch.runner, _is_custom(trial.explainer)
    if custom and runner.network is not runner.original:
        raise NotApplicableError(
            "a custom explainer's accelerated network cannot be randomised; give it the plain one"
        )
    with standing_in(stage, runner.original) if custom else nullcontext():
        return trial.maps_for(copies, list(range(len(copies))))


def similarity(a: Tensor, b: Tensor) -> float:
    """Spearman's correlation of two maps, or of their magnitudes if that is higher.

    A signed map whose signs are scrambled still looks the same, so that is not counted as change.
    """
    if not (a.isfinite().all() and b.isfinite().all()):
        return torch.nan
    if torch.equal(a, b):
        return 1.0
    signed = bool(a.min() < 0 or b.min() < 0)
    return max(spearman(a, b), spearman(a.abs(), b.abs())) if signed else spearman(a, b)


def _scores(trial: Trial, by_stage: list[list[float]], lowest: list[str]) -> list[Score]:
    again = trial.maps
    if _is_custom(trial.explainer):
        again = trial.explainer.maps(trial.batch, trial.weights, trial.sign)

    def score(_: Trial, row: int) -> Score:
        repeat = similarity(trial.maps[row], again[row])
        if not repeat >= _REPEATABLE:
            return Score.undefined("the map changes from run to run even on the trained network")
        found = (torch.tensor(by_stage, dtype=torch.float64)[:, row] / repeat).clamp(-1, 1)
        if found.isnan().any():
            return Score.undefined("a randomised network ignores its input, or is not finite")
        details = {"similarity": found.tolist(), "randomised_from": lowest}
        return Score((1 - float(found.max())) / 2, details)

    return each_image([trial], score)[0]


def _responds(copies: Batch) -> list[bool]:
    """On a dead network every map changes, which would let any method through."""
    logits = copies.logits()
    copies.release()
    moved = (logits - blank_logits(copies)).abs().amax(1)
    return (moved > 1e-5 * logits.abs().amax(1)).tolist()


def _is_custom(explainer: Explainer) -> bool:
    return isinstance(getattr(explainer, "inner", explainer), CustomExplainer)
