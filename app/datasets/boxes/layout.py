"""Works out which columns of a table hold a box, and what their four numbers mean."""

import re
from dataclasses import dataclass
from typing import Literal

from gradsight.app.datasets.roles import BOX_ROLES, PACKED_ROLES, Columns
from gradsight.app.datasets.sheet import Sheet
from gradsight.app.errors import UserError

Form = Literal["xyxy", "xywh", "cxcywh"]
FORMS: dict[Form, str] = {
    "xyxy": "left, top, right, bottom",
    "xywh": "left, top, width, height",
    "cxcywh": "centre and size",
}

_NAMED_CORNERS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("minx", "miny", "maxx", "maxy"),
    ("left", "top", "right", "bottom"),
    ("xtl", "ytl", "xbr", "ybr"),
)
_CORNERS = (*_NAMED_CORNERS, ("x0", "y0", "x1", "y1"), ("x1", "y1", "x2", "y2"))
_CENTRES = (
    *(("xcenter", "ycenter"), ("centerx", "centery"), ("xcentre", "ycentre")),
    *(("centrex", "centrey"), ("cx", "cy"), ("xc", "yc")),
)
_ORIGINS = (("xmin", "ymin"), ("left", "top"), ("x1", "y1"), ("x0", "y0"))
_POINTS = (("x", "y"),)
_EXTENTS = (("w", "h"), ("width", "height"))
_IMAGE_SIZES = (
    *(("imagewidth", "imageheight"), ("imgwidth", "imgheight"), ("imagew", "imageh")),
    *(("imgw", "imgh"), ("originalwidth", "originalheight")),
)
_PACKED = ("bbox", "box", "boundingbox", "bndbox", *PACKED_ROLES)
_LEGENDS = {
    "xyxy": "xyxy|xminyminxmaxymax|lefttoprightbottom",
    "xywh": "xyw(idth)?h|lefttopwidth",
    "cxcywh": "cxcyw|cent(er|re)",
}
_FAR_CORNER = ("xmax", "ymax", "right", "bottom", "x2", "y2")
HEADINGS = frozenset(_PACKED).union(*_CORNERS, *_CENTRES, *_POINTS, *_EXTENTS, *_IMAGE_SIZES)

_PREFIX = re.compile(r"^(boundingbox|bbox|box|roi)(?=.)")
_UNIT = re.compile(r"(pixels|px|percent|pct|norm|normali[sz]ed|rel|frac)$")


@dataclass(frozen=True)
class BoxColumns:
    """`box` has four columns, or one with four numbers to a cell.

    `forms` are the meanings that the headings allow, the usual one first.
    """

    box: list[int]
    forms: tuple[Form, ...]
    image_size: list[int]


def find_layout(sheet: Sheet, columns: Columns) -> BoxColumns | None:
    """None for a table that has no box."""
    # "bbox_x_px" is "x". A heading with the prefix comes before the same one without it.
    short = [_UNIT.sub("", heading) for heading in sheet.headings]
    prefixed = {_PREFIX.sub("", h): n for n, h in enumerate(short) if _PREFIX.match(h)}

    def find(heading: str, *, of_box: bool = True) -> int | None:
        if of_box and heading in prefixed:
            return prefixed[heading]
        if short.count(heading) > 1:
            raise UserError(f"The {sheet.title} has two columns called '{heading}'; remove one.")
        return short.index(heading) if heading in short else None

    def first(choices: tuple[tuple[str, ...], ...], *, of_box: bool = True) -> list[int]:
        for headings in choices:
            found = [n for each in headings if (n := find(each, of_box=of_box)) is not None]
            if len(found) == len(headings):
                return found
        return []

    def layout(box: list[int], *forms: Form) -> BoxColumns:
        if {"image_width", "image_height"} <= columns.keys():
            size = [sheet.named(columns[role]) for role in ("image_width", "image_height")]
        else:
            size = first((*_IMAGE_SIZES, ("width", "height")), of_box=False)
        return BoxColumns(box, forms, [] if set(size) & set(box) else size)

    if named := _named(sheet, columns):
        return layout(*named)
    # With a third point, the first two are neighbours on an outline, not opposite corners.
    if corners := first(_CORNERS if find("x3") is None else _NAMED_CORNERS):
        return layout(corners, "xyxy")
    extents = first((("bboxwidth", "bboxheight"), ("boxwidth", "boxheight"), *_EXTENTS))
    # With half of a far corner present, "width" and "height" are the image's, not the box's.
    if extents and all(find(heading) is None for heading in _FAR_CORNER):
        if centre := first(_CENTRES):
            return layout(centre + extents, "cxcywh")
        if origin := first(_ORIGINS):
            return layout(origin + extents, "xywh")
        if point := first(_POINTS):
            return layout(point + extents, "xywh", "cxcywh")
    for form in FORMS:
        if packed := first(((form,),)):
            return layout(packed, form)
    if not (packed := first(tuple((heading,) for heading in _PACKED))):
        return None
    legend = re.sub(r"[^a-z]", "", sheet.header[packed[0]].lower())  # As in "bbox (x, y, w, h)".
    stated = [form for form in FORMS if re.search(_LEGENDS[form], legend)]
    return layout(packed, *(stated or FORMS))


def _named(sheet: Sheet, columns: Columns) -> tuple[list[int], Form] | None:
    roles = [role for role in (*BOX_ROLES, *PACKED_ROLES) if role in columns]
    choices: dict[tuple[str, ...], Form] = {
        ("left", "top", "right", "bottom"): "xyxy",
        ("left", "top", "width", "height"): "xywh",
        ("center_x", "center_y", "width", "height"): "cxcywh",
    }
    for wanted, form in (*choices.items(), *(((form,), form) for form in FORMS)):
        if set(roles) == set(wanted):
            return [sheet.named(columns[role]) for role in wanted], form
    if roles:
        raise UserError(
            f"columns has {', '.join(roles)}, which do not make a box; name left, top, right and "
            "bottom, or width and height with left and top or with center_x and center_y."
        )
    return None
