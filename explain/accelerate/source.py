"""Noticing that the caller's network no longer matches the copy that was accelerated."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gradsight.explain.backend.attributes import AttributeWatch
from gradsight.explain.backend.changes import ChangeWatch, are_equal
from gradsight.explain.backend.devices import is_out_of_memory
from gradsight.explain.backend.runner import Runner
from gradsight.explain.errors import NotApplicableError
from gradsight.explain.state import interruptible

_ROUNDING = 1e-4  # Another device or memory layout moves float32 logits by less than this.


class SourceWatch:
    """Watches the caller's network, of which `original` is a copy."""

    def __init__(self, network: nn.Module, original: nn.Module, image: Tensor) -> None:
        self._original, self._image = original, image.clone()
        self._logits = _logits(original, image)
        # The watches hold the network's weights, so they have to go when the network does.
        self._watches = WeakKeyDictionary({network: _watches(network)})

    def check(self) -> None:
        """Raise if the network now differs from its copy."""
        for network, (weights, attributes) in list(self._watches.items()):
            if not (weights.has_changed(network) or attributes.has_changed()):
                continue
            # Moving the network, loading the same weights or counting its calls changes no answer.
            if not (are_equal(network, self._original) and self._answers_as_before(network)):
                raise NotApplicableError(
                    "the network has changed since it was accelerated, so this copy would explain "
                    "the old one; call accelerate again, or accelerate(copy.deepcopy(network), "
                    "...) to keep a snapshot"
                )
            self._watches[network] = _watches(network)

    def _answers_as_before(self, network: nn.Module) -> bool:
        before, now = self._logits, _logits(network, self._image)
        if before is None or now is None:
            return before is now
        return now.shape == before.shape and bool(
            torch.dist(now, before) <= _ROUNDING * before.norm()
        )


def _watches(network: nn.Module) -> tuple[ChangeWatch, AttributeWatch]:
    return ChangeWatch(network), AttributeWatch(network)


def _logits(network: nn.Module, image: Tensor) -> Tensor | None:
    """The network's logits, or None if it has none for this image."""
    runner = Runner(network)
    try:
        with interruptible(None):
            return runner.logits(runner.place(image)).cpu().float().nan_to_num()
    except Exception as error:  # This runs the user's network, so any type is possible.
        if is_out_of_memory(error):
            raise
        return None
