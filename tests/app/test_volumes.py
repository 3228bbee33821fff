"""One scan or clip: how its file is read, and where its map lands."""

import base64
import gzip
import io

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from pydicom import Dataset

from gradsight.app import explain, predict
from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.imaging.arrays import as_file
from support.volumes import (
    ORIENTATIONS,
    SHAPE,
    SPACING,
    as_nifti,
    clip_model,
    dicom_bytes,
    dicom_slices,
    scan_model,
    spotted,
    spotted_clip,
    write_series,
    zip_of,
)

ASKED = {"method": "input_x_gradient", "target": "spot", "sign": "positive"}


@pytest.fixture(scope="module")
def model():
    return scan_model()


@pytest.fixture(scope="module")
def in_ras(model):
    return explain(as_nifti(spotted()), model, **ASKED)


def loaded(found):
    return nibabel.Nifti1Image.from_bytes(gzip.decompress(found.to_nifti()))


def canonical(found):
    return nibabel.as_closest_canonical(loaded(found))


def series_zip(slices):
    return zip_of({f"scan/{n}.dcm": dicom_bytes(each) for n, each in enumerate(slices)})


def test_a_spots_map_lands_on_its_own_voxels_in_all_48_orientations(model, in_ras):
    for orientation in ORIENTATIONS:
        scan = as_nifti(spotted(), orientation)
        found = explain(gzip.compress(scan.to_bytes()), model, **ASKED)
        spot = scan.get_fdata() == 1000
        values = np.nan_to_num(found.aligned)
        brightest = values >= np.sort(values, None)[-spot.sum()]
        np.testing.assert_array_equal(brightest, spot, orientation)
        np.testing.assert_array_equal(loaded(found).get_fdata(), found.aligned)
        np.testing.assert_array_equal(loaded(found).affine, scan.affine)
        assert found.volume.orientation == orientation
        assert found.warnings == []
    # Apart from the slices' numbers, people see the same, however the file is stored.
    assert found.heatmap.tobytes() == in_ras.heatmap.tobytes()


def test_voxels_that_the_model_did_not_see_are_nan(in_ras):
    # 16 voxels of 1.5 mm cover the middle 24 of the scan's 27 mm from foot to head.
    assert in_ras.region.front == pytest.approx(0.5)
    narrow = explain(as_nifti(spotted()), scan_model(size=(10, 16, 16)), **ASKED)
    assert np.isnan(narrow.aligned).all((0, 1)).tolist() == [True] * 2 + [False] * 5 + [True] * 2


def test_nifti_scaling_qform_units_and_second_version(model, in_ras):
    scaled = nibabel.Nifti1Image(2 * spotted() + 50, as_nifti(spotted()).affine)
    scaled.header.set_slope_inter(0.5, -25)
    only_qform = as_nifti(spotted(), "PIL")
    only_qform.set_qform(only_qform.affine, "scanner")
    only_qform.set_sform(None, 0)
    in_metres = nibabel.Nifti2Image(spotted(), np.diag([*np.divide(SPACING, 1000), 1]))
    in_metres.header.set_xyzt_units("meter")
    swapped = nibabel.Nifti1Image(spotted(), scaled.affine, scaled.header.as_byteswapped())
    for scan in (scaled, only_qform, in_metres, swapped):
        found = explain(scan.to_bytes(), model, **ASKED)
        np.testing.assert_allclose(found.map, in_ras.map, atol=1e-6)
        np.testing.assert_allclose(loaded(found).affine, scan.affine, atol=1e-6)


def test_a_fourth_axis_is_the_channels():
    values = np.stack([spotted(), 0 * spotted()], -1)
    found = explain(as_nifti(values, "LSA"), scan_model(channels=2, std=0.5), **ASKED)
    assert found.aligned.shape == (24, 9, 14)
    assert [band.share for band in found.bands] == [1, 0]


def test_a_dicom_series_is_stacked_by_position_and_its_map_lies_on_it(model, in_ras, tmp_path):
    slices = dicom_slices(spotted())
    folder = write_series(tmp_path / "series", slices)
    (folder / "notes.txt").write_text("contrast")
    for source in (folder, series_zip(slices), sorted(folder.glob("IM*")), enhanced(slices)):
        found = explain(source, model, **ASKED)
        assert found.aligned.shape == (14, 9, 24)
        np.testing.assert_allclose(canonical(found).affine, canonical(in_ras).affine, atol=1e-4)
        np.testing.assert_allclose(canonical(found).get_fdata(), in_ras.aligned, atol=1e-6)
    np.testing.assert_allclose(loaded(found).get_qform(), loaded(found).get_sform(), atol=1e-4)


def enhanced(slices):
    def group(keyword, source, *names):
        settings, holder = Dataset(), Dataset()
        settings.update({name: source.get(name) for name in names})
        setattr(holder, keyword, [settings])
        return holder

    whole, first = Dataset(), slices[0]
    whole.file_meta, whole.SOPClassUID = first.file_meta, first.SOPClassUID
    shared = group("PlaneOrientationSequence", first, "ImageOrientationPatient")
    shared.update(group("PixelMeasuresSequence", first, "PixelSpacing"))
    whole.SharedFunctionalGroupsSequence, whole.PerFrameFunctionalGroupsSequence = [shared], []
    for each in slices:
        own = group("PlanePositionSequence", each, "ImagePositionPatient")
        own.update(
            group("PixelValueTransformationSequence", each, "RescaleSlope", "RescaleIntercept")
        )
        whole.PerFrameFunctionalGroupsSequence.append(own)
    whole.set_pixel_data(np.stack([each.pixel_array for each in slices]), "MONOCHROME2", 16)
    return dicom_bytes(whole)


def test_slices_that_are_no_volume_are_refused(model):
    slices = sorted(dicom_slices(spotted()), key=lambda each: each.ImagePositionPatient[1])
    cases = {
        "not evenly spaced": slices[:5] + slices[6:],
        "lie in one place": slices * 2,
        "of 2 series": slices + dicom_slices(spotted(), "1.2.4"),
        "one DICOM slice": slices[:1],
    }
    for reason, files in cases.items():
        with pytest.raises(UserError, match=reason):
            predict(series_zip(files), model)
    files = {str(number): dicom_bytes(each) for number, each in enumerate(slices)}
    with pytest.raises(UserError, match="cut short"):  # Without its end slice, it has no gap.
        predict(zip_of(files | {"0": files["0"][:500]}), model)


def test_the_map_of_a_tilted_series_follows_each_slices_position(model):
    slices = sorted(dicom_slices(spotted()), key=lambda each: each.ImagePositionPatient[1])
    for number, each in enumerate(slices):
        each.ImagePositionPatient[2] += number / 2
    found = explain(series_zip(slices), model, **ASKED)
    assert found.warnings == ["The gantry is tilted by 18 degrees, which was not corrected."]
    corners = nibabel.affines.apply_affine(loaded(found).affine, [(n, 0, 0) for n in range(14)])
    positions = [each.ImagePositionPatient for each in slices]
    np.testing.assert_allclose(corners * (-1, -1, 1), positions, atol=1e-4)
    # ITK takes no sform with a shear. Without a qform, it would put the map at the origin.
    qform, code = loaded(found).get_qform(coded=True)
    assert code == 1
    np.testing.assert_allclose(qform[:, 1:], loaded(found).affine[:, 1:], atol=1e-4)
    np.testing.assert_allclose(qform[:3, 0], (0, -np.hypot(SPACING[1], 0.5), 0), atol=1e-4)


@pytest.mark.parametrize("fields", [{"xyzt_units": 255}, {"quatern_b": 0.8, "quatern_c": 0.8}])
def test_a_header_is_read_despite_a_field_that_nibabel_does_not_need(model, in_ras, fields):
    scan = as_nifti(spotted())
    scan.set_qform(scan.affine, "scanner")
    for name, value in fields.items():
        scan.header[name] = value
    np.testing.assert_array_equal(explain(scan.to_bytes(), model, **ASKED).aligned, in_ras.aligned)


def test_a_tiff_stacks_channels_are_where_it_says():
    def tiff(values, **options):
        tifffile.imwrite(file := io.BytesIO(), values, **options)
        return file.getvalue()

    model, imagej = scan_model(channels=2, std=0.5), {"imagej": True, "metadata": {"axes": "ZCYX"}}
    values = np.random.default_rng(0).integers(0, 1000, (2, 5, 8, 9), np.uint16)
    as_deep_as_it_has_channels = values[:, :2]
    stack = tiff(as_deep_as_it_has_channels.swapaxes(0, 1), **imagej)
    for file, array in ((tiff(values), values), (stack, as_deep_as_it_has_channels)):
        assert predict(file, model) == predict(array, model)
    with pytest.raises(UserError, match="has 5 channel"):
        predict(tiff(values, **imagej), model)


def test_frames_that_may_be_in_two_orders_are_refused():
    def clip(*names):
        files = map(as_file, spotted_clip()[5:])
        return zip_of({f"{name}.png": file for name, file in zip(names, files, strict=False)})

    model = clip_model()
    for names in (
        ("t0.25", "t0.50", "t1.00"),
        ("1.2.9", "1.2.10", "1.2.11"),
        ("0-59", "1-00", "1-01"),
    ):
        assert predict(clip(*names), model) == predict(clip(1, 2, 3), model)
    with pytest.raises(UserError, match=r"'t0.5.png' and 't0.25.png' may come first"):
        predict(clip("t0.25", "t0.5", "t0.75"), model)
    with pytest.raises(UserError, match="may be of several clips or channels"):
        predict(clip("v1_1", "v1_2", "v1_3", "v2_1", "v2_2"), model)


def test_arrays_and_tensors(model, in_ras):
    upright = as_nifti(spotted(), "SPR")
    stored = scan_model(orientation="stored", spacing="stored")
    array = np.asarray(upright.dataobj)
    expected = explain(upright, stored, **ASKED).aligned
    tifffile.imwrite(stack := io.BytesIO(), array, photometric="minisblack")
    for source in (array, array[None], torch.from_numpy(array.copy()), stack.getvalue()):
        found = explain(source, stored, **ASKED)
        np.testing.assert_array_equal(found.aligned, expected)
    assert "does not say how it lies" in predict(array, model).warnings[0]
    with pytest.raises(UserError, match="no place in a scanner"):
        found.to_nifti()
    tensor = model.preprocess(upright)[0]
    for source in (tensor, tensor[None]):
        np.testing.assert_allclose(explain(source, model, **ASKED).map, in_ras.map, atol=1e-6)


def test_scans_as_their_own_libraries_hold_them(model, in_ras):
    pair = nibabel.Nifti1Pair(spotted(), as_nifti(spotted()).affine)
    for scan in (pair, dicom_slices(spotted())):
        np.testing.assert_allclose(explain(scan, model, **ASKED).map, in_ras.map, atol=1e-6)
    whole = explain(spotted(), model, **ASKED)
    np.testing.assert_array_equal(explain(list(spotted()), model, **ASKED).map, whole.map)
    with pytest.raises(UserError, match="differ in shape"):
        explain([spotted()[0], spotted()[0].T], model)


def test_a_segmenters_mask_and_area_are_on_the_files_voxels():
    model, scan = (
        scan_model("segmentation", spacing="stored", size=(9, 14, 24)),
        as_nifti(spotted(), "ILA"),
    )
    found = predict(scan, model)
    np.testing.assert_array_equal(found.mask, scan.get_fdata() == 1000)
    explained = explain(scan, model, method="gradient")
    assert (explained.target.label, explained.target.area) == ("spot", 5 * 3 * 2)
    np.testing.assert_array_equal(explained.aligned > 0, found.mask)


def test_a_regression_is_explained():
    found = explain(as_nifti(spotted()), scan_model("regression"), method="gradcam", target="spot")
    assert spotted()[np.unravel_index(np.nanargmax(found.aligned), SHAPE)] == 1000


def test_a_clip_in_every_form(tmp_path):
    model, frames = clip_model(), spotted_clip()
    pictures = [Image.fromarray(frame) for frame in frames]
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"frame_{number}.png")  # By name, 10 would come before 2.
    pictures[0].save(animation := io.BytesIO(), "PNG", save_all=True, append_images=pictures[1:])
    cine = dicom_slices(spotted())[0]
    cine.set_pixel_data(frames, "RGB", 8)
    files = animation.getvalue(), dicom_bytes(cine)
    expected = explain(frames, model, **ASKED)
    for source in (tmp_path, pictures, *files, torch.tensor(frames).movedim(3, 1)):
        np.testing.assert_array_equal(explain(source, model, **ASKED).map, expected.map)
    assert expected.aligned.shape == (12, 24, 32)
    assert frames[np.unravel_index(expected.aligned.argmax(), (12, 24, 32))].min() == 255
    slices = expected.slices()
    assert (slices.indices, slices.strengths) == ([1, 4, 7, 10], [0, 0, 1, 0])


@pytest.mark.parametrize("orientation", ["RAS", "PIL"])
def test_slices_have_their_true_proportions_and_the_viewers_turn(model, orientation):
    found = explain(as_nifti(spotted(), orientation), model, **ASKED)
    extents = np.multiply(SHAPE, SPACING)
    # The spot is to the patient's right, at the back, and above the middle.
    centre = np.array([16.5, 4.5, 6]) / SHAPE
    expected = {
        "axial": ("RALP", extents[0] / extents[1], 1 - centre[0], 1 - centre[1]),
        "coronal": ("RSLI", extents[0] / extents[2], 1 - centre[0], 1 - centre[2]),
        "sagittal": ("ASPI", extents[1] / extents[2], 1 - centre[1], 1 - centre[2]),
    }
    assert found.slices().plane == "axial"
    for slices in map(found.slices, range(3)):
        edges, aspect, x, y = expected[slices.plane]
        assert slices.edges == edges
        assert slices.width / slices.height == pytest.approx(aspect, abs=0.01)
        assert np.nanmax(found.aligned.take(slices.indices[slices.best], slices.axis)) > 0
        row, column = divmod(slices.best, slices.columns)
        for png in (slices.image_png, slices.heatmap_png):
            sheet = np.asarray(Image.open(io.BytesIO(base64.b64decode(png))))
            cell = sheet[row * slices.height :, column * slices.width :][
                : slices.height, : slices.width
            ]
            down, across = np.argwhere(cell > 0.7 * cell.max()).mean(0) / cell.shape
            assert (across, down) == pytest.approx((x, y), abs=0.03)


def test_the_overlay_shows_only_slices_that_have_some_of_the_map(in_ras):
    # Its three rows are 320 pixels to 27 mm, and the spot is a few voxels long on each axis.
    sheet = np.asarray(in_ras.heatmap)
    assert sheet.shape[0] == sum(round(320 * mm / 27) + 26 for mm in (21, 27, 27))
    assert in_ras.overlay.size == in_ras.heatmap.size
    cells = [cell for row in np.split(sheet, [275, 621]) for cell in np.split(row, 3, 1)]
    assert all(cell.max() > 100 for cell in cells[::3])
    flat = explain(as_nifti(0 * spotted()), scan_model(), **ASKED)
    assert flat.overlay.width == in_ras.overlay.width // 3


def test_a_volume_past_the_limit_is_refused_from_its_header(model):
    header = as_nifti(spotted()).header.copy()
    header.set_data_shape((1024, 1024, 1024))
    with pytest.raises(TooLargeError, match=r"1024 x 1024 x 1024 voxels.*GRADSIGHT_MAX_VOXELS"):
        predict(gzip.compress(header.binaryblock), model)


def test_what_does_not_fit_is_refused_with_its_reason(model):
    scan, photo = as_nifti(spotted()).to_bytes(), Image.new("RGB", (9, 9))
    cases = [
        (scan[:-100], model, {}, "cut short"),
        (gzip.compress(scan)[:-8] + bytes(8), model, {}, "damaged"),
        (gzip.compress(b"text" * 200), model, {}, "the file is gzip"),
        (nibabel.Nifti1Image(spotted(), None).to_bytes(), model, {}, "neither an sform nor"),
        (b"NRRD0004\n", model, {}, "the file is NRRD. Convert it"),
        (photo, model, {}, "one picture"),
        (as_nifti(np.stack([spotted()] * 2, -1)), model, {}, "has 2 channel"),
        (torch.zeros(1, 5, 5, 5), model, {}, "counts as preprocessed"),
        (scan, model, {"erase": [[0, 0, 2, 2]]}, "does not apply to volumes"),
        (scan, scan_model("segmentation"), {"box": [0, 0, 2, 2]}, "does not apply to a volume"),
        (scan, clip_model(), {}, "state a value_range"),
    ]
    for source, asked, options, reason in cases:
        with pytest.raises(ValueError, match=reason):
            explain(source, asked, **ASKED, **options)
