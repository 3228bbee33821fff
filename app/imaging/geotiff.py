"""Where a GeoTIFF lies on the earth, and writing a map that lies in the same place."""

import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from gradsight.app.imaging.formats import identify
from gradsight.app.imaging.tiff import GDAL_NODATA

#: TIFF tags as their code, type, count and value. They hold for any image with the same pixels.
Georeference = list[tuple[int, int, int, Any]]

# Tie points, a matrix, or rational polynomials.
_PLACING = (33922, 34264, 50844)
# The pixels' scale, and the keys that name the coordinate system, with their numbers and texts.
_DESCRIBING = (33550, 34735, 34736, 34737)
_ORIENTATION, _ASCII = 274, 2


def georeference_in(data: bytes) -> Georeference | None:
    """Read a GeoTIFF's tags. Any other file has none, and nor has one that is to be turned."""
    if identify(data) != "TIFF":
        return None
    from tifffile import TiffFile  # It is slow to import, and other formats do without it.

    with suppress(Exception), TiffFile(io.BytesIO(data)) as file:  # The pixels may still be good.
        tags = file.pages.first.tags
        if any(code in tags for code in _PLACING) and tags.valueof(_ORIENTATION, 1) == 1:
            found = (tags[code] for code in (*_PLACING, *_DESCRIBING) if code in tags)
            return [(t.code, int(t.dtype), t.count, np.asarray(t.value).tolist()) for t in found]
    return None


def geotiff_bytes(
    strips: Iterator[NDArray[np.float32]], size: tuple[int, int], georeference: Georeference
) -> bytes:
    """Write one band from strips of rows, all but the last of one height. NaN is its nodata."""
    from tifffile import imwrite

    first, file = next(strips), io.BytesIO()
    # tifffile refuses text beyond ASCII, which the names of coordinate systems may hold.
    tags = [
        (code, kind, count, value.encode() if isinstance(value, str) else value, True)
        for code, kind, count, value in (*georeference, (GDAL_NODATA, _ASCII, 0, "nan"))
    ]
    imwrite(
        file,
        (isal_zlib.compress(strip.tobytes(), 1) for strip in chain([first], strips)),
        shape=size[::-1],
        dtype=np.float32,
        photometric="minisblack",
        compression="zlib",
        rowsperstrip=len(first),
        metadata=None,
        software="Gradsight",
        extratags=tags,
    )
    return file.getvalue()
