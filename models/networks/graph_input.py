"""What the shape of a stored graph's input says about its images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gradsight.models.errors import ModelError
from gradsight.models.files.manifest import Manifest
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.inputs.stated import ESSENTIAL_KEYS, how_to_state, unstated

_CHANNELS = (1, 3)


@dataclass(frozen=True)
class GraphInput:
    spec: InputSpec
    channels_last: bool

    #: The keys of the preprocessing that no shape can tell.
    unknown = tuple(key for key in ESSENTIAL_KEYS if key != "size")

    @classmethod
    def of(
        cls,
        path: Path,
        shape: Sequence[int | None],
        manifest: Manifest,
        usual_size: tuple[int, int] | None = None,
    ) -> Self:
        """Read one image's `shape`, which has None for an axis that the file leaves free."""
        free = all(side is None for side in shape)
        if len(shape) != 3 or not (free or shape[0] in _CHANNELS or shape[2] in _CHANNELS):
            shown = ", ".join("?" if side is None else str(side) for side in shape)
            raise ModelError(
                f"{path} takes a batch of shape (N, {shown}). Give a model that takes (N, C, H, W) "
                "or (N, H, W, C) images with 1 or 3 channels."
            )
        last = bool(manifest.channels_last) if free else shape[0] not in _CHANNELS
        channels, height, width = (shape[2], *shape[:2]) if last else shape
        size = manifest.size or ((height, width) if height and width else usual_size)
        if size is None:
            raise ModelError(
                f"{path} does not say how large its images are. "
                f"{how_to_state(unstated(manifest.input))}"
            )
        if height not in (None, size[0]) or width not in (None, size[1]):
            raise ModelError(
                f"{path} takes images of {height or 'any height'} by {width or 'any width'}, not "
                f"{size[0]} by {size[1]}. Leave the size out."
            )
        spec = InputSpec(size, channels or manifest.input.get("channels", 3), guessed=True)
        return cls(spec, last)

    @property
    def shape(self) -> tuple[int, int, int]:
        """One image's shape, as the graph takes it."""
        size, channels = self.spec.size, self.spec.channels
        return (*size, channels) if self.channels_last else (channels, *size)
