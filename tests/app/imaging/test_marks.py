"""Labels that are burnt into a scan, and the mark that Gradsight puts on its own maps."""

import io

import numpy as np
import pytest
from PIL import Image

from gradsight.app.errors import UserError
from gradsight.app.imaging.decode import decode
from gradsight.app.imaging.draw import Canvas
from gradsight.app.imaging.png import is_marked_as_map
from gradsight.models import Region


def saved(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("values", [(0, 2**12), (0, 2**14), (32000, 36096)])
@pytest.mark.parametrize(("rows", "ink"), [(2, 60000), (16, 40000), (60, 65535)])
def test_no_label_hides_that_a_scan_uses_few_of_its_bits(values, rows, ink):
    scan = np.random.default_rng(0).integers(*values, (64, 64), np.uint16)
    scan[:rows] = ink
    with pytest.raises(UserError, match="fewer bits"):
        decode(saved(Image.fromarray(scan)))


def test_a_dark_photo_uses_its_whole_range():
    photo = (65535 * np.linspace(0, 1, 4096) ** 4).astype(np.uint16).reshape(64, 64)
    shown = np.asarray(decode(saved(Image.fromarray(photo))).image)
    assert (shown[..., 0] == np.rint(photo / 257)).all()


@pytest.mark.parametrize("draw", [Canvas.overlay, Canvas.heatmap])
def test_a_map_is_marked_each_time_that_pillow_saves_it(draw):
    photo = Image.new("RGB", (8, 8))
    picture = draw(Canvas.of(photo, Region(0, 0, 8, 8)), np.eye(4, dtype="f4"), signed=False)
    assert is_marked_as_map(saved(picture))
    assert is_marked_as_map(saved(picture))
    assert not is_marked_as_map(saved(photo))
