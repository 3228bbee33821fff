"""The base of the methods that only run the network forward."""

from dataclasses import dataclass, field

from torch import Tensor

from gradsight.explain.errors import SettingError
from gradsight.explain.methods.base import Activation, Explainer


@dataclass(eq=False)
class BlackBox(Explainer):
    """Explains the activated output, with at most `perturbation_per_eval` images in a pass."""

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

    def scores(self, logits: Tensor, weights: Tensor) -> Tensor:
        return (self.activation_fn(logits) * weights).sum(1)
