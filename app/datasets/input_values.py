"""The option `inputs` as it travels: JSON from each input's name to its value, or else a table.

A view in that JSON is a data URL, so that no request can name a file on a server.
"""

import base64
import hashlib
import io
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gradsight.app.datasets.files import MAX_TOTAL_BYTES, AnnotationFile
from gradsight.app.errors import UserError
from gradsight.app.imaging.arrays import Array, as_file, is_array, npy_in, samples_of
from gradsight.models.inputs.further import numbers_in
from gradsight.models.inputs.volumes.nifti import is_nifti_image

#: A row or a JSON answer holds this many numbers of one input at most.
MOST_SHOWN = 4096
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
_FIRST_PAIR = re.compile(r"[^\s,={]{1,200}\s*=")
_NEXT_PAIR = re.compile(r",(?= ?[^\s,=]{1,200} ?=)")


def inputs_content(given: Any) -> bytes:
    """Turn a mapping, `age=61,side=b.png`, JSON, a DataFrame or a path into the option's bytes."""
    if isinstance(given, bytes):  # It may have been downloaded, so it names no file here.
        return given
    if hasattr(given, "to_dict") and getattr(given, "ndim", None) == 1:  # A DataFrame's row.
        given = given.to_dict()
    if hasattr(given, "to_json"):
        given = given.reset_index() if given.index.name not in (None, *given.columns) else given
        return str(given.to_json(orient="records", double_precision=15)).encode()
    folder = Path()
    if isinstance(given, os.PathLike) or (isinstance(given, str) and _is_path(given)):
        folder, file = Path(given).parent, AnnotationFile(str(given), Path(given), MAX_TOTAL_BYTES)
        given = file.read()
    if isinstance(given, str | bytes):
        content = given.encode() if isinstance(given, str) else given
        if (given := values_in(content)) is None:
            return content
    if not isinstance(given, Mapping):
        raise UserError(
            f'inputs is a {type(given).__name__}; give each value by its name, as in {{"age": 61}}.'
        )
    values = {name: _portable(name, value, folder) for name, value in given.items()}
    return json_of(values)


def json_of(values: Mapping[str, Any]) -> bytes:
    """Write values that may be arrays or tensors."""
    return json.dumps(values, default=_listed).encode()


def values_in(content: bytes) -> dict[str, Any] | None:
    """Read the values by name, from JSON or from `age=61,sex=1`. A table gives None."""
    try:
        pairs = json.loads(content, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        text = content.decode(errors="replace").strip()
        if "\n" in text or not _FIRST_PAIR.match(text):
            return None
        parts = (pair.partition("=") for pair in _NEXT_PAIR.split(text))
        pairs = tuple((name.strip(), value.strip()) for name, _, value in parts)
    if not isinstance(pairs, tuple) or any(isinstance(value, tuple) for _, value in pairs):
        return None
    if len(values := dict(pairs)) < len(pairs):
        raise UserError("inputs has one name twice; give each once.")
    return values


def data_url(file: bytes) -> str:
    return f"data:;base64,{base64.b64encode(file).decode()}"


def view_in(name: str, value: Any) -> bytes | None:
    """Give the image file that a value holds, if it is a data URL."""
    if not isinstance(value, str) or not (start := _DATA_URL.match(value)):
        return None
    try:
        return base64.b64decode(value[start.end() :], validate=True)
    except ValueError:
        raise UserError(f"The input {name} is a data URL whose base64 is damaged.") from None


def without_array_file(name: str, value: Any) -> Any:
    """Give the array that a value holds as a data URL, and any other value as it is."""
    array = npy_in(view_in(name, value) or b"")
    return value if array is None else array


def shown_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Give the values for a row or an answer, with a digest for an image or a very long list."""

    def shown(name: str, value: Any) -> Any:
        data = view_in(name, value)
        if data is None and np.size(value) > MOST_SHOWN:
            data = json.dumps(value).encode()
        return value if data is None else f"sha256:{hashlib.sha256(data).hexdigest()}"

    return {name: shown(name, value) for name, value in values.items()}


def _is_path(text: str) -> bool:
    return os.path.isfile(text) or not (text.lstrip().startswith(("{", "[")) or "=" in text)  # noqa: PTH113


def _portable(name: str, value: Any, folder: Path) -> Any:
    """Give what may be an image as a data URL, and any other value as it is."""
    if isinstance(value, str) and numbers_in(value) is None and os.path.isfile(folder / value):  # noqa: PTH113
        value = folder / value
    if is_array(value):
        file = _array_file(value)
        return value if file is None else data_url(file)
    if not (isinstance(value, Path | bytes | Image.Image) or is_nifti_image(value)):
        return value
    try:
        return data_url(as_file(value))
    except UserError as error:
        raise type(error)(f"The input {name}: {error}") from error


def _array_file(array: Array) -> bytes | None:
    """Write an array that may be an image's samples. Only the model knows whether it is a view.

    A float tensor is none, since it counts as preprocessed.
    """
    if samples_of(array) is not None:
        return as_file(array)
    if array.ndim < 2 or not str(array.dtype).endswith(("uint8", "uint16")):
        return None
    if array.ndim > 2:
        return as_file(array)
    np.save(file := io.BytesIO(), np.asarray(array))  # As a picture, it could not be a matrix.
    return file.getvalue()


def _listed(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise UserError(f"inputs has a {type(value).__name__}; give numbers, or an image.")
    return value.tolist()
