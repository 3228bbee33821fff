"""Scans and clips as a network's input, against torch's and nibabel's own operations."""

import warnings

import nibabel
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nibabel import orientations
from PIL import Image
from torch import nn

from gradsight.explain import GradCAM
from gradsight.models import InputSpec, Model, ModelError, load_model
from gradsight.models.inputs.preprocessing import preprocess
from support.volumes import ORIENTATIONS

SCAN = {"size": (6, 8, 10), "channels": 1, "orientation": "stored", "resize": "squash"}


def noise(*shape):
    return np.random.default_rng(0).normal(40, 300, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("interpolation", "mode"),
    [("bilinear", "trilinear"), ("nearest", "nearest-exact"), ("box", "area")],
)
def test_squashing_equals_torchs_interpolation(interpolation, mode):
    spec = InputSpec(**SCAN, intensity="stored", interpolation=interpolation)
    for shape in np.random.default_rng(1).integers(1, 30, (12, 3)):
        values = noise(*shape)
        expected = F.interpolate(torch.from_numpy(values)[None, None], spec.size, mode=mode)[0]
        for order in "CF":
            found = preprocess(np.asarray(values, order=order), spec)[0]
            torch.testing.assert_close(found, expected, atol=0.01, rtol=0)


def test_every_orientation_is_turned_as_nibabel_turns_it():
    image = nibabel.Nifti1Image(noise(5, 6, 7), np.diag([-1.0, 2, 3, 1]))
    for codes in ORIENTATIONS:
        turn = orientations.ornt_transform(*map(orientations.axcodes2ornt, ("LAS", codes)))
        expected = image.as_reoriented(turn).get_fdata()
        keys = {"size": expected.shape, "orientation": codes, "intensity": "stored"}
        np.testing.assert_array_equal(preprocess(image, InputSpec(**SCAN | keys))[0][0], expected)


def test_a_spacing_resamples_and_then_crops_and_pads_around_the_centre():
    image = nibabel.Nifti1Image(values := noise(8, 6, 5), np.diag([0.5, 1, 4, 1]))
    keys = {"orientation": "RAS", "resize": "none", "spacing": 1, "intensity": "stored"}
    found, region = preprocess(image, InputSpec(**SCAN | keys))
    even = F.interpolate(torch.from_numpy(values)[None, None], (4, 6, 20), mode="trilinear")[0]
    torch.testing.assert_close(found, F.pad(even, (-5, -5, 1, 1, 1, 1)), atol=0.01, rtol=0)
    assert (region.origin, region.sides) == ((1.25, -1, -2), (2.5, 8, 12))


def test_each_intensity_follows_its_formula():
    values = noise(6, 8, 10).astype(np.int16) * (noise(6, 8, 10)[::-1] > 0)
    low, high = np.percentile(values, (5, 95))
    inside = values[values != 0]
    cases = [
        ({"value_range": (-100, 300)}, ((values + 100) / 400).clip(0, 1)),
        ({"intensity": "minmax"}, (values - values.min()) / np.ptp(values)),
        ({"intensity": "minmax", "percentiles": (5, 95)}, np.interp(values, (low, high), (0, 1))),
        ({"intensity": "zscore"}, (values - values.mean()) / values.std()),
        ({"intensity": "zscore_nonzero"}, (values - inside.mean()) / inside.std() * (values != 0)),
        ({"intensity": "stored", "mean": 40, "std": 200}, (values - 40) / 200),
    ]
    for keys, expected in cases:
        found = preprocess(values, InputSpec(**SCAN, **keys))[0][0]
        np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=str(keys))


def test_a_clips_frames_are_spread_over_it_and_treated_as_pictures():
    clip = np.random.default_rng(0).integers(0, 256, (12, 20, 30, 3), np.uint8)
    each = InputSpec((8, 8), mean=0.4, std=0.2)
    expected = torch.stack(
        [preprocess(Image.fromarray(clip[n]), each)[0] for n in (1, 4, 7, 10)], 1
    )
    for axis in (3, 1, 0):
        found = preprocess(np.moveaxis(clip, 3, axis), InputSpec((4, 8, 8), mean=0.4, std=0.2))[0]
        assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({}, "intensity"),
        ({"intensity": "zscore", "value_range": (0, 1)}, "intensity"),
        ({"intensity": "zscore", "resize": "none"}, "spacing"),
        ({"intensity": "zscore", "resize": "crop"}, "resize"),
        ({"intensity": "zscore", "orientation": "RLS"}, "orientation"),
        ({"intensity": "zscore", "flip": "vertical"}, "flip"),
        ({"intensity": "zscore", "size": (8, 8)}, "orientation"),
        ({"channels": 4, "orientation": None, "mean": 0, "std": 1}, "intensity"),
    ],
)
def test_keys_that_do_not_suit_a_scan_are_refused(keys, named):
    with pytest.raises(ModelError, match=f"input's {named} is"):
        InputSpec(**SCAN | keys)


def test_a_scan_is_not_taken_for_a_clip():
    with pytest.raises(ModelError, match="state a value_range"):
        preprocess(noise(6, 8, 10), InputSpec((6, 8, 10), 1))


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_an_exported_network_takes_scans(suffix, tmp_path):
    layers = [nn.Conv3d(4, 5, 3, padding=1), nn.ReLU(), nn.MaxPool3d(2), nn.Conv3d(5, 2, 1)]
    network, images = nn.Sequential(*layers).eval(), torch.randn(2, 4, 6, 8, 10)
    path = tmp_path / f"model{suffix}"
    if suffix == ".pt2":
        torch.export.save(torch.export.export(network, (images,)), path)
    else:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(network, (images,), path, dynamo=False)
    with pytest.raises(ModelError, match="For scans, state"):
        load_model(path, task="segmentation")
    keys = {"orientation": "RAS", "resize": "squash", "intensity": "zscore"}
    model = load_model(path, task="segmentation", input=keys)
    assert (model.input.channels, model.input.size) == (4, (6, 8, 10))
    torch.testing.assert_close(model.network(images), network(images).mean((2, 3, 4)))
    cam = GradCAM(model.ask(images[0]).network)(images[:1], 0)
    assert cam.shape == (1, 1, 6, 8, 10)


@pytest.mark.parametrize("form", [dict, InputSpec, "manifest"])
def test_a_size_and_a_value_range_are_enough_for_scans(form, tmp_path):
    keys = {"size": [6, 8, 10], "channels": 1, "mean": 0.5, "std": 0.25, "value_range": [0, 200]}
    network = nn.Sequential(nn.Conv3d(1, 2, 1)).eval()
    if form == "manifest":
        exported = torch.export.export(network, (torch.zeros(2, 1, 6, 8, 10),))
        torch.export.save(exported, tmp_path / "unet.pt2")
        lines = "".join(f"{key} = {value}\n" for key, value in keys.items())
        (tmp_path / "unet.toml").write_text(f'checkpoint = "unet.pt2"\n[input]\n{lines}')
        model = load_model(tmp_path / "unet.toml", task="segmentation")
    else:
        model = Model(network, task="segmentation", input=form(**keys))
        assert load_model(model.save(tmp_path)).input == model.input
    assert not model.input.guessed
    values = np.random.default_rng(0).uniform(0, 200, (6, 8, 10))
    wanted = torch.from_numpy((values / 200 - 0.5) / 0.25).float()[None]
    torch.testing.assert_close(model.preprocess(values)[0], wanted)
    scan = nibabel.Nifti1Image(values[::-1, ::-1], np.diag([-1, -1, 5, 1]))
    with pytest.warns(UserWarning, match="this LPS scan was given to it as RAS"):
        torch.testing.assert_close(model.preprocess(scan)[0], wanted)


def test_a_saved_segmenter_keeps_its_scans_preprocessing(tmp_path):
    keys = {"size": (6, 8, 10), "orientation": "LPS", "resize": "none", "spacing": (1, 1, 2.5)}
    network = nn.Sequential(nn.Conv3d(2, 3, 3, padding=1)).eval()
    model = Model(network, task="segmentation", input=keys | {"intensity": "zscore"})
    assert (model.input.channels, model.input.mean, model.input.guessed) == (2, (0, 0), False)
    loaded = load_model(model.save(tmp_path))
    assert loaded.input == model.input
    assert any(type(layer) is nn.Conv3d for layer in loaded.network.modules())
    images = torch.randn(1, 2, 6, 8, 10)
    torch.testing.assert_close(loaded.network(images), network(images).mean((2, 3, 4)))
