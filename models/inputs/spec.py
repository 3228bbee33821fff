"""`InputSpec`: all that can be stated about how a picture becomes a network's input."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypeGuard, cast, get_args

import numpy as np
from PIL import Image

from gradsight.explain.geometry import Region
from gradsight.models.errors import ModelError
from gradsight.models.inputs.value_range import ValueRange
from gradsight.models.inputs.voxel_grid import is_orientation

if TYPE_CHECKING:
    from torch import Tensor

Resize = Literal["crop", "squash", "pad", "fit", "limit", "none"]
Resizer = Literal["pillow", "opencv", "torch", "torchvision"]
Interpolation = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
CropRounding = Literal["nearest", "down", "up"]
SizeRounding = Literal["nearest", "down", "up", "truncate"]
ChannelOrder = Literal["rgb", "bgr"]
Anchor = Literal[
    "centre",
    "top_left",
    "top",
    "top_right",
    "left",
    "right",
    "bottom_left",
    "bottom",
    "bottom_right",
]
PadMode = Literal["constant", "edge", "reflect", "symmetric"]
StrideBy = Literal["pad", "crop", "resize"]
Window = Literal["crop", "pad"] | tuple[int, int]
Flip = Literal["horizontal", "vertical", "both"]
Grayscale = Literal["first", "last"]
Intensity = Literal["minmax", "zscore", "zscore_nonzero", "stored"]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
LARGEST_SIDE = 8192
MOST_BANDS = 2048  # Airborne and orbital imaging spectrometers have a few hundred.
INTERPOLATIONS: dict[Resizer, tuple[Interpolation, ...]] = {
    "pillow": ("bilinear", "bicubic", "lanczos", "nearest", "box", "hamming"),
    "torch": ("bilinear", "bicubic", "nearest", "box"),
    "torchvision": ("bilinear", "bicubic", "nearest", "box"),
    "opencv": ("bilinear", "box", "bicubic", "nearest", "lanczos"),
}

#: It equals "crop" but is another object, so that a scan can have a default of its own.
USUAL_RESIZE = cast(Resize, "CROP".lower())

_USUAL_SIZE = (224, 224)
_LARGEST_STRIDE = 256
_MOST_VOXELS = 512**3
_TRIAL_SIDE = 224  # A whole number of cells at every usual stride and patch size.
_CHOICES = {
    "resize": get_args(Resize),
    "resizer": get_args(Resizer),
    "interpolation": get_args(Interpolation),
    "channel_order": get_args(ChannelOrder),
    "crop_rounding": get_args(CropRounding),
    "pad_rounding": get_args(CropRounding),
    "size_rounding": (None, *get_args(SizeRounding)),
    "anchor": get_args(Anchor),
    "pad_mode": get_args(PadMode),
    "stride_by": get_args(StrideBy),
    "flip": (None, *get_args(Flip)),
    "grayscale": (None, *get_args(Grayscale)),
    "intensity": (None, *get_args(Intensity)),
}
_SCAN_KEYS = ("orientation", "spacing", "intensity", "percentiles")
_SOME_INTENSITY = f"one of {', '.join(get_args(Intensity))}, or else state a value_range"
_PICTURE_KEYS = (
    *("crop_fraction", "channel_order", "resizer", "resize_to", "size_rounding", "anchor"),
    *("pad_mode", "window", "flip", "grayscale"),
)
_ALWAYS_STORED = (
    *("size", "channels", "mean", "std", "resize", "crop_fraction", "interpolation"),
    *("color_management", "guessed", "channel_order", "crop_rounding"),
)


@dataclass(frozen=True)
class InputSpec:
    """How a picture becomes a network's input.

    The picture is resized to `size / crop_fraction`, and `size` (height, width) is cut from its
    centre. `resize` says how: "crop" keeps the proportions and covers that size, "squash" ignores
    them, and "pad" keeps them and fits inside it, on a ground of the mean colour. When the margins
    cannot be equal, torchvision rounds the first one to "nearest" and transformers "down".

    Two more give inputs whose size varies, for any task but classification. "fit" keeps the
    proportions and scales the picture as far as its shorter side stays within the lesser number of
    `size`, and its longer side within the greater. "limit" does the same, but never enlarges.

    `mean` and `std` apply to values from 0 to 1, in the network's `channel_order`. One value serves
    every channel. They default to ImageNet's, averaged for a one-channel network.

    `color_management` tells the decoder whether to apply ICC profiles. `guessed` is true if the
    size, the mean or the std is left at its default, and every answer then warns of that.

    `value_range` is the two values of a deep image (16-bit, floating point or DICOM) that mean 0
    and 1. With it, such an image is neither stretched nor cut to 8 bits. In an 8-bit image, 0 and
    255 always mean 0 and 1.

    An input has bands, and no colours, if `channels` is not 1 or 3, or if it has a `display`,
    `band_names` or a `value_range` for each channel. Its images give each band as it is stored, and
    the range applies at any depth. `display` is the three bands that are drawn as red, green and
    blue, or one for gray, by their names or counted from 0. By default they are the first.

    A `size` of three numbers is a depth, a height and a width. The input is then a clip: that many
    frames are spread evenly over it, and each is treated as a picture.

    With a `value_range` or an `intensity` it is a scan, whose values they scale first. `intensity`
    is "minmax" (between two `percentiles`, if given), "zscore", "zscore_nonzero" or "stored".
    `mean` and `std` follow, and default to 0 and 1. `orientation` is the direction in which each of
    the three axes grows, such as "LPS", or "stored" for each file's own. Without it, scans are
    turned to RAS, with a warning. A scan is squashed to the size, unless it is cropped and padded
    around the centre (`resize` "none") at a `spacing`: millimetres for each axis, or "stored".

    The other keys state what other libraries do, and `Model.save` finds them from a transform. Each
    one's default comes first.

    - `interpolation`: "bilinear", "bicubic", "nearest", "box" (which OpenCV and torch call "area"),
      "lanczos" or "hamming".
    - `resizer`: "pillow", "opencv" (an extra), "torch" (also for torchvision's v2 transforms), or
      "torchvision" (for its v1 transforms on 8-bit tensors).
    - `antialias`: true or false, for torch and torchvision.
    - `resize_floats`: false, or true if floats are resized and not 8-bit levels.
    - `resize_to`: the height and width before the crop, in place of `size / crop_fraction`. With a
      `resize` of "none", the picture is only cropped or padded.
    - `size_rounding`: a scaled side is rounded as timm or DETR does, or "nearest", "down", "up", or
      "truncate" for `int(side * scale)`.
    - `window`: none, or what is cut out before resizing. That is "crop" or "pad" for a square, or a
      height and a width.
    - `anchor`: where the crop or the padded picture lies. That is "centre", "top_left", "top",
      "top_right", "left", "right", "bottom_left", "bottom" or "bottom_right".
    - `crop_rounding`: "nearest", "down" or "up", for the first of a crop's unequal margins.
    - `pad_rounding`: "down", "nearest" or "up", likewise for padding.
    - `pad_color`: the mean colour, or levels from 0 to 255.
    - `pad_mode`: "constant", "edge", "reflect" or "symmetric".
    - `stride`: 1, or for "fit" and "limit" the number of which both sides are multiples. A stride
      that the network needs, as a U-Net does, is found when it loads.
    - `stride_by`: "pad", "crop" or "resize", which says how the sides become such multiples.
    - `flip`: none, "horizontal", "vertical" or "both".
    - `flip_first`: false, or true if the flip comes before resizing.
    - `grayscale`: none, or "first" or "last" to drop the colour before or after resizing.
    - `channel_order`: "rgb", or "bgr" for a network that was trained on OpenCV's images.

    Example:
        spec = InputSpec(size=(224, 320), mean=0.5, std=0.25, resize="squash")
        model = load_model("best.pt", arch="timm:resnet50", input=spec)
    """

    size: tuple[int, ...] = _USUAL_SIZE
    channels: int = 3
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    resize: Resize = USUAL_RESIZE
    crop_fraction: float = 1.0
    interpolation: Interpolation = "bilinear"
    color_management: bool = True
    guessed: bool = False
    channel_order: ChannelOrder = "rgb"
    crop_rounding: CropRounding = "nearest"
    value_range: ValueRange | tuple[ValueRange, ...] | None = None
    resizer: Resizer = "pillow"
    antialias: bool = True  #: For torch and torchvision. Pillow always does, and OpenCV never.
    resize_floats: bool = False  #: Whether floats are resized, and not 8-bit levels.
    resize_to: tuple[int, int] | None = None  #: In place of `size / crop_fraction`.
    size_rounding: SizeRounding | None = None  #: By default, that of timm or of DETR.
    anchor: Anchor = "centre"  #: Where a crop lies on the picture, or the picture on its ground.
    pad_color: tuple[float, ...] | None = None  #: From 0 to 255. By default, the mean colour.
    pad_mode: PadMode = "constant"
    pad_rounding: CropRounding = "down"
    stride: int = 1  #: Where the size varies, both sides are multiples of this.
    stride_by: StrideBy = "pad"
    window: Window | None = None  #: A crop or a pad of the picture before it is resized.
    flip: Flip | None = None
    flip_first: bool = False
    grayscale: Grayscale | None = None  #: When colour is dropped, if not as `channels` implies.
    display: tuple[int | str, ...] | None = None
    band_names: tuple[str, ...] | None = None
    orientation: str | None = None
    spacing: tuple[float, ...] | Literal["stored"] | None = None
    intensity: Intensity | None = None
    percentiles: tuple[float, ...] | None = None
    #: The digest of the user's own transform, if that makes the input. It cannot be stated.
    transform: str | None = None

    def __post_init__(self) -> None:
        # A default is told from an equal value that was stated by being the very same object.
        if self.is_scan and self.resize is USUAL_RESIZE:
            object.__setattr__(self, "resize", "squash" if self.spacing is None else "none")
        if self.is_scan and self.mean is IMAGENET_MEAN:
            object.__setattr__(self, "mean", (0.0,))
        if self.is_scan and self.std is IMAGENET_STD:
            object.__setattr__(self, "std", (1.0,))
        if self.size is _USUAL_SIZE or self.mean is IMAGENET_MEAN or self.std is IMAGENET_STD:
            object.__setattr__(self, "guessed", True)
        self._take_size()
        known = type(self.channels) is int and 0 < self.channels <= MOST_BANDS
        self._require("channels", known, f"1 (gray), 3 (colour), or up to {MOST_BANDS} bands")
        self._spread_over_channels("mean", IMAGENET_MEAN)
        self._spread_over_channels("std", IMAGENET_STD)
        self._require("std", min(self.std) > 0, "above 0")
        fraction = self.crop_fraction
        self._require("crop_fraction", _is_real(fraction) and 0.1 <= fraction <= 2, "near 0.875")
        for name in ("color_management", "antialias", "resize_floats", "flip_first"):
            self._require(name, type(getattr(self, name)) is bool, "true or false")
        for name, choices in _CHOICES.items():
            named = ", ".join(filter(None, choices))
            self._require(name, getattr(self, name) in choices, f"one of {named}")
        self._check_resizer()
        self._check_layout()
        if self.value_range is not None:
            self._take_value_range()
        if self.has_bands:
            self._check_bands()
        self._check_volume()

    @property
    def is_volume(self) -> bool:
        """Whether the network takes (N, C, D, H, W): scans or clips."""
        return len(self.size) == 3

    @property
    def is_scan(self) -> bool:
        return states_a_scan(vars(self))

    def for_frames(self) -> "InputSpec":
        """Give the spec of each frame of a clip."""
        return replace(self, size=self.size[1:])

    @property
    def has_bands(self) -> bool:
        """Whether the channels are measurements, each taken as it is stored, and not colours."""
        is_stated = self.display is not None or self.band_names is not None
        return is_stated or self.channels not in (1, 3) or self.value_range != self.shared_range

    @property
    def shared_range(self) -> ValueRange | None:
        """The `value_range`, if it is one for all channels."""
        if self.value_range is None or isinstance(self.value_range[0], tuple):
            return None
        return self.ranges[0]

    @property
    def ranges(self) -> list[ValueRange]:
        """Each channel's `value_range`, or none."""
        pairs = np.reshape(self.value_range or (), (-1, 2)).tolist()
        return [(low, high) for low, high in pairs] * (self.channels if len(pairs) == 1 else 1)

    @property
    def bands(self) -> tuple[str, ...]:
        """The name of each band."""
        return self.band_names or tuple(f"band {index}" for index in range(self.channels))

    @property
    def displayed(self) -> list[int]:
        """The bands that are drawn as red, green and blue."""
        shown = self.display or range(3 if self.channels >= 3 else 1)
        indices = [self.bands.index(band) if isinstance(band, str) else band for band in shown]
        return indices * (3 // len(indices))

    @property
    def varies(self) -> bool:
        """Whether the input's size follows the picture's."""
        return self.resize in ("fit", "limit")

    @property
    def keeps_colours(self) -> bool:
        """Whether `mean` and `std` undo all that is done to the picture's colours."""
        return True

    @property
    def unit(self) -> float:
        """What 1 in a normalised input is in this one. It is 1, unless this is in 8-bit levels."""
        is_in_levels = not self.has_bands and all(abs(255 * std - 1) < 0.01 for std in self.std)
        return 255 * for_channels(IMAGENET_STD, 1)[0] if is_in_levels else 1.0

    @property
    def trial_size(self) -> tuple[int, ...]:
        """The height and width for runs that study the network, and not a picture."""
        side = math.ceil(min(_TRIAL_SIDE, *self.size) / self.stride) * self.stride
        return (side, side) if self.varies else self.size

    def for_trials(self) -> "InputSpec":
        """Give a spec of one size, which is `trial_size`."""
        if not self.varies:
            return self
        return replace(self.plain(), size=self.trial_size, resize="squash", stride=1)

    def plain(self) -> "InputSpec":
        """Give the spec that the keys state, without any transform."""
        keys = {each.name: getattr(self, each.name) for each in fields(InputSpec)}
        del keys["transform"]
        return InputSpec(**keys)

    def stored(self) -> dict[str, Any]:
        """Give the keys as JSON holds them, without the optional ones that have their default.

        A new key therefore leaves the digests of other specs as they are.
        """
        keys = {
            each.name: value
            for each in fields(InputSpec)
            if (value := getattr(self, each.name)) != each.default or each.name in _ALWAYS_STORED
        }
        return {key: _listed(value) for key, value in keys.items()}

    def _take_value_range(self) -> None:
        """Take one pair, or a pair for each channel. A flag gives those as one flat list."""
        given = _repeated(self.value_range, 1)
        parts = [part if _is_list(part) and len(part) == 2 else [part] for part in given]
        ends = [end for part in parts for end in part]
        pairs = list(zip(ends[::2], ends[1::2], strict=False))
        fits = len(ends) in (2, 2 * self.channels) and all(map(_is_real, ends))
        self._require(
            "value_range",
            fits and all(low < high for low, high in pairs),
            "a low and a higher number, such as [0, 4095], or such a pair for each channel "
            f"({self.channels})",
        )
        ranges = tuple((float(low), float(high)) for low, high in pairs)
        object.__setattr__(self, "value_range", ranges[0] if len(ranges) == 1 else ranges)

    def _check_bands(self) -> None:
        self._require("channel_order", self.channel_order == "rgb", "rgb, since bands keep theirs")
        self._require("grayscale", self.grayscale is None, "unset, since bands are no colours")
        if self.band_names is not None:
            names = _repeated(self.band_names, 1)
            are_texts = all(isinstance(name, str) and name for name in names)
            fits = are_texts and len(names) == len(set(names)) == self.channels
            self._require("band_names", fits, f"{self.channels} different texts, one a band")
            object.__setattr__(self, "band_names", names)
        if self.display is not None:
            shown, known = _repeated(self.display, 1), [*self.bands, *range(self.channels)]
            fits = all(type(band) in (int, str) and band in known for band in shown)
            wanted = f"one band or three, from 0 to {self.channels - 1} or among the band_names"
            self._require("display", fits and len(shown) in (1, 3), wanted)
            object.__setattr__(self, "display", shown)

    def _check_volume(self) -> None:
        if self.is_volume:
            self._require("resize", not self.varies, "one of fixed size, since size is a volume's")
        if self.is_scan:
            self._check_scan()
            return
        if self.is_volume and self.size[0] in (1, 3):  # It is far more likely to be (C, H, W).
            self._require("size", False, "a height and a width, without the channels")
        wanted = "unset, or state a size of three numbers for scans"
        for name in _SCAN_KEYS:
            self._require(name, getattr(self, name) is None, wanted)
        # A guess may be what a file says of its input, over which a scan's keys are yet to be laid.
        is_banded_clip = self.is_volume and self.has_bands and not self.guessed
        self._require("intensity", not is_banded_clip, _SOME_INTENSITY)

    def _check_scan(self) -> None:
        """Require a scan's intensity, since nothing else says what its values mean."""
        self._require(
            "orientation",
            self.orientation in (None, "stored") or is_orientation(self.orientation),
            'the direction in which each axis grows, such as "RAS" or "SPL", or "stored"',
        )
        self._require(
            "resize",
            self.resize in ("squash", "none"),
            '"squash" to fit the whole scan to the size, or "none" to crop and pad it at a spacing',
        )
        if self.resize == "squash":
            self._require("spacing", self.spacing is None, 'unset, or make resize "none"')
        elif not (isinstance(self.spacing, str) and self.spacing == "stored"):
            spacing = _repeated(self.spacing, 3)
            fits = len(spacing) == 3 and all(_is_real(n) and 1e-6 < n < 1e6 for n in spacing)
            self._require("spacing", fits, 'the millimetres along each axis, or "stored"')
            object.__setattr__(self, "spacing", tuple(map(float, spacing)))
        is_scaled_once = (self.intensity is None) != (self.value_range is None)
        self._require("intensity", is_scaled_once, f"{_SOME_INTENSITY}, but not both")
        if self.percentiles is not None:
            ends = _repeated(self.percentiles, 1)
            fits = len(ends) == 2 and all(map(_is_real, ends)) and 0 <= ends[0] < ends[1] <= 100
            wanted = 'a pair such as [0.5, 99.5], with intensity "minmax"'
            self._require("percentiles", fits and self.intensity == "minmax", wanted)
            object.__setattr__(self, "percentiles", tuple(map(float, ends)))
        is_known = self.interpolation in ("bilinear", "nearest", "box")
        self._require("interpolation", is_known, "bilinear, nearest or box for a scan")
        for name in _PICTURE_KEYS:
            usual = getattr(InputSpec, name)
            self._require(name, getattr(self, name) == usual, "unset, since it is for pictures")

    def _check_resizer(self) -> None:
        known = INTERPOLATIONS[self.resizer]
        wanted = f"one that {self.resizer} has: {', '.join(known)}"
        self._require("interpolation", self.interpolation in known, wanted)
        if self.resizer == "pillow":
            advice = 'or set resizer = "opencv", "torch" or "torchvision"'
            self._require("antialias", self.antialias, f"true, {advice}")
            self._require("resize_floats", not self.resize_floats, f"false, {advice}")

    def _check_layout(self) -> None:
        if self.resize_to is not None:
            self._take_sides("resize_to")
        if self.window not in (None, "crop", "pad"):
            self._take_sides("window", '"crop", "pad", or ')
        is_stride = type(self.stride) is int and 0 < self.stride <= _LARGEST_STRIDE
        self._require("stride", is_stride, f"a whole number from 1 to {_LARGEST_STRIDE}")
        self._require("stride", self.varies or self.stride == 1, "1, or resize fit or limit")
        if self.pad_color is not None:
            self._spread_over_channels("pad_color")

    def _take_size(self) -> None:
        sides = list(_repeated(self.size, 2))
        fits = len(sides) in (2, 3) and all(type(n) is int and 0 < n <= LARGEST_SIDE for n in sides)
        wanted = f"a height and a width from 1 to {LARGEST_SIDE}, with a volume's depth before them"
        self._require("size", fits, wanted)
        self._require("size", math.prod(sides) <= _MOST_VOXELS, f"{_MOST_VOXELS:,} voxels at most")
        object.__setattr__(self, "size", tuple(sides))

    def _take_sides(self, name: str, others: str = "") -> None:
        sides = _repeated(getattr(self, name), 2)
        fits = len(sides) == 2 and all(type(n) is int and 0 < n <= LARGEST_SIDE for n in sides)
        self._require(name, fits, f"{others}a height and a width from 1 to {LARGEST_SIDE}")
        object.__setattr__(self, name, (sides[0], sides[1]))

    def _spread_over_channels(self, name: str, default: tuple[float, ...] | None = None) -> None:
        given = getattr(self, name)
        if default and given is default:
            given = for_channels(default, self.channels)
        values = _repeated(given, self.channels)
        fits = len(values) == self.channels and all(map(_is_real, values))
        self._require(name, fits, f"one number, or one for each channel ({self.channels})")
        object.__setattr__(self, name, tuple(map(float, values)))

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ModelError(f"The input's {name} is {getattr(self, name)!r}. Make it {wanted}.")


@dataclass(frozen=True, kw_only=True)
class TransformedInput(InputSpec):
    """The input that a user's own transform makes. Its keys are what was observed of that."""

    apply: Callable[[Image.Image], tuple["Tensor", Region]] = field(repr=False, compare=False)
    #: Why the keys alone do not give the transform's input, or None if they were shown to.
    unstated: str | None = None
    has_linear_colours: bool = True

    @property
    def keeps_colours(self) -> bool:
        return self.has_linear_colours


def states_a_scan(keys: Mapping[str, Any]) -> bool:
    """Tell whether these keys of an input are a scan's, and not a picture's or a clip's."""
    is_volume = len(_repeated(keys.get("size"), 2)) == 3
    return is_volume and any(keys.get(name) is not None for name in (*_SCAN_KEYS, "value_range"))


def for_channels(values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    """A mean or std carried over to another number of channels, by averaging as timm does."""
    return values if len(values) == channels else (sum(values) / len(values),) * channels


def crop_fraction(size: int, resized: int) -> float:
    """The fraction that resizes to exactly `resized`, which the plain quotient can miss by one."""
    fraction = size / resized
    return fraction if math.floor(size / fraction) == resized else math.nextafter(fraction, 0)


def _repeated(value: object, count: int) -> tuple[Any, ...]:
    values = tuple(value) if _is_list(value) else (value,)
    return values * count if len(values) == 1 else values


def _is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, list | tuple | np.ndarray)


def _listed(value: object) -> object:
    return [_listed(part) for part in value] if isinstance(value, tuple) else value


def _is_real(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
