"""Localization: whether a map points at the object."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradsight.explain.backend.devices import precise
from gradsight.explain.benchmarks.base import (
    BENCHMARKS,
    ExplainedBatch,
    LabelledBenchmark,
    Score,
    as_array,
    each_image,
    unit_map,
)
from gradsight.explain.methods.base import Explainer
from gradsight.explain.methods.custom import as_maps
from gradsight.explain.settings import setting


@BENCHMARKS.register("localization")
@BENCHMARKS.register(
    "iosr", "The share of the salient region that is on the object.", metric="IoSR"
)
@BENCHMARKS.register(
    "relevance_mass", "The share of all relevance that is on the object.", metric="RelevanceMass"
)
@dataclass(eq=False)
class Localization(LabelledBenchmark):
    """Whether the map's peak, or its bulk, lies on the object.

    - `PointingGame`: 1 if the peak is less than `tolerance` pixels from the mask, and else 0.
      Where several pixels tie for the peak, more than half of them must be.
    - `IoSR`: of the pixels above half the maximum, the share inside the mask.
    - `RelevanceMass`: the share of the map's positive values that is inside the mask.

    A flat map, or one with nothing positive, scores 0. With an empty mask the score is undefined.

    >>> scores = Localization(10, "IoSR").evaluate(Gradient(network), images, mask=masks)
    """

    metric: Literal["PointingGame", "IoSR", "RelevanceMass"] = setting(
        "PointingGame", "Which measure to take."
    )
    _: KW_ONLY
    tolerance: int = setting(15, "How near the peak must be, in input pixels.", low=1, high=100)

    paper = "Zhang et al. 2016, arXiv:1608.00507; Arras et al. 2020, arXiv:2003.07258"
    score_range = (0.0, 1.0)
    needs_masks = True

    def evaluate(
        self,
        explainer: Any,
        inputs: Tensor,
        targets: Any = None,
        saliency: Any = None,
        mask: Any = None,
        *,
        further: Mapping[str, Any] | None = None,
    ) -> NDArray[np.float64]:
        """The (N,) scores. `mask` has shape (N, 1, H, W), and is non-zero on the object."""
        if mask is None:
            raise ValueError("Localization needs mask, of shape (N, 1, H, W)")
        masks = list(as_maps(mask, inputs).any(1))
        return as_array(
            self.measure(explainer, inputs, targets, saliency, masks=masks, further=further)
        )

    def scores(self, trials: Sequence[ExplainedBatch]) -> list[list[Score]]:
        return each_image(trials, self._score)

    def passes(self, size: Sequence[int], explainer: Explainer) -> int:
        return 0

    def _score(self, explained: ExplainedBatch, row: int) -> Score:
        mask = explained.masks[row] if explained.masks else None
        if mask is None:
            return Score.undefined("the image has no box or mask")
        if not mask.any():
            return Score.undefined("no part of the object lies in what the model sees")
        saliency = unit_map(explained, row)
        mask, peak = mask.to(saliency.device), saliency.max()
        if peak <= 0 or peak - saliency.min() < 1e-6:
            return Score(0.0, warnings=("the map is flat or has no positive peak: a miss",))
        if self.metric == "PointingGame":
            return Score(float(precise(self._near(mask)[saliency == peak]).mean() > 0.5))
        relevance = saliency.relu() if self.metric == "RelevanceMass" else saliency > peak / 2
        return Score(float(precise(relevance[mask]).sum() / precise(relevance).sum()))

    def _near(self, mask: Tensor) -> Tensor:
        from scipy import ndimage  # Slow to import, and needed by few benchmarks.

        distances = ndimage.distance_transform_edt(~mask.cpu().numpy())
        return torch.from_numpy(distances < self.tolerance).to(mask.device)
