"""From any form of an image to a network's input. It needs the preprocessing, but no model."""

import os
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from gradsight.app.errors import UnsupportedFormatError, UserError, image_too_large
from gradsight.app.imaging import arrays
from gradsight.app.imaging.arrays import ImageSource
from gradsight.app.imaging.band_files import bands_of_array, read_bands
from gradsight.app.imaging.bands import from_bands
from gradsight.app.imaging.budget import decoding, reserve
from gradsight.app.imaging.decode import Picture, decode, from_pillow
from gradsight.app.imaging.draw import Canvas, shrink
from gradsight.app.imaging.erase import Erasure
from gradsight.app.imaging.formats import identify
from gradsight.app.imaging.geotiff import Georeference, georeference_in
from gradsight.app.imaging.raster import check_size
from gradsight.app.imaging.sources import ArraySource, FileSource, Source
from gradsight.app.imaging.volumes.canvas import VolumeCanvas
from gradsight.app.imaging.volumes.preparing import VolumeReader
from gradsight.app.imaging.volumes.sheets import middle_slice
from gradsight.explain.geometry import Frame, Region
from gradsight.models.inputs.preprocessing import (
    InputSpec,
    preprocess,
    preprocess_bands,
    preprocess_levels,
)
from gradsight.models.inputs.voxel_grid import VoxelGrid

_ERASING_BYTES_A_PIXEL = 20  # Beyond those of decoding; `benchmarks/memory.py` measures both.
_SPOOLED_BYTES_A_PIXEL = 24  # As many as the deepest decoded file takes.


@dataclass(frozen=True)
class Prepared:
    """What is kept of a picture. `size` and `region` are in the upright picture's pixels."""

    tensor: Tensor
    size: tuple[int, int]
    region: Region
    warnings: tuple[str, ...]
    canvas: Canvas | VolumeCanvas | None
    georeference: Georeference | None = None
    volume: VoxelGrid | None = None  #: Of a scan or a clip, whose slices then have this `size`.
    affine: NDArray[np.float64] | None = None  #: Where a scan's voxels lie.
    was_preprocessed: bool = False  #: Whether it was given as a network's input.

    @property
    def frame(self) -> Frame:
        picture = self.size if self.volume is None else self.volume.upright_shape[::-1]
        return Frame(self.region, picture, tuple(self.tensor.shape[1:]))


@dataclass(frozen=True)
class ImageReader:
    """The limits are on one file, on one image, and on all that the process decodes at a time."""

    spec: InputSpec
    max_bytes: int
    max_pixels: int
    max_decoding_bytes: int = sys.maxsize
    draft: int | None = None  #: As for `decode`. It is for thumbnails, never for a network.

    def prepare(
        self, source: ImageSource | Source, *, to_draw: bool = False, erasure: Erasure | None = None
    ) -> Prepared:
        """Make the network's input, and with `to_draw` a canvas for its overlays."""
        with self._decoding(erasure):
            if self.spec.is_volume:
                return self._volume(source, erasure, to_draw=to_draw)
            picture = self.picture(source, erasure)
            prepared = self.preprocessed(picture, to_draw=to_draw)
            del picture  # The block gives its memory back as it ends.
            return prepared

    def preprocessed(self, picture: Picture, *, to_draw: bool = False) -> Prepared:
        """Do as `prepare` does for a picture that has been decoded."""
        if picture.preprocessed is not None:
            tensor = torch.from_numpy(picture.preprocessed)
            region = Region(0.0, 0.0, *map(float, picture.image.size))
        elif picture.bands is not None:
            tensor, region = preprocess_bands(picture.bands, self.spec)
        elif picture.levels is None:
            tensor, region = preprocess(picture.image, self.spec)
        else:
            tensor, region = preprocess_levels(picture.levels, self.spec)
        canvas = Canvas.of(picture.image, region) if to_draw else None
        return Prepared(
            tensor,
            picture.image.size,
            region,
            picture.warnings,
            canvas,
            picture.georeference,
            was_preprocessed=picture.preprocessed is not None,
        )

    def preview(
        self, source: ImageSource | Source, erasure: Erasure | None = None
    ) -> tuple[Image.Image, Prepared]:
        """Give the upright picture at the size of its overlays, and what `prepare` gives."""
        with self._decoding(erasure):
            if self.spec.is_volume:
                prepared = self._volume(source, erasure, to_draw=True)
                assert isinstance(prepared.canvas, VolumeCanvas)
                return middle_slice(prepared.canvas), prepared
            picture = self.picture(source, erasure)
            prepared = self.preprocessed(picture)
            shrink(picture.image)
            return picture.image, prepared

    def picture(self, source: ImageSource | Source, erasure: Erasure | None = None) -> Picture:
        """Decode it at full size. Its memory counts only inside a caller's `decoding` block."""
        if self.spec.is_volume:  # It is only to be looked at.
            return Picture(self.preview(source, erasure)[0])
        picture = self._decoded(source)
        return erasure.applied(picture, self.spec) if erasure else picture

    def _volume(
        self, source: ImageSource | Source, erasure: Erasure | None, *, to_draw: bool
    ) -> Prepared:
        if erasure:
            raise UserError(
                "erase paints over a part of a picture, so it does not apply to volumes."
            )
        reader = VolumeReader(self.spec, self.max_bytes, self.max_pixels, to_draw, warnings=[])
        found = reader.prepare(source)
        _, height, width = found.grid.upright_shape
        return Prepared(
            torch.from_numpy(found.values),
            (width, height),
            found.region,
            tuple(dict.fromkeys(reader.warnings)),
            found.canvas,
            volume=found.grid,
            affine=found.affine,
            was_preprocessed=found.was_preprocessed,
        )

    def _decoding(self, erasure: Erasure | None) -> AbstractContextManager[None]:
        return decoding(self.max_decoding_bytes, _ERASING_BYTES_A_PIXEL if erasure else 0)

    def _decoded(self, source: ImageSource | Source) -> Picture:
        if isinstance(source, ArraySource):
            size = source.size()
            check_size(size, self.max_pixels)
            reserve(size[0] * size[1], _SPOOLED_BYTES_A_PIXEL)
            source = source.image()
        if arrays.is_array(source):
            return self._from_array(source)
        if isinstance(source, Image.Image):
            return self._from_pillow(source)
        if isinstance(source, str | Path):
            source = FileSource(Path(source))
        if isinstance(source, Source):
            source = self._read(source)
        if not isinstance(source, bytes):
            raise arrays.not_an_image(source)
        if (preprocessed := arrays.preprocessed_in(source)) is not None:
            return arrays.from_preprocessed(preprocessed, self.spec)
        if (array := arrays.npy_in(source)) is not None:
            return self._from_array(array)
        if 0 < len(source) < 256 and source.isascii() and source.decode().isprintable():
            raise UserError(
                "The image is a line of text. If that is a path or URL, send the file itself "
                "(with curl, as @cat.jpg)."
            )
        return replace(self._from_file(source), georeference=georeference_in(source))

    def _from_array(self, array: arrays.Array) -> Picture:
        samples, spec = arrays.samples_of(array), self.spec
        if samples is not None and (spec.has_bands or spec.value_range):
            return from_bands(bands_of_array(samples, spec.channels, self.max_pixels), spec)
        meant = arrays.interpreted(array)
        if isinstance(meant, np.ndarray):
            return arrays.from_preprocessed(meant, spec)
        return self._from_pillow(meant)

    def _from_pillow(self, image: Image.Image) -> Picture:
        if self.spec.has_bands:
            return self._decoded(arrays.as_file(image))
        managed, value_range = self.spec.color_management, self.spec.shared_range
        return from_pillow(image, color_management=managed, value_range=value_range)

    def _from_file(self, data: bytes) -> Picture:
        spec = self.spec
        try:
            if not spec.has_bands:
                return decode(
                    data,
                    max_pixels=self.max_pixels,
                    color_management=spec.color_management,
                    value_range=spec.shared_range,
                    draft=self.draft,
                )
        except UnsupportedFormatError:
            # A model with a range takes measurements, which a TIFF may hold in ways no photo has.
            if not spec.value_range or identify(data) != "TIFF":
                raise
        return from_bands(read_bands(data, spec, self.max_pixels), spec)

    def _read(self, source: Source) -> bytes:
        try:
            with source.open() as file:
                if file.seekable():  # A pipe has no size, and can be read only once.
                    if file.seek(0, os.SEEK_END) > self.max_bytes:
                        raise image_too_large(self.max_bytes)
                    file.seek(0)
                return file.read()
        except OSError as error:
            name = repr(source.location.name) if source.location else "the image"
            raise UserError(f"Cannot read {name}: {error.strerror}.") from error
