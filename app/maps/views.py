"""The maps of an image's second views, as a batch saves them."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradsight.app.imaging.draw import Canvas
from gradsight.app.imaging.volumes.canvas import VolumeCanvas

AnyCanvas = Canvas | VolumeCanvas
_Attributions = Mapping[str, NDArray[np.float32]]


def view_overlays(attributions: _Attributions, views: Mapping[str, AnyCanvas]) -> Image.Image:
    """Draw the views side by side, each under the signed sum of its channels' attributions."""
    overlays = [
        view.overlay(attributions[name].sum(0), signed=True) for name, view in views.items()
    ]
    size = sum(each.width for each in overlays), max(each.height for each in overlays)
    sheet, left = Image.new("RGB", size), 0
    for overlay in overlays:
        sheet.paste(overlay, (left, 0))
        left += overlay.width
    return sheet


def view_values(attributions: _Attributions, views: Mapping[str, AnyCanvas]) -> bytes:
    """Write the views' attributions as a NumPy archive."""
    arrays: dict[str, Any] = {name: attributions[name] for name in views}
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()
