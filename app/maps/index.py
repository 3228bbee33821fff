"""A map's row, the names of its files, and its line in `index.csv`.

The index has these columns:

- `source`, `path`, `image_sha256`: the image's name in its batch, its absolute path if it is a file
  of the user's, and the hash of its content.
- `files`: the map's files as a JSON list. `overlay` and `values` name two of them by themselves.
- `prediction`, `target`, `truth`: the classes' names. `prediction_index` and `probability` go with
  the first, and `target_index` and `target_probability` with the second.
- `value`, `box`: the number that was explained, and any box that was asked about.
- `region`, `width`, `height`: what the model saw, as JSON, in the pixels of an upright image of
  that size. The raw map covers the region. Under a flip, its width or height is negative.
- `method`, `sign`, `sha256`: how the map was made, and the hash of the model's weights.
- `params`, `versus`, `weights`, `seed`, `erase`, `fill`, `tiles`: the rest of the question. An
  erased mask is given by its SHA-256.
- `bands`: the score's fall without each band. `input_values` and `inputs` are a model's further
  inputs and their attribution.
- `warnings`, `error`: an image with an `error` has no files.
"""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

from pydantic import Field

from gradsight.app.datasets import csv_lines
from gradsight.app.datasets.names import split_path
from gradsight.app.imaging.draw import npy_bytes
from gradsight.app.imaging.erase import Erasure
from gradsight.app.imaging.png import png_bytes
from gradsight.app.maps.views import AnyCanvas, view_overlays, view_values
from gradsight.app.options.analyses import Question, Sign
from gradsight.app.runs.rows import ImageRow
from gradsight.app.service.answers import Saliency
from gradsight.app.service.band_effects import BandEffect, mean_effects
from gradsight.explain.geometry import PixelBox, Region, VolumeRegion
from gradsight.models.inputs.voxel_grid import VoxelGrid

ARCHIVE, INDEX, BANDS = "maps.zip", "index.csv", "bands.csv"
OVERLAY, VALUES, GEOTIFF, NIFTI = ".png", ".npy", ".tif", ".nii.gz"
VIEW_OVERLAYS, VIEW_VALUES = ".views.png", ".views.npz"
SUFFIXES = (OVERLAY, VALUES, GEOTIFF, NIFTI, VIEW_OVERLAYS, VIEW_VALUES)
COLUMNS = (
    *("source", "files", "prediction", "target", "region", "warnings", "error"),
    *("overlay", "values", "method", "sign", "probability", "target_probability"),
    *("prediction_index", "target_index", "truth", "width", "height"),
    *("path", "image_sha256", "sha256", "value", "box"),
    *("params", "versus", "weights", "seed", "erase", "fill", "bands"),
    *("input_values", "inputs", "tiles"),
)
_BAND_COLUMNS = ("target", "images", "index", "name", "drop", "share")


class MapRow(ImageRow):
    """One image and method. Without a map, `error` says why."""

    first_columns = (
        *("name", "error", "method", "predicted", "predicted_label", "probability"),
        *("target", "target_label", "target_probability", "value", "box"),
    )

    method: str
    target: int | None = None
    target_label: str | None = None
    target_probability: float | None = None
    value: float | None = Field(None, description="The number that was explained.")
    box: PixelBox | None = Field(None, description="That was asked about, in the image's pixels.")
    width: int | None = Field(None, description="Of the upright image.")
    height: int | None = None
    region: VolumeRegion | Region | None = Field(
        None, description="What the model saw, in that image's pixels."
    )
    sign: Sign | None = None
    legend: str | None = None
    details: dict[str, Any] = Field(default_factory=dict)
    warnings: list[str] = Field(default_factory=list)
    image_sha256: str | None = None
    sha256: str | None = Field(None, description="Of the model's weights.")
    inputs: dict[str, Any] | None = Field(
        None,
        description="Each further input's attribution, or its sum if it has over 4,096 numbers.",
        exclude_if=lambda inputs: not inputs,
    )
    bands: list[BandEffect] | None = Field(None, description="How much each band mattered.")
    placed: str | None = Field(
        None, description="The suffix of a further file that lies on the image, as a GeoTIFF does."
    )
    volume: VoxelGrid | None = Field(
        None, description="A scan's or a clip's voxels.", exclude_if=lambda grid: grid is None
    )
    views: list[str] | None = Field(
        None,
        description="The second views that have a map, in the order of their overlays.",
        exclude_if=lambda views: not views,
    )

    @classmethod
    def columns(cls) -> list[str]:
        later = ["bands", "placed", "volume", "views"]
        return [name for name in super().columns() if name not in later] + later


class Drawn(NamedTuple):
    """A row and its files' contents by their suffixes. One that failed has none."""

    row: MapRow
    contents: Mapping[str, bytes] = {}

    @classmethod
    def of(
        cls, found: Saliency, views: Mapping[str, AnyCanvas] = {}, *, npy: bool, **fields: Any
    ) -> Self:
        """Draw a map. `fields` are those of its row that are about its image and its method."""
        placed = {GEOTIFF: found.to_geotiff()} if found.georeference else {}
        if found.has_nifti:
            placed = {NIFTI: found.to_nifti()}
        if found.inputs:
            fields.update(inputs=found.brief_inputs(), input_values=found.input_values)
        row = MapRow(
            target=found.target.index,
            target_label=found.target.label,
            target_probability=found.target.probability,
            value=found.target.value,
            box=found.target.box,
            width=found.size[0],
            height=found.size[1],
            region=found.region,
            sign=found.sign,
            legend=found.legend,
            details=found.details,
            warnings=found.warnings,
            sha256=found.sha256,
            bands=found.bands,
            placed=next(iter(placed), None),
            volume=found.volume,
            views=list(views) or None,
            **fields,
        )
        contents = {OVERLAY: png_bytes(found.overlay)}
        if npy:
            contents[VALUES] = npy_bytes(found.map)
        if views:
            contents[VIEW_OVERLAYS] = png_bytes(view_overlays(found.inputs, views))
        if views and npy:
            contents[VIEW_VALUES] = view_values(found.inputs, views)
        return cls(row, contents | placed)


class FileNames:
    """Gives each map the first of `NAME.METHOD`, `NAME.METHOD-2` and so on that is free.

    Names that differ only in letter case count as one, as they do on some file systems.
    """

    def __init__(self) -> None:
        self._tried = Counter[str]()

    def take(self, row: MapRow, is_free: Callable[[str], bool] = lambda name: True) -> str:
        first = first_name(row)
        while True:
            self._tried[first.casefold()] += 1
            number = self._tried[first.casefold()]
            if is_free(name := first if number == 1 else f"{first}-{number}"):
                return name


def first_name(row: MapRow) -> str:
    """It has no folder, whatever an upload was called, and leaves room for a suffix."""
    file = PurePosixPath(*split_path(re.sub(r"(?i)(?<=\.nii)\.gz\Z", "", row.name))[-1:])
    stem = file.name if file.suffix[1:].isdecimal() else file.stem  # An id may end in a number.
    return f"{stem.encode()[:220].decode(errors='ignore')}.{row.method}"


def in_archive(rows: Iterable[MapRow], *, npy: bool) -> Iterator[tuple[MapRow, list[str]]]:
    """Each row with the names of its files in `maps.zip`: the overlay, and then any others."""
    names = FileNames()
    for row in rows:
        name = None if row.error else names.take(row)
        yield row, [name + suffix for suffix in _suffixes(row, npy=npy)] if name else []


def _suffixes(row: MapRow, *, npy: bool) -> list[str]:
    is_there = {
        OVERLAY: True,
        VALUES: npy,
        VIEW_OVERLAYS: row.views,
        VIEW_VALUES: npy and row.views,
    }
    return [suffix for suffix in SUFFIXES if is_there.get(suffix) or suffix == row.placed]


def suffix_of(name: str) -> str:
    return max(filter(name.endswith, SUFFIXES), key=len)


def band_lines(rows: Iterable[MapRow]) -> Iterator[str]:
    """Write `bands.csv`: how much each band mattered to all the images, and then by target."""
    measured = {row.position: (row.target_label, row.bands) for row in rows if row.bands}
    groups = defaultdict[str | None, list[list[BandEffect]]](list)
    groups[None] = [bands for _, bands in measured.values()]
    for target, bands in measured.values():
        groups[target].append(bands)
    lines = (
        {"target": target, "images": len(images), **dict(band)}
        for target, images in groups.items()
        for band in mean_effects(images) or ()
    )
    return csv_lines(_BAND_COLUMNS, lines)


def question_cells(question: Question) -> dict[str, object]:
    """Give the cells that tell a map from others of the same image, class and method."""
    names = ("params", "versus", "weights", "seed")
    cells = {name: value for name, value in question.items() if name in names}
    if question["tiles"]:
        cells["tiles"] = True
    if erasure := Erasure.of(question["erase"], question["fill"]):
        mask = erasure.mask and f"mask {hashlib.sha256(erasure.mask).hexdigest()}"
        cells |= {"erase": mask or erasure.boxes, "fill": erasure.fill}
    return cells


def index_line(
    row: MapRow, files: Sequence[str], asked: Mapping[str, object], path: str | None = None
) -> dict[str, object]:
    """The guard against formulas may add an apostrophe to any other cell, but never to `files`."""
    by_suffix = {suffix_of(name): name for name in files}
    return dict(row) | {
        **asked,
        "source": row.name,
        "path": path,
        "files": json.dumps(files).replace(";", "\\u003b"),
        "overlay": by_suffix.get(OVERLAY),
        "values": by_suffix.get(VALUES),
        "bands": row.bands and {band.name: band.drop for band in row.bands},
        "prediction": row.predicted_label,
        "prediction_index": row.predicted,
        "target": row.target_label,
        "target_index": row.target,
        "truth": row.truth_label,
        "region": row.region and asdict(row.region),
        "box": row.box and list(row.box),
        "warnings": "; ".join(row.warnings),
    }
