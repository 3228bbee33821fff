"""A classifier that maps any batch of (N, C, H, W) images to a plain (N, K) tensor of logits."""

from torch import Tensor, nn

from gradsight.explain.backend.wrapper import Wrapper
from gradsight.models.outputs.trial import Reading


class Logits(Wrapper):
    """A classifier that is called and read by a `Reading`."""

    def __init__(self, network: nn.Module, reading: Reading, *, declared: bool = False) -> None:
        super().__init__(network)
        self.reading = reading
        self.returns_logits = declared  # The screen takes this on trust.

    def forward(self, images: Tensor) -> Tensor:
        return self.reading.logits(self.wrapped, images, lambda t: t.reshape(images.shape[0], -1))
