"""From the label that a sample or a table's row has to the model's class."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from gradsight.app.datasets.class_folders import class_of_folder, is_imagenet, is_unnamed
from gradsight.app.errors import UserError
from gradsight.app.imaging.arrays import is_array
from gradsight.models.errors import some
from gradsight.models.labels import Labels
from gradsight.models.remarks import Remark

LabelReader = Callable[[Any], tuple[int, ...]]
"""Gives a label's class, or none."""


def label_reader(
    names: Sequence[str] | None,
    labels: Labels | None,
    warnings: list[Remark],
    *,
    trusts_order: bool = True,
) -> LabelReader:
    """Make the reader for labels that number these `names`, or else the model's `labels`.

    A dataset's classes may be a few of the model's, or in another order. So wherever a dataset
    names its classes, the names count. With no `labels`, every label is passed over. Unless it
    `trusts_order`, as many classes as the model's count only if some name confirms their order.
    """
    if not labels:
        return no_label
    if not names:
        return partial(_truth, labels, None)
    # A numbered folder is an index only where the model cannot have learnt the folders' order.
    found = [class_of_folder(name, labels, by_name=not is_imagenet(labels)) for name in names]
    if is_unnamed(labels):
        found = [None] * len(names)
    classes = [index for index in found if index is not None]
    if not classes and len(names) <= len(labels) and names == list(map(str, range(len(names)))):
        return partial(_truth, labels, None)
    if len(classes) < len(names):
        unknown = f"The dataset's classes ({some(names, 3)}) are not all the model's, so"
        is_in_order = all(index in (None, place) for place, index in enumerate(found))
        if len(names) != len(labels) or not is_in_order:
            warnings.append(Remark.warning(f"{unknown} its labels are not used."))
            return no_label
        if not (classes or trusts_order or is_unnamed(labels)):
            advice = "If they are in the order of its outputs, set columns to numbers=model."
            warnings.append(Remark.warning(f"{unknown} its labels are not used. {advice}"))
            return no_label
        warnings.append(
            Remark.warning(f"{unknown} they are taken to be in the order of its outputs.")
        )
        return partial(_truth, labels, None)
    if classes != list(range(len(classes))):
        warnings.append(
            Remark.warning("The dataset's classes were matched with the model's by name.")
        )
    return partial(_truth, labels, classes)


def no_label(label: Any) -> tuple[int, ...]:
    return ()


def _truth(labels: Labels, classes: Sequence[int] | None, label: Any) -> tuple[int, ...]:
    if (is_array(label) or isinstance(label, np.generic)) and np.prod(label.shape) == 1:
        label = label.item()
    if isinstance(label, bytes) and label.strip().isdigit():  # A .cls file that is not decoded.
        label = int(label)
    if label is None or isinstance(label, str):
        return () if label is None else (labels.resolve(label),)
    if not isinstance(label, Real) or label % 1:
        raise UserError(f"The label {str(label)[:60]} is not one class; give an index or a name.")
    index = int(float(label))
    if classes is None:
        return (labels.resolve(index),)
    if not 0 <= index < len(classes):
        raise UserError(f"The label {index} is not among the dataset's {len(classes)} classes.")
    return (classes[index],)
