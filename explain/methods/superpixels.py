"""What LIME and Kernel SHAP share: hiding superpixels, and fitting a sum to the scores."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from gradsight.explain.backend import rounding
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.runner import Runner
from gradsight.explain.errors import SettingError
from gradsight.explain.methods.base import Remarks
from gradsight.explain.methods.fill import ABOUT_FILL, Fill, filled_copies
from gradsight.explain.methods.sampling import BlackBox, each_sample
from gradsight.explain.settings import setting

ABOUT_SAMPLES = "Copies with some superpixels hidden. Fewer give a noisier map."
_COMPACTNESS = 0.2  # SLIC's weight of distance against colour, for values from 0 to 1.
_FEWEST_SAMPLES_A_SEGMENT = 4
_MOST_SEGMENTS = 1000  # The regression's matrix has the square of their number.


@dataclass(eq=False)
class Surrogate(BlackBox):
    """The base of the methods that give each superpixel its coefficient in a linear model.

    In Python, `segments` may be your own (H, W) tensor of whole numbers, one for each segment.

    Otherwise SLIC makes about that many, and a map's `details` have the count. A map gets a warning
    if there are under 4 samples for each segment.
    """

    _: KW_ONLY
    segments: int | Tensor = setting(50, "About how many superpixels.", low=2, high=_MOST_SEGMENTS)
    samples: int = setting(1000, ABOUT_SAMPLES, low=2, high=50_000)
    fill: Fill = setting("zero", ABOUT_FILL)
    seed: int = 0

    default_sign = "signed"
    copies_a_draw = 1  #: How many copies follow from one random choice.

    @abstractmethod
    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Choose which of `count` segments each copy shows, as (copies, count) booleans."""

    @abstractmethod
    def fit(self, shown: Tensor, scores: Tensor) -> Tensor:
        """Compute each segment's coefficient. The arguments are in float64, on the CPU."""

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        maps = [self._map(batch, row, weights[row]) for row in range(len(batch))]
        return torch.stack(maps)[:, None].to(batch.inputs)

    def remarks(self, batch: Batch, weights: Tensor, values: Tensor) -> list[Remarks]:
        return [self._remarks(int(self._labels(batch, row).max()) + 1) for row in range(len(batch))]

    def passes(self, size: Sequence[int]) -> int:
        return self.samples + 1

    def _map(self, batch: Batch, row: int, weights: Tensor) -> Tensor:
        labels = self._labels(batch, row)
        count = int(labels.max()) + 1
        shown = self.draw(count, batch.generator(row, self.seed, "superpixels"))
        places = labels.flatten().to(batch.inputs.device)

        def scores_by(runner: Runner, sets: Tensor) -> Tensor:
            def score(part: slice) -> Tensor:
                masks = sets[part].to(batch.inputs).index_select(1, places).view(-1, *labels.shape)
                copies = filled_copies(batch, row, masks, self.fill, self.seed)
                return self.scores(runner.logits(copies), weights)

            return each_sample(batch, len(sets), score, self.perturbation_per_eval)

        runner = batch.runner
        if self.samples < 2**count:  # With every set, there is no noise to hide rounding in.
            draws = self.samples // self.copies_a_draw
            runner = rounding.for_random_masks(batch, self.activation_fn, draws=draws, parts=count)
        scores = scores_by(runner, shown)
        if runner is not batch.runner:  # Shapley values sum to the difference of these two.
            scores[[0, -1]] = scores_by(batch.runner, shown[[0, -1]])
        if not scores.isfinite().all():  # The solvers would raise, and fail the other images too.
            return torch.full(labels.shape, torch.nan, dtype=scores.dtype)
        return self.fit(shown.double(), scores)[labels]

    def _labels(self, batch: Batch, row: int) -> Tensor:
        """Number each pixel's segment from 0, without gaps."""
        image, given = batch.inputs[row], self.segments
        if isinstance(given, int):
            labels = batch.shared(("superpixels", row, given), lambda: superpixels(image, given))
        elif given.shape[1 - image.ndim :] == image.shape[1:] and given.numel() == image[0].numel():
            labels = given.cpu().reshape(image.shape[1:])
        else:
            raise SettingError(
                f"segments has shape {tuple(given.shape)}; give a number for each pixel, in shape "
                f"{tuple(image.shape[1:])}"
            )
        numbered: Tensor = labels.unique(return_inverse=True)[1]
        if not isinstance(given, int) and (count := int(numbered.max()) + 1) > _MOST_SEGMENTS:
            raise SettingError(
                f"segments has {count:,} different values; give each pixel the number of one of "
                f"at most {_MOST_SEGMENTS:,} segments"
            )
        return numbered

    def _remarks(self, count: int) -> Remarks:
        remarks, needed = Remarks({"segments": count}), _FEWEST_SAMPLES_A_SEGMENT * count
        if count == 1:
            remarks.warnings.append(
                "the image is one segment, so the map is flat; use more segments"
            )
        if self.samples < min(needed, 2**count):
            remarks.warnings.append(
                f"{self.samples} samples are too few for {count} segments, so the map is mostly "
                f"noise; use at least {needed}, or fewer segments"
            )
        return remarks


def superpixels(image: Tensor, count: int) -> Tensor:
    """Divide an image or a volume into about `count` compact regions of like colour, by SLIC."""
    from skimage.segmentation import slic  # Slow to import, and needed by few methods.

    pixels = image.cpu().float().nan_to_num(0, 0, 0).movedim(0, -1).numpy()
    # A network's input is normalised, so it cannot be converted as if it were sRGB.
    return torch.from_numpy(slic(pixels, count, _COMPACTNESS, sigma=1, convert2lab=False))
