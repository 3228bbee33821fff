"""Proposes which columns of a table hold a box, and what their four numbers mean."""

import re
from contextlib import suppress
from itertools import islice

from gradsight.app.datasets.boxes.table import BoxReader, has_box
from gradsight.app.datasets.context import Context
from gradsight.app.datasets.proposal import class_columns, image_column
from gradsight.app.datasets.roles import BOX_FORMS, IMAGE_SIZE, Columns, box_form, written
from gradsight.app.datasets.sheet import Sheet
from gradsight.app.errors import UserError
from gradsight.models.tables import Row, heading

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
_EXTENTS = (("w", "h"), ("width", "height"))
_IMAGE_SIZES = (
    *(("imagewidth", "imageheight"), ("imgwidth", "imgheight"), ("imagew", "imageh")),
    *(("imgw", "imgh"), ("originalwidth", "originalheight")),
)
_PACKED = (*BOX_FORMS, "bbox", "box", "boundingbox", "bndbox")
_LEGENDS = {
    "xyxy": "xyxy|xminyminxmaxymax|lefttoprightbottom",
    "xywh": "(?<!c)xyw(idth)?h|lefttopwidth",
    "cxcywh": "cxcyw|cent(er|re)",
}
_FAR_CORNER = ("xmax", "ymax", "right", "bottom", "x2", "y2")
HEADINGS = frozenset((*_PACKED, "x", "y")).union(*_CORNERS, *_CENTRES, *_EXTENTS, *_IMAGE_SIZES)

_PREFIX = re.compile(r"^(boundingbox|bbox|box|roi)(?=.)")
_UNIT = re.compile(r"(pixels|px|percent|pct|norm|normali[sz]ed|rel|frac)$")
_PERCENT = re.compile(r"%|percent|pct", re.IGNORECASE)
_RELATIVE = re.compile(r"(norm(ali[sz]ed)?|rel(ative)?|frac(tion)?s?)\W*\Z", re.IGNORECASE)
_SAMPLE = 2000


def propose_boxes(sheet: Sheet, context: Context) -> Columns:
    """Fill in the roles of a box file that the user has not named, or refuse with the choices."""
    given = context.columns
    box, forms = box_columns(sheet, given)
    if not box:
        raise UserError(
            f"The {sheet.title} does not say which columns hold the box; give it a header that has "
            "file,xmin,ymin,xmax,ymax or file,left,top,width,height, or name them in columns."
        )
    if given.keys() >= set(IMAGE_SIZE):
        size = [sheet.named(given[role]) for role in IMAGE_SIZE]
    else:
        size = _first(sheet, *_IMAGE_SIZES, ("width", "height"), of_box=False)
    size = [] if set(size) & set(box) else size
    [image] = _named(sheet, "image", given) or [
        image_column(sheet, context, box + size, "box_image")
    ]
    free = [n for n in range(sheet.width) if n not in (image, *box, *size)]
    label = _named(sheet, "label", given) or [
        n for way in class_columns(sheet, context.classes, free) for n in way
    ]

    drawn = (r for r in sheet.rows if has_box(r, box) and context.index.find(r.cell(image))[0])
    rows = list(islice(drawn, _SAMPLE))
    units = given.get("units") or _units(BoxReader(sheet, box, forms[0], "pixels", size), rows)
    form = _form([BoxReader(sheet, box, form, units, size) for form in forms], rows)
    if len(forms) == 2 and form == "xywh":
        context.warn(
            f"In the {sheet.title}, x and y were read as a box's top left, not its centre."
        )

    columns = {"box_image": sheet.name_of(image)}
    if label:
        columns["box_label"] = sheet.name_of(*label)
    columns |= _roles(sheet, box, form)
    columns |= dict(zip(IMAGE_SIZE, map(sheet.name_of, size), strict=False))
    return columns | {"units": units}


def box_columns(sheet: Sheet, given: Columns) -> tuple[list[int], list[str]]:
    """Find a box's four columns, or its one, and the forms that they may have, the usual first."""
    if named := box_form(given):
        form, roles = named
        return [sheet.named(given[role]) for role in roles], [form]
    # With a third point, the first two are neighbours on an outline, not opposite corners.
    if corners := _first(sheet, *(_NAMED_CORNERS if _first(sheet, ("x3",)) else _CORNERS)):
        return corners, ["xyxy"]
    extents = _first(sheet, ("bboxwidth", "bboxheight"), ("boxwidth", "boxheight"), *_EXTENTS)
    # With half of a far corner present, "width" and "height" are the image's, not the box's.
    if extents and not any(_first(sheet, (edge,)) for edge in _FAR_CORNER):
        if centre := _first(sheet, *_CENTRES):
            return centre + extents, ["cxcywh"]
        if origin := _first(sheet, *_ORIGINS):
            return origin + extents, ["xywh"]
        if point := _first(sheet, ("x", "y")):
            return point + extents, ["xywh", "cxcywh"]
    if packed := _first(sheet, *((each,) for each in _PACKED)):
        legend = re.sub(r"[^a-z]", "", sheet.header[packed[0]].lower())  # As "bbox (x, y, w, h)".
        stated = [form for form in BOX_FORMS if re.search(_LEGENDS[form], legend)]
        return packed, stated or list(BOX_FORMS)
    return [], []


def _first(sheet: Sheet, *choices: tuple[str, ...], of_box: bool = True) -> list[int]:
    """Find the columns of the first choice of headings that the sheet has. `bbox_x_px` is `x`."""
    short = [_UNIT.sub("", each) for each in sheet.headings]
    places = {each: n for n, each in enumerate(short)}
    if of_box:  # A heading with the prefix comes before the same one without it.
        places |= {_PREFIX.sub("", each): n for n, each in enumerate(short) if _PREFIX.match(each)}
    found = next((choice for choice in choices if all(each in places for each in choice)), ())
    if twice := [each for each in found if short.count(each) > 1]:
        raise UserError(f"The {sheet.title} has two columns called '{twice[0]}'; remove one.")
    return [places[each] for each in found]


def _named(sheet: Sheet, role: str, given: Columns) -> list[int]:
    """Find the columns that the user has named. The label file's serve if this file has them."""
    if name := given.get(f"box_{role}"):
        return sheet.all_named(name) if role == "label" else [sheet.named(name)]
    name = given.get(role, "")
    return [sheet.named(name)] if heading(name) and heading(name) in sheet.headings else []


def _roles(sheet: Sheet, box: list[int], form: str) -> dict[str, str]:
    roles = BOX_FORMS[form] if len(box) > 1 else (form,)
    return dict(zip(roles, map(sheet.name_of, box), strict=True))


def _units(reader: BoxReader, rows: list[Row]) -> str:
    """Take percent where the file says so. No real object fits within the first pixel or so."""
    sheet, box = reader.sheet, reader.box
    header = [sheet.header[n] if sheet.header else "" for n in box]
    signs = {"%" in row.cell(column) for row in rows for column in box}
    said = {bool(_PERCENT.search(each)) for each in header}
    largest = max((max(reader.numbers(row)) for row in rows), default=0)
    if signs == {True} or (said == {True} and largest > 1.5):
        return "percent"
    # Label Studio gives x, y, width and height in percent, beside "original_width" in pixels.
    may_be_percent = "originalwidth" in sheet.headings and largest <= 100
    is_relative = may_be_percent or any(map(_RELATIVE.search, header))
    if True in signs | said or (is_relative and largest > 1.5):
        raise UserError(
            f"The {sheet.title} leaves open whether its boxes are in percent; set columns to "
            "units=percent, units=fractions or units=pixels."
        )
    return "fractions" if rows and largest <= 1.5 else "pixels"


def _form(readers: list[BoxReader], rows: list[Row]) -> str:
    """Find the one meaning of the four numbers that puts every box within its image."""

    def fits(reader: BoxReader, row: Row) -> bool:
        with suppress(UserError):
            box, size = reader.read(row), reader.drawn_on([row])
            return size is None or (box.right <= size[0] + 2 and box.bottom <= size[1] + 2)
        return False

    # By custom, x and y are a centre only in YOLO's fractions.
    usual = [each for each in readers if each.form != "cxcywh" or each.units == "fractions"]
    fitting = [each for each in usual if all(fits(each, row) for row in rows)]
    if len(fitting) > 1 and rows:
        options = (written(_roles(each.sheet, each.box, each.form)) for each in fitting)
        raise UserError(
            f"The boxes in the {readers[0].sheet.title} could be corners, a corner and a size, or "
            f"centre and size; set columns to {' or '.join(options)}."
        )
    return (fitting or readers)[0].form
