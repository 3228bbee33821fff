"""Which columns of a DataFrame or a Parquet file hold the images, their labels and their names."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gradsight.app.datasets import headings
from gradsight.app.datasets.classes import may_be_one_hot
from gradsight.app.datasets.names import quoted, some
from gradsight.app.datasets.samples import ListingOptions
from gradsight.app.errors import UserError
from gradsight.models.remarks import Remark
from gradsight.models.tables import heading, whole_number

IMAGE_KEYS = ("image", "img", "pixel_values", "jpg", "jpeg", "png", "webp")
LABEL_KEYS = ("label", "labels", "target", "cls")
ID_KEYS = ("id", "image_id", "__key__")
_CONTENT = (
    "image",
    "img",
    "pixelvalues",
    "jpg",
    "jpeg",
    "png",
    "webp",
    "bytes",
    "imagebytes",
    "content",
)
_PLACES = tuple(
    f"{kind}{place}" for place in ("path", "url", "uri") for kind in ("", "file", "image", "img")
)
_FILE_NAMES = ("file", "filename", "imagefile", "imagename")


class TableColumns(NamedTuple):
    image: str
    labels: list[str]  #: Several, such as an index and a name, have to agree.
    one_hot: list[str]  #: Those that a class heads, where no other column has the labels.
    id: str | None
    file_name: str | None  #: It names an image that has neither an id nor a path of its own.


def choose_columns(
    names: Sequence[str],
    options: ListingOptions,
    warnings: list[Remark],
    *,
    images: Collection[str] = (),
    labels: Collection[str] = (),
) -> TableColumns:
    """Take the user's columns, else those that the table types as such, else the usual names."""

    def headed(usual: Collection[str]) -> list[str]:
        return [name for name in names if heading(name) in usual and not options.input_in(name)]

    found = _given("image", names, options) or _plainest("image", images)
    found = found or headed(_CONTENT) or headed(_PLACES) or headed(_FILE_NAMES)
    if len(found) != 1:
        raise UserError(
            f"The table does not say which column has the images, among {_listed(found or names)}; "
            "set columns to image=NAME."
        )
    [image] = found
    chosen: list[str] = []
    one_hot: list[str] = []
    if options.classes:
        # A column with class names may also be a split or a site, so `label` comes before it.
        typed = [] if "label" in names and "label" not in labels else _plainest("label", labels)
        exact = [name for name in headed(headings.CLASS) if name not in labels]
        found = _given("label", names, options) or typed or exact or headed(LABEL_KEYS)
        if len(found) == 1 or found == exact:
            chosen = found
        free = [n for n in names if n not in (image, *images, *labels) and not options.input_in(n)]
        by_class = [name for name in free if may_be_one_hot(name, options.classes)]
        if set(found) <= set(by_class):
            one_hot = by_class
        if not chosen and (possible := found or headed(headings.ANY_CLASS)):
            warnings.append(
                Remark.warning(
                    f"The table's labels are not used, since it does not say that they are in "
                    f"{_listed(possible)}; set columns to label=NAME."
                )
            )
    ids = [name for key in ID_KEYS for name in headed([heading(key)]) if name != image]
    file_names = [name for name in headed({*_FILE_NAMES, *_PLACES, "name"}) if name != image]
    own_id, file_name = next(iter(ids), None), next(iter(file_names), None)
    return TableColumns(image, chosen, one_hot, own_id, file_name)


def _given(role: str, names: Sequence[str], options: ListingOptions) -> list[str]:
    if (given := options.columns.get(role)) is None:
        return []
    if given in names:
        return [given]
    if (number := whole_number(given)) and number <= len(names):
        return [names[number - 1]]
    raise UserError(f"The table has no column {quoted(given)}; it has {_listed(names)}.")


def _plainest(plain: str, names: Collection[str]) -> list[str]:
    return [plain] if plain in names else list(names)


def _listed(names: Sequence[str]) -> str:
    return some(list(map(quoted, names)), most=12)
