"""A program's own images as a batch: a list, a stacked array, a `Dataset` or a `DataLoader`.

They are read once, one at a time, and each is written to a file. So memory does not grow with their
number, and every later look at an image sees the same pixels, whatever shuffles or augments them.
"""

import io
import operator
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from gradsight.app.datasets.class_folders import class_of_folder, is_imagenet, is_unnamed
from gradsight.app.datasets.items import Item
from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.imaging.arrays import is_array
from gradsight.app.imaging.sources import FileSource, spool
from gradsight.models.errors import LabelError, some
from gradsight.models.labels import Labels
from gradsight.models.remarks import Remark

InMemory = Iterable[Any] | Dataset[Any]
Images = str | os.PathLike[str] | InMemory  #: A path is a folder or an archive.

_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_IMAGE_KEYS = ("image", "img", "pixel_values")
_LABEL_KEYS = ("label", "labels", "target")
_SHUFFLED = Remark.warning(
    "The DataLoader shuffles, so an image's name is its place in this run, not in the dataset."
)


@contextmanager
def spooled(
    images: InMemory, labels: Labels | None, *, max_images: int
) -> Iterator[tuple[list[Item], list[Remark]]]:
    """The items, and warnings. A path keeps its file and name; any other is named by its place.

    With no `labels`, the samples' own are passed over.
    """
    warnings = []
    if isinstance(getattr(images, "sampler", None), _RANDOM_SAMPLERS):
        warnings.append(_SHUFFLED)
    truth_of = _label_reader(images, labels, warnings) if labels else lambda label: None
    items, names = list[Item](), Counter[str]()
    samples = _samples(images)
    _check_count(_known_count(images), max_images)
    with TemporaryDirectory(prefix="gradsight-") as scratch:
        for position, sample in enumerate(samples):
            _check_count(position + 1, max_images)
            try:
                image, label = _image_and_label(sample)
                if isinstance(image, str | os.PathLike):
                    name = Path(image).as_posix()
                    names[name] += 1
                    if names[name] > 1:  # Results go by the name.
                        name += f" ({names[name]})"
                    items.append(Item(name, FileSource(Path(image)), truth_of(label)))
                else:
                    name = f"{position:06d}"
                    items.append(Item(name, spool(image, Path(scratch, name)), truth_of(label)))
            except (UserError, LabelError, TypeError) as error:
                raise UserError(f"Image {position}: {error}") from error
        if not items:
            raise UserError("There are no images; if they came from an iterator, it is used up.")
        yield items, warnings


def _known_count(images: InMemory) -> int:
    """Count the images without reading any. It gives 0 where only reading them would tell."""
    counted: object = images
    if isinstance(images, DataLoader):
        if isinstance(images.dataset, IterableDataset):
            counted = images.dataset
        else:
            counted = getattr(
                images.batch_sampler, "sampler", images.batch_sampler or images.sampler
            )
    try:
        return operator.length_hint(counted)
    except NotImplementedError:
        return 0


def _check_count(count: int, max_images: int) -> None:
    if count > max_images:
        raise TooLargeError(
            f"There are more than {max_images:,} images; give fewer, or raise "
            "GRADSIGHT_MAX_EVALUATION_IMAGES."
        )


def _samples(images: InMemory) -> Iterator[Any]:
    if isinstance(images, DataLoader) and images.batch_sampler is not None:
        stacks = images.collate_fn is default_collate
        return (sample for batch in images for sample in _unbatched(batch, stacks=stacks))
    if isinstance(images, Dataset) and not isinstance(images, IterableDataset):
        if hasattr(images, "__len__"):
            return (images[index] for index in range(len(images)))
        raise UserError("The Dataset has no length; give it one, or give a DataLoader of it.")
    if is_array(images) and images.ndim != 4:
        raise UserError(
            f"An array of shape {tuple(images.shape)} may be one image or several gray ones; "
            "give a list of images, or stack them in four dimensions."
        )
    if hasattr(images, "columns") and not hasattr(images, "features"):  # Unlike Hugging Face's.
        raise UserError(
            f"A {type(images).__name__} does not say which column has the images; give that "
            'column, as in table["path"], or zip(table["path"], table["label"]).'
        )
    if isinstance(images, Mapping):
        raise UserError(
            f"A {type(images).__name__} does not say where its images are; give its values() if "
            "they are images, its items() if it maps paths to labels, or one of its splits."
        )
    if isinstance(images, bytes | bytearray | io.IOBase) or not isinstance(images, Iterable):
        raise TypeError(
            "give a folder, an archive, a list of images, a Dataset or a DataLoader, "
            f"not a {type(images).__name__}"
        )
    return iter(images)


def _unbatched(batch: Any, *, stacks: bool) -> Iterable[Any]:
    """Collating gives images, or images and then labels. A loader's own may keep the samples."""
    if isinstance(batch, Mapping):
        images, labels = _image_and_label(batch)
        return zip(images, [None] * len(images) if labels is None else labels, strict=True)
    if isinstance(batch, list | tuple) and batch and not isinstance(batch[0], str | bytes):
        is_stacked = is_array(batch[0]) and batch[0].ndim == 4
        if stacks or is_stacked or (len(batch) == 2 and _are_labels(batch[1])):
            return zip(*batch, strict=True)
    samples: Iterable[Any] = batch
    return samples


def _are_labels(values: Any) -> bool:
    if is_array(values):
        return values.ndim == 1
    return isinstance(values, list | tuple) and all(isinstance(each, int) for each in values)


def _image_and_label(sample: Any) -> tuple[Any, Any]:
    if not isinstance(sample, list | tuple | Mapping):
        return sample, None
    match sample:
        case [image]:
            return image, None
        case [image, label]:
            return image, label
        case Mapping():
            images, labels = (
                [k for k in keys if k in sample] for keys in (_IMAGE_KEYS, _LABEL_KEYS)
            )
            if len(images) == 1 and (len(labels) == 1 or len(sample) == 1):
                return sample[images[0]], sample[labels[0]] if labels else None
    raise UserError(
        f"A {type(sample).__name__} of {len(sample)} does not say which part is the image and "
        "which its label; give each as an image, as (image, label), or under those two keys."
    )


def _label_reader(
    images: Any, labels: Labels, warnings: list[Remark]
) -> Callable[[Any], int | None]:
    """From a sample's label to the model's class.

    An `ImageFolder` numbers its own `classes`, which may be a few of the model's or in another
    order. So wherever a dataset names its classes, the names count.
    """
    names, *others = _class_names(images)
    if any(other != names for other in others):
        warnings.append(
            Remark.warning(
                "The joined datasets number their classes differently, so their labels are not "
                "used. Give each by itself."
            )
        )
        return lambda label: None
    if names is None:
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
            return lambda label: None
        warnings.append(
            Remark.warning(f"{unknown} they are taken to be in the order of its outputs.")
        )
        return partial(_truth, labels, None)
    if classes != list(range(len(classes))):
        warnings.append(
            Remark.warning("The dataset's classes were matched with the model's by name.")
        )
    return partial(_truth, labels, classes)


def _class_names(images: Any) -> list[list[str] | None]:
    """What the labels number in each of the datasets that `images` draws on, where they say so."""
    if isinstance(images, DataLoader | Subset):
        return _class_names(images.dataset)
    if isinstance(images, ConcatDataset | ChainDataset) and isinstance(
        images.datasets, list | tuple
    ):
        return [names for each in images.datasets for names in _class_names(each)] or [None]
    names = getattr(images, "classes", None)
    if isinstance(features := getattr(images, "features", None), Mapping):  # Hugging Face's.
        found = (getattr(features.get(key), "names", None) for key in _LABEL_KEYS)
        names = next(filter(None, found), names)
    is_usable = isinstance(names, list | tuple) and not getattr(images, "target_transform", None)
    return [[str(name) for name in names] if names and is_usable else None]


def _truth(labels: Labels, classes: Sequence[int] | None, label: Any) -> int | None:
    if (is_array(label) or isinstance(label, np.generic)) and np.prod(label.shape) == 1:
        label = label.item()
    if label is None or isinstance(label, str):
        return None if label is None else labels.resolve(label)
    if not isinstance(label, Real) or label % 1:
        raise UserError(f"The label {str(label)[:60]} is not one class; give an index or a name.")
    index = int(float(label))
    if classes is None:
        return labels.resolve(index)
    if not 0 <= index < len(classes):
        raise UserError(f"The label {index} is not among the dataset's {len(classes)} classes.")
    return classes[index]
