"""What may be asked of a model: about one image, and of each analysis."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.

from gradsight.app.options.fields import BLANK_IS_NONE, CLASSES, REPEATED, File, option

AUTO, TRUTH = "auto", "truth"  #: The method that picks one, and the target that is the label.
Sign = Literal["absolute", "positive", "signed"]
MOST_MASK_BYTES = 4_000_000
MOST_RECORD_BYTES = 64_000_000
#: With `tiles`, a file may be this many times the usual limit: 120 megapixels of four deep bands.
_TILED_FILE_FACTOR = 16
_MOST_TILED_BYTES = 4_000_000_000  # A file is held in memory, so a high limit is not multiplied.

Class = str | int
Seed = Annotated[
    int, option(0, "With an image's content, fixes all randomness."), Field(ge=0, lt=2**63)
]
Edges = Sequence[float]
Weight = Annotated[float, Field(ge=-1e6, le=1e6)]
Names = Annotated[Sequence[str], Field(min_length=1)]
ParamsByName = Annotated[
    Mapping[str, dict[str, Any]],
    option({}, "JSON, from a method's or a benchmark's name to its parameters."),
]
Reference = Annotated[
    Any,
    File(),
    option(
        None,
        "For an embedding: the image to compare with, or as JSON its vector or its answer "
        "from predict.",
        stored_if_given=True,
    ),
]
Text = Annotated[
    Annotated[str, Field(max_length=2000)] | None,
    BLANK_IS_NONE,
    option(
        None,
        "For CLIP or SigLIP as an embedding: the words to compare with, in place of `reference`.",
        stored_if_given=True,
    ),
]
Inputs = Annotated[
    Any,
    File(),
    option(
        None,
        "For a model with further inputs: their values by name, as JSON or as age=61,sex=1. A "
        "second view is an image's path, or over HTTP a data URL. For many images, it may also be "
        "a table with a column for each; if left out, those columns of the labels.",
    ),
]


def tiled_file_limit(usual: int) -> int:
    """Give the most bytes of a file that is explained in tiles, from the most of any other."""
    return max(usual, min(_TILED_FILE_FACTOR * usual, _MOST_TILED_BYTES))


@with_config(ConfigDict(extra="ignore", allow_inf_nan=False))
class KnownObject(TypedDict):
    """What counts of a detection in an earlier answer."""

    label: str
    box: tuple[float, float, float, float]


_AS_DICT = BeforeValidator(lambda value: value.to_dict() if hasattr(value, "to_dict") else value)


class NoOptions(TypedDict, total=False):
    pass


class EraseOptions(TypedDict, total=False):
    erase: Annotated[
        Any,
        File(MOST_MASK_BYTES),
        option(
            None,
            "What to erase first: a JSON list of [left, top, right, bottom] in the upright image's "
            "pixels, or a PNG mask of its size in which black is kept.",
            stored_if_given=True,
        ),
    ]
    fill: Annotated[
        str | None,
        option(
            None,
            "What replaces the erased pixels: mean (the model's mean colour, if left out), blur, "
            "road, or a colour such as black or #808080.",
            stored_if_given=True,
        ),
    ]


class PredictOptions(EraseOptions, total=False):
    include: Annotated[
        Sequence[Class],
        CLASSES,
        option((), "Classes to list after the five likeliest."),
        Field(max_length=100),
    ]
    box: Annotated[
        Edges | None, option(None, "For a segmenter: count the areas within left,top,right,bottom.")
    ]
    reference: Reference
    text: Text
    inputs: Inputs
    match: Annotated[
        list[Annotated[KnownObject, _AS_DICT]] | None,
        option(
            None,
            "For a detector: the predictions of another answer about this image, as JSON. "
            "`matches` then has each detection's place among them.",
        ),
    ]
    control: Annotated[
        bool,
        option(False, "In place of `erase`, erase the same shape at a random other place."),
    ]
    seed: Annotated[int, option(0, "Picks the place of `control`."), Field(ge=0, lt=2**63)]


class SubjectOptions(TypedDict, total=False):
    """Which number of the model's output is asked about."""

    target: Annotated[
        Class | None,
        CLASSES,
        BLANK_IS_NONE,
        option(
            None,
            "The class or the output to explain; the prediction if left out. For many images, "
            "`truth` is each image's label.",
        ),
    ]
    box: Annotated[
        Edges | None,
        option(
            None,
            "For a segmenter: left,top,right,bottom in the upright image's pixels. If left out, "
            "the pixels that are predicted as the target.",
            stored_if_given=True,
        ),
    ]
    detection: Annotated[
        Annotated[int, Field(ge=0)] | None,
        option(
            None,
            "For a detector: a place in its predictions, from 0. The best if left out.",
            stored_if_given=True,
        ),
    ]
    reference: Reference
    text: Text


class TargetOptions(SubjectOptions, total=False):
    """Which number a map explains, and how."""

    sign: Annotated[
        Sign | None,
        option(None, "absolute, positive or signed; the method's own if left out."),
    ]
    seed: Seed


class MapOptions(TargetOptions, EraseOptions, total=False):
    """What may be asked of a map, for one image and for many alike."""

    versus: Annotated[Class | None, CLASSES, option(None, "Explain the target minus this class.")]
    weights: Annotated[
        Mapping[Class, Weight] | None,
        CLASSES,
        option(None, "Explain a weighted sum of classes: JSON, from class to weight."),
    ]
    skip_bands: Annotated[
        bool,
        option(
            False,
            "For a model of bands: do not measure how much each mattered, which takes a pass each.",
            stored_if_given=True,
        ),
    ]
    tiles: Annotated[
        bool,
        option(
            False,
            "Explain a large image at its own resolution, in overlapping tiles of the model's "
            "input size. For classifiers and segmenters.",
            stored_if_given=True,
        ),
    ]


class MethodOptions(TypedDict, total=False):
    method: Annotated[str, option(AUTO, "A method's name; `auto` picks one for the network.")]
    params: Annotated[dict[str, Any] | None, option(None, "The method's parameters, as JSON.")]


class Question(MethodOptions, MapOptions, total=False):
    """What to ask about an image, by one method."""

    inputs: Inputs


class MapFileOptions(TypedDict, total=False):
    npy: Annotated[
        bool, option(True, "Keep the raw values too, as NumPy files beside the overlays.")
    ]


class MapsOptions(MapOptions, MapFileOptions, total=False):
    methods: Annotated[Names, option((AUTO,), "The methods' names.")]
    params: ParamsByName


class ScoresOptions(TargetOptions, EraseOptions, total=False):
    methods: Annotated[Names, option((AUTO,), "The methods' names.")]
    benchmarks: Annotated[Names, option(("robustness",), "The benchmarks' names.")]
    params: ParamsByName


class AuditOptions(TargetOptions, total=False):
    methods: Annotated[
        Names | None,
        option(
            None,
            "The methods' names. If left out: gradient, input_x_gradient, integrated_gradients, "
            "guided_backprop, gradcam, and auto's pick.",
        ),
    ]
    benchmarks: Annotated[
        Sequence[str] | None,
        option(
            None,
            "Benchmarks to show beside the verdicts, or `none`. If left out: robustness, "
            "class_sensitivity, and localization with boxes.",
        ),
    ]
    params: ParamsByName
    quick: Annotated[
        bool,
        option(
            False,
            "Be quick: measure only what decides a verdict, and stop once it is decided.",
            stored_if_given=True,
        ),
    ]


class DiscoverOptions(TypedDict, total=False):
    only: Annotated[
        Annotated[Sequence[Class], Field(min_length=1)] | Class | None,
        CLASSES,
        REPEATED,
        option(None, "The classes to search; the 10 largest if left out."),
    ]
    recheck: Annotated[
        Any,
        File(MOST_RECORD_BYTES),
        option(None, "An earlier discovery.json of these images, whose findings are tested again."),
    ]
    forbid: Annotated[
        Names | None,
        REPEATED,
        option(
            None,
            "Findings of `recheck`, by id. The gate passes only if they are shown to have next to "
            "no effect, and the accuracy has not fallen.",
            stored_if_given=True,
        ),
    ]
    seed: Seed
