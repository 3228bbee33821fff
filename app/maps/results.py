"""What `explain_many` gives: each image's row, with its maps read from disk on demand."""

import shutil
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradsight.app.datasets.names import quoted
from gradsight.app.errors import UserError
from gradsight.app.imaging.draw import aligned
from gradsight.app.imaging.png import mark_as_map
from gradsight.app.imaging.volumes.aligning import aligned_volume
from gradsight.app.maps.index import OVERLAY, VALUES, VIEW_VALUES, MapRow, suffix_of
from gradsight.app.plain import plain
from gradsight.app.runs.data_frames import ResultWithRows
from gradsight.app.runs.stored_output import folder_of
from gradsight.app.service.band_effects import BandEffect, mean_effects


class SavedMap(MapRow):
    """One image's map. In a notebook it shows as its overlay."""

    files: list[Path]  #: The overlay, the raw values and any others. None if it failed.
    _folder: object = None  # A temporary folder lasts while something refers to it.

    @property
    def overlay(self) -> Image.Image:
        with Image.open(self._file(OVERLAY)) as image:
            return mark_as_map(image.copy())

    @property
    def map(self) -> NDArray[np.float32]:
        """(H, W), on the model's input grid."""
        values: NDArray[np.float32] = np.load(self._file(VALUES))
        return values

    @property
    def aligned(self) -> NDArray[np.float32]:
        """The map at the upright image's own size, and NaN where the model did not look."""
        values = self.map
        assert self.region is not None
        if self.volume is not None:
            return aligned_volume(values, self.region, self.volume)
        return aligned(values, self.region, (self.width or 0, self.height or 0))

    @property
    def view_attributions(self) -> dict[str, NDArray[np.float32]]:
        """By name, each second view's signed attribution, in the shape of the model's input."""
        if not self.views:
            return {}
        with np.load(self._file(VIEW_VALUES)) as arrays:
            return dict(arrays)

    def to_dict(self) -> dict[str, Any]:
        return plain(self)

    def _repr_png_(self) -> bytes | None:
        return self.files[0].read_bytes() if self.files else None

    def _file(self, suffix: str) -> Path:
        for path in self.files:
            if suffix_of(path.name) == suffix:
                return path
        why = self.error or "Its raw values were left out, by npy=False."
        raise UserError(f"{quoted(self.name)} has no map. {why}")


@dataclass(frozen=True, eq=False)
class Maps(Sequence[SavedMap], ResultWithRows):
    """A `SavedMap` for each image, in their order. The files lie beside `index_file`."""

    index_file: Path
    warnings: list[str]
    maps: list[SavedMap] = field(repr=False)
    notes: list[str] = field(default_factory=list)  #: How the labels were read.

    @property
    def rows(self) -> list[SavedMap]:
        return self.maps

    @property
    def bands(self) -> list[BandEffect] | None:
        """How much each band mattered over all the images, if the model takes bands."""
        return mean_effects(each.bands for each in self.maps)

    def __len__(self) -> int:
        return len(self.maps)

    @overload
    def __getitem__(self, index: int) -> SavedMap: ...
    @overload
    def __getitem__(self, index: slice) -> list[SavedMap]: ...
    def __getitem__(self, index: int | slice) -> SavedMap | list[SavedMap]:
        return self.maps[index]

    def to_dict(self) -> dict[str, Any]:
        return plain(self)


class MapCollector:
    """Gathers a call's maps in `out`, or else in a temporary folder that lasts as they do."""

    def __init__(self, out: str | Path | None) -> None:
        self.folder = folder_of(out or tempfile.mkdtemp(prefix="gradsight-")).absolute()
        self._maps: list[SavedMap] = []
        if not out:
            weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def add(self, row: MapRow, files: list[Path]) -> None:
        self._maps.append(SavedMap(**dict(row), files=files))
        self._maps[-1]._folder = self

    def result(self, index: Path, warnings: list[str], notes: list[str]) -> Maps:
        maps, self._maps = self._maps, []  # A cycle would keep the folder until a collection.
        return Maps(index, warnings, maps, notes)
