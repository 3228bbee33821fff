"""The shortcuts that large photos take give what the long way gives."""

import hashlib
import io

import httpx2
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw

from gradsight.app.calls.remote import RemoteBackend, Service
from gradsight.app.errors import UserError
from gradsight.app.imaging.arrays import as_quick_file
from gradsight.app.imaging.decode import Picture, decode, from_pillow
from gradsight.app.imaging.erase import Erasure
from gradsight.app.imaging.sources import spool
from gradsight.app.samples import SAMPLES
from gradsight.models import InputSpec

PHOTO = Image.open(SAMPLES["coffee"]).resize((1203, 1001))
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def as_from_a_phone(picture):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    picture.save(file, "JPEG", exif=exif, icc_profile=PROFILE if picture.mode == "RGB" else None)
    return file.getvalue()


@pytest.mark.parametrize("compress", [True, False])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_loaded_photos_file_keeps_its_pixels_turn_and_profile(mode, compress):
    loaded = Image.open(io.BytesIO(as_from_a_phone(PHOTO.convert(mode))))
    loaded.load()
    file = as_quick_file(loaded, compress=compress)
    assert Image.open(io.BytesIO(file)).info.get("icc_profile") == loaded.info.get("icc_profile")
    assert decode(file).image.size == (1001, 1203)
    assert decode(file) == from_pillow(loaded)


@pytest.mark.parametrize("image", [PHOTO, np.asarray(PHOTO)], ids=["PIL", "array"])
def test_a_photo_in_a_batch_has_the_digest_that_releases_stored_for_it(image, tmp_path):
    """Replays and rechecks find their images by it. It is that of Pillow's fastest PNG."""
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 1
    Image.fromarray(np.asarray(PHOTO)).save(file, "PNG", exif=exif, compress_level=1)
    digest = spool(image, tmp_path / "0").file_digest()
    assert digest == hashlib.sha256(file.getvalue()).digest()


def test_a_draft_is_the_upright_photo_at_half_its_size():
    file = as_from_a_phone(PHOTO.resize((1200, 1000)))
    draft, whole = decode(file, draft=480).image, decode(file).image
    assert draft.size == (500, 600)
    assert np.abs(np.asarray(draft, int) - np.asarray(whole.resize(draft.size))).mean() < 2


@pytest.mark.parametrize("box", [(301, 200, 700, 803), (1000, 0, 1203, 1001), (0, 990, 1203, 1001)])
def test_road_continues_a_ramp_into_any_hole(box):
    """A ramp solves the equations. At a border across it they level off, so it lies along that."""
    across = np.broadcast_to(np.linspace(20, 220, 1203), (1001, 1203))
    ramp = np.full_like(across, 90) if box[0] == 1000 else across
    pixels = ramp.round().astype(np.uint8)
    photo = Picture(Image.fromarray(pixels).convert("RGB"))
    erased = np.asarray(Erasure.of([box], "road").applied(photo, InputSpec()).image, int)
    assert np.abs(erased - pixels[..., None]).max() <= 4


@pytest.mark.parametrize(("most_bytes", "formats"), [(10**7, ["TIFF"]), (10**6, ["TIFF", "PNG"])])
def test_a_local_server_gets_raw_pixels_if_it_takes_so_many(most_bytes, formats):
    sent = []

    def answer(request):
        body = request.read()
        sent.append("PNG" if b"\x89PNG" in body[:500] else "TIFF")
        if len(body) > most_bytes:
            return httpx2.Response(413, json={"detail": "Too large."})
        return httpx2.Response(422, json={"detail": "It arrived."})

    client = httpx2.Client(base_url="http://localhost", transport=httpx2.MockTransport(answer))
    with pytest.raises(UserError, match="It arrived"):
        RemoteBackend(Service(client), None).explain(Image.new("RGB", PHOTO.size), {})
    assert sent == formats


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "I;16"])
def test_a_spooled_photo_is_the_file_that_numpy_writes(mode, tmp_path):
    photo, file = PHOTO.convert("L" if mode == "I;16" else "RGB").convert(mode), io.BytesIO()
    photo.info.clear()
    np.save(file, np.asarray(photo))
    assert spool(photo, tmp_path / "0").path.read_bytes() == file.getvalue()


@pytest.mark.parametrize(
    "write",
    [
        lambda picture: picture.image.paste("red", (0, 0, 9, 9)),
        lambda picture: ImageDraw.Draw(picture.image).line((0, 0, 9, 9), "red"),
        lambda picture: picture.image.putpixel((0, 0), (255, 0, 0)),
        lambda picture: picture.image.thumbnail((9, 9)),
        lambda picture: Erasure.of(b"[[0, 0, 9, 9]]", "mean").applied(picture, InputSpec(size=32)),
    ],
)
def test_a_callers_photo_is_not_changed_through_the_picture_that_shares_its_pixels(write):
    photo = PHOTO.copy()
    write(from_pillow(photo))
    assert photo == PHOTO.copy()
