import numpy as np
import pytest
import torch
from torch import nn

from gradsight.models import InputSpec, Model, ModelError, load_model
from gradsight.models.inputs.normalisation import as_input, as_pixels
from gradsight.models.inputs.preprocessing import preprocess
from gradsight.models.inputs.stated import adjusted, input_keys

RANGES = [[0, 10_000], [-1, 1], [200, 320], [0, 65_535], [-30, 0]]
KEYS = {
    "size": [12, 16],
    "channels": 5,
    "mean": [0.1, 0.2, 0.3, 0.4, 0.5],
    "std": [0.5, 0.4, 0.3, 0.2, 0.1],
    "resize": "squash",
    "value_range": RANGES,
    "band_names": ["red", "ndvi", "heat", "height", "radar"],
    "display": ["heat", 1, 0],
}
SPEC = InputSpec(**KEYS)


def network(channels=5):
    torch.manual_seed(0)
    layers = nn.Conv2d(channels, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4, 2)).eval()


def scene(height=12, width=16):
    levels = np.random.default_rng(0).random((height, width, 5))
    low, high = np.array(RANGES).T
    return levels, low + levels * (high - low)


@pytest.mark.parametrize("axis", [0, 2])
def test_each_band_has_its_own_range_mean_and_std(axis):
    levels, samples = scene()
    tensor, _ = preprocess(np.moveaxis(samples, 2, axis), SPEC)
    expected = (levels - KEYS["mean"]) / KEYS["std"]
    np.testing.assert_allclose(tensor.permute(1, 2, 0), expected, atol=1e-5)
    np.testing.assert_allclose(as_input(as_pixels(tensor.numpy(), SPEC), SPEC), tensor, atol=1e-5)


def test_bands_are_resized_as_torch_resizes_floats():
    levels, samples = scene(30, 50)
    planes = torch.from_numpy((levels - KEYS["mean"]) / KEYS["std"]).permute(2, 0, 1)[None]
    expected = nn.functional.interpolate(planes, (12, 16), mode="bilinear", antialias=True)
    np.testing.assert_allclose(preprocess(samples, SPEC)[0], expected[0], atol=1e-4)


def test_a_flag_states_what_a_manifest_does():
    flag = (
        "size=12,16,channels=5,mean=0.1,0.2,0.3,0.4,0.5,std=0.5,0.4,0.3,0.2,0.1,resize=squash,"
        "value_range=[[0,10000],[-1,1],[200,320],[0,65535],[-30,0]],"
        "band_names=red,ndvi,heat,height,radar,display=heat,1,0"
    )
    stated = adjusted(InputSpec(224, mean=0.5, std=0.5), input_keys(flag))
    assert stated == SPEC
    assert stated.displayed == [2, 1, 0]


@pytest.mark.parametrize(
    "change",
    [
        {"value_range": RANGES[:3]},
        {"value_range": [[1, 0]] * 5},
        {"display": [0, 1]},
        {"display": [0, 1, 5]},
        {"display": "blue"},
        {"band_names": ["a"] * 5},
        {"channel_order": "bgr"},
    ],
    ids=str,
)
def test_a_wrong_key_is_named(change):
    with pytest.raises(ModelError, match=f"The input's {next(iter(change))} is"):
        InputSpec(**KEYS | change)


@pytest.mark.parametrize(
    ("shape", "cause"), [((12, 16, 4), "takes 5 bands"), ((5, 9, 5), "first or last")]
)
def test_a_wrong_or_ambiguous_shape_is_refused(shape, cause):
    with pytest.raises(ModelError, match=cause):
        preprocess(np.zeros(shape), SPEC)


def test_a_saved_model_keeps_its_bands(tmp_path):
    model = Model(network(), ["land", "water"], input=KEYS)
    loaded = load_model(model.save(tmp_path))
    assert loaded.input == model.input
    tensor = loaded.preprocess(scene()[1])[0][None]
    torch.testing.assert_close(loaded.network(tensor), model.network(tensor))


def test_a_mean_in_the_files_units_is_refused():
    for stated in (KEYS | {"mean": 1353}, InputSpec(**KEYS | {"mean": 1353})):
        with pytest.raises(ModelError, match="low end off"):
            Model(network(), input=stated)


def test_a_transform_cannot_make_bands():
    with pytest.raises(ModelError, match="cannot hold bands"):
        Model(network(), transform=lambda picture: torch.zeros(5, 12, 16))
