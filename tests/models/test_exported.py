import copy

import pytest
import timm
import torch
from torch import nn

from gradsight.models import ModelError, load_checkpoint, load_model
from support.loading import SIZELESS, load_sized


@pytest.fixture
def exported(tmp_path):
    def export(network, shape=(2, 3, 16, 16), dynamic=(), name="net.pt2"):
        shapes = (dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC),) if dynamic else None
        program = torch.export.export(network, (torch.randn(shape),), dynamic_shapes=shapes)
        with (tmp_path / name).open("wb") as file:
            torch.export.save(program, file)
        return tmp_path / name

    return export


def assert_same_logits_and_gradients(actual, expected, shape, dtype=torch.float32):
    for count in (1, 2, 5):
        images = torch.randn(count, *shape, dtype=dtype, requires_grad=True)
        logits = [actual(images), expected(images)]
        torch.testing.assert_close(*logits)
        torch.testing.assert_close(*(torch.autograd.grad(z.square().sum(), images) for z in logits))


def layer_outputs(network, images):
    """What forward hooks see, in order."""
    network, seen = copy.deepcopy(network), []
    for name, layer in network.named_modules():
        if not isinstance(layer, nn.Identity):
            layer.register_forward_hook(lambda _, x, y, name=name: seen.append((name, y.clone())))
    network(images)
    return seen


@pytest.mark.parametrize(("batch", "dynamic"), [(1, ()), (3, ()), (2, (0,)), (2, (0, 2, 3))])
def test_any_batch_size_works(net, exported, batch, dynamic):
    size = {"size": (16, 20)} if 2 in dynamic else {}
    model = load_model(exported(net, (batch, 3, 16, 20), dynamic), input=SIZELESS | size)
    assert model.input.size == (16, 20)
    assert len(model.labels) == 4
    assert model.arch is None
    assert_same_logits_and_gradients(model.network, net, (3, 16, 20))
    assert isinstance(model.network.relu, nn.ReLU)


def test_hooks_see_what_they_see_in_the_original(trained, exported):
    network = trained(timm.create_model("test_resnet", num_classes=3))
    model = load_sized(exported(network, (1, 3, 32, 32)))
    images = torch.randn(3, 3, 32, 32)
    actual, expected = layer_outputs(model.network, images), layer_outputs(network, images)
    assert [name for name, _ in actual] == [name for name, _ in expected]
    torch.testing.assert_close([y for _, y in actual], [y for _, y in expected])


def test_a_transformer_exported_for_one_image_takes_a_batch_in_one_pass(exported):
    network = timm.create_model("test_vit", img_size=32, num_classes=3, depth=1).eval()
    model = load_sized(exported(network, (1, 3, 32, 32)))
    assert_same_logits_and_gradients(model.network, network, (3, 32, 32))
    assert len(dict(layer_outputs(model.network, torch.zeros(4, 3, 32, 32)))["blocks.0"]) == 4


class Awkward(nn.Module):
    """Writes its batch size, a device and a dtype into the graph, and holds a bare constant."""

    def __init__(self, net):
        super().__init__()
        self.net, self.scale = net, torch.tensor([1.0, 2.0, 3.0, 4.0])

    def forward(self, images):
        with torch.no_grad():
            ramp = torch.arange(16, dtype=torch.float32, device=images.device) / 16
        rows = [self.net((images[i : i + 1] + ramp).float()) for i in range(images.shape[0])]
        return torch.cat(rows) * self.scale


def test_a_graph_tied_to_its_batch_size_runs_in_chunks(net, exported):
    network = Awkward(net).eval()
    model = load_sized(exported(network))
    assert_same_logits_and_gradients(model.network, network, (3, 16, 16))
    assert any("2 at a time" in note for note in model.notes)

    images = torch.randn(3, 3, 16, 16)
    double = copy.deepcopy(model.network).double().train().eval()
    torch.testing.assert_close(double(images.double()), network(images).double(), atol=1e-5, rtol=0)
    assert copy.deepcopy(model.network).to("meta")(images.to("meta")).shape == (3, 4)
    assert torch.equal(model.network(images), network(images))


def test_a_copy_in_float64_is_exact_and_independent(net, exported):
    network = load_sized(exported(net, dynamic=(0,))).network
    twin = copy.deepcopy(network).double()
    assert_same_logits_and_gradients(twin, net.double(), (3, 16, 16), torch.float64)
    assert network.conv.weight.dtype == torch.float32


def test_a_view_in_the_graph_survives_another_memory_layout(net, exported):
    network = load_sized(exported(net)).network.to(memory_format=torch.channels_last)
    assert_same_logits_and_gradients(network, net, (3, 16, 16))


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(3), nn.Dropout(), timm.layers.DropPath(0.1)])
def test_training_mode_is_refused(net, exported, layer):
    with pytest.raises(ModelError, match=r"training mode.*eval\(\)"):
        load_model(exported(nn.Sequential(layer.train(), net)))


def test_a_program_runs_only_under_its_own_suffix(net, exported):
    path = exported(net, name="best.ckpt")
    for load in (load_model, load_checkpoint):
        with pytest.raises(ModelError, match=r"can run code.*\.pt2"):
            load(path)


def test_settings_that_contradict_the_program_are_refused(net, exported, manifest):
    path = exported(net)
    with pytest.raises(ModelError, match="own architecture"):
        load_model(path, arch="timm:resnet18")
    with pytest.raises(ModelError, match="16 by 16"):
        load_model(manifest('checkpoint = "net.pt2"\ninput.size = 32'))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match="truncated"):
        load_model(path)


def test_a_program_for_other_inputs_is_refused(exported):
    with pytest.raises(ModelError, match="batch of images"):
        load_model(exported(nn.Linear(3, 2), (2, 3)))
