"""Attaches true classes and boxes to a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradsight.app.datasets.boxes.pictures import split_masks
from gradsight.app.datasets.boxes.shapes import with_shapes
from gradsight.app.datasets.class_folders import truths_from_folders
from gradsight.app.datasets.context import Context
from gradsight.app.datasets.files import Listing
from gradsight.app.datasets.formats import read_boxes, read_labels
from gradsight.app.datasets.further import with_inputs
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.labels import Truths
from gradsight.app.datasets.matching import NameIndex
from gradsight.app.datasets.names import some_named
from gradsight.app.datasets.sidecars import Sidecars
from gradsight.app.datasets.sources import Annotations
from gradsight.app.errors import UserError
from gradsight.models.inputs.further import FurtherInput
from gradsight.models.labels import Labels
from gradsight.models.remarks import Remark


def annotate(
    listing: Listing,
    given: Annotations,
    classes: Labels,
    *,
    labelled: bool = True,
    inputs: Mapping[str, FurtherInput] = {},
) -> tuple[list[Item], list[Remark]]:
    """The images in their order with their labels and boxes, and remarks about those.

    Labels that are not `given` are the items' own, or else the sidecars' and class-named folders'.
    A given file that could be misread raises a `UserError` that names the place. The images of a
    model that is no classifier are not `labelled`, and get only their boxes. `inputs` are
    the model's further ones, of which each image gets its own values.
    """
    remarks: list[Remark] = []
    items, masks = split_masks(listing.images, remarks, classes if labelled else Labels([]))
    if not items:
        return items, remarks
    remarks += about_left_out(listing)
    if masks:
        remarks.append(Remark.note(f"Masks are not among the images: {some_named(masks)}."))

    def sidecars_of(items: Sequence[Item]) -> Sidecars:
        index = NameIndex(dict(enumerate(item.name for item in items)))
        context = Context(index, classes, given.columns, remarks, inputs)
        return Sidecars.of([f for f in listing.sidecars if not f.is_left_out], masks, context)

    sidecars = sidecars_of(items)
    items = with_inputs(items, given, sidecars)
    if len(items) < len(sidecars.context.index.names):  # Second views have left the batch.
        sidecars = replace(sidecars_of(items), used=sidecars.used)
    context = sidecars.context

    truths: Truths = {}
    if not labelled:
        if given.labels and not inputs:
            raise UserError("labels are true classes, which only a classifier has; leave them out.")
    elif given.labels:
        truths = sidecars.renumbered(read_labels(given.labels, sidecars.files, items, context))
    elif not (truths := {n: item.truths for n, item in enumerate(items) if item.truths}):
        truths = _with_folders(sidecars.renumbered(sidecars.labels()), items, context)
    for position, (truth, *others) in truths.items():
        items[position] = replace(items[position], truth=truth, other_truths=tuple(others))
    if several := [item for item in items if item.other_truths]:
        remarks.append(
            Remark.warning(
                f"Some images have several labels: {some_named(several)}. A prediction of any of "
                "them counts as right, and the first is the one that target=truth explains."
            )
        )
    if (
        labelled
        and (given.labels or truths)
        and (bare := [item for item in items if item.truth is None])
    ):
        remarks.append(Remark.warning(f"There is no label for {some_named(bare)}."))

    if given.boxes:
        drawings = read_boxes(given.boxes, sidecars.files, items, context)
    else:
        drawings = sidecars.boxes(items)
    items = with_shapes(items, drawings, remarks)
    if (given.boxes or drawings) and (bare := [item for item in items if not item.boxes]):
        remarks.append(Remark.warning(f"There is no box for {some_named(bare)}."))
    if given.columns.keys() - {"folders"} and not (
        given.labels or given.boxes or truths or drawings or inputs
    ):
        remarks.append(
            Remark.warning("columns has no effect, since there is no label or box file.")
        )
    has_labels = bool(truths) or not labelled
    remarks += sidecars.warnings(has_labels=has_labels, has_boxes=bool(drawings))
    return items, list(dict.fromkeys(remarks))  # A table may be read for inputs and for labels.


def about_left_out(listing: Listing) -> list[Remark]:
    """Say which of Gradsight's own pictures and which arrays are left out, if any are."""
    remarks = []
    if own := [file for file in listing.left_out if file.suffix != ".npy"]:
        text = f"Gradsight's own output, such as overlays, is left out: {some_named(own)}."
        remarks.append(Remark.note(text))
    if arrays := [file for file in listing.left_out if file.suffix == ".npy"]:
        remarks.append(
            Remark.warning(
                f"Arrays that lie beside other images are left out: {some_named(arrays)}. If they "
                "are images, give them by their names, or in a folder of their own."
            )
        )
    return remarks


def without_masks(listing: Listing, true_classes: Labels | None) -> Listing:
    """Give images that `annotate` keeps, for a caller who has to know each one's position."""
    return replace(listing, images=split_masks(listing.images, [], true_classes or Labels([]))[0])


def _with_folders(from_files: Truths, items: Sequence[Item], context: Context) -> Truths:
    """Class folders label the images that no sidecar does, unless a sidecar contradicts them."""
    remarks: list[Remark] = []
    found = truths_from_folders(items, replace(context, remarks=remarks))
    folders = {position: (truth,) for position, truth in found.items()}
    if differing := [
        items[n] for n, truths in from_files.items() if n in folders and folders[n][0] not in truths
    ]:
        context.warn(
            "The label file among the images was followed, though the folders' names give other "
            f"classes for {some_named(differing)}."
        )
        return from_files
    if not from_files or folders.keys() - from_files.keys():
        context.remarks.extend(remarks)
    return folders | from_files
