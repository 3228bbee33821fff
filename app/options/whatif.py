"""What may be asked of a what-if."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic.json_schema import SkipJsonSchema

from gradsight.app.options.analyses import MOST_RECORD_BYTES, Class, Edges, Seed, SubjectOptions
from gradsight.app.options.fields import BLANK_IS_NONE, CLASSES, File, option

MOST_PASTE_BYTES = 32_000_000
_SHARES = "left,top,right,bottom in shares of the upright image's sides, from 0 to 1"


class WhatIfOptions(SubjectOptions, total=False):
    paste: Annotated[
        Any,
        File(MOST_PASTE_BYTES),
        option(None, "A picture to paste on each image, or a folder of crops. Alpha is respected."),
    ]
    at: Annotated[Edges | None, option(None, f"Where to paste: {_SHARES}. Anywhere if left out.")]
    hide: Annotated[Edges | None, option(None, f"A region to hide: {_SHARES}.")]
    fill: Annotated[
        str | None,
        option(
            None,
            "What hides it: mean (the model's mean colour, if left out), blur, road, or a colour "
            "such as black or #808080.",
        ),
    ]
    swap: Annotated[
        Literal["background", "border"] | None,
        option(None, "background or border: give each image that of another class."),
    ]
    transform: Annotated[
        str | SkipJsonSchema[Callable[..., Any]] | None,
        option(
            None,
            "NAME[:AMOUNT]. For colour_red_green, colour_blue_yellow, brightness, and band_NAME "
            "for one band, the amount is a shift toward red, blue or white, from -1 to 1 (0.09 if "
            "left out). For saturation and contrast it is the share removed, from -1 to 1 (0.6 and "
            "0.45). For sharpness it is a blur's standard deviation, up to 50 pixels (1.5); for "
            "noise, its standard deviation, up to 1 (0.045); for compression, JPEG's quality (20); "
            "and for border, a black frame's width as a share of the side (0.09). Or, "
            "except on a server, FILE.py:FUNCTION from a PIL image, or an array of bands, to "
            "another.",
        ),
    ]
    findings: Annotated[
        Any,
        File(MOST_RECORD_BYTES),
        option(None, "A discovery.json or a whatif.json, of which one finding is repeated."),
    ]
    finding: Annotated[str | None, option(None, "That finding's id, if the file has several.")]
    target: Annotated[
        Class | None,
        CLASSES,
        BLANK_IS_NONE,
        option(None, "The class or the output to follow. A classifier needs none."),
    ]
    seed: Seed
