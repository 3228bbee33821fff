"""Robustness: how little a map moves when its image barely does."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.devices import precise
from gradsight.explain.benchmarks.ascent import Ascent, unsearchable, why_unsearchable
from gradsight.explain.benchmarks.base import (
    BENCHMARKS,
    ExplainedBatch,
    OutputBenchmark,
    Score,
    as_array,
    each_image,
)
from gradsight.explain.benchmarks.curvature import UnknownProbeError
from gradsight.explain.methods.base import Explainer
from gradsight.explain.settings import setting

_Draw = tuple[int, int]  # An image's row, and the perturbation's number.


@dataclass(frozen=True)
class _Outcome:
    draw: _Draw
    accepted: bool
    changes: list[float]  # For each explainer, the relative change of its map.


@BENCHMARKS.register("robustness")
@dataclass(eq=False)
class Robustness(OutputBenchmark):
    """How little the map changes under noise that barely changes the prediction.

    `exp(-maxᵢ ‖sᵢ - s‖ / ‖s‖)`, where s is the map and sᵢ the map of the image plus uniform noise.
    A draw is accepted if the activated outputs move by at most `threshold` (L2). If none of
    `max_attempts` is, the last is used all the same. A constant map scores a perfect 1.

    Noise gives only a lower bound. `search="adversarial"` adds one more perturbation, found by
    gradient ascent within the same radius and threshold, and measured like the others on the real
    network. It is a tighter bound, not a proof. A method that cannot be searched has no score.

    A change of the map's scale counts too. The threshold bounds probabilities, so a confident
    prediction leaves the logits much room. A method that draws noise draws the same on each copy,
    so that does not count against it.

    >>> scores = Robustness(10, nn.Softmax(-1), radius=0.02).evaluate(Gradient(network), images)
    """

    _: KW_ONLY
    radius: float = setting(
        0.2, "The noise's bound, in units of the normalised input.", above=0, high=1000
    )
    num_perturbations: int = setting(10, "Perturbed copies of each image.", low=1, high=1000)
    threshold: float | None = setting(
        0.1, "How far the activated outputs may move (L2); null accepts every draw.", low=0
    )
    max_attempts: int = setting(3, "Draws to try for each copy.", low=1, high=100)
    search: Literal["random", "adversarial"] = setting(
        "random", "adversarial also seeks the worst perturbation, by gradient ascent."
    )
    search_steps: int = setting(12, "Steps of that ascent.", low=1, high=1000)
    seed: int = 0
    #: What a `radius` of 1 is in the network's input. It is more where that is not normalised.
    input_unit: float = 1.0

    paper = "Yeh et al. 2019, arXiv:1901.09392"
    score_range = (0.0, 1.0)

    @property
    def _bound(self) -> float:
        return self.radius * self.input_unit

    def evaluate(
        self,
        explainer: Any,
        inputs: Tensor,
        targets: Any = None,
        saliency: Any = None,
        *,
        perturbed: Tensor | None = None,
        further: Mapping[str, Any] | None = None,
    ) -> NDArray[np.float64]:
        """The (N,) scores. `perturbed`, (N, P, C, H, W), replays given inputs unfiltered."""
        if perturbed is None:
            return as_array(self.measure(explainer, inputs, targets, saliency, further=further))
        perturbed = torch.as_tensor(perturbed)
        if perturbed.ndim < 2 or not perturbed.numel() or perturbed[:, 0].shape != inputs.shape:
            raise ValueError(
                f"perturbed must have shape (N, P, C, H, W) for inputs of {tuple(inputs.shape)}, "
                f"not {tuple(perturbed.shape)}"
            )
        return as_array(
            self.measure(explainer, inputs, targets, saliency, perturbed=perturbed, further=further)
        )

    def score_given(self, trial: ExplainedBatch, **per_image: Any) -> list[Score]:
        return self.scores([trial], **per_image)[0]

    def scores(
        self, trials: Sequence[ExplainedBatch], perturbed: Tensor | None = None
    ) -> list[list[Score]]:
        by_row: list[list[_Outcome]] = [[] for _ in range(len(trials[0].batch))]
        for outcome in self._outcomes(trials, perturbed):
            by_row[outcome.draw[0]].append(outcome)
        positions = {id(explained): position for position, explained in enumerate(trials)}
        scores = each_image(
            trials, lambda explained, row: self._score(by_row[row], positions[id(explained)])
        )
        if self.search == "random" or perturbed is not None:
            return scores
        return [self._with_adversarial_search(*pair) for pair in zip(trials, scores, strict=True)]

    def passes(self, size: Sequence[int], explainer: Explainer) -> int:
        redraws = 0 if self.threshold is None else self.max_attempts - 1
        draws = self.num_perturbations * (explainer.passes(size) + 2 * redraws)
        if self.search == "random":
            return draws
        # Each step computes the map, differentiates it (twice that cost), and takes the outputs'
        # gradient.
        return draws + (self.search_steps + 1) * (3 * min(explainer.passes(size), 4) + 1)

    def _outcomes(
        self, explained_batches: Sequence[ExplainedBatch], given: Tensor | None
    ) -> Iterator[_Outcome]:
        clean = explained_batches[0].batch
        clean.release()
        count = self.num_perturbations if given is None else given.shape[1]
        pending = [(row, number) for row in range(len(clean)) for number in range(count)]
        for attempt in range(self.max_attempts):
            work = partial(self._attempt, explained_batches, given, pending, attempt)
            chunks = clean.runner.in_chunks(len(pending), clean.inputs, work)
            outcomes = [outcome for chunk in chunks for outcome in chunk]
            yield from outcomes
            pending = sorted(set(pending) - {outcome.draw for outcome in outcomes})

    def _attempt(
        self,
        explained_batches: Sequence[ExplainedBatch],
        given: Tensor | None,
        pending: list[_Draw],
        attempt: int,
        part: range,
    ) -> list[_Outcome]:
        """Try some draws, and explain those that are accepted or have no attempt left."""
        clean, draws = explained_batches[0].batch, pending[part.start : part.stop]
        rows = [row for row, _ in draws]
        if given is None:
            noise = clean.uniform_stack(
                [(r, self.seed, "robustness", n, attempt) for r, n in draws]
            )
            inputs = clean.inputs[rows].add_(noise, alpha=self._bound)
        else:
            inputs = torch.stack([given[draw] for draw in draws])
        copies = Batch(clean.runner, inputs, [clean.keys[row] for row in rows])

        accepted = [True] * len(draws)
        if given is None and self.threshold is not None:
            # Record this forward pass, so that the first explainer can reuse it.
            logits = copies.logits(explained_batches[0].explainer.probe(copies))
            moved = self.activation_fn(logits) - self.activation_fn(clean.logits()[rows])
            accepted = (moved.norm(dim=1) <= self.threshold).tolist()
        kept = [i for i, ok in enumerate(accepted) if ok or attempt == self.max_attempts - 1]
        if not kept:
            return []
        copies, rows = copies.subset(kept), [rows[i] for i in kept]
        changes = [
            relative_change(explained.maps_for(copies, rows), explained.maps[rows])
            for explained in explained_batches
        ]
        by_draw = torch.stack(changes, dim=1).tolist()
        return [
            _Outcome(draws[i], accepted[i], each) for i, each in zip(kept, by_draw, strict=True)
        ]

    def _score(self, outcomes: list[_Outcome], position: int) -> Score:
        changes = [outcome.changes[position] for outcome in outcomes]
        if not all(map(math.isfinite, changes)):
            return Score.undefined("the map of a perturbed image is not finite")
        accepted = sum(outcome.accepted for outcome in outcomes)
        details = {"max_sensitivity": max(changes), "accepted": accepted}
        score = Score(math.exp(-max(changes)), details)
        if accepted == len(outcomes):
            return score
        warning = (
            f"{len(outcomes) - accepted} of {len(outcomes)} perturbations moved the output by more "
            f"than {self.threshold}, so the score also reflects a changed prediction; "
            "try a smaller radius"
        )
        return replace(score, warnings=(warning,))

    def _with_adversarial_search(
        self, explained: ExplainedBatch, scores: list[Score]
    ) -> list[Score]:
        """The scores of the random draws, lowered to the worst that ascent finds."""
        if reason := why_unsearchable(explained):
            return [Score.undefined(reason)] * len(scores)
        clean, scores = explained.batch, list(scores)
        live = [row for row, score in enumerate(scores) if not score.reason]
        # Second derivatives take about four times the memory, so use a quarter of a batch.
        most = max(1, clean.runner.batch_size(clean.inputs) // 4)
        chunks = clean.runner.in_chunks(
            len(live), clean.inputs, lambda p: self._search(explained, live[p.start : p.stop]), most
        )
        try:
            results = [each for chunk in chunks for each in chunk]
        except UnknownProbeError as probe:
            reason = unsearchable(f"the search cannot differentiate its backward pass ({probe})")
            return [Score.undefined(reason)] * len(scores)
        for row, found in zip(live, results, strict=True):
            scores[row] = self._with_search_result(scores[row], *found)
        return scores

    def _search(self, explained: ExplainedBatch, rows: list[int]) -> list[list[float]]:
        """For each row: its map's change, its outputs' change, and the perturbation's size."""
        clean = explained.batch
        start = self._bound * clean.uniform_stack([(r, self.seed, "ascent") for r in rows])
        ascent = Ascent(self.activation_fn, self._bound, self.threshold, self.search_steps)
        delta = ascent.worst(explained, rows, start)
        copies = Batch(clean.runner, clean.inputs[rows] + delta, [clean.keys[r] for r in rows])
        changes = relative_change(explained.maps_for(copies, rows), explained.maps[rows])
        moved = self.activation_fn(copies.logits()) - self.activation_fn(clean.logits()[rows])
        columns = (changes, moved.norm(dim=1), delta.flatten(1).abs().amax(1))
        return torch.stack([precise(column) for column in columns], dim=1).tolist()

    def _with_search_result(self, score: Score, change: float, moved: float, size: float) -> Score:
        if not math.isfinite(change):
            return Score.undefined("the map of a perturbed image is not finite")
        drawn = score.details["max_sensitivity"]
        details = score.details | {"random_sensitivity": drawn}
        if size == 0 or (self.threshold is not None and not moved <= self.threshold):
            warning = (
                "the search found no change of the map within the threshold, so the score is "
                "that of the random draws; try a smaller radius or more search_steps"
            )
            return replace(score, details=details, warnings=(*score.warnings, warning))
        worst = max(drawn, change)
        found = {"sensitivity": change, "output_change": moved, "radius": size / self.input_unit}
        details |= {"max_sensitivity": worst, "adversarial": found}
        return replace(score, value=math.exp(-worst), details=details)


def relative_change(maps: Tensor, clean: Tensor) -> Tensor:
    maps, clean = precise(maps.flatten(1)), precise(clean.flatten(1))
    change: Tensor = (maps - clean).norm(dim=1) / clean.norm(dim=1)
    return change
