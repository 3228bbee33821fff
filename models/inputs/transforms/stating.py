"""Searching for the `InputSpec` whose keys give exactly what a transform gives.

Where the pixels were seen to go leaves a few layouts, which differ in how they round. The transform
is run on sizes at which those disagree, and a spec counts only if it reproduces every result.
"""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from gradsight.explain.geometry import Region
from gradsight.models.errors import ModelError
from gradsight.models.inputs.layout import InputLayout, Size, layout_of
from gradsight.models.inputs.preprocessing import preprocess
from gradsight.models.inputs.spec import (
    INTERPOLATIONS,
    LARGEST_SIDE,
    Anchor,
    CropRounding,
    InputSpec,
    PadMode,
    SizeRounding,
    crop_fraction,
)
from gradsight.models.inputs.transforms.calling import TransformCall, TransformTrial
from gradsight.models.inputs.transforms.colours import pad_colors
from gradsight.models.inputs.transforms.pictures import texture

#: Usual photos, whose proportions make many scaled sides whole, and then seeded sizes.
SIZES: list[Size] = [
    *((640, 480), (375, 500), (500, 333), (512, 512), (360, 640), (600, 400), (300, 300)),
    *((int(w), int(h)) for w, h in np.random.RandomState(0).randint(230, 640, (50, 2))),
]
_FURTHER_SIZES: list[Size] = [
    (int(w), int(h)) for w, h in np.random.RandomState(1).randint(200, 700, (150, 2))
]
_SAME_LEVELS = 0.02  # Of 255. Float32 arithmetic in another order differs by less.
_NEAR_PIXELS = 2.0
#: How much further than the nearest a layout may be: in its scale, and before margins are rounded.
_DOUBT_PIXELS = {False: 0.8, True: 1.5}
_MOST_LAYOUTS = 16
_FLIPS = {(): None, (1,): "horizontal", (0,): "vertical", (0, 1): "both"}

Keys = dict[str, Any]


def reproduces(spec: InputSpec, example: TransformTrial) -> bool:
    """Tell whether the spec gives the example's input."""
    return bool(_errors(spec, example).max() < _SAME_LEVELS)


def stated(
    base: InputSpec,
    call: TransformCall,
    examples: Sequence[TransformTrial],
    regions: Mapping[Size, Region],
) -> InputSpec | str:
    """Give the spec that reproduces the transform, or else say what of it cannot be stated.

    `base` has the colours. `regions` are those of the first examples.
    """
    shapes = {example.picture.size: example.planes.shape[1:] for example in examples}
    layouts = _layouts(base, shapes, regions)
    if not layouts:
        return "its crops and pads follow no rule that [input] has"
    first, *others = *examples, *tried(call, _telling_sizes(layouts))
    grounds = dict.fromkeys(c for each in examples[:2] for c in pad_colors(base, each.planes))
    groups: dict[tuple[object, ...], list[InputSpec]] = {}
    for spec in layouts:  # Those that agree on the first example need only one try on it.
        groups.setdefault((layout_of(spec, *first.picture.size), spec.flip_first), []).append(spec)
    padded = [(g, keys) for g in groups.values() for keys in _paddings(g[0], shapes, grounds)]
    # Even under the wrong resizer, the right layout is among the closest.
    padded.sort(key=lambda pair: round(_errors(replace(pair[0][0], **pair[1]), first).mean(), 2))
    for (group, padding), resizer in product(padded[:_MOST_LAYOUTS], _resizers(base)):
        if reproduces(replace(group[0], **padding, **resizer), first):
            specs = [replace(spec, **padding, **resizer) for spec in group]
            if found := _first_to_reproduce(specs, others):
                return _simplified(found)
    return "no resizer of Pillow, OpenCV or torch gives its pixels, as if it blurs or resizes twice"


def tried(call: TransformCall, sizes: Iterable[Size]) -> Iterator[TransformTrial]:
    """Run the transform on a texture of each size. It is free to refuse a size."""
    for size in sizes:
        picture = texture(size)
        try:
            yield TransformTrial(picture, call(picture))
        except ModelError:
            continue


def _errors(spec: InputSpec, example: TransformTrial) -> NDArray[Any]:
    """Give how far each value of the spec's input is from the example's, in 8-bit levels."""
    cut = layout_of(spec, *example.picture.size).cut
    if (cut.height, cut.width) != example.planes.shape[1:]:
        return np.array([np.inf])
    own = preprocess(example.picture, spec)[0].numpy()
    levels = 255 * np.array(spec.std, np.float32)[:, None, None]
    return np.asarray(np.abs(own - example.planes) * levels)


def _first_to_reproduce(
    specs: list[InputSpec], examples: Sequence[TransformTrial]
) -> InputSpec | None:
    """The specs differ only in their layouts, so each distinct layout is drawn once."""
    verdicts: dict[tuple[int, InputLayout], bool] = {}

    def passes(spec: InputSpec, index: int) -> bool:
        key = index, layout_of(spec, *examples[index].picture.size)
        if key not in verdicts:
            verdicts[key] = reproduces(spec, examples[index])
        return verdicts[key]

    return next((s for s in specs if all(passes(s, n) for n in range(len(examples)))), None)


def _layouts(
    base: InputSpec, shapes: Mapping[Size, tuple[int, ...]], regions: Mapping[Size, Region]
) -> list[InputSpec]:
    """List the specs that put the pixels about where they were seen, the plainest first."""

    def nearest(specs: Iterable[InputSpec], *, placed: bool) -> list[InputSpec]:
        distances = {
            spec: max(_distance(layout_of(spec, *s), seen, placed) for s, seen in regions.items())
            for spec in specs
        }
        limit = min(_NEAR_PIXELS, min(distances.values(), default=0) + _DOUBT_PIXELS[placed])
        return [spec for spec, distance in distances.items() if distance < limit]

    def has_shapes(spec: InputSpec) -> bool:
        cuts = {size: layout_of(spec, *size).cut for size in shapes}
        return all((cut.height, cut.width) == shapes[size] for size, cut in cuts.items())

    region = next(iter(regions.values()))
    flip = _FLIPS[region.flipped_axes]
    scalings = _varying(shapes, regions) if base.varies else _fixed(base.size, regions)
    specs = _with([base], scalings)
    specs = [spec for spec in specs if nearest([spec], placed=False)]
    specs = _with(specs, _choices(size_rounding=[None, *get_args(SizeRounding)]))
    specs = nearest(specs, placed=False)
    specs = _with(specs, _choices(flip=[flip], flip_first=[False, True] if flip else [False]))
    specs = _distinct(nearest(_with(specs, _choices(anchor=Anchor)), placed=True))
    specs = _distinct(filter(has_shapes, _with(specs, _choices(crop_rounding=CropRounding))))
    return _distinct(_with(specs, _choices(pad_rounding=["down", "nearest", "up"])))


def _distinct(specs: Iterable[InputSpec]) -> list[InputSpec]:
    """Keep the first of the specs that are alike at `SIZES`. Roundings may differ more rarely."""
    firsts: dict[object, InputSpec] = {}
    for spec in specs:
        layouts = (layout_of(spec, *size) for size in SIZES)
        firsts.setdefault((spec.size_rounding, spec.flip_first, spec.resize, *layouts), spec)
    return list(firsts.values())


def _fixed(size: tuple[int, ...], regions: Mapping[Size, Region]) -> Iterator[Keys]:
    """Propose ways of scaling to an input of one size, from the sides that the picture took on."""
    (width, height), region = next(iter(regions.items()))
    down, across = height * size[0] / abs(region.height), width * size[1] / abs(region.width)
    squares = [(side, side) for seen in (down, across) for side in _around(seen)]
    targets = dict.fromkeys([size, *squares, *product(_around(down), _around(across))])
    yield from _choices(resize=["crop", "squash", "pad"], resize_to=targets)
    yield {"resize": "none"}
    yield from _choices(
        resize=["squash"], window=["crop", "pad"], resize_to=dict.fromkeys([size, *squares])
    )
    windows = product(_around(abs(region.height)), _around(abs(region.width)))
    yield from _choices(resize=["squash"], window=windows)


def _varying(
    shapes: Mapping[Size, tuple[int, ...]], regions: Mapping[Size, Region]
) -> Iterator[Keys]:
    """Propose ways of scaling to an input whose size follows the picture's."""
    size, region = next(iter(regions.items()))
    seen = (
        size[0] * shapes[size][1] / abs(region.width),
        size[1] * shapes[size][0] / abs(region.height),
    )
    longest = max(map(max, shapes.values()))
    shorts = [*_around(min(seen)), min(shapes[size]), max(map(min, shapes.values()))]
    longs = [*_around(max(seen)), longest]
    limits = [
        *product(shorts, [LARGEST_SIDE, longest]),
        *((side, side) for side in (*longs, LARGEST_SIDE)),
    ]
    stride = math.gcd(*(side for shape in shapes.values() for side in shape))
    yield from _choices(
        resize=["fit", "limit"],
        size=dict.fromkeys(limits),
        stride=[stride],
        stride_by=["pad", "crop", "resize"][: 3 if stride > 1 else 1],
    )


def _distance(layout: InputLayout, seen: Region, placed: bool) -> float:
    """Compare a layout with the region that was seen, in the input's pixels.

    Unless it is `placed`, only the scale counts.
    """
    own, x, y = layout.region, layout.cut.width / seen.width, layout.cut.height / seen.height
    errors = [(abs(own.width) - abs(seen.width)) * x, (abs(own.height) - abs(seen.height)) * y]
    if placed:
        errors += [(own.left - seen.left) * x, (own.top - seen.top) * y]
    return max(map(abs, errors))


def _telling_sizes(layouts: list[InputSpec]) -> list[Size]:
    """Pick sizes until any two specs that differ at some seeded size differ at a picked one."""
    picked, kinds = [], [0] * len(layouts)
    for size in (*SIZES, *_FURTHER_SIZES):
        numbers: dict[object, int] = {}
        pairs = zip(kinds, (layout_of(spec, *size) for spec in layouts), strict=True)
        finer = [numbers.setdefault(pair, len(numbers)) for pair in pairs]
        if max(finer) > max(kinds):
            picked.append(size)
        kinds = finer
    return picked


def _resizers(base: InputSpec) -> Iterator[Keys]:
    grayscales = [base.grayscale, "last"] if base.grayscale or base.channels == 1 else [None]
    for resizer, interpolations in INTERPOLATIONS.items():
        if resizer == "opencv" and "cv2" not in sys.modules:  # The transform has not used it.
            continue
        by_opencv = ["first"] if resizer == "opencv" and base.channels == 1 else []
        yield from _choices(
            resizer=[resizer],
            resize_floats=[False, True] if resizer in ("torch", "opencv") else [False],
            interpolation=interpolations,
            antialias=[True, False] if resizer.startswith("torch") else [True],
            grayscale=[*grayscales, *by_opencv],
        )


def _paddings(
    spec: InputSpec, sizes: Iterable[Size], grounds: Iterable[tuple[float, ...]]
) -> list[Keys]:
    layouts = {size: layout_of(spec, *size) for size in sizes}
    if all(x.cut.is_within(*x.resized) and x.window.is_within(*s) for s, x in layouts.items()):
        return [{}]
    colours = dict.fromkeys([None, *grounds, (0.0,) * spec.channels])
    return [*_choices(pad_color=colours), *_choices(pad_mode=get_args(PadMode)[1:])]


def _simplified(spec: InputSpec) -> InputSpec:
    """Say `resize_to` as a `crop_fraction` where that is the same."""
    if spec.resize_to is None:
        return spec
    fraction = crop_fraction(spec.size[0], spec.resize_to[0])
    is_same = tuple(math.floor(side / fraction) for side in spec.size) == spec.resize_to
    if is_same and 0.1 <= fraction <= 2:
        return replace(spec, resize_to=None, crop_fraction=fraction)
    return spec


def _around(side: float) -> list[int]:
    return [round(side) + step for step in (0, -1, 1)]


def _choices(**options: Any) -> list[Keys]:
    """List every combination. An option is its values, or a `Literal` of them."""
    values = (get_args(each) or each for each in options.values())
    return [dict(zip(options, chosen, strict=True)) for chosen in product(*values)]


def _with(specs: Iterable[InputSpec], choices: Iterable[Keys]) -> list[InputSpec]:
    """Lay each choice over each spec, leaving out those beyond a spec's limits."""
    found = []
    for spec, keys in product(specs, choices):
        with suppress(ModelError):
            found.append(replace(spec, **keys))
    return found
