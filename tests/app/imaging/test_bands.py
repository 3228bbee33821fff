import io
import struct

import numpy as np
import pytest
import tifffile
import torch
from imagecodecs import lerc_encode
from PIL import Image

from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.imaging.arrays import as_file
from gradsight.app.imaging.erase import Erasure
from gradsight.app.imaging.reader import ImageReader
from gradsight.app.imaging.sources import spool
from gradsight.models import InputSpec

SAMPLES = np.random.default_rng(0).integers(0, 10_001, (32, 48, 6)).astype(np.uint16)
PLANES = np.ascontiguousarray(SAMPLES.transpose(2, 0, 1))


def reader(channels=6, **keys):
    stated = {"mean": 0, "std": 1, "value_range": (0, 10_000)} | keys
    return ImageReader(InputSpec((32, 48), channels, **stated), 10**7, 10**5)


def tiff(*pages, bigtiff=False, byteorder=None, **options):
    file = io.BytesIO()
    with tifffile.TiffWriter(file, bigtiff=bigtiff, byteorder=byteorder) as writer:
        for page in pages:
            values, own = page if isinstance(page, tuple) else (page, {})
            writer.write(values, **{"photometric": "minisblack"} | options | own)
    return file.getvalue()


def named_by_a_microscope(names):
    metadata = {"axes": "CYX", "Channel": {"Name": list(names)}}
    tifffile.imwrite(file := io.BytesIO(), PLANES, ome=True, metadata=metadata)
    return file.getvalue()


OVERVIEW = (SAMPLES[::2, ::2], {"subfiletype": 1})
MASK = (np.ones((32, 48), bool), {"subfiletype": 4, "photometric": "mask", "planarconfig": None})
FORMS = {
    "interleaved": lambda: tiff(SAMPLES, planarconfig="contig"),
    "planar": lambda: tiff(PLANES, planarconfig="separate"),
    "a page a band": lambda: tiff(PLANES, metadata=None),
    "pages written singly": lambda: tiff(*PLANES),
    "pages of two types": lambda: tiff(PLANES[0], PLANES[1].astype("f4"), *PLANES[2:]),
    "an array with its bands first": lambda: tiff(PLANES),
    "an array with its bands last": lambda: tiff(SAMPLES),
    "lzw": lambda: tiff(SAMPLES, planarconfig="contig", compression="lzw", predictor=True),
    "tiled": lambda: tiff(PLANES, planarconfig="separate", tile=(16, 32), compression="zstd"),
    "float": lambda: tiff(
        SAMPLES.astype("f4"), planarconfig="contig", compression="zlib", predictor=True
    ),
    "big": lambda: tiff(SAMPLES.astype("i4"), planarconfig="contig", bigtiff=True, byteorder=">"),
    "ome": lambda: named_by_a_microscope("abcdef"),
    "overviews": lambda: tiff(SAMPLES, MASK, OVERVIEW, planarconfig="contig", metadata=None),
    "npy": lambda: as_file(np.asfortranarray(PLANES.astype(">f8"))),
    "array": lambda: SAMPLES,
    "tensor": lambda: torch.from_numpy(PLANES.astype("i2")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_bands_at_full_depth(form, tmp_path):
    image = FORMS[form]()
    for given in (image, as_file(image), spool(image, tmp_path / "0")):
        prepared = reader().prepare(given)
        np.testing.assert_allclose(prepared.tensor, PLANES / 10_000, atol=1e-6)
        assert prepared.warnings == ()


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_few_bands_are_not_taken_for_colours_and_alpha(count, dtype):
    samples = (SAMPLES[..., :count] % 256).astype(dtype)
    own = reader(count, value_range=(0, 255), display=0)
    for given in (samples, as_file(samples), tiff(samples.squeeze(), planarconfig="contig")):
        np.testing.assert_allclose(
            own.prepare(given).tensor.permute(1, 2, 0), samples / 255, atol=1e-6
        )


def test_a_colour_model_with_a_range_takes_three_bands_of_floats():
    planes = PLANES[:3].astype("f4")
    for given in (planes, tiff(planes, planarconfig="separate")):
        np.testing.assert_allclose(reader(3).prepare(given).tensor, planes / 10_000, atol=1e-6)


@pytest.mark.parametrize("missing", [-9999, np.nan, float(np.finfo("f4").min)])
def test_missing_samples_are_the_low_end_and_are_named(missing):
    samples = SAMPLES.astype("f4")
    samples[:8] = missing
    file = tiff(samples, planarconfig="contig", extratags=[(42113, 2, 0, f"{missing:.17g}")])
    for given in (file, np.ma.masked_array(SAMPLES, samples != SAMPLES)):
        prepared = reader().prepare(given)
        assert not prepared.tensor[:, :8].any()
        assert [warning[:30] for warning in prepared.warnings] == ["25% of the samples are NaN or "]


@pytest.mark.parametrize(("count", "photometric"), [(1, "minisblack"), (3, "rgb")])
def test_nodata_is_the_low_end_for_a_gray_or_colour_model_too(count, photometric):
    samples = SAMPLES[..., :count].copy()
    samples[:8] = 65535
    file = tiff(samples.squeeze(), photometric=photometric, extratags=[(42113, 2, 0, "65535")])
    prepared = reader(count).prepare(file)
    assert not prepared.tensor[:, :8].any()
    np.testing.assert_allclose(prepared.tensor[:, 8:], PLANES[:count, 8:] / 10_000, atol=1e-6)
    [warning] = prepared.warnings
    assert "nodata" in warning


@pytest.mark.parametrize("layout", ["planes", "interleaved, with a mask for each band"])
def test_lerc_keeps_its_nan(layout):
    planes = PLANES.astype(np.float32)
    planes[2, 3:20, 30:] = np.nan
    if layout == "planes":
        file = tiff(planes, compression="lerc", planarconfig="separate", tile=(32, 32))
    else:  # As GDAL writes it.
        strip = lerc_encode(np.nan_to_num(planes), masks=~np.isnan(planes), planar=True)
        about = {"shape": SAMPLES.shape, "dtype": "float32", "rowsperstrip": 32}
        file = tiff(iter([strip]), compression="lerc", planarconfig="contig", **about)
    prepared = reader(value_range=(-10_000, 10_000)).prepare(file)
    expected = np.nan_to_num((planes + 10_000) / 20_000)
    np.testing.assert_allclose(prepared.tensor, expected, atol=1e-6)
    assert "NaN" in prepared.warnings[0]


def claiming(tags, **options):
    """Make a small file whose header says otherwise."""
    data = bytearray(tiff(SAMPLES, planarconfig="contig", metadata=None, **options))
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        for name, value in tags.items():
            struct.pack_into("<H", data, file.pages.first.tags[name].valueoffset, value)
    return bytes(data)


NAMED = "".join(
    f'<Item name="DESCRIPTION" sample="{n}" role="description">{name}</Item>'
    for n, name in enumerate("bacdef")
)


@pytest.mark.parametrize(
    ("image", "words"),
    [
        (tiff(PLANES[:5], planarconfig="separate"), "has 5 bands, and the model takes 6"),
        (Image.new("RGB", (8, 8)), "has 3 bands, and the model takes 6"),
        (SAMPLES[..., :5], "the model takes 6 bands"),
        (SAMPLES[:6], "first or last"),
        (tiff(SAMPLES[:6]), "first or last"),
        (tiff(SAMPLES, planarconfig="contig")[:-99], "damaged or cut short"),
        (claiming({"ImageLength": 64}, compression="lzw", tile=(16, 16)), "fewer strips or tiles"),
        (as_file(SAMPLES)[:-99], "damaged or cut short"),
        (tiff(PLANES, extratags=[(42112, 2, 0, NAMED)]), "are b, a, c, d, e, f, and the model"),
        (named_by_a_microscope("fedcba"), "are f, e, d, c, b, a, and the model"),
        (named_by_a_microscope("cbadez"), "are c, b, a, d, e, z, and the model"),
        (torch.zeros(32, 48, 6), "as a NumPy array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_could_be_misread_is_refused(image, words):
    with pytest.raises(UserError, match=words):
        reader(band_names=list("abcdef")).prepare(image)


def test_the_limits_are_met_from_the_header():
    with pytest.raises(TooLargeError, match="60,000 bands, and the limit is 2,048"):
        reader().prepare(claiming({"SamplesPerPixel": 60_000}))
    with pytest.raises(TooLargeError, match="200 bands take"):
        reader(200).prepare(claiming({"SamplesPerPixel": 200, "ImageWidth": 3000}))


@pytest.mark.parametrize("preprocessed", [False, True])
@pytest.mark.parametrize("fill", ["mean", "white", "blur", "road"])
def test_erasing_changes_every_band_inside_the_box_alone(fill, preprocessed):
    own = reader(mean=[0.1, 0.2, 0.3, 0.4, 0.5, 0.6], std=0.5)
    before = own.prepare(SAMPLES).tensor
    image = before if preprocessed else SAMPLES
    after = own.prepare(image, erasure=Erasure.of([[8, 4, 20, 12]], fill)).tensor
    changed = (after != before).numpy()
    assert changed[:, 4:12, 8:20].mean() > 0.99
    assert changed.sum() == changed[:, 4:12, 8:20].sum()
    if fill == "mean":
        np.testing.assert_allclose(after[:, 4:12, 8:20], 0, atol=1e-6)


def test_a_colour_cannot_fill_bands():
    with pytest.raises(UserError, match="which bands do not have"):
        reader().prepare(SAMPLES, erasure=Erasure.of([[8, 4, 20, 12]], "red"))


def test_display_picks_the_bands_that_are_drawn():
    shown = reader(display=[4, 0, 2]).picture(SAMPLES).image
    np.testing.assert_allclose(shown, SAMPLES[..., [4, 0, 2]] * 0.0255, atol=0.51)


def test_bands_that_are_scaled_already_are_doubted():
    scaled = SAMPLES / np.float32(10_000)
    assert "may have been scaled already" in reader().prepare(scaled).warnings[0]
    scaled[0, 0] = np.nan
    assert "may have been scaled already" in reader().prepare(scaled).warnings[1]
    assert reader().prepare(SAMPLES.astype(np.float32)).warnings == ()
