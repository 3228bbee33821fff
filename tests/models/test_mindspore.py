import json
import random
import zlib
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from gradsight.models import ModelError, load_checkpoint, load_model, load_param_into_net
from support import REFERENCE, relative_error

CONTENTS = json.loads((REFERENCE / "checkpoints.json").read_text())


def cnn():
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 6, 3, padding=1),
        bn1=nn.BatchNorm2d(6, eps=1e-5),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(3, 2, ceil_mode=True),
        pad=nn.ZeroPad2d((0, 1, 0, 1)),
        conv2=nn.Conv2d(6, 8, 3, 2, bias=False),
        bn2=nn.BatchNorm2d(8, eps=1e-4),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        fc1=nn.Linear(72, 16),
        relu3=nn.ReLU(),
        fc2=nn.Linear(16, 5),
    )
    return nn.Sequential(layers).eval()


def varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def field(number, content):
    return varint(number * 8 + 2) + varint(len(content)) + content


def entry(name, shape, data, dtype=b"Float32"):
    tensor = b"".join(b"\x08" + varint(n) for n in shape) + field(2, dtype) + field(3, data)
    return field(1, field(1, name.encode()) + field(2, tensor))


@pytest.mark.parametrize("file", CONTENTS)
def test_each_file_holds_what_mindspore_reads(file):
    loaded = load_checkpoint(REFERENCE / file)
    assert loaded.keys() == CONTENTS[file].keys()
    for name, expected in CONTENTS[file].items():
        value = loaded[name]
        if expected["dtype"] == "str":
            assert value == expected["value"]
            continue
        assert isinstance(value, nn.Parameter)
        assert str(value.dtype) == f"torch.{expected['dtype'].lower()}"
        assert list(value.shape) == expected["shape"]
        assert zlib.crc32(value.detach().flatten().view(torch.uint8).numpy()) == expected["crc32"]


@pytest.mark.parametrize("file", [name for name in CONTENTS if name.startswith("cnn")])
def test_each_file_gives_mindspores_logits(file):
    recorded = np.load(REFERENCE / "cnn_gradients.npz")
    key = {"cnn_fp16.ckpt": "logits_fp16", "cnn_bf16.ckpt": "logits_bf16"}.get(file, "logits")
    network = cnn()
    load_checkpoint(REFERENCE / file, network)
    logits = network(torch.from_numpy(recorded["x"])).detach()
    np.testing.assert_allclose(logits, recorded[key], atol=2e-6)


def test_filters_keep_and_drop_names():
    path = REFERENCE / "cnn.ckpt"
    kept = load_checkpoint(path, specify_prefix=["fc", "conv2"], filter_prefix="fc1")
    assert set(kept) == {"conv2.weight", "fc2.weight", "fc2.bias"}
    kept = load_checkpoint(path, specify_prefix="fc", choice_func=lambda name: "bias" in name)
    assert set(kept) == {"fc1.bias", "fc2.bias"}
    with pytest.raises(ModelError, match="leave nothing"):
        load_checkpoint(path, specify_prefix="head")


def test_crc_check_warns_when_there_is_nothing_to_check():
    assert load_checkpoint(REFERENCE / "cnn_crc.ckpt", crc_check=True)
    with pytest.warns(UserWarning, match="no MindSpore CRC"):
        load_checkpoint(REFERENCE / "cnn.ckpt", crc_check=True)


@pytest.mark.parametrize("key", [None, b"0123456789ABCDEF"])
def test_an_encrypted_file_says_how_to_convert_it(key):
    with pytest.raises(ModelError, match="without enc_key"):
        load_checkpoint(REFERENCE / "cnn_encrypted.ckpt", dec_key=key)


def test_optimizer_state_is_never_taken_for_weights():
    state = load_checkpoint(REFERENCE / "cnn_train_state.ckpt")
    not_loaded, unused = load_param_into_net(cnn(), state)
    assert not_loaded == []
    assert set(unused) == state.keys() - CONTENTS["cnn.ckpt"].keys()
    del state["conv1.weight"]
    with pytest.raises(ModelError, match=r"conv1\.weight"):
        load_param_into_net(cnn(), state)
    moments = {name: value for name, value in state.items() if name.startswith("moments.")}
    assert load_param_into_net(cnn(), moments, allow_missing=True)[1] == list(moments)


def test_names_loaded_by_prefix_count_as_used():
    assert load_param_into_net(cnn(), load_checkpoint(REFERENCE / "cnn_prefixed.ckpt")) == ([], [])


@pytest.mark.parametrize(("file", "message"), [("prefixed", "no parameters"), ("fp16", "float16")])
def test_strict_load_allows_no_prefix_and_no_cast(file, message):
    assert load_checkpoint(REFERENCE / "cnn.ckpt", cnn(), strict_load=True)
    with pytest.raises(ModelError, match=message):
        load_checkpoint(REFERENCE / f"cnn_{file}.ckpt", cnn(), strict_load=True)


def test_missing_parameters_can_be_allowed():
    state = load_checkpoint(REFERENCE / "cnn.ckpt", filter_prefix="fc2")
    network = cnn()
    assert load_param_into_net(network, state, allow_missing=True)[0] == ["fc2.weight", "fc2.bias"]
    assert torch.equal(network.bn1.running_var, state["bn1.moving_variance"])


@pytest.mark.parametrize("bias", [torch.zeros(4), torch.zeros(1, 5), torch.zeros(5).int()])
def test_a_misfit_is_named_and_nothing_is_copied(bias):
    network = cnn()
    before = network.conv1.weight.clone()
    with pytest.raises(ModelError, match=r"fc2\.bias is"):
        load_param_into_net(network, load_checkpoint(REFERENCE / "cnn.ckpt") | {"fc2.bias": bias})
    assert torch.equal(network.conv1.weight, before)


def test_trailing_axes_of_size_one_are_dropped():
    layer = nn.Linear(2, 1, bias=False)
    load_param_into_net(layer, {"weight": torch.tensor([3.0, 4.0]).view(1, 2, 1, 1)})
    assert layer.weight.tolist() == [[3, 4]]


def test_dimensions_of_zero_mean_a_scalar_or_an_empty_tensor(tmp_path):
    (tmp_path / "a.ckpt").write_bytes(entry("a", [0], b"\0\0\x20\x40") + entry("b", [0], b""))
    loaded = load_checkpoint(tmp_path / "a.ckpt")
    assert loaded["a"].tolist() == 2.5
    assert loaded["b"].tolist() == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (entry("a", [2**62, 2**62], bytes(4)), "does not fit its shape"),
        (entry("a", [2**64 - 1, 0], b""), "corrupt"),
        (entry("a", [1], bytes(4)) * 2, "does not fit its shape"),
        (entry("a", [], bytes(4)) + entry("b", [], bytes(4)) + entry("a", [], bytes(4)), "twice"),
        (entry("a", [2], bytes(1), b"Int4"), "Int4"),
        (field(1, field(1, b"a") + field(3, b"")), "hash table"),
        (b"\x0a" + b"\xff" * 100, "does not end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_files_are_refused(tmp_path, content, message):
    (tmp_path / "a.ckpt").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        load_checkpoint(tmp_path / "a.ckpt")


def mutants(content, count):
    generator = random.Random(0)
    for _ in range(count):
        start = generator.randrange(len(content))
        end = generator.choice([start, start + 1, start + generator.randrange(40), len(content)])
        mutant = content[:start] + generator.randbytes(generator.randrange(3)) + content[end:]
        if mutant != content:
            yield mutant


@pytest.mark.parametrize("file", ["dtypes.ckpt", "cnn_train_state.ckpt", "cnn_sliced.ckpt"])
def test_fuzzed_files_fail_in_the_readers_own_checks_or_keep_their_size(tmp_path, file):
    causes = set()
    for mutant in mutants((REFERENCE / file).read_bytes(), 500):
        (tmp_path / file).write_bytes(mutant)
        try:
            loaded = load_checkpoint(tmp_path / file).values()
        except ModelError as error:
            causes.add(type(error.__cause__))
        else:
            assert sum(getattr(value, "nbytes", 0) for value in loaded) < len(mutant)
    assert {ValueError} <= causes <= {ValueError, UnicodeDecodeError, type(None)}


@pytest.mark.parametrize("file", ["cnn_crc.ckpt", "cnn.safetensors"])
def test_a_file_with_a_crc_never_loads_wrong_weights(tmp_path, file):
    expected = load_checkpoint(REFERENCE / file)
    network, refused = cnn(), 0
    for mutant in mutants((REFERENCE / file).read_bytes(), 300):
        (tmp_path / file).write_bytes(mutant)
        try:
            loaded = load_checkpoint(tmp_path / file, network)
        except ModelError:
            refused += 1
        else:
            torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    assert refused > 250


def recorded_weight(name, shape, seed):
    u = np.random.RandomState((zlib.crc32(name.encode()) + seed) % 2**32).uniform(-1, 1, shape)
    if name.endswith("weight"):
        return u * np.sqrt(3 / np.prod(shape[1:]))
    return 1 + 0.25 * u if name.endswith(("gamma", "moving_variance")) else 0.1 * u


@pytest.mark.parametrize("variant", ["zoo", "mindcv"])
def test_resnet50_gives_mindspores_logits_and_gradient(tmp_path, variant):
    recorded = np.load(REFERENCE / "resnet50.npz")
    seed, path = int(recorded["seed"]), tmp_path / "resnet50.ckpt"
    with path.open("wb") as file:
        for name, sizes in zip(
            *(recorded[f"{variant}/{k}"] for k in ("names", "shapes")), strict=True
        ):
            shape = [int(n) for n in sizes.split(",")]
            file.write(
                entry(name, shape, recorded_weight(name, shape, seed).astype("<f4").tobytes())
            )
    model = load_model(path, arch=f"mindspore:resnet50-{variant}")
    image = torch.tensor(np.random.RandomState(seed).rand(1, 3, 224, 224)).float().requires_grad_()
    logits = model.network(image)
    (gradient,) = torch.autograd.grad(logits[0, int(recorded["target"])], image)
    np.testing.assert_allclose(logits.detach(), recorded[f"{variant}/logits"], atol=1e-5)
    assert relative_error(gradient.abs().amax(1).numpy(), recorded[f"{variant}/Gradient"]) < 1e-2
    with pytest.raises(ModelError, match=f"pad differently.*mindspore:resnet50-{variant}"):
        load_model(path, arch="torchvision:resnet50")
