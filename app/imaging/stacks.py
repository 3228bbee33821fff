"""Many files or frames that make one volume, as the one file that stands for them."""

import io
import re
from collections.abc import Iterable
from pathlib import Path
from zipfile import ZipFile, ZipInfo

import numpy as np

from gradsight.app.errors import UserError, image_too_large
from gradsight.app.imaging.arrays import as_file, samples_of
from gradsight.models.errors import some


def zipped(files: Iterable[tuple[str, bytes]]) -> bytes:
    """Pack files as they are. The same names and contents always give the same bytes."""
    with ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, data in files:
            archive.writestr(ZipInfo(re.sub(r"[\ud800-\udfff]", "_", name)), data)
    return packed.getvalue()


def is_stack(source: object) -> bool:
    """Tell whether it is a folder or a list, which only a volume or a clip can be."""
    is_folder = isinstance(source, str | Path) and Path(source).is_dir()
    return is_folder or isinstance(source, list | tuple)


def stack_file(source: object, max_bytes: int) -> bytes:
    """Pack the files of a folder, or a list of frames, of slices or of a series' files."""
    if isinstance(source, list | tuple):
        slices = [samples for each in source if (samples := samples_of(each)) is not None]
        if slices and len(slices) == len(source):  # No format of pictures holds such values.
            if len(shapes := {each.shape for each in slices}) > 1:
                raise UserError(f"The list's arrays differ in shape: {some(map(str, shapes))}.")
            return as_file(np.stack(slices))
        return zipped((str(place), as_file(each)) for place, each in enumerate(source))
    assert isinstance(source, str | Path)
    folder = Path(source)
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    if not paths:
        raise UserError(f"The folder {folder.name!r} holds no files.")
    if sum(path.stat().st_size for path in paths) > max_bytes:
        raise image_too_large(max_bytes)
    return zipped((path.relative_to(folder).as_posix(), as_file(path)) for path in paths)
