"""What the methods that run many altered copies of an image share.

The copies are run a batch at a time and only sums or scores are kept, so memory stays bounded.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.variants import Variant, input_gradients
from gradsight.explain.errors import SettingError
from gradsight.explain.methods.base import Activation, Explainer
from gradsight.explain.methods.further import InputAttribution, occluded


def sum_over_samples(
    batch: Batch, samples: int, total: Callable[[int, range], Tensor], most: int | None = None
) -> Tensor:
    """For each image, the sum of `total(row, some_samples)` over all the samples; stacked."""
    batch.release()
    sums = []
    for row in range(len(batch)):
        parts = batch.runner.in_chunks(samples, batch.inputs, partial(total, row), most)
        sums.append(sum(parts, start=next(parts)))
    return torch.stack(sums)


def each_sample(
    batch: Batch, samples: int, values: Callable[[slice], Tensor], most: int | None = None
) -> Tensor:
    """Collect the number that `values(some_samples)` gives each sample, in float64 on the CPU."""
    batch.release()

    def listed(part: range) -> list[float]:
        # Small tensors that outlive their batch would fragment the heap, and memory would grow.
        return values(slice(part.start, part.stop)).tolist()

    parts = batch.runner.in_chunks(samples, batch.inputs, listed, most)
    return torch.tensor(list(chain.from_iterable(parts)), dtype=torch.float64, device="cpu")


def gradients_at(points: Tensor, batch: Batch, variants: Sequence[Variant], row: int) -> Tensor:
    """(V, P, C, H, W): the input gradient of each variant's score of one image, at each point."""
    asked = [variant.for_copies(row, len(points)) for variant in variants]
    return torch.stack(input_gradients(batch.runner, points, asked))


class SampledGradients(Explainer):
    """The base of the methods that sum gradients at many points, whatever the question is.

    One forward pass of each point then serves every variant.
    """

    @abstractmethod
    def attribute_together(self, batch: Batch, variants: Sequence[Variant]) -> Tensor:
        """(N, V, C, H, W) values, for N images and V variants."""

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        return self.attribute_together(batch, [Variant(batch.runner, weights)])[:, 0]

    def attribute_each(self, batch: Batch, variants: Sequence[Variant]) -> list[Tensor]:
        if not self.shares_with_copies:
            return super().attribute_each(batch, variants)
        return list(self.attribute_together(batch, variants).unbind(1))

    @property
    def shares_with_copies(self) -> bool:
        """Not for a subclass with an `attribute` of its own, which would be bypassed."""
        return type(self).attribute is SampledGradients.attribute


@dataclass(eq=False)
class BlackBox(Explainer):
    """The base of the methods that only run the network forward.

    They explain the activated output, with at most `perturbation_per_eval` images in a pass.
    """

    activation_fn: Activation = field(repr=False)
    perturbation_per_eval: int = 32

    uses_gradients = False
    per_channel = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.activation_fn):
            raise TypeError("activation_fn must be callable, as torch.nn.Softmax(-1) is")
        if not isinstance(self.perturbation_per_eval, int) or self.perturbation_per_eval < 1:
            raise SettingError("perturbation_per_eval must be a whole number from 1")

    def attribute_inputs(self, batch: Batch, weights: Tensor) -> dict[str, InputAttribution]:
        return occluded(batch, weights, batch.runner.further, self.activation_fn)

    def scores(self, logits: Tensor, weights: Tensor) -> Tensor:
        return (self.activation_fn(logits) * weights).sum(1)
