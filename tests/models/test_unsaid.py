"""What a file does not say is asked for, and the line that the refusal prints settles it."""

import re
import runpy
from argparse import Namespace

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.optim.swa_utils import AveragedModel

from gradsight import app
from gradsight.models import InputSpec, LabelError, Model, ModelError, load_model
from support.loading import load_stated

OWN = 'checkpoint = "best.pt"\narch = "net.py:build"\n'
STOCK = 'checkpoint = "best.pt"\narch = "timm:test_resnet"\n'
REGRESSION = STOCK + 'task = "regression"\n'
PIXELS = np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)
SEEN = (torch.tensor(PIXELS).permute(2, 0, 1)[None] / 255 - 0.5) / 0.25


def refusal(source, load=load_stated, **options):
    with pytest.raises(ModelError) as refused:
        load(source, **options)
    return str(refused.value)


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def stock(outputs=2):
    return timm.create_model("test_resnet", num_classes=outputs).eval()


def test_each_printed_way_to_state_the_input_works(net, arch, saved, manifest):
    path = saved(net.state_dict())
    said = refusal(path, load_model, arch=arch)
    flag, line, keyword = re.search(
        r"--input (\S+) as a flag, (input = .*) in a manifest, or input=(.*) in Python", said
    ).groups()
    expected = InputSpec(224, mean=0.5, std=0.5, resize="squash")
    assert load_model(path, arch=arch, input=flag).input == expected
    assert load_model(manifest(OWN + line)).input == expected
    assert load_model(path, arch=arch, input=eval(keyword)).input == expected
    assert load_model(path, arch=arch, input=expected).input == expected


def test_only_the_missing_keys_are_asked_for(net, saved, manifest):
    saved(net.state_dict())
    path = manifest(OWN + "[input]\nsize = 16\nmean = 0.1")
    assert "--input std=0.5,resize=squash " in refusal(path, load_model)
    spec = load_model(path, input="size=24,std=2,resize=pad").input
    assert spec == InputSpec(24, mean=0.1, std=2, resize="pad")


def test_programs_and_pickles_of_plain_layers_tell_no_input(net, saved, tmp_path):
    plain = nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert "--input size=224,mean" in refusal(saved(plain), load_model)
    program = torch.export.export(plain, (torch.zeros(2, 3, 8, 8),))
    torch.export.save(program, tmp_path / "net.pt2")
    assert "--input mean=0.5," in refusal(tmp_path / "net.pt2", load_model)


def test_a_module_with_no_input_refuses_pictures(net):
    model = Model(net)
    with pytest.raises(ModelError, match="input=InputSpec"):
        model.preprocess(PIXELS)
    with pytest.raises(ModelError, match="input=InputSpec"):
        app.predict(PIXELS, model)


def test_a_librarys_module_is_marked_as_guessed(resnet):
    for network in (stock(), resnet()):
        assert "guess" in app.predict(PIXELS, Model(network)).warnings[0]
    assert not Model(stock(), input="size=32,mean=0,std=1,resize=crop").input.guessed


@pytest.mark.parametrize("brackets", ["{}", "[{}]", " ({})"])
def test_the_flag_takes_every_key(brackets, net, arch, saved):
    size, mean, ends = map(brackets.format, ("16,24", "0.1, 0.2,.3", "-1000,4e2"))
    text = (
        f"size={size},mean={mean},std=1,resize=pad,value_range={ends},channels=3,crop_fraction=.9,"
        "interpolation=box, channel_order=bgr,crop_rounding=down,color_management=false"
    )
    assert load_model(saved(net.state_dict()), arch=arch, input=text).input == InputSpec(
        (16, 24),
        3,
        (0.1, 0.2, 0.3),
        1,
        "pad",
        0.9,
        "box",
        False,
        False,
        "bgr",
        "down",
        (-1000, 400),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("224", "each key once"),
        ("size=1,size=2", "each key once"),
        ("sise=224", "Did you mean 'size'"),
        ("size=224x320", "a height and a width"),
        ("mean=127.5", "Divide mean and std by 255"),
        ("std=1,1", "one for each channel"),
    ],
)
def test_a_mistake_in_the_flag_is_named(text, message, saved):
    path = saved(stock().state_dict())
    assert message in refusal(path, load_model, arch="timm:test_resnet", input=text)


def test_a_detectors_settings_are_a_guess_until_they_are_stated(saved, manifest):
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    own = {"min_size": 64, "max_size": 96, "image_mean": [0.5] * 3, "image_std": [0.2] * 3}
    network = torchvision.models.get_model(name, weights_backbone=None, num_classes=2, **own)
    saved(network.state_dict())
    text = f'checkpoint = "best.pt"\narch = "torchvision:{name}"\n[arch_args]\n'
    lines = [f"{key} = {value}\n" for key, value in own.items()]
    partly = load_model(manifest(text + "".join(lines[:2])))
    assert partly.input.guessed
    assert any("its image_mean, image_std are the stock ones" in note for note in partly.notes)
    wholly = load_model(manifest(text + "".join(lines)))
    assert not wholly.input.guessed
    assert wholly.network.wrapped.transform.image_std == own["image_std"]


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("lists_layers", [True, False])
@pytest.mark.parametrize(("name", "ending"), [("tanh", nn.Tanh()), ("none", nn.Dropout())])
def test_a_regressions_last_layer_is_asked_for(
    outputs, lists_layers, name, ending, saved, manifest
):
    network = stock(outputs)
    network.fc = nn.Sequential(network.fc, ending).eval()
    nn.init.constant_(network.fc[0].bias, 2)
    saved(network.state_dict() if lists_layers else dict(network.state_dict()))
    assert 'final_activation = "' in refusal(manifest(REGRESSION))
    model = load_stated(manifest(f'{REGRESSION}final_activation = "{name}"'))
    torch.testing.assert_close(model.network(SEEN), network(SEEN))


def test_an_activation_beside_the_architecture_can_be_stated(saved, manifest):
    saved(nn.ModuleDict({"net": (network := stock()), "softplus": nn.Softplus()}).state_dict())
    assert "(softplus)" in refusal(manifest(REGRESSION))
    model = load_stated(manifest(f'{REGRESSION}final_activation = "softplus"'))
    torch.testing.assert_close(model.network(SEEN), nn.Softplus()(network(SEEN)))


ONE = torch.tensor(2.0)
SCALED = {
    "range buffers": (REGRESSION, lambda s: prefixed("model.", s) | {"y_min": ONE, "top": ONE}),
    "a subclass's": (REGRESSION, lambda s: s | {"gain": ONE}),
    "a whole number": (REGRESSION, lambda s: s | {"max_age": torch.tensor(100)}),
    "Lightning's": (REGRESSION, lambda s: {"state_dict": prefixed("net.", s) | {"w": ONE}}),
    "beside": (REGRESSION, lambda s: {"model": s, "target_mean": 41.5, "y_std": ONE}),
    "any pair": (REGRESSION, lambda s: {"model": s, "age_mean": 40.0, "age_std": 9.0}),
    "a bare pair": (REGRESSION, lambda s: {"model": s, "mu": ONE, "sigma": ONE}),
    "ends": (REGRESSION, lambda s: {"model": s, "norm": {"minAge": 1, "maxAge": 99}}),
    "NumPy's": (REGRESSION, lambda s: {"model": s, "mean": np.float32(4), "std": np.float32(2)}),
    "arguments": (REGRESSION, lambda s: {"model": s, "args": Namespace(y_scale=100)}),
    "hyperparameters": (REGRESSION, lambda s: {"model": s, "hyper_parameters": {"y_std": ONE}}),
    "by channel": (STOCK, lambda s: prefixed("net.", s) | {"shift": torch.ones(1, 3, 1, 1)}),
    "of gray": (STOCK, lambda s: prefixed("net.", s) | {"mu": ONE}),
    "a temperature": (STOCK, lambda s: prefixed("model.", s) | {"temperature": ONE}),
    "a normalisation": (STOCK, lambda s: prefixed("net.", s) | {"mean": torch.ones(3)}),
}


@pytest.mark.parametrize("case", SCALED)
def test_numbers_that_may_scale_are_never_dropped_unasked(case, saved, manifest):
    text, content = SCALED[case]
    saved(content((network := stock()).state_dict()))
    line = re.search(r"ignore = \[.*\]", refusal(manifest(text)))[0]
    torch.testing.assert_close(load_stated(manifest(text + line)).network(SEEN), network(SEEN))


def test_a_trainers_numbers_are_no_scale(saved, manifest):
    state = prefixed("net.", (network := stock()).state_dict()) | {"criterion.weight": ONE}
    options = {"mean": [0.5] * 3, "std": [0.2] * 3, "min_lr": 0, "max_lr": 1, "noise_std": 0.1}
    scores = {"best_mae": ONE, "min_error": 0.1, "scaler": {"scale": ONE}}
    saved({"state_dict": state, "hyper_parameters": options, **scores})
    torch.testing.assert_close(load_stated(manifest(REGRESSION)).network(SEEN), network(SEEN))


def test_a_net_py_applies_its_stored_range(tmp_path, saved, manifest):
    with (tmp_path / "net.py").open("a") as file:
        file.write(
            "\nclass Scaled(Net):\n    def __init__(self):\n        super().__init__()\n"
            "        self.register_buffer('y_max', self.fc.bias.new_ones(()))\n"
            "    def forward(self, x):\n        return self.y_max * super().forward(x).sigmoid()\n"
        )
    network = runpy.run_path(str(tmp_path / "net.py"))["Scaled"]().eval()
    network.y_max.fill_(90)
    saved(network.state_dict())
    model = load_stated(manifest(OWN.replace("build", "Scaled")), task="regression")
    torch.testing.assert_close(model.network(SEEN), network(SEEN))


def swapped(raw, average):
    others = {"steps": torch.tensor(9)} | prefixed("module.", raw.state_dict())
    return {"state_dict": average.state_dict(), "ema_state_dict": others}


def test_mmengines_average_is_its_state_dict(make_net, saved, manifest, same_logits):
    raw, average = make_net(), make_net()
    saved(swapped(raw, average) | {"meta": {"mmengine_version": "0.10.7"}})
    same_logits(load_stated(manifest(OWN)), average)
    same_logits(load_stated(manifest(OWN + 'weights = "ema_state_dict"')), raw)


@pytest.mark.parametrize("key", ["emaModel", "EMAModel", "netEMA", "ema2", "emamodel"])
def test_an_average_is_known_however_it_is_spelt(key, make_net, saved, manifest, same_logits):
    raw, average = make_net(), make_net()
    saved({"model": raw.state_dict(), key: average.state_dict()})
    same_logits(load_stated(manifest(OWN)), average)


@pytest.mark.parametrize("left_out", ["size", "mean", "std"])
def test_a_specs_defaults_are_a_guess(left_out, net):
    stated = {"size": (224, 224), "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    assert not Model(net, input=InputSpec(**stated)).input.guessed
    del stated[left_out]
    model = Model(net, input=InputSpec(**stated))
    assert "is a guess" in app.predict(PIXELS, model).warnings[0]


def by_name(network, dot="."):
    return {name.replace(".", dot): value for name, value in network.named_parameters()}


UNCLEAR = {
    "no statistics": lambda other: {"ema": by_name(other)},
    "a list": lambda other: {"ema": {"decay": 0.9, "shadow_params": [*other.parameters()]}},
    "names without dots": lambda other: {"model_ema": by_name(other, "")},
    "a shadow": lambda other: {"shadow": by_name(other)},
    "SWA": lambda other: {"swa_model": other.state_dict()},
    "never updated": lambda other: {"ema": AveragedModel(other).state_dict()},
    "MMEngine's layout": lambda other: {"ema_state_dict": swapped(other, other)["ema_state_dict"]},
}


@pytest.mark.parametrize("case", UNCLEAR)
def test_an_unclear_average_is_asked_about(case, make_net, saved, manifest, same_logits):
    network = make_net()
    saved({"model": network.state_dict()} | UNCLEAR[case](make_net()))
    assert 'weights = "model"' in refusal(manifest(OWN))
    same_logits(load_stated(manifest(OWN + 'weights = "model"')), network)


@pytest.mark.parametrize("given", ["BAcd", "bcde", "abdx"])
def test_a_class_is_never_given_anothers_name(given, net, saved, manifest):
    saved({"model": net.state_dict(), "classes": list("abcd")})
    with pytest.raises(LabelError, match="another order"):
        load_stated(manifest(OWN), labels=list(given))
    model = load_stated(manifest(OWN + 'ignore = ["labels"]'), labels=list(given))
    assert list(model.labels) == list(given)


@pytest.mark.parametrize("given", ["ABcd", "abxy"])
def test_classes_can_be_renamed(given, net, saved, manifest):
    saved({"model": net.state_dict(), "classes": list("abcd")})
    assert list(load_stated(manifest(OWN), labels=list(given)).labels) == list(given)


def test_a_folders_own_order_holds_too(tmp_path):
    config = {"label_names": ["benign", "malignant"], "num_classes": 2}
    timm.models._hub.save_for_hf(stock(), tmp_path, model_config=config, safe_serialization=True)
    assert "another order" in refusal(tmp_path, labels=["malignant", "benign"])


def test_numbered_folders_keep_their_saved_order(net, saved, manifest):
    saved({"model": net.state_dict(), "class_to_idx": {"0": 0, "1": 1, "10": 2, "2": 3}})
    assert list(load_stated(manifest(OWN)).labels) == ["0", "1", "10", "2"]
    assert "another order" in refusal(manifest(OWN), labels=["0", "1", "2", "10"])


def test_another_architecture_than_the_checkpoints_own_is_refused(saved, manifest):
    saved({"arch": "resnet18", "state_dict": stock().state_dict()})
    assert "--arch timm:resnet18" in refusal(manifest(STOCK))
    assert load_stated(manifest(STOCK + 'ignore = ["arch"]')).arch == "timm:test_resnet"
