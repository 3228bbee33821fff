import copy
import hashlib
import struct
import subprocess
import sys

import pytest
import timm
import torch
from torch import nn

from gradsight.models import InputSpec, LabelError, Model, ModelError

SMALL = InputSpec((8, 8))


class Then(nn.Module):
    def __init__(self, body, finish):
        super().__init__()
        self.body, self.finish = body, finish

    def forward(self, images):
        return self.finish(self.body(images))


def test_importing_the_package_loads_no_model_library():
    heavy = "{'timm', 'torchvision', 'transformers', 'huggingface_hub.constants'}"
    code = f"import sys, gradsight.models; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_module_and_the_generator_are_left_as_found(net):
    network = nn.Sequential(net, nn.Dropout()).train()
    net.fc.eval()
    before, generator = copy.deepcopy(network), torch.get_rng_state()
    model = Model(network)
    assert model.network is network
    assert model.input.guessed
    assert list(model.labels) == ["class 0", "class 1", "class 2", "class 3"]
    assert [m.training for m in network.modules()] == [m.training for m in before.modules()]
    torch.testing.assert_close(network.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(weight.grad is None for weight in network.parameters())
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_timm_modules_preprocessing_is_a_guess_from_its_configuration():
    model = Model(timm.create_model("test_vit", img_size=(32, 48), in_chans=1, num_classes=3))
    assert model.input.size == (32, 48)
    assert model.input.mean == (0.5,)
    assert model.input.guessed
    assert len(model.labels) == 3


@pytest.mark.parametrize(
    "finish",
    [
        lambda z: {"logits": z, "other": z * 2},
        lambda z: (z,),
        torch.squeeze,
        lambda z: z[..., None],
    ],
)
def test_outputs_are_unpacked_and_layers_keep_their_names(net, finish):
    original = Then(net, finish)
    network = Model(original, input=SMALL).network
    assert network.state_dict().keys() == original.state_dict().keys()
    images = torch.randn(1, 3, 8, 8)
    twin = copy.deepcopy(network).double()
    assert torch.equal(network(images), net(images))
    torch.testing.assert_close(twin(images.double()).float(), net(images))
    assert network.train().body.bn.training


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda z: z.argmax(1), "row of logits"),
        (lambda z: z.view(-1, 1, 2, 2), "row of logits"),
        (lambda z: z.view(1, 4), "any batch size"),
    ],
)
def test_outputs_that_are_not_logits_are_refused(net, finish, message):
    with pytest.raises(ModelError, match=message):
        Model(Then(net, finish), input=SMALL)


@pytest.mark.parametrize(
    ("given", "labels"),
    [(None, ["negative", "positive"]), (["ill"], ["not ill", "ill"]), (["a", "b"], ["a", "b"])],
)
def test_a_single_logit_has_two_labels_and_a_sigmoid(make_net, given, labels):
    model = Model(
        Then(make_net(classes=1), lambda z: z[:, 0]), given, input=SMALL, task="classification"
    )
    assert list(model.labels) == labels
    assert model.activation == "sigmoid"
    assert model.network(torch.zeros(3, 3, 8, 8)).shape == (3, 1)


def test_settings_that_do_not_fit_are_refused(net, make_net):
    with pytest.raises(LabelError, match=r"2 labels .* 4 outputs"):
        Model(net, ["cat", "dog"])
    with pytest.raises(LabelError, match="no order"):
        Model(net, set("abcd"))
    with pytest.raises(ModelError, match="always 1"):
        Model(make_net(classes=1), activation="softmax")
    with pytest.raises(ModelError, match="size and channels"):
        Model(net, input=InputSpec(channels=1))


@pytest.mark.parametrize("name", ["", "a/b", "..", "a b", "a?b", "a\n", "x" * 200])
def test_a_name_is_safe_in_a_url_and_a_file_name(net, name):
    with pytest.raises(ModelError, match="cannot name"):
        Model(net, name=name)


def test_the_digest_is_a_fixed_function_of_the_weights():
    network = nn.Sequential(nn.Flatten(), nn.Linear(3, 1, bias=False))
    network[1].weight.data = torch.tensor([[1.0, 2.0, 3.0]])
    expected = hashlib.sha256(b"1.weight torch.float32 [1, 3]\n" + struct.pack("<3f", 1, 2, 3))
    assert (
        Model(network, input=InputSpec((1, 1)), task="classification").sha256
        == expected.hexdigest()
    )


def test_the_digest_ignores_memory_layout_but_not_statistics():
    net = nn.Sequential(nn.Conv2d(3, 2, 8), nn.BatchNorm2d(2), nn.AdaptiveAvgPool2d(1))
    digest = Model(net).sha256
    assert Model(net.to(memory_format=torch.channels_last)).sha256 == digest
    net[1].running_mean[0] += 1
    assert Model(net).sha256 != digest
