"""A replaced head loads from a state dict with no code, and nothing about it is guessed unsaid."""

import re
from collections import OrderedDict

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn
from torch.nn import BatchNorm1d, Dropout, Linear, ReLU, Sequential

from gradsight.models import Model, ModelError, load_model
from gradsight.models.inputs.stated import Guess


@pytest.fixture
def with_head(trained, saved, manifest):
    """Gives a network with this head, and a manifest for its state dict."""

    def make(head, lines="", arch="timm:test_resnet", path="fc"):
        family, name = arch.split(":")
        network = (timm.create_model if family == "timm" else torchvision.models.get_model)(name)
        old = network.get_submodule(path)
        width = next(layer for layer in old.modules() if isinstance(layer, Linear)).in_features
        network.set_submodule(path, head(width))
        saved({"state_dict": nn.DataParallel(trained(network)).state_dict()})
        return network, manifest(f'checkpoint = "best.pt"\narch = "{arch}"\n{lines}')

    return make


@pytest.mark.parametrize(
    ("arch", "path"),
    [
        ("timm:test_resnet", "fc"),
        ("timm:test_efficientnet", "classifier"),
        ("timm:test_vit", "head"),
        ("timm:test_convnext", "head.fc"),
    ],
)
def test_dropout_and_a_linear_need_nothing_more(arch, path, with_head, same_logits):
    network, source = with_head(lambda n: Sequential(Dropout(), Linear(n, 3)), "", arch, path)
    model = load_model(source)
    same_logits(model, network, (160, 160))
    assert model.sha256 == Model(network).sha256
    assert any(f"Rebuilt the head {path!r}" in note and "dropout" in note for note in model.notes)


def named(n):
    layers = OrderedDict(fc1=Linear(n, 8), act=nn.Tanh(), drop=Dropout(), fc2=Linear(8, 3))
    return Sequential(layers)


HEADS = {
    "relu": lambda n: Sequential(Dropout(), Linear(n, 8), ReLU(), Dropout(), Linear(8, 3)),
    "GELU": lambda n: Sequential(nn.LayerNorm(n), Linear(n, 8), nn.GELU(), Linear(8, 3, False)),
    "silu": lambda n: Sequential(Linear(n, 8), BatchNorm1d(8), nn.SiLU(), Linear(8, 3)),
    "tanh": named,
    "relu, none": lambda n: Sequential(
        Linear(n, 8), ReLU(), BatchNorm1d(8), Dropout(), Linear(8, 3)
    ),
    "leaky_relu(0.2), elu": lambda n: Sequential(
        Sequential(Linear(n, 8), nn.LeakyReLU(0.2)), Linear(8, 8), nn.ELU(), Linear(8, 3)
    ),
}


@pytest.mark.parametrize("activation", HEADS)
def test_hidden_layers_need_their_activation(activation, with_head, same_logits):
    with pytest.raises(ModelError, match='head_activation = "relu'):
        load_model(with_head(HEADS[activation])[1])
    network, source = with_head(HEADS[activation], f'head_activation = "{activation}"')
    same_logits(load_model(source), network)


@pytest.mark.parametrize("path", ["classifier", "classifier.1"])
def test_a_stock_sequential_may_be_replaced_whole_or_in_part(path, with_head, same_logits):
    line = 'head_activation = "relu"'
    network, source = with_head(HEADS["relu"], line, "torchvision:mnasnet0_5", path)
    same_logits(load_model(source), network)


@pytest.mark.parametrize(
    ("head", "activation", "message"),
    [
        (HEADS["relu, none"], "relu", r'fc\.0, fc\.2, as in head_activation = "relu, none"'),
        (HEADS["relu"], "rleu", "Did you mean 'relu'"),
        (lambda n: Sequential(Linear(n, 8), nn.PReLU(), Linear(8, 3)), "relu", "do not fit"),
        (lambda n: Sequential(Dropout(), Linear(2 * n, 3)), "relu", "do not fit"),
    ],
)
def test_a_head_that_is_not_settled_is_refused(head, activation, message, with_head):
    with pytest.raises(ModelError, match=message):
        load_model(with_head(head, f'head_activation = "{activation}"')[1])


def test_layers_are_ordered_by_number_and_not_as_text(with_head, tmp_path, same_logits):
    def deep(n):
        return Sequential(*(x for _ in range(6) for x in (Linear(n, n), ReLU())), Linear(n, 3))

    network, source = with_head(deep, 'head_activation = "relu"')
    save_file(network.state_dict(), tmp_path / "best.pt")
    same_logits(load_model(source), network)


def test_chexnets_form_loads_and_its_last_layer_is_asked_about(trained, saved, manifest):
    network = timm.create_model("densenet121", block_config=(2, 2), num_classes=14)
    network.classifier = Sequential(network.classifier, nn.Sigmoid())
    state = nn.DataParallel(nn.ModuleDict({"densenet121": trained(network)})).state_dict()
    for key in list(state):
        state[re.sub(r"(denselayer\d+\.[a-z]+)(\d)", r"\1.\2", key)] = state.pop(key)
    saved({"state_dict": state})
    text = 'checkpoint = "best.pt"\narch = "timm:densenet121"\narch_args.block_config = [2, 2]\n'
    assert "classifier.1" in refusal(manifest(text))
    model, images = load_model(manifest(text + 'activation = "sigmoid"')), torch.randn(2, 3, 32, 32)
    assert torch.equal(model.network(images).sigmoid(), network(images))
    assert not any(note.level == "warning" and not isinstance(note, Guess) for note in model.notes)


def caveats(source, **options):
    return " ".join(
        n
        for n in load_model(source, **options).notes
        if n.level == "warning" and not isinstance(n, Guess)
    )


def refusal(source):
    with pytest.raises(ModelError) as refused:
        load_model(source)
    return str(refused.value)


def test_a_layer_after_a_leading_norm_is_asked_about(with_head, same_logits):
    def head(n):
        return Sequential(BatchNorm1d(n), nn.Tanh(), Linear(n, 8), ReLU(), Linear(8, 3))

    assert '"none, relu"' in refusal(with_head(head, 'head_activation = "relu"')[1])
    network, source = with_head(head, 'head_activation = "tanh, relu"')
    same_logits(load_model(source), network)
    assert not caveats(source)


def test_a_stated_activation_is_used_or_refused(with_head, same_logits):
    line = 'head_activation = "tanh"'
    _, source = with_head(lambda n: Sequential(nn.Tanh(), Linear(n, 3)), line)
    assert "no place for head_activation" in refusal(source)
    network, source = with_head(  # Its shapes are the stock head's, which has a Hardswish.
        lambda n: Sequential(Linear(n, 1024), nn.Tanh(), Dropout(), Linear(1024, 3)),
        line,
        "torchvision:mobilenet_v3_small",
        "classifier",
    )
    same_logits(load_model(source), network)


def changed(**layers):
    network = timm.create_model("test_resnet", num_classes=3)
    for name, layer in layers.items():
        setattr(network, name, layer)
    return network


@pytest.mark.parametrize(
    ("make", "name", "line"),
    [
        (
            lambda: changed(fc=Sequential(Sequential(Dropout(), Linear(96, 3)), nn.Sigmoid())),
            "fc.1",
            'activation = "sigmoid"',
        ),
        (
            lambda: changed(fc=Sequential(OrderedDict(fc=Linear(96, 3), output=nn.Sigmoid()))),
            "fc.output",
            'activation = "sigmoid"',
        ),
        (lambda: changed(sigmoid=nn.Sigmoid()), "sigmoid", 'activation = "sigmoid"'),
        (
            lambda: nn.ModuleDict({"model": changed(), "sigm": nn.Sigmoid(), "loss": nn.BCELoss()}),
            "sigm",
            'activation = "sigmoid"',
        ),
        (
            lambda: changed(global_pool=Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten())),
            "global_pool.0",
            'ignore = ["global_pool"]',
        ),
    ],
)
def test_a_listed_layer_that_is_left_out_is_asked_about(make, name, line, saved, manifest):
    saved(make().state_dict())
    text = 'checkpoint = "best.pt"\narch = "timm:test_resnet"\nhead_activation = "none"\n'
    assert f"({name}" in refusal(manifest(text))
    assert not caveats(manifest(text + line))


def test_compiled_parts_may_be_anywhere(with_head, saved, same_logits):
    network, source = with_head(lambda n: Sequential(Dropout(), Linear(n, 3)))
    state = network.state_dict()
    saved({re.sub(r"^(\w+\.)", r"_orig_mod.\1_orig_mod.", key): state[key] for key in state})
    same_logits(load_model(source), network)
