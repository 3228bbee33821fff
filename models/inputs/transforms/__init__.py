"""The user's own transform as the preprocessing. What it does is found by running it.

The transform gets the upright picture in RGB, or in gray if the network needs that. ICC profiles
are not applied unless `color_management` is stated, since most training code ignores them. Where it
changes colours otherwise than by a mean and a std, as CLAHE does, those two are estimated.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from gradsight.explain.geometry import Region
from gradsight.models.code_digest import UserCode, contents, digest_of
from gradsight.models.errors import TransformError
from gradsight.models.inputs.layout import Size, layout_of
from gradsight.models.inputs.preprocessing import preprocess
from gradsight.models.inputs.spec import InputSpec, TransformedInput
from gradsight.models.inputs.transforms.calling import (
    NO_BANDS,
    Transform,
    TransformCall,
    TransformTrial,
)
from gradsight.models.inputs.transforms.colours import with_colours
from gradsight.models.inputs.transforms.comparing import CommonPart
from gradsight.models.inputs.transforms.locating import UnlocatedError, located
from gradsight.models.inputs.transforms.pictures import framed, texture
from gradsight.models.inputs.transforms.randomness import (
    MANY_RUNS,
    random_state_kept,
    refuse_other_result,
    refuse_random,
)
from gradsight.models.inputs.transforms.stating import SIZES, reproduces, stated, tried

__all__ = ["TRANSFORM_KEYS", "Transform", "as_stated", "observe", "size_of"]

_LANDSCAPE, _PORTRAIT = (431, 307), (290, 401)
# A small picture, a large one, a strip and a square. Each may take a branch of its own.
_UNUSUAL_SIZES = ((45, 38), (1310, 1740), (1100, 233), (320, 320))
_REMEMBERED_SIZES = 4096
#: The keys that may be stated beside a transform. It does all the rest itself.
TRANSFORM_KEYS = ("channels", "color_management")
_BY_CONTENT = (
    "moves the pixels in a way that depends on the image's content, or loses their shades as a "
    "threshold does"
)


def observe(transform: Transform, keys: Mapping[str, Any]) -> TransformedInput:
    """Find what a transform does, or raise if it is random or its geometry cannot be found.

    `keys` are the stated ones of `[input]`. With a `size` of three numbers, the input is a clip.
    """
    if not callable(transform):
        raise TransformError(
            f"The transform is a {type(transform).__name__}. Give a function from a PIL image to a "
            'tensor. load_model also takes one by name, as "net.py:transform".'
        )
    if keys.get("channels", 3) not in (1, 3):
        raise TransformError(f"The input has {keys['channels']} channels. {NO_BANDS}")
    if np.shape(keys.get("size", ())) == (3,):
        return _for_clips(transform, keys)
    if TransformCall(transform).takes_clips:
        raise TransformError(
            "The transform is for clips, and does not say how many frames the network takes. State "
            "the input's size beside it, as frames, height and width: size=16,112,112, for example."
        )
    return _for_pictures(transform, keys)


def _for_clips(transform: Transform, keys: Mapping[str, Any]) -> TransformedInput:
    """Observe the transform as that of each frame, since only `size` says how many there are."""
    frames = _for_pictures(transform, {key: keys[key] for key in keys if key != "size"})
    size = tuple(keys["size"])
    if frames.varies or frames.size != size[1:]:
        made = "many sizes" if frames.varies else "{} by {}".format(*frames.size)
        raise TransformError(
            f"The input's size is {list(size)}, and the transform gives frames of {made}. Make "
            "the size the number of frames, and then the height and width that the transform gives."
        )
    return replace(frames, size=size)


def _for_pictures(transform: Transform, keys: Mapping[str, Any]) -> TransformedInput:
    if others := [key for key in keys if key not in TRANSFORM_KEYS]:
        raise TransformError(
            f"The transform is the whole preprocessing, so the input's {', '.join(others)} would "
            "be ignored. Give one or the other."
        )
    with random_state_kept():
        call = _call_for(transform, keys.get("channels"))
        refuse_random(call, texture(_LANDSCAPE))
        try:
            return _observed(call, keys.get("color_management", False))
        except UnlocatedError:
            refuse_random(call, texture(_LANDSCAPE), MANY_RUNS)  # That would be the true cause.
            raise


def as_stated(spec: InputSpec) -> InputSpec:
    """Give keys that need no transform, once they have given its input at every one of `SIZES`."""
    if not isinstance(spec, TransformedInput):
        return spec
    if spec.is_volume:
        return replace(as_stated(spec.for_frames()), size=spec.size)
    plain, cause = spec.plain(), spec.unstated
    if cause is None:
        with random_state_kept():
            examples = tried(TransformCall(lambda picture: preprocess(picture, spec)[0]), SIZES)
            if missed := next((each for each in examples if not reproduces(plain, each)), None):
                width, height = missed.picture.size
                cause = f"it treats a {width} by {height} image in a way of its own"
    if cause:
        raise TransformError(
            f"The transform cannot be saved without its code: {cause}. Keep it in a file, and name "
            'that in a manifest beside the checkpoint, as transform = "net.py:transform".'
        )
    return plain


def size_of(transform: Transform) -> tuple[int, int] | None:
    """Give the height and the width of the transform's inputs, if all seem to have the same."""
    with random_state_kept():
        examples = tried(_call_for(transform, None), (_LANDSCAPE, _PORTRAIT))
        sizes = {(each.planes.shape[1], each.planes.shape[2]) for each in examples}
    return sizes.pop() if len(sizes) == 1 else None


def _call_for(transform: Transform, channels: int | None) -> TransformCall:
    """Give the transform gray pictures if only those make it work, or give it `channels`."""
    calls = TransformCall(transform), TransformCall(transform, "L")
    for call in calls:
        if any(channels in (None, len(each.planes)) for each in tried(call, [_LANDSCAPE])):
            return call
    return calls[0]


def _observed(call: TransformCall, color_management: bool) -> TransformedInput:
    pictures = [texture(_LANDSCAPE), texture(_PORTRAIT), *(framed(_LANDSCAPE, n) for n in (0, 255))]
    usual = [TransformTrial(picture, call(picture)) for picture in pictures]
    if not np.isfinite(usual[0].planes).all():
        raise TransformError(f"The transform {call.name} gives values that are not finite.")
    examples = [*usual, *tried(call, _UNUSUAL_SIZES)]
    for example in examples[1:]:  # A branch for some sizes may be random.
        refuse_random(call, example.picture, runs=1)
    regions = {x.picture.size: located(call, x.picture.size, x.planes.shape) for x in usual[:2]}
    for picture, planes in usual:
        if CommonPart.of(picture, planes, regions[picture.size]).is_misplaced():
            raise UnlocatedError(call, _BY_CONTENT)
    base = replace(_sized(examples), color_management=color_management)
    base, is_linear = with_colours(base, call, usual[0], regions[_LANDSCAPE])
    found = "it changes the colours by more than a mean and a std"
    spec = stated(base, call, examples, regions) if is_linear else found
    results = (contents(torch.from_numpy(example.planes)) for example in examples)
    code = UserCode([call.transform]).digest()
    keys = asdict(base if isinstance(spec, str) else spec)
    return TransformedInput(
        **{**keys, "transform": digest_of([code, *results])[:16]},
        apply=_Preprocessor(call, base, None if isinstance(spec, str) else spec),
        unstated=spec if isinstance(spec, str) else None,
        has_linear_colours=is_linear,
    )


def _sized(examples: Sequence[TransformTrial]) -> InputSpec:
    """Give a spec with the transform's channels, and its size or an ordinary picture's."""
    channels, height, width = examples[0].planes.shape
    varies = any(example.planes.shape != examples[0].planes.shape for example in examples)
    return InputSpec((height, width), channels, (0,), (1,), "fit" if varies else "squash")


class _Preprocessor:
    """Gives the transform's own input for a picture, and finds the region that this shows."""

    def __init__(self, call: TransformCall, base: InputSpec, spec: InputSpec | None) -> None:
        self._call, self._base, self._spec = call, base, spec
        self._located = lru_cache(_REMEMBERED_SIZES)(partial(located, call))

    def __deepcopy__(self, memo: object) -> "_Preprocessor":
        return self

    def __call__(self, picture: Image.Image) -> tuple[torch.Tensor, Region]:
        picture = picture if picture.mode in ("RGB", "L") else picture.convert("RGB")
        example = TransformTrial(picture, self._call(picture))
        self._check_shape(example.planes.shape, picture.size)
        return torch.from_numpy(example.planes), self._region(example)

    def _region(self, example: TransformTrial) -> Region:
        """A spec that gives this very input has the exact region, for a twelfth of the cost."""
        if self._spec and reproduces(self._spec, example):
            return layout_of(self._spec, *example.picture.size).region
        refuse_other_result(self._call, example)
        region = self._located(example.picture.size, example.planes.shape)
        if CommonPart.of(*example, region).is_misplaced():
            raise UnlocatedError(self._call, _BY_CONTENT)
        return region

    def _check_shape(self, shape: tuple[int, ...], size: Size) -> None:
        usual = self._base.channels, *(shape[1:] if self._base.varies else self._base.size)
        if shape != usual:
            raise TransformError(
                f"The transform {self._call.name} gives the shape {shape} for this {size[0]} by "
                f"{size[1]} image, and {usual} for others. Make it give one shape."
            )
