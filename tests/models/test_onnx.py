import copy
import io
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torchvision import transforms

from gradsight.app import evaluate, explain
from gradsight.explain import Auto, GradCAM, Gradient, compute_gradients
from gradsight.explain.methods.base import METHODS
from gradsight.models import Model, ModelError, load_model
from gradsight.models.networks.graph import Function
from gradsight.models.networks.onnx import operators
from support import relative_error
from support.exports import ARCHITECTURES, exported, small
from support.loading import SIZELESS, load_sized
from support.networks import tiny_cnn
from support.pretend_gpu import pretend_gpu
from support.service import photo
from support.tasks import seeded

IMAGES = torch.randn(4, 3, 64, 64, generator=torch.Generator().manual_seed(1))
SMALL = IMAGES[..., :16, :16].clone()
TARGETS = [0, 1, 2, 3]
FREE = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 2: "height", 3: "width"}}}


class Around(nn.Module):
    """A convolution, any function, and a head."""

    def __init__(self, function=torch.relu):
        super().__init__()
        self.function = function
        self.conv, self.head = nn.Conv2d(3, 4, 3, padding=1), nn.LazyLinear(4)

    def forward(self, images):
        return self.head(self.function(self.conv(images)).flatten(1))


def around(function):
    def build():
        network = Around(function)
        network(SMALL[:1])
        return network

    return seeded(build)


@pytest.fixture
def export(tmp_path):
    return lambda network, shape=(1, 3, 16, 16), **options: exported(
        network, tmp_path / "net.onnx", shape, **options
    )


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return exported(tiny_cnn(), tmp_path_factory.mktemp("onnx") / "tiny.onnx", (1, 3, 16, 16))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the map is all zero")
@pytest.mark.parametrize(
    ("name", "dynamo"), [*((name, False) for name in ARCHITECTURES), ("convnext", True)]
)
def test_an_export_of_one_image_gives_the_originals_batch_and_maps(export, name, dynamo):
    original = small(name)
    network = load_sized(export(original, (1, 3, 64, 64), dynamo=dynamo)).network
    torch.testing.assert_close(network(IMAGES), original(IMAGES), atol=1e-4, rtol=1e-3)
    for method, limit in ((Gradient, 1e-3), (Auto, 0.05)):
        found, expected = (method(each)(IMAGES, TARGETS) for each in (network, original))
        assert (found - expected).abs().max() < limit


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vit", "torchvision_vit"])
def test_an_export_of_several_images_takes_any_number(export, name):
    original = small(name)
    network = load_sized(export(original, (3, 3, 64, 64))).network
    torch.testing.assert_close(network(IMAGES), original(IMAGES), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("options", [{"opset_version": 20}, {"opset_version": 11, **FREE}])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: F.interpolate(x, (9, 21), mode="bilinear", align_corners=True),
        lambda x: F.interpolate(x, (23, 23)).flip(3)[..., 1::2, :],
        lambda x: F.max_pool2d(F.relu6(3 * x), 3, 2, ceil_mode=True),
        lambda x: F.gelu(F.layer_norm(x, (16,))),
        lambda x: x.mean((2, 3), keepdim=True).squeeze(-1).squeeze(-1),
        lambda x: torch.ones(3, 16) @ F.pad(x, (1, 2)),
        lambda x: x - x.mean(),  # In a batch, this would mix the images.
        lambda x: x.reshape(1, -1).softmax(1) * 100,
    ],
)
def test_each_image_of_a_batch_has_the_gradient_that_it_has_alone(export, function, options):
    original = around(function)
    network = load_model(export(original, **options), input={"size": 16, **SIZELESS}).network
    alone = [compute_gradients(original, image[None], [1]) for image in SMALL]
    assert relative_error(compute_gradients(network, SMALL, [1] * 4), torch.cat(alone)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(METHODS))
def test_every_method_gives_the_originals_map(tiny, name):
    picture, model = Image.open(io.BytesIO(photo(size=(16, 16)))), load_sized(tiny)
    original = Model(tiny_cnn(), input=model.input)
    found, expected = (explain(picture, each, method=name).map for each in (model, original))
    assert np.corrcoef(found.ravel(), expected.ravel())[0, 1] > 0.9


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the map is all zero")
def test_layers_keep_their_names(export):
    original = small("resnet")
    network = load_sized(export(original, (1, 3, 64, 64))).network
    for layer in ("layer2", "layer3.0.act1"):
        found, expected = (GradCAM(x, layer=layer)(IMAGES, TARGETS) for x in (network, original))
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_a_channels_last_graph_with_a_softmax_is_explained_by_its_logits(export):
    """With 16 channels of 16 by 16 cells, no shape tells where the channels are."""
    plain = seeded(
        lambda: nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(16, 4),
        )
    )

    class ChannelsLast(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = plain[0], plain[4]

        def forward(self, images):
            cells = self.conv(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).relu()
            return self.head(cells.mean((1, 2))).softmax(1)

    network = load_sized(export(ChannelsLast(), (1, 16, 16, 3))).network
    torch.testing.assert_close(network(SMALL), plain(SMALL))
    found, expected = (GradCAM(each)(SMALL, TARGETS) for each in (network, plain))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("ending", "opset"),
    [
        (lambda x: x.softmax(1), 11),  # This is exported between two transpositions.
        (lambda x: x.permute(0, 2, 3, 1).softmax(3), 17),  # As in Keras.
        (lambda x: x.permute(0, 2, 3, 1).sigmoid(), 17),
    ],
)
def test_a_segmenters_logits_are_found_whichever_axis_has_its_classes(export, ending, opset):
    original = seeded(lambda: nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), Function(ending)))
    model = load_sized(export(original, opset_version=opset), task="segmentation")
    torch.testing.assert_close(model.network(SMALL), original[0](SMALL).mean((2, 3)))
    assert not [note for note in model.notes if note.level == "warning"]


@pytest.mark.parametrize("mode", ["nearest", "trilinear"])
def test_a_graph_for_volumes_has_the_originals_gradient(export, mode):
    def build():
        layers = nn.Conv3d(3, 2, 3), nn.Tanh(), nn.BatchNorm3d(2), nn.Upsample(None, 2, mode)
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 4))

    original, clips = seeded(build), IMAGES[..., :4, :16].reshape(4, 3, 4, 4, 4)
    network = load_sized(export(original, (1, 3, 4, 4, 4))).network
    found, expected = (compute_gradients(each, clips, TARGETS) for each in (network, original))
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize(
    ("mode", "placing"),
    [("linear", "asymmetric"), ("cubic", "asymmetric"), ("nearest", "align_corners")],
)
def test_a_resize_that_torch_lacks_gives_onnxruntimes_output(export, mode, placing):
    """Converters from TensorFlow and Paddle write these."""
    path = export(around(lambda x: F.interpolate(x, (23, 9))))
    graph = onnx.load(path)
    (node,) = (node for node in graph.graph.node if node.op_type == "Resize")
    del node.attribute[:]
    settings = {"mode": mode, "coordinate_transformation_mode": placing}
    node.attribute.extend(onnx.helper.make_attribute(*each) for each in settings.items())
    onnx.save(graph, path)
    session, name = onnxruntime.InferenceSession(path), graph.graph.input[0].name
    expected = np.concatenate([session.run(None, {name: x[None].numpy()})[0] for x in SMALL])
    np.testing.assert_allclose(load_sized(path).network(SMALL).detach(), expected, atol=1e-5)


@pytest.mark.parametrize("kind", [onnx.TensorProto.UINT8, onnx.TensorProto.INT32])
def test_a_graph_of_whole_numbers_is_given_levels(tiny, tmp_path, kind):
    graph, path = onnx.load(tiny), tmp_path / "levels.onnx"
    (declared,) = graph.graph.input
    cast = onnx.helper.make_node("Cast", ["levels"], [declared.name], to=onnx.TensorProto.FLOAT)
    graph.graph.node.insert(0, cast)
    declared.name, declared.type.tensor_type.elem_type = "levels", kind
    onnx.save(graph, path)
    tensor, _ = load_model(path, input={"resize": "squash"}).preprocess(Image.new("L", (9, 9), 200))
    torch.testing.assert_close(tensor, torch.full((3, 16, 16), 200.0))
    with pytest.raises(ModelError, match="takes bytes from 0 to 255"):
        load_sized(path)


def test_a_graph_that_normalises_levels_itself_is_as_robust_as_the_original(export):
    original, std = tiny_cnn(), 0.226
    scaling = nn.Sequential(Function(lambda levels: (levels / 255 - 0.5) / std), original)
    models = (
        load_model(export(scaling), input={"mean": 0, "std": 1 / 255, "resize": "squash"}),
        Model(original, input={"size": 16, "mean": 0.5, "std": std, "resize": "squash"}),
    )
    plan = {"methods": ["gradient"], "benchmarks": ["robustness"]}
    found, expected = (evaluate([photo()], each, **plan).rows[0].score for each in models)
    assert expected < 0.9
    assert found == pytest.approx(expected, abs=0.05)


def test_a_librarys_folder_with_only_an_export_names_that(tiny, tmp_path):
    shutil.copy(tiny, tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text('{"model_type": "resnet"}')
    with pytest.raises(ModelError, match=r"Give its file: .*model\.onnx"):
        load_model(tmp_path)


def test_an_output_that_was_squeezed_has_a_row_for_each_image(export):
    original = around(torch.relu)
    for ending in (torch.flatten, lambda x: x.softmax(1).squeeze()):
        path = export(nn.Sequential(original, Function(ending)))
        torch.testing.assert_close(load_sized(path).network(SMALL), original(SMALL))


def test_a_network_can_be_copied_cast_and_moved(export):
    original = around(lambda x: F.layer_norm(x.float() * 2, (16,)))
    network = load_sized(export(original)).network
    assert copy.deepcopy(network).double()(SMALL.double()).dtype == torch.float64
    with pretend_gpu():
        assert copy.deepcopy(network).cuda()(SMALL.cuda()).is_cuda


@pytest.mark.slow
def test_a_graph_takes_the_size_of_a_transform_and_can_be_saved(export, tmp_path):
    transform = transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()])
    original = around(torch.relu)
    model = load_model(export(original, **FREE), transform=transform)
    model.save(tmp_path / "saved")
    torch.testing.assert_close(load_model(tmp_path / "saved").network(SMALL), original(SMALL))


@pytest.mark.slow
def test_attention_that_moves_the_batchs_axis_can_be_saved(export, tmp_path):
    """A repaired graph has no other form than a saved folder."""
    attention = seeded(lambda: nn.MultiheadAttention(16, 2, batch_first=True))
    original = around(lambda x: attention(*[x.mean(1)] * 3)[0])
    original.attention = attention
    saved = load_model(load_sized(export(original)).save(tmp_path / "saved"))
    torch.testing.assert_close(saved.network(SMALL), original(SMALL))


def test_the_preprocessing_is_asked_for(tiny, export):
    with pytest.raises(ModelError, match=r"--input mean=0.5,std=0.5,resize=squash"):
        load_model(tiny)
    with pytest.raises(ModelError, match="takes images of 16 by 16, not 32 by 32"):
        load_model(tiny, input={"size": 32, **SIZELESS})
    with pytest.raises(ModelError, match=r"how large its images are.*--input size=224 "):
        load_sized(export(tiny_cnn(), **FREE))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (torch.round, "operator Round cannot be differentiated"),
        (lambda x: (x > 0).float(), "operator Greater cannot be differentiated"),
        (lambda x: x + x.nonzero().sum(), r"operator NonZero \(at .*\) cannot be differentiated"),
        (
            lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127),
            "QuantizeLinear cannot be differentiated. Export the model before it is quantised",
        ),
    ],
)
def test_an_operator_without_a_gradient_is_named(export, function, cause):
    with pytest.raises(ModelError, match=cause):
        load_sized(export(around(function)))


def test_a_conversion_that_differs_from_onnxruntime_is_refused(tiny, monkeypatch):
    monkeypatch.setitem(operators._OWN, "Relu", lambda operation: nn.LeakyReLU())
    with pytest.raises(ModelError, match="differs from onnxruntime's"):
        load_sized(tiny)


def test_weights_beside_the_file_are_read_only_inside_its_folder(tiny, tmp_path):
    path = tmp_path / "model" / "net.onnx"
    path.parent.mkdir()
    onnx.save(onnx.load(tiny), path, save_as_external_data=True, location="w", size_threshold=0)
    torch.testing.assert_close(load_sized(path).network(SMALL), tiny_cnn()(SMALL))

    shutil.move(path.with_name("w"), tmp_path / "w")
    with pytest.raises(ModelError, match="'w', which is missing"):
        load_sized(path)
    path.with_name("w").write_bytes((tmp_path / "w").read_bytes()[:100])
    with pytest.raises(ModelError, match="Cannot read the weights beside"):
        load_sized(path)
    path.with_name("w").unlink()
    path.with_name("w").symlink_to(tmp_path / "w")
    with pytest.raises(ModelError, match="outside its folder"):
        load_sized(path)

    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../w"
    path.with_name("w").unlink()
    shutil.copy(tmp_path / "w", path.parent)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match=r"'\.\./w', which is outside its folder"):
        load_sized(path)


def test_a_file_cut_anywhere_is_refused(tiny, tmp_path):
    content, path = tiny.read_bytes(), tmp_path / "cut.onnx"
    for length in (2, len(content) - 1, *np.random.default_rng(0).integers(1, len(content), 20)):
        path.write_bytes(content[:length])
        with pytest.raises(ModelError, match=r"truncated or corrupt|no whole ONNX graph"):
            load_sized(path)


def test_an_oversized_or_foreign_file_is_refused(tiny, tmp_path, export):
    path = shutil.copy(tiny, tmp_path / "large.onnx")
    with path.open("r+b") as file:
        file.truncate(3 * 2**30)  # Sparse, so it takes no room.
    with pytest.raises(ModelError, match=r"has 3\.0 GiB"):
        load_sized(path)
    path.write_bytes(b"not a model")
    with pytest.raises(ModelError, match=r"is not a .*ONNX"):
        load_sized(path)
    with pytest.raises(ModelError, match=r"takes a batch of shape \(N, 7\)"):
        load_sized(export(nn.Linear(7, 2), (1, 7)))


def test_a_missing_extra_is_named(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ModelError, match=r"pip install 'gradsight\[onnx\]'"):
        load_sized(tiny)
