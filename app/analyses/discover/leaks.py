"""Traits of the files, such as size and format, that tell the labelled classes apart."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy
from numpy.typing import NDArray
from PIL.JpegImagePlugin import JpegImageFile
from pydantic import Field

from gradsight.app.analyses.discover.experiment import Experiment, Photo, distinct
from gradsight.app.analyses.findings.record import Figure, OfAClass
from gradsight.app.imaging.formats import identify
from gradsight.app.imaging.readers import OPENERS
from gradsight.explain.cues.evidence import ALPHA, FEWEST_SOURCES

Trait = Literal["shape", "size", "format", "colour_mode", "compression", "colour_profile"]

_MOST_IMAGES = 2000
_LEAST_DIFFERENCE = 0.3  # Between the class's share of files with a trait, and the other files'.
_MODES = {
    "1": "black and white",
    "L": "gray",
    "LA": "gray with transparency",
    "P": "colours from a palette",
    "RGBA": "RGB with transparency",
    "I;16": "16-bit gray",
}


class Leak(OfAClass):
    """A trait that one class's files have far more often than the others. No model takes part."""

    trait: Trait
    description: str = Field(description="What the files do, such as 'are square'.")
    share: Figure = Field(description="Of the class's files, of which that is true.")
    other_share: Figure = Field(description="Of the other classes' files.")
    p: float = Field(description="Fisher's, corrected for all descriptions and classes.")
    sentence: str


@dataclass(frozen=True)
class _Statement:
    trait: Trait
    description: str
    holds: NDArray[np.bool_]  #: For each file.


def leaks_of(experiment: Experiment) -> list[Leak]:
    """Find the strongest leak of each trait, and list them from the strongest.

    The statements are made without the labels, so Bonferroni's correction for their number holds.
    """
    photos = [photo for photo in distinct(experiment.photos) if photo.item.truth is not None]
    photos = photos[:_MOST_IMAGES]
    sizes = Counter(group for photo in photos for group in photo.groups)
    classes = {
        group: np.array([group in photo.groups for photo in photos])
        for group, size in sorted(sizes.items())
        if min(size, len(photos) - size) >= FEWEST_SOURCES
    }
    if not classes:
        return []
    stored = [_storage(experiment, photo) for photo in photos]
    statements = [*_about_storage(stored), *_about_sizes([photo.size for photo in photos])]
    tests = len(statements) * len(classes)
    found = [
        leak
        for statement in statements
        for group, members in classes.items()
        if (leak := _leak(statement, members, group, experiment.served.labels[group], tests))
    ]
    strongest: dict[Trait, Leak] = {}
    for leak in sorted(found, key=lambda leak: round(leak.other_share - leak.share, 3)):
        strongest.setdefault(leak.trait, leak)
    return list(strongest.values())


def _leak(
    statement: _Statement, members: NDArray[np.bool_], group: int, label: str, tests: int
) -> Leak | None:
    own, others = statement.holds[members], statement.holds[~members]
    share, other_share = float(own.mean()), float(others.mean())
    if share - other_share < _LEAST_DIFFERENCE:
        return None
    table = [[side.sum(), (~side).sum()] for side in (own, others)]
    p = tests * float(scipy.stats.fisher_exact(table, alternative="greater").pvalue)
    if p > ALPHA:
        return None
    return Leak(
        trait=statement.trait,
        label=label,
        class_index=group,
        description=statement.description,
        share=share,
        other_share=other_share,
        p=p,
        sentence=(
            f"The files' {statement.trait.replace('_', ' ')} gives the class away: "
            f"{share:.0%} of the images of “{label}” {statement.description}, "
            f"against {other_share:.0%} of the others."
        ),
    )


def _storage(experiment: Experiment, photo: Photo) -> dict[Trait, str]:
    """Describe how a file is stored, from its header."""
    with experiment.unchanged(photo), photo.item.source.open() as file:
        data = file.read()
    kind = identify(data)
    described: dict[Trait, str] = {"format": f"are {kind} files"}
    if kind not in OPENERS:
        return described
    try:
        header = OPENERS[kind](io.BytesIO(data))
    except Exception:  # Pillow refuses a TIFF of measurements in many ways. It has no colours.
        return described
    described["colour_mode"] = f"are stored as {_MODES.get(header.mode, header.mode)}"
    has_profile = bool(header.info.get("icc_profile"))
    described["colour_profile"] = (
        "have a colour profile" if has_profile else "have no colour profile"
    )
    if isinstance(header, JpegImageFile) and (table := header.quantization.get(0)):
        described["compression"] = f"have a JPEG quality of about {_quality(table)}"
    return described


def _quality(table: Sequence[int]) -> int:
    """Invert libjpeg's scaling of its standard luminance table, whose steps add up to 3,688."""
    percent = 100 * sum(table) / 3688
    quality = 100 - percent / 2 if percent <= 100 else 5000 / percent
    return 5 * round(quality / 5)


def _about_storage(files: Sequence[dict[Trait, str]]) -> Iterator[_Statement]:
    traits: tuple[Trait, ...] = ("format", "colour_mode", "compression", "colour_profile")
    for trait in traits:
        described = [file[trait] for file in files if trait in file]
        # Otherwise a difference in format would be told again, as one in JPEG quality.
        if len(set(described)) > 1:
            yield from _for_each_value(trait, [file.get(trait) for file in files])


def _about_sizes(sizes: Sequence[tuple[int, int]]) -> Iterator[_Statement]:
    width, height = np.array(sizes).T
    ratio, side = (width / height).round(2), np.minimum(width, height)
    shapes = np.select([ratio > 1.01, ratio < 0.99], ["are wide", "are tall"], "are square")
    yield from _for_each_value("shape", shapes.tolist())
    for cut in _cuts(ratio):
        yield _Statement("shape", f"are over {cut:g} times as wide as high", ratio > cut)
        yield _Statement("shape", f"are at most {cut:g} times as wide as high", ratio <= cut)
    if len(set(side)) == 1:  # They were scaled alike, so their sizes tell only their shapes.
        return
    yield from _for_each_value("size", [f"are {w} x {h} pixels" for w, h in sizes])
    for cut in _cuts(side):
        yield _Statement("size", f"have a short side of over {cut} pixels", side > cut)
        yield _Statement("size", f"have a short side of at most {cut} pixels", side <= cut)


def _cuts(values: NDArray[np.number]) -> list[float]:
    """Give the deciles that have values on both sides."""
    deciles = np.unique(np.quantile(values, np.linspace(0.1, 0.9, 9), method="lower"))
    return [cut for cut in deciles.tolist() if cut < values.max()]


def _for_each_value(trait: Trait, descriptions: Sequence[str | None]) -> Iterator[_Statement]:
    values = np.array(descriptions)
    for description, count in sorted(Counter(filter(None, descriptions)).items()):
        if FEWEST_SOURCES <= count < len(descriptions):
            yield _Statement(trait, description, values == description)
