"""Finding a classifier's last layer by observation, and the features that it is given."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gradsight.explain.autodiff.reverse import pull_back
from gradsight.explain.training.trainee import Trainee, Weights

_TOLERANCE = 1e-2  # Of a trial update's effect on the outputs.


@dataclass(frozen=True)
class LastLayer:
    """Parameters with one row an output, in which the outputs are linear.

    An image's features are the gradient of an output by its own row. So they need no hook, and
    include whatever follows the layer, such as a temperature, a mean over places or a second head.
    An update is (K, D) like the layer's rows, and adds `features @ update.T` to the outputs.
    """

    trainee: Trainee
    weight: str
    axis: int  #: The weight's axis that has the outputs.
    bias: str | None  #: It is the last column of the rows and of the features.

    @classmethod
    def find(cls, trainee: Trainee, samples: Tensor) -> Self | None:
        """Try the latest matrix on some images. A cosine head, for one, is not linear in it."""
        with trainee.running():
            count = trainee.outputs(samples[:1]).shape[1]
        latest = sorted(trainee.depths, key=trainee.depths.__getitem__)
        shapes = {name: trainee.parameters[name].shape for name in latest}
        if (weight := next((name for name in latest if len(shapes[name]) > 1), None)) is None:
            return None
        layer = weight.rpartition(".")[0]
        vectors = (name for name in latest if shapes[name] == (count,))
        bias = next((name for name in vectors if name.rpartition(".")[0] == layer), None)
        axes = [axis for axis, size in enumerate(shapes[weight]) if size == count]
        candidates = (cls(trainee, weight, axis, bias) for axis in axes)
        return next((each for each in candidates if each._is_linear(samples)), None)

    @property
    def names(self) -> list[str]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def rows(self) -> Tensor:
        """Give the layer's present weights as (K, D)."""
        return self._as_rows([self.trainee.parameters[name].detach() for name in self.names]).cpu()

    def measure(self, views: Tensor) -> tuple[Tensor, Tensor]:
        """Give the (N, V, D) features and the (N, V, K) outputs, on the CPU."""
        sources = [self.trainee.parameters[name] for name in self.names]

        def run(rows: slice) -> tuple[Tensor, Tensor]:
            features = []
            with self.trainee.running(self.names):
                outputs = self.trainee.outputs(views[rows].flatten(0, 1))
                # Each of K images has another output to itself, so one pass back serves them all.
                for group in outputs.split(outputs.shape[1]):
                    own = group.diagonal()
                    gradients = pull_back([own], sources, [torch.ones_like(own)])
                    features.append(self._as_rows(gradients)[: len(group)])
            return torch.cat(features).cpu(), outputs.detach().cpu()

        features, outputs = map(torch.cat, zip(*self.trainee.in_chunks(views, run), strict=True))
        return features.unflatten(0, views.shape[:2]), outputs.unflatten(0, views.shape[:2])

    def updated(self, update: Tensor) -> Weights:
        """Give the weights that this update makes of the present ones."""
        weights = self.trainee.weights(self.names)
        if self.bias is not None:
            weights[self.bias] += update[:, -1]
            update = update[:, :-1]
        by_output = weights[self.weight].movedim(self.axis, 0)
        by_output += update.reshape(by_output.shape)
        return weights

    def _as_rows(self, tensors: list[Tensor]) -> Tensor:
        weight, *bias = tensors
        columns = [weight.movedim(self.axis, 0).flatten(1), *(each[:, None] for each in bias)]
        return torch.cat(columns, 1).float()

    def _is_linear(self, samples: Tensor) -> bool:
        """Make a random update, and see whether the features foretell what it does."""
        features, before = self.measure(samples[:, None])
        update = torch.randn(self.rows().shape, generator=torch.Generator().manual_seed(0))
        if not 0 < (size := float((features @ update.T).abs().max())) < torch.inf:
            return False
        update *= (1 + float(before.abs().max())) / size
        original = self.trainee.weights(self.names)
        self.trainee.load(self.updated(update))
        _, after = self.measure(samples[:, None])
        self.trainee.load(original)
        expected = features @ update.T
        return bool((after - before - expected).abs().max() <= _TOLERANCE * expected.abs().max())
