"""From a scan or a clip in any form to a network's input, and a canvas for its maps."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradsight.app.errors import UserError, image_too_large
from gradsight.app.imaging import arrays
from gradsight.app.imaging.arrays import ImageSource
from gradsight.app.imaging.decode import from_pillow, reporting_damage
from gradsight.app.imaging.sources import ArraySource, FileSource, Source
from gradsight.app.imaging.stacks import is_stack, stack_file
from gradsight.app.imaging.volumes.canvas import VolumeCanvas
from gradsight.app.imaging.volumes.files import FrameStack, ScanFile, admit
from gradsight.app.imaging.volumes.opening import Opened, open_volume
from gradsight.app.imaging.volumes.planes import shown
from gradsight.explain.geometry import Frame, Region
from gradsight.models.errors import ModelError
from gradsight.models.inputs.preprocessing import preprocess_clip
from gradsight.models.inputs.spec import InputSpec
from gradsight.models.inputs.volumes.clips import NOT_A_CLIP, chosen_frames, frames_of_array
from gradsight.models.inputs.volumes.scans import scan_input, volume_of_array
from gradsight.models.inputs.voxel_grid import Volume, VoxelGrid

_HEAD_BYTES = 64


@dataclass(frozen=True)
class PreparedVolume:
    values: NDArray[np.float32]  #: (C, D, H, W)
    region: Region
    grid: VoxelGrid
    affine: NDArray[np.float64] | None = None
    canvas: VolumeCanvas | None = None
    was_preprocessed: bool = False


@dataclass(frozen=True)
class VolumeReader:
    """Reads one scan or clip. What has to be assumed about it is added to `warnings`."""

    spec: InputSpec
    max_bytes: int
    max_voxels: int
    to_draw: bool
    warnings: list[str]

    def prepare(self, source: ImageSource | Source) -> PreparedVolume:
        if type(source) is np.ndarray:
            admit(source.shape, self.max_voxels)
            with _as_user_error():
                return self._prepared(source)
        with self._opened(source) as file, reporting_damage("volume's file"), _as_user_error():
            is_tensor = arrays.is_tensor_file(file.read(_HEAD_BYTES))
            file.seek(0)
            if is_tensor and (values := arrays.preprocessed_in(file.read())) is not None:
                return self._preprocessed(values)
            return self._prepared(open_volume(file, self.max_bytes, self.max_voxels, self.warnings))

    def _opened(self, source: ImageSource | Source) -> IO[bytes]:
        if isinstance(source, ArraySource):
            source = FileSource(source.path)
        if is_stack(source):
            return io.BytesIO(stack_file(source, self.max_bytes))
        if isinstance(source, str | Path):
            source = FileSource(Path(source))
        if not isinstance(source, Source):
            return io.BytesIO(arrays.as_file(source))
        try:
            file: IO[bytes] = source.open()  # type: ignore[assignment]
            if not file.seekable():
                with file:
                    return io.BytesIO(file.read())
        except OSError as error:
            name = repr(source.location.name) if source.location else "the volume"
            raise UserError(f"Cannot read {name}: {error.strerror}.") from error
        if file.seek(0, os.SEEK_END) > self.max_bytes:
            file.close()
            raise image_too_large(self.max_bytes)
        file.seek(0)
        return file

    def _prepared(self, opened: Opened) -> PreparedVolume:
        if self.spec.is_scan:
            return self._scan(_as_scan(opened, self.spec))
        return self._clip(_as_frames(opened))

    def _scan(self, scan: ScanFile) -> PreparedVolume:
        values, region, grid = scan_input(scan.volume, self.spec, self.warnings)
        canvas = None
        if self.to_draw:
            channel = self.spec.displayed[0]
            window = self.spec.ranges[channel] if self.spec.ranges else None
            canvas = VolumeCanvas.of_scan(scan.volume.samples[channel], window, grid, region)
            canvas = replace(canvas, placement=scan.placement)
        return PreparedVolume(values, region, grid, scan.volume.affine, canvas)

    def _clip(self, frames: FrameStack) -> PreparedVolume:
        sizes, grays = set(), []

        def upright(index: int) -> Image.Image:
            picture = from_pillow(frames.open(index), color_management=self.spec.color_management)
            self.warnings.extend(picture.warnings)
            sizes.add(picture.image.size)
            if self.to_draw:
                grays.append(VolumeCanvas.frame_of(picture.image))
            return picture.image

        tensor, region = preprocess_clip(frames.count, upright, self.spec)
        if len(sizes) > 1:
            raise UserError("The frames differ in size once they are turned upright.")
        grid, canvas = VoxelGrid((frames.count, *sizes.pop()[::-1])), None
        if self.to_draw:
            seen = np.unique(chosen_frames(frames.count, self.spec.size[0]))
            canvas = VolumeCanvas(np.stack(grays), grid, region, frames=seen)
        return PreparedVolume(tensor.numpy(), region, grid, canvas=canvas)

    def _preprocessed(self, values: NDArray[np.float32]) -> PreparedVolume:
        spec = self.spec
        wanted = (spec.channels, *spec.size)
        if wanted not in (values.shape, (1, *values.shape)):
            raise UserError(
                f"A float tensor counts as preprocessed, but its shape is {values.shape} and the "
                f"model takes {wanted}; preprocess it, or give the raw volume as a NumPy array."
            )
        values = values.reshape(wanted)
        self.warnings.extend(arrays.checked_tensor(values, spec))
        grid, region = VoxelGrid(spec.size), Frame.plain(*spec.size).region
        canvas = None
        if self.to_draw:
            canvas = VolumeCanvas.of_scan(shown(values, spec).mean(3), (0, 1), grid, region)
            if not spec.is_scan:
                canvas = replace(canvas, frames=canvas.indices(0))
        return PreparedVolume(values, region, grid, canvas=canvas, was_preprocessed=True)


def _as_scan(opened: Opened, spec: InputSpec) -> ScanFile:
    if isinstance(opened, ScanFile):
        return opened
    if isinstance(opened, FrameStack):
        slices = np.stack([_stored_values(opened.open(n)) for n in range(opened.count)])
        return ScanFile(Volume(np.moveaxis(slices, 3, 0)))
    return ScanFile(volume_of_array(opened, spec.channels))


def _stored_values(picture: Image.Image) -> NDArray[np.generic]:
    if picture.mode != "RGB" and not picture.mode.startswith(("L", "I", "F")):
        raise UserError(f"A slice's mode is {picture.mode}; save the slices as gray or as RGB.")
    return np.atleast_3d(np.asarray(picture))


def _as_frames(opened: Opened) -> FrameStack:
    if isinstance(opened, FrameStack):
        return opened
    if isinstance(opened, ScanFile):
        if opened.placement is not None:
            raise UserError(f"The file is a scan. {NOT_A_CLIP}")
        opened = np.moveaxis(opened.volume.samples, 0, 3)
    frames = frames_of_array(opened)
    return FrameStack(len(frames), lambda index: Image.fromarray(frames[index]))


@contextmanager
def _as_user_error() -> Iterator[None]:
    """Report a volume that does not fit the model as the fault of that volume alone."""
    try:
        yield
    except ModelError as error:
        raise UserError(str(error)) from error
