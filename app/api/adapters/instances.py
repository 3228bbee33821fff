"""An instance in JSON: an image file in base64 or a preprocessed array, and perhaps a target."""

import base64
import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.imaging.png import png_bytes
from gradsight.models import InputSpec

_IMAGE_KEYS = ("data", "body", "b64", "image", "image_bytes")
_FORMS = 'give {"data": BASE64_OR_ARRAY}, with a "target" if you like'
_WIDEST = 4  # Times the range of preprocessed values. Noise stays inside it, and 0 to 255 does not.

_ENCODED = {"type": "string", "contentEncoding": "base64", "description": "An image file."}
_ARRAY = {
    "type": "array",
    "items": {"type": "array"},
    "description": "Preprocessed, [C][H][W]. It goes to the network as it is, so pixels from 0 to "
    "1 that were never normalised give wrong answers.",
}
INSTANCE_SCHEMA = {
    "type": "object",
    "properties": {
        "data": {"anyOf": [_ENCODED, _ARRAY]},
        "target": {"type": ["integer", "string"], "description": "The prediction if left out."},
    },
    "required": ["data"],
    "examples": [{"data": base64.b64encode(png_bytes(Image.new("L", (8, 8), "gray"))).decode()}],
}


@dataclass(frozen=True)
class Instance:
    image: bytes | Tensor
    target: str | int | None = None


def read_json(body: bytes, spec: InputSpec, most_instances: int) -> Any:
    """Parsed JSON takes up to 30 times its text, so its values are counted first."""
    rows = spec.channels * (spec.size[0] + 1) + 16
    containers, values = body.count(b"[") + body.count(b"{"), body.count(b",")
    if containers > most_instances * rows or values > most_instances * rows * spec.size[1]:
        raise TooLargeError(
            f"The JSON holds more values than {most_instances} of this model's {_shape(spec)} "
            "inputs; send fewer instances, or image files in base64."
        )
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise UserError(f"The body is not JSON ({error}); send it as UTF-8 JSON.") from None


def read_instance(given: Any, spec: InputSpec) -> Instance:
    if not isinstance(given, dict):
        return Instance(_image(given, spec))
    if unknown := given.keys() - {*_IMAGE_KEYS, "target", "key"}:
        raise UserError(f"Unknown key {min(unknown)[:100]!r}; {_FORMS}.")
    images = [given[key] for key in _IMAGE_KEYS if key in given]
    if len(images) != 1:
        raise UserError(f"An instance has one image, and this has {len(images)}; {_FORMS}.")
    target = given.get("target")
    if target is not None and type(target) not in (int, str):
        raise UserError("The target must be a class's index or its label.")
    return Instance(_image(images[0], spec), target)


def _image(given: Any, spec: InputSpec) -> bytes | Tensor:
    if isinstance(given, dict) and given.keys() == {"b64"}:
        given = given["b64"]
    if isinstance(given, list):
        return _tensor(given, spec)
    if not isinstance(given, str):
        raise UserError(f"The image is neither base64 nor an array; {_FORMS}.")
    try:
        return _from_base64(given)
    except ValueError:
        raise UserError("The image is not base64; encode the file's bytes.") from None


def _from_base64(text: str) -> bytes:
    """Also in lines, in the URL-safe alphabet, without its padding, or as a data URL."""
    if text.startswith("data:"):
        text = text.partition(",")[2]
    bare = text.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
    return base64.b64decode(bare + b"=" * (-len(bare) % 4), altchars=b"-_", validate=True)


def _tensor(given: list[Any], spec: InputSpec) -> Tensor:
    try:
        cells = np.array(
            given, dtype=object
        )  # NumPy's own choice would pad strings to the longest.
        numeric = set(map(type, cells.flat)) <= {int, float}
        values = cells.astype(np.float64) if numeric else None
    except (ValueError, OverflowError, RuntimeError):
        values = None
    if values is None:
        raise UserError(f"The array must hold only numbers, in the shape {_shape(spec)}.")
    if list(values.shape) != _shape(spec):
        raise UserError(
            f"The array's shape is {list(values.shape)}, and the model takes {_shape(spec)}; "
            "preprocess the image, or send its file in base64."
        )
    usual = max(max(abs(m), abs(1 - m)) / s for m, s in zip(spec.mean, spec.std, strict=True))
    if not math.isfinite(largest := float(np.abs(values).max())) or largest > _WIDEST * usual:
        raise UserError(
            f"The array reaches {largest:g}, and a preprocessed image stays within ±{usual:.3g}; "
            "normalise it, or send the image's file in base64."
        )
    return torch.from_numpy(values.astype(np.float32))


def _shape(spec: InputSpec) -> list[int]:
    return [spec.channels, *spec.size]
