"""Transforms, masks and graphs whose faults would give a plausible answer."""

import random

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from gradsight.app import predict
from gradsight.app.samples import SAMPLES
from gradsight.models import Model, ModelError, load_model
from gradsight.models.networks.onnx import data_files
from support.exports import exported

CAT = Image.open(SAMPLES["cat"]).convert("RGB")
SQUASHED = transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()])


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(392, 2)).eval()


@pytest.mark.parametrize(
    ("applies", "step"),
    [
        (lambda x: x.height > x.width, transforms.ColorJitter(0.3)),
        (lambda x: min(x.size) > 800, transforms.RandomCrop(800)),
        (lambda x: min(x.size) < 64, transforms.RandomCrop(64, pad_if_needed=True)),
    ],
)
def test_a_step_that_is_random_on_some_sizes_is_refused_and_named(applies, step):
    with pytest.raises(ModelError, match=f"is random: {type(step).__name__}"):
        Model(classifier(), transform=lambda x: SQUASHED(step(x) if applies(x) else x))


def test_a_step_that_is_random_on_no_tried_size_is_refused_on_the_image():
    jitter = transforms.ColorJitter(0.3)
    model = Model(classifier(), transform=lambda x: SQUASHED(jitter(x) if x.width == 77 else x))
    with pytest.raises(ModelError, match="is random: ColorJitter"):
        model.preprocess(CAT.resize((77, 50)))


def test_a_step_after_the_random_code_is_not_blamed():
    random.seed(0)
    flip = Image.Transpose.FLIP_LEFT_RIGHT
    with pytest.raises(ModelError, match="is random: its own code"):
        Model(
            classifier(),
            transform=lambda x: SQUASHED(x.transpose(flip) if random.random() < 0.05 else x),
        )


class TakesBytes(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = classifier()

    def forward(self, images):
        return self.layers(images.permute(0, 3, 1, 2).float() / 255)


@pytest.fixture(scope="module")
def bytes_graph(tmp_path_factory):
    path = tmp_path_factory.mktemp("bytes") / "net.onnx"
    torch.onnx.export(TakesBytes(), (torch.zeros(1, 16, 16, 3).byte(),), path, dynamo=False)
    return path


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
class TestAGraphThatTakesBytes:
    @pytest.mark.parametrize(
        "stated",
        [
            {"input": {"resize": "squash"}},
            {"transform": lambda x: np.asarray(x.resize((16, 16), Image.Resampling.BILINEAR))},
        ],
    )
    def test_it_is_given_levels(self, bytes_graph, stated):
        expected = classifier()(SQUASHED(CAT)[None]).max().item()
        found = predict(CAT, load_model(bytes_graph, **stated))
        assert found[0].value == pytest.approx(expected, abs=1e-5)

    @pytest.mark.parametrize(
        "stated",
        [{"input": {"mean": 0.5, "std": 0.5, "resize": "squash"}}, {"transform": SQUASHED}],
    )
    def test_other_values_are_refused(self, bytes_graph, stated):
        with pytest.raises(ModelError, match="takes bytes from 0 to 255"):
            load_model(bytes_graph, **stated)


def test_a_graphs_external_weights_are_among_its_files(tmp_path):
    path = exported(classifier(), tmp_path / "net.onnx", (1, 3, 16, 16))
    assert data_files(path) == []
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    assert data_files(path) == [tmp_path / "weights.bin"]


@pytest.mark.parametrize(("side", "remedy"), [((20, 20), "transform give"), (16, "to one size")])
def test_a_transform_that_does_not_fit_a_graph_is_told_so(tmp_path, side, remedy):
    free = {"input_names": ["x"], "dynamic_axes": {"x": {2: "h", 3: "w"}}} if side == 16 else {}
    path = exported(classifier(), tmp_path / "net.onnx", (1, 3, 16, 16), **free)
    transform = transforms.Compose([transforms.Resize(side), transforms.ToTensor()])
    with pytest.raises(ModelError, match=remedy):
        load_model(path, transform=transform)


class Pools(nn.Module):
    def forward(self, images):
        return images.tanh().mean((2, 3)) + images.amax((2, 3)) + images.sum((2, 3))


@pytest.mark.slow
def test_a_graph_that_reduces_over_axes_is_saved(tmp_path):
    network = nn.Sequential(classifier()[0], Pools()).eval()
    path = exported(network, tmp_path / "net.onnx", (1, 3, 16, 16), opset_version=18)
    load_model(path, transform=SQUASHED).save(tmp_path / "saved")
    images = torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(load_model(tmp_path / "saved").network(images), network(images))
