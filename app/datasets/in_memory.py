"""A program's own images as a batch: a list, an array, a DataFrame, a `Dataset` or a `DataLoader`.

They are read once, one at a time, and each is written to a file. So memory does not grow with their
number, and every later look at an image sees the same pixels, whatever shuffles or augments them.
"""

import io
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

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

from gradsight.app.datasets.archive import batch_limits
from gradsight.app.datasets.files import Listing
from gradsight.app.datasets.frames import is_frame, rows_of
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.own_labels import LabelReader, label_reader, no_label
from gradsight.app.datasets.samples import ListingOptions, Sample, as_listing, id_as_name
from gradsight.app.datasets.table_columns import ID_KEYS, IMAGE_KEYS, LABEL_KEYS
from gradsight.app.errors import UserError
from gradsight.app.imaging.arrays import is_array
from gradsight.app.imaging.sources import Source, spool
from gradsight.app.settings import read_settings
from gradsight.app.stores.single import content_of, is_file_object, name_of
from gradsight.models.errors import LabelError
from gradsight.models.labels import Labels
from gradsight.models.remarks import Remark
from gradsight.models.stores import is_url, redacted

InMemory = Iterable[Any] | Dataset[Any]
Images = str | os.PathLike[str] | InMemory  #: Text is a path, a URL or a glob.

_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_PLACE_KEYS = ("path", "url")
_SHUFFLED = Remark.warning(
    "The DataLoader shuffles, so an image's name is its place in this run, not in the dataset."
)


@contextmanager
def spooled(
    images: InMemory, labels: Labels | None, *, max_images: int
) -> Iterator[tuple[list[Item], list[Remark]]]:
    """Give the items, and warnings. Each is named by its id, or its path, or else its place.

    With no `labels`, the samples' own are passed over.
    """
    limits = replace(batch_limits(read_settings()), max_images=max_images)
    with spooled_listing(images, ListingOptions(limits, labels)) as (listing, warnings):
        yield listing.images, warnings


@contextmanager
def spooled_listing(
    images: InMemory, options: ListingOptions
) -> Iterator[tuple[Listing, list[Remark]]]:
    """Do as `spooled` does. The samples may also have further inputs, and second views."""
    warnings: list[Remark] = []
    views: dict[str, Sample] = {}
    truths_of = _label_reader(images, options.classes, warnings)
    is_table, found = is_frame(images), list[Sample]()
    samples = rows_of(images, options, warnings) if is_table else _samples(images, options)
    options.check_count(_known_count(images))
    is_shuffled = isinstance(getattr(images, "sampler", None), _RANDOM_SAMPLERS)
    with TemporaryDirectory(prefix="gradsight-") as scratch:
        for position, sample in enumerate(samples):
            options.check_count(position + 1)
            place = f"{position:06d}"
            try:
                others, cells = _without_inputs(sample, options)
                image, label, own_id = _parts(others)
                for number, (key, cell) in enumerate(cells.items()):
                    if (about := options.input_in(key)) and about.is_view and cell is not None:
                        view = _view(cell, Path(scratch, f"{place}-view-{number}"))
                        cells[key], views[view.name] = view.name, view
                name, source = None, None
                if image is not None or not is_table:
                    name, source = _named_source(image, Path(scratch, place))
                name = id_as_name(own_id) or name or (sample["name"] if is_table else None)
                found.append(Sample(redacted(name or place), source, truths_of(label), cells))
            except (UserError, LabelError, TypeError) as error:
                raise UserError(f"Image {position}: {error}") from error
            if is_shuffled and name is None and _SHUFFLED not in warnings:
                warnings.insert(0, _SHUFFLED)
        if not found:
            raise UserError("There are no images; if they came from an iterator, it is used up.")
        names = {sample.name for sample in found}
        found += [view for name, view in views.items() if name not in names]
        yield as_listing(found, options, is_table=is_table), warnings


def _without_inputs(sample: Any, options: ListingOptions) -> tuple[Any, dict[str, Any]]:
    """Give a sample or a batch without its further inputs, and then those by their keys."""
    if not isinstance(sample, Mapping) or not options.inputs:
        return sample, {}
    cells = {key: value for key, value in sample.items() if options.input_in(key)}
    return {key: value for key, value in sample.items() if key not in cells}, cells


def _view(image: Any, path: Path) -> Sample:
    """Make the sample of a second view. Rows share one only if its name tells it from any other."""
    name, source = _named_source(image, path)
    if name and isinstance(source, str) and redacted(name) == name:
        return Sample(name, source)
    return Sample(path.name, source)


def _named_source(image: Any, path: Path) -> tuple[str | None, Source | str]:
    """Give the name that an image has, if any, and where it is. One in memory goes to `path`."""
    if isinstance(image, Mapping) and "bytes" in image:  # As the Hub stores an image.
        if image["bytes"] is not None:
            return id_as_name(image.get("path")), spool(image["bytes"], path)
        image = image.get("path")
    if is_url(image):
        return image, image
    if isinstance(image, str | os.PathLike):
        return Path(image).as_posix(), os.fspath(image)
    if is_file_object(image):
        return name_of(image), spool(content_of(image), path)
    return None, spool(image, path)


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


def _samples(images: InMemory, options: ListingOptions) -> Iterator[Any]:
    if isinstance(images, DataLoader) and images.batch_sampler is not None:
        stacks = images.collate_fn is default_collate
        return (sample for batch in images for sample in _unbatched(batch, options, stacks=stacks))
    if isinstance(images, Dataset) and not isinstance(images, IterableDataset):
        if hasattr(images, "__len__"):
            return (images[index] for index in range(len(images)))
        raise UserError("The Dataset has no length; give it one, or give a DataLoader of it.")
    if is_array(images) and images.ndim not in (4, 5):
        raise UserError(
            f"An array of shape {tuple(images.shape)} may be one image or several gray ones; "
            "give a list of images, or stack them in four dimensions."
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


def _unbatched(batch: Any, options: ListingOptions, *, stacks: bool) -> Iterable[Any]:
    """Collating gives images, or images and then labels. A loader's own may keep the samples."""
    if isinstance(batch, Mapping):
        rest, inputs = _without_inputs(batch, options)
        images, *others = _parts(rest)
        labels, ids = ([None] * len(images) if each is None else each for each in others)
        return (
            {"image": image, "label": label, "id": own_id, **dict(zip(inputs, cells, strict=True))}
            for image, label, own_id, *cells in zip(
                images, labels, ids, *inputs.values(), strict=True
            )
        )
    if isinstance(batch, list | tuple) and batch and not isinstance(batch[0], str | bytes):
        is_stacked = is_array(batch[0]) and batch[0].ndim in (4, 5)
        if stacks or is_stacked or (len(batch) == 2 and _are_labels(batch[1])):
            return zip(*batch, strict=True)
    samples: Iterable[Any] = batch
    return samples


def _are_labels(values: Any) -> bool:
    if is_array(values):
        return values.ndim == 1
    return isinstance(values, list | tuple) and all(isinstance(each, int) for each in values)


def _parts(sample: Any) -> tuple[Any, Any, Any]:
    """Give a sample's image, and any label and id."""
    if not isinstance(sample, list | tuple | Mapping):
        return sample, None, None
    match sample:
        case [image]:
            return image, None, None
        case [image, label]:
            return image, label, None
        case {"bytes": _, "path": _} if len(sample) == 2:
            return sample, None, None
        case Mapping():
            images, places, labels, ids = (
                [sample[key] for key in keys if key in sample]
                for keys in (IMAGE_KEYS, _PLACE_KEYS, LABEL_KEYS, ID_KEYS)
            )
            images = images or places
            is_only_image = not labels and len(sample) == 1 + sum(map(_is_id, sample))
            if len(images) == 1 and (len(labels) == 1 or is_only_image):
                return images[0], next(iter(labels), None), next(iter(ids), None)
    raise UserError(
        f"A {type(sample).__name__} of {len(sample)} does not say which part is the image and "
        "which its label; give each as an image, as (image, label), or under those two keys."
    )


def _is_id(key: object) -> bool:
    """WebDataset notes where a sample is from under keys such as `__url__`."""
    return key in ID_KEYS or str(key).startswith("__")


def _label_reader(images: Any, labels: Labels | None, warnings: list[Remark]) -> LabelReader:
    if is_frame(images):  # Its rows come with their classes.
        return tuple
    if not labels:
        return no_label
    names, *others = _class_names(images)
    if any(other != names for other in others):
        warnings.append(
            Remark.warning(
                "The joined datasets number their classes differently, so their labels are not "
                "used. Give each by itself."
            )
        )
        return no_label
    return label_reader(names, labels, warnings)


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
        found = (getattr(features.get(key), "names", None) for key in LABEL_KEYS)
        names = next(filter(None, found), names)
    is_usable = isinstance(names, list | tuple) and not getattr(images, "target_transform", None)
    return [[str(name) for name in names] if names and is_usable else None]
