"""The pictures to paste: from what a caller gives, by way of what travels, to patches."""

import base64
import binascii
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from gradsight.app.analyses.findings.changes import MOST_PATCH_PIXELS, MOST_PATCHES, Patch
from gradsight.app.analyses.findings.pictures import pixels_of
from gradsight.app.datasets import list_folder
from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.imaging.arrays import as_file
from gradsight.app.imaging.decode import decode
from gradsight.app.imaging.draw import npy_bytes
from gradsight.app.imaging.reader import ImageReader
from gradsight.app.options.whatif import MOST_PASTE_BYTES
from gradsight.app.stores.single import fetched
from gradsight.explain.geometry import UnitBox
from gradsight.models import InputSpec
from gradsight.models.inputs.bands import as_samples

_TOO_LARGE = "What is to be pasted is too large"


def paste_content(given: Any) -> bytes:
    """Turn a picture, a list of them or a folder into a JSON list of files in base64."""
    if isinstance(given, str | os.PathLike) and Path(given).is_dir():
        given = [item.file for item in list_folder(Path(given)).images]
    pictures = given if isinstance(given, list | tuple) else [given]
    _check_count(pictures)
    content = json.dumps(
        [base64.b64encode(as_file(fetched(each))).decode() for each in pictures]
    ).encode()
    if len(content) > MOST_PASTE_BYTES:
        raise TooLargeError(f"{_TOO_LARGE} a file; crop it, or scale it down.")
    return content


def patches_in(content: bytes | Sequence[str], at: UnitBox | None, spec: InputSpec) -> list[Patch]:
    """Decode one picture's file, or a list as `paste_content` and `stored_patches` make it."""
    files, patches, room = _files(content), [], MOST_PATCH_PIXELS
    _check_count(files)
    for number, data in enumerate(files, 1):
        name = "The picture to paste" if len(files) == 1 else f"Picture {number} of those to paste"
        try:
            image, bands = (
                _read_bands(data, room, spec) if spec.has_bands else (_read(data, room, spec), None)
            )
        except TooLargeError:
            raise TooLargeError(
                f"{_TOO_LARGE}: over {MOST_PATCH_PIXELS:,} pixels; crop it, or scale it down."
            ) from None
        except UserError as error:
            raise UserError(f"{name} cannot be read. {error}") from None
        if image.mode == "RGBA" and not image.getchannel("A").getbbox():
            raise UserError(f"{name} is wholly transparent, so it would change nothing.")
        room -= image.width * image.height
        patches.append(Patch.of(image, at).model_copy(update={"bands": bands}))
    return patches


def _read(data: bytes, room: int, spec: InputSpec) -> Image.Image:
    managed, value_range = spec.color_management, spec.shared_range
    return decode(
        data, max_pixels=room, color_management=managed, value_range=value_range, keep_alpha=True
    ).image


def _read_bands(data: bytes, room: int, spec: InputSpec) -> tuple[Image.Image, bytes]:
    """Read bands as an image's are read. Pixels of NaN or nodata in every band are transparent."""
    picture = ImageReader(spec, len(data), room // math.ceil(spec.channels / 3)).picture(data)
    if picture.bands and (missing := picture.bands.missing(picture.bands.samples)) is not None:
        picture.image.putalpha(Image.fromarray(~missing.all(-1)))
    return picture.image, npy_bytes(as_samples(pixels_of(picture, spec), spec))


def stored_patches(content: bytes | Sequence[str], patches: Sequence[Patch]) -> list[str]:
    """Give the patches of this content as a run stores them. Bands keep their own files."""
    files = _files(content) if patches[0].bands else [patch.picture for patch in patches]
    return [base64.b64encode(file).decode() for file in files]


def _files(content: bytes | Sequence[str]) -> list[bytes]:
    if isinstance(content, bytes) and not content.lstrip().startswith(b"["):
        return [content]
    try:
        texts = json.loads(content) if isinstance(content, bytes) else content
        return [base64.b64decode(text, validate=True) for text in texts]
    except (ValueError, TypeError, RecursionError, binascii.Error):
        raise UserError("paste must be a picture, or a JSON list of pictures in base64.") from None


def _check_count(pictures: Sequence[object]) -> None:
    if not 0 < len(pictures) <= MOST_PATCHES:
        raise UserError(
            f"There are {len(pictures):,} pictures to paste; give from 1 to {MOST_PATCHES}."
        )
