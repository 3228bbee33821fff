"""What the shape of a stored graph's input says about its images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from gradsight.models.errors import ModelError
from gradsight.models.files.manifest import Manifest
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.inputs.stated import ESSENTIAL_KEYS, adjusted, how_to_state, unstated
from gradsight.models.inputs.transforms import observe
from gradsight.models.parts import ModelParts
from gradsight.models.remarks import Remark

_CHANNELS = (1, 3)
_LEVEL = 1 / 255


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
        usual_size: tuple[int, ...] | None = None,
    ) -> Self:
        """Read one image's `shape`, which has None for an axis that the file leaves free."""
        last = _has_channels_last(shape, manifest) if len(shape) in (3, 4) else None
        if last is None:
            shown = ", ".join("?" if side is None else str(side) for side in shape)
            raise ModelError(
                f"{path} takes a batch of shape (N, {shown}). Give a model that takes (N, C, H, W) "
                "or (N, H, W, C) images. If C is not 1 or 3, state it as the input's channels, or "
                "state channels_last."
            )
        channels, *sides = (shape[-1], *shape[:-1]) if last else shape
        fixed = tuple(side for side in sides if side)
        size = manifest.size or (fixed if len(fixed) == len(sides) else usual_size)
        if size is None and manifest.transform is not None:
            raise ModelError(
                f"{path} is run at one size, and the transform's inputs have many. Make it crop, "
                "pad or resize every image to one size."
            )
        if size is None:
            raise ModelError(
                f"{path} does not say how large its images are. "
                f"{how_to_state(unstated(manifest.input))}"
            )
        pairs = zip(sides, size, strict=False)
        if len(sides) != len(size) or any(side not in (None, given) for side, given in pairs):
            names = ("any depth", "any height", "any width")[-len(sides) :]
            taken = (side or name for side, name in zip(sides, names, strict=True))
            remedy = "Make the transform give that" if manifest.transform else "Leave the size out"
            raise ModelError(
                f"{path} takes images of {' by '.join(map(str, taken))}, not "
                f"{' by '.join(map(str, size))}. {remedy}."
            )
        spec = InputSpec(size, channels or manifest.input.get("channels", 3), guessed=True)
        return cls(spec, last)

    @property
    def shape(self) -> tuple[int, ...]:
        """One image's shape, as the graph takes it."""
        size, channels = self.spec.size, self.spec.channels
        return (*size, channels) if self.channels_last else (channels, *size)


def _has_channels_last(shape: Sequence[int | None], manifest: Manifest) -> bool | None:
    """Tell which end of an image's shape has the channels, or give None if nothing says."""
    first, *_, last = shape
    stated = manifest.input.get("channels")
    if all(side is None for side in shape):
        return bool(manifest.channels_last)
    if stated and first != last and stated in (first, last):
        return bool(stated == last)
    if first in _CHANNELS or last in _CHANNELS:
        return first not in _CHANNELS
    return bool(manifest.channels_last) if len(shape) == 4 else manifest.channels_last


def given_levels(parts: ModelParts, manifest: Manifest, cause: str) -> ModelParts:
    """Give the network values from 0 to 255, unless its scaling is stated."""
    if manifest.transform is not None or manifest.input.keys() & {"mean", "std"}:
        return parts
    spec = replace(parts.input, mean=(0,), std=(_LEVEL,))
    notes = [*parts.notes, Remark.note(f"{cause}, so it is given those.")]
    return replace(parts, input=spec, unknown_input=("resize",), notes=notes)


def given_bytes(path: Path, parts: ModelParts, manifest: Manifest) -> ModelParts:
    """Give a graph that takes uint8 values from 0 to 255. Raise if any others are stated."""
    parts = given_levels(parts, manifest, "The model takes bytes from 0 to 255")
    if callable(manifest.transform):
        spec: InputSpec = observe(manifest.transform, {"channels": parts.input.channels})
        remedy = "Make the transform return the picture's own levels"
    else:
        spec, remedy = adjusted(parts.input, manifest.input), "Leave out the mean and the std"
    if any(spec.mean) or any(abs(std / _LEVEL - 1) > 0.01 for std in spec.std):
        raise ModelError(
            f"{path} takes bytes from 0 to 255, and would be given values with the mean "
            f"{list(spec.mean)} and the std {list(spec.std)}. {remedy}."
        )
    return parts
