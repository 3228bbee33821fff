"""DICOM's display pipeline, on files made here."""

import io
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_windowing

from gradsight.app.errors import TooLargeError, UnsupportedFormatError, UserError
from gradsight.app.imaging.decode import decode


def tags(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset


def scan(samples, photometric="MONOCHROME2", dtype="u2", **values):
    samples = np.array(samples, dtype)
    dataset = tags(SOPClassUID=uid.SecondaryCaptureImageStorage, SOPInstanceUID="1.2.3")
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(samples, photometric, 8 * samples.itemsize, generate_instance_uid=False)
    dataset.update(values)
    return dataset


def encode(dataset):
    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()


def shown(dataset):
    picture = decode(encode(dataset))
    return np.asarray(picture.image)[0, :, 0].tolist(), " ".join(picture.warnings)


def table(descriptor, entries, kind="US"):
    item = Dataset()
    item.add_new("LUTDescriptor", "SS" if descriptor[1] < 0 else "US", descriptor)
    item.add_new("LUTData", kind, entries)
    return [item]


def test_the_window_applies_after_the_rescale():
    window = {"WindowCenter": 40, "WindowWidth": 256}
    ct = scan([[0, 936, 1036, 1191, 3000]], RescaleSlope=1, RescaleIntercept=-1024, **window)
    assert shown(ct) == ([0, 0, 100, 255, 255], "")


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_window_functions_agree_with_pydicom(function):
    dataset = scan([range(90, 110)], WindowCenter=100, WindowWidth=9, VOILUTFunction=function)
    expected = apply_windowing(dataset.pixel_array, dataset)[0] / 257
    assert np.abs(shown(dataset)[0] - expected).max() <= 0.51


def test_monochrome1_is_inverted():
    dataset = scan([[0, 55, 255]], "MONOCHROME1", WindowCenter=128, WindowWidth=256)
    assert shown(dataset)[0] == [255, 200, 0]


@pytest.mark.parametrize("hottest", [2000, 4095])
def test_without_a_window_the_stored_bits_are_the_range(hottest):
    dataset = scan([[0, 819, 3276, hottest]], BitsStored=12, HighBit=11)
    assert shown(dataset)[0][:3] == [0, 51, 204]


@pytest.mark.parametrize(
    "dataset",
    [
        scan([[-1000, 0, 400]], dtype="i2"),
        scan([[0, 30_000, 60_000]], RescaleSlope=1, RescaleIntercept=-1024),
        scan([[10, 2000, 4000]]),
    ],
    ids=["signed", "rescaled", "12 bits in 16"],
)
def test_without_a_window_other_values_need_a_range(dataset):
    with pytest.raises(UserError, match="--input value_range="):
        shown(dataset)


def test_8_bit_gray_without_a_window_is_left_as_it_is():
    assert shown(scan([[10, 20]], dtype="u1")) == ([10, 20], "")


def test_the_first_of_several_windows_and_frames_is_reported():
    dataset = scan([[[7, 9]], [[0, 0]]], WindowCenter=[128, 5], WindowWidth=[256, 2])
    levels, warnings = shown(dataset)
    assert levels == [7, 9]
    assert "only the first" in warnings
    assert "2 windows" in warnings


def test_a_lookup_table_takes_the_place_of_the_window():
    voi = table([3, 10, 12], [0, 819, 4095])
    assert shown(scan([[5, 11, 300]], VOILUTSequence=voi))[0] == [0, 51, 255]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.integers(1, 700),
    st.integers(-300, 300),
    st.sampled_from(["list", "words", "bytes"]),
    st.sampled_from(["top level", "frame", "modality"]),
    st.booleans(),
)
def test_an_8_bit_table_on_deep_pixels_never_wraps(count, first, storage, place, implicit):
    random = np.random.default_rng(count)
    entries = random.integers(0, 256, count).tolist()
    pixels = [-32768, 32767, *random.integers(-400, 1100, 30).tolist()]
    stored = {
        "list": (entries, "US"),
        "words": (np.array(entries, "<u2").tobytes(), "OW"),
        "bytes": (bytes(entries + [0] * (count % 2)), "OW"),
    }
    items = table([count, first, 8], *stored[storage])
    places = {
        "top level": {"VOILUTSequence": items},
        "frame": {
            "SharedFunctionalGroupsSequence": [
                tags(FrameVOILUTSequence=[tags(VOILUTSequence=items)])
            ]
        },
        "modality": {"ModalityLUTSequence": items, "WindowCenter": 128, "WindowWidth": 256},
    }
    looked_up = [entries[min(max(pixel - first, 0), count - 1)] for pixel in pixels]
    dataset = scan([pixels], dtype="i2", **places[place])
    if implicit:
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    assert shown(dataset) == (looked_up, "")


def test_a_table_starts_below_zero_if_the_rescale_goes_there_though_the_pixels_are_unsigned():
    voi = table([3, 2**16 - 1000, 8], [10, 20, 30])
    ct = scan([[0, 25, 900]], BitsStored=12, HighBit=11, VOILUTSequence=voi)
    ct.update({"RescaleSlope": 1, "RescaleIntercept": -1024})
    ct.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    assert shown(ct)[0] == [10, 20, 30]
    high = scan([[0, 2**16 - 999, 65535]], VOILUTSequence=voi)
    assert shown(high)[0] == [10, 20, 30]


def test_a_table_that_contradicts_its_descriptor():
    levels, warnings = shown(scan([[0, 1]], VOILUTSequence=table([2, 0, 8], [819, 4095])))
    assert levels == [51, 255]
    assert "declares 8 bits an entry but uses 12" in warnings
    with pytest.raises(UserError, match="2 of its 9 entries"):
        shown(scan([[0, 1]], VOILUTSequence=table([9, 0, 16], [0, 1])))


@pytest.mark.parametrize(
    ("photometric", "shape", "levels", "warns"),
    [
        ("MONOCHROME2", "IDENTITY", [0, 55], False),
        ("MONOCHROME2", "INVERSE", [255, 200], True),
        ("MONOCHROME1", "INVERSE", [255, 200], False),
        ("MONOCHROME1", "IDENTITY", [255, 200], True),
    ],
)
def test_either_attribute_inverts_and_both_invert_once(photometric, shape, levels, warns):
    found, warnings = shown(scan([[0, 55]], photometric, "u1", PresentationLUTShape=shape))
    assert found == levels
    assert ("disagree" in warnings) == warns


def test_a_presentation_table_spans_the_window():
    last = table([3, 0, 12], [4095, 819, 0])
    dataset = scan([[0, 100, 200]], WindowCenter=100, WindowWidth=50, PresentationLUTSequence=last)
    assert shown(dataset)[0] == [255, 51, 0]


def test_a_window_of_width_1_is_a_threshold():
    dataset = scan([[99, 100, 101]], WindowCenter=100, WindowWidth=1)
    assert shown(dataset)[0] == (apply_windowing(dataset.pixel_array, dataset)[0] / 257).tolist()


@pytest.mark.parametrize(
    "rescale", [{"RescaleIntercept": -50}, {"RescaleIntercept": -50, "RescaleSlope": None}]
)
def test_half_a_rescale_still_applies(rescale):
    assert shown(scan([[50, 60]], WindowCenter=128, WindowWidth=256, **rescale))[0] == [0, 10]


def test_angiography_is_windowed_as_stored():
    dataset = scan([[0, 1]], dtype="u1", ModalityLUTSequence=table([2, 0, 16], [7, 9000]))
    dataset.SOPClassUID = uid.XRayAngiographicImageStorage
    assert shown(dataset) == ([0, 1], "")


def test_a_palette_in_segments_has_one_scale_for_all_of_its_colours():
    dataset = scan([[0, 1]], "PALETTE COLOR", dtype="u1")
    for colour in ("Red", "Green", "Blue"):
        dataset.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [3, 0, 16])
        segment = np.array([0, 3, 257, 2570, 65535], "<u2").tobytes()
        dataset.add_new(f"Segmented{colour}PaletteColorLookupTableData", "OW", segment)
    assert shown(dataset) == ([1, 10], "")


def test_an_8_bit_palette_on_deep_pixels_never_wraps():
    dataset = scan([[1, 257, 999]], "PALETTE COLOR")
    for color in "Red", "Green", "Blue":
        dataset.add_new(f"{color}PaletteColorLookupTableDescriptor", "US", [300, 0, 8])
        dataset.add_new(
            f"{color}PaletteColorLookupTableData", "OW", bytes(n // 2 for n in range(300))
        )
    assert shown(dataset) == ([0, 128, 149], "")


@pytest.mark.parametrize(
    ("photometric", "levels"), [("MONOCHROME2", [0, 0.25, 1]), ("MONOCHROME1", [1, 0.75, 0])]
)
def test_a_value_range_is_in_rescaled_units_and_replaces_the_window(photometric, levels):
    window = {"WindowCenter": [40, 0], "WindowWidth": [80, 9]}
    ct = scan([[12, 262, 1012]], photometric, RescaleSlope=2, RescaleIntercept=-1024, **window)
    picture = decode(encode(ct), value_range=(-1000, 1000))
    assert picture.levels.tolist() == [levels]
    assert picture.warnings == ()


def test_a_value_range_leaves_plain_8_bit_pixels_alone():
    picture = decode(encode(scan([[10, 20]], dtype="u1")), value_range=(0, 4095))
    assert picture.levels is None
    assert np.asarray(picture.image)[0, :, 0].tolist() == [10, 20]
    assert "8 bits a sample" in picture.warnings[0]


def test_an_enhanced_file_keeps_its_settings_in_functional_groups():
    shared = tags(PixelValueTransformationSequence=[tags(RescaleSlope=2, RescaleIntercept=-100)])
    frame = tags(FrameVOILUTSequence=[tags(WindowCenter=128, WindowWidth=256)])
    dataset = scan(
        [[50, 100]],
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=[frame],
    )
    assert shown(dataset) == ([0, 100], "")


@pytest.mark.parametrize(
    ("photometric", "red"), [("RGB", [255, 0, 0]), ("YBR_FULL", [76, 85, 255])]
)
def test_colour(photometric, red):
    picture = decode(encode(scan([[red, red]], photometric, "u1")))
    assert np.abs(np.asarray(picture.image) - [255, 0, 0]).max() <= 1


def test_palette_colour():
    dataset = scan([[0, 1]], "PALETTE COLOR", "u1")
    for color, entries in {"Red": [255, 0], "Green": [0, 100], "Blue": [0, 255]}.items():
        dataset.add_new(f"{color}PaletteColorLookupTableDescriptor", "US", [2, 0, 16])
        table = (np.array(entries) * 257).astype("<u2").tobytes()
        dataset.add_new(f"{color}PaletteColorLookupTableData", "OW", table)
    assert np.asarray(decode(encode(dataset)).image).tolist() == [[[255, 0, 0], [0, 100, 255]]]


def test_a_preamble_that_looks_like_tiff_and_no_preamble_at_all():
    dataset = scan([[10, 20]], dtype="u1")
    dual = b"II*\0" + encode(dataset)[4:]
    del dataset.file_meta
    dataset.preamble = None
    bare = io.BytesIO()
    dataset.save_as(bare, implicit_vr=True)
    for data in dual, bare.getvalue():
        assert np.asarray(decode(data).image)[0, :, 0].tolist() == [10, 20]


def test_the_size_is_checked_before_the_pixels_are_read():
    with pytest.raises(TooLargeError, match="60000 x 60000"):
        decode(encode(scan([[0]], Rows=60_000, Columns=60_000)))


def test_every_cut_is_refused():
    data = encode(scan([range(20)]))
    for length in range(132, len(data), 7):
        with pytest.raises(UserError, match="cut short"):
            decode(data[:length])


@pytest.mark.parametrize(
    ("syntax", "cause"),
    [
        (uid.MPEG2MPML, "MPEG2"),
        (uid.JPEG2000, "JPEG 2000"),
        (uid.DeflatedExplicitVRLittleEndian, "Deflated"),
    ],
)
def test_a_compression_that_cannot_be_read_is_named(syntax, cause):
    dataset = scan([[0, 1]], PixelData=encapsulate([b"not an image"]))
    dataset.file_meta.TransferSyntaxUID = syntax
    with pytest.raises(UnsupportedFormatError, match=f"{cause}.*decompress"):
        decode(encode(dataset))


def test_without_the_extra_the_message_names_it(monkeypatch):
    data = encode(scan([[0, 1]]))
    monkeypatch.setitem(sys.modules, "pydicom", None)
    monkeypatch.delitem(sys.modules, "gradsight.app.imaging.dicom", raising=False)
    with pytest.raises(UnsupportedFormatError, match=r"gradsight\[dicom\]"):
        decode(data)
