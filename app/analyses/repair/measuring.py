"""The original's features and outputs on a split's pairs, computed once and kept on disk."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradsight.app.analyses.findings.observation import Observation
from gradsight.app.analyses.repair.pace import Pace
from gradsight.app.analyses.repair.pairs import ANY_CLASS, NOT_MADE, PairMaker, Pairs, in_batches
from gradsight.app.analyses.repair.saved import SavedWork
from gradsight.app.runs.analysis import LostImagesError
from gradsight.explain.training.fitting import FeatureBlock
from gradsight.explain.training.objective import Objective
from gradsight.explain.training.trainee import as_classes

_BLOCK_IMAGES = 64
_NOT_FINITE = "The model gives no finite answer for the changed image or its control."


class Measured(NamedTuple):
    features: Tensor  #: (N, V, D). D is 0 for a network with no linear last layer.
    outputs: Tensor  #: (N, V, K).
    truths: Tensor  #: As in `Pairs`.
    toward: Tensor


class MeasuredSplit:
    """It has `draws` pairs of each image for each finding, and reads one block at a time."""

    def __init__(self, name: str, maker: PairMaker, draws: int, saved: SavedWork) -> None:
        self.maker, self._draws, self._saved = maker, range(draws * maker.findings), saved
        parts = enumerate(in_batches(maker.positions, _BLOCK_IMAGES))
        self._positions = {f"{name}-{number}": positions for number, positions in parts}

    def done(self) -> int:
        return sum(len(each) for name, each in self._positions.items() if self._saved.has(name))

    def measure(self, run: Callable[[Tensor], tuple[Tensor, Tensor]], pace: Pace) -> None:
        """Save the blocks that are missing. `run` gives the features and outputs of views."""
        for name, positions in self._positions.items():
            if self._saved.has(name):
                continue
            parts = []
            for batch in in_batches(positions):
                pairs = self.maker.pairs(batch, self._draws)
                features, outputs = run(pairs.views)
                for position, each in zip(batch, outputs.numpy(), strict=True):
                    if not np.isfinite(each).all():
                        raise LostImagesError({position: _NOT_FINITE})
                parts.append((features, outputs, pairs.truths, pairs.toward))
                pace.advance(len(batch))
            self._saved.save(name, list(map(torch.cat, zip(*parts, strict=True))))

    def pairs(self) -> Iterator[Pairs]:
        """Make the pairs that were measured once more."""
        return (self.maker.pairs(batch, self._draws) for batch in in_batches(self.maker.positions))

    def __iter__(self) -> Iterator[Measured]:
        return (Measured(*self._saved.load(name)) for name in self._positions)

    def blocks(self, objective: Objective) -> Iterator[FeatureBlock]:
        for each in self:
            targets = objective.targets(each.truths, as_classes(each.outputs)[:, 0])
            yield FeatureBlock(each.features, each.outputs, targets)

    def observations(self, finding: int) -> Iterator[Observation]:
        """Give each image's first pair of a finding, which is the change as it was tested."""
        for name, block in zip(self._positions, self, strict=True):
            logits = as_classes(block.outputs)[:, [0, 1 + 2 * finding, 2 + 2 * finding]].numpy()
            for row, toward in enumerate(block.toward[:, finding].tolist()):
                truths = tuple(block.truths[row].nonzero().flatten().tolist())
                if toward != NOT_MADE and toward not in truths:
                    before, control, after = logits[row]
                    known = None if toward == ANY_CLASS else toward
                    yield Observation(f"{name} {row}", before, control, after, truths, known)
