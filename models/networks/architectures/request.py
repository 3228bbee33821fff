"""The arguments that every family of architectures is built from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor, nn

from gradsight.models.files.matching import Copy, network_tensors

# torchvision's second heads, which often keep the classes of the published weights.
_SIDE_HEADS = ("aux_classifier.", "roi_heads.mask_", "roi_heads.keypoint_")


@dataclass(frozen=True)
class BuildRequest:
    name: str
    classes: int = 1000
    channels: int = 3
    size: tuple[int, ...] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def sized_for(self, network: nn.Module, copy: Copy, tensors: Mapping[str, Tensor]) -> Self:
        """This request with the checkpoint's numbers of classes and channels.

        `network` is what this request built. Its head is taken to be the last weight with a row for
        each class, and its stem the first convolution over the channels. A wrong guess is caught
        later, when every shape is checked.
        """
        if not copy.substantial:
            return self
        pairs = [
            (built.shape, tensors[copy.keys[name]].shape)
            for name, built in network_tensors(network).items()
            if name in copy.keys and built.ndim == tensors[copy.keys[name]].ndim > 1
            if not name.startswith(_SIDE_HEADS)
        ]
        heads = [saved[0] for built, saved in pairs if built[0] == self.classes]
        if not heads:  # RetinaNet and SSD have a row for each class at each anchor.
            each = [(b[0] // self.classes, s[0]) for b, s in pairs if b[0] % self.classes == 0]
            heads = [rows // anchors for anchors, rows in each]
        stems = [
            saved[1] for built, saved in pairs if len(built) == 4 and built[1] == self.channels
        ]
        return replace(
            self,
            classes=heads[-1] if heads else self.classes,
            channels=stems[0] if stems else self.channels,
        )
