"""`Model.save`, against the live model. benchmarks/saving.py tries thirty networks."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file

from gradsight.app.samples import SAMPLES
from gradsight.explain import Auto, GradCAM, GuidedBackprop
from gradsight.models import Model, ModelError, load_model
from gradsight.models.saved.stock import read_layers
from support.saveable import LIBRARIES, QUICK, SQUASH, Attending, Plain, seeded
from support.transforms import UNSTATABLE, letterbox

pytestmark = pytest.mark.slow

CAT = Image.open(SAMPLES["cat"]).convert("RGB")
LABELS = ["cat", 'a "dog"\\', "鳥"]


def images(count, size=(64, 64)):
    return torch.randn(count, 3, *size, generator=torch.Generator().manual_seed(count))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = Model(seeded(Plain), LABELS, transform=letterbox)
    return model, model.save(tmp_path_factory.mktemp("saved") / "pets").parent


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original[1], tmp_path / "pets"))


def edit(path, old, new):
    text = path.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new), "utf-8")


@pytest.mark.parametrize("name", QUICK)
def test_a_saved_network_is_the_live_one_at_any_batch_size(name, tmp_path):
    build, keywords = QUICK[name]
    live = Model(seeded(build), **{"input": SQUASH, **keywords})
    loaded = load_model(live.save(tmp_path))
    assert (loaded.task, loaded.activation, loaded.input) == (
        live.task,
        live.activation,
        live.input,
    )
    assert loaded.sha256 == live.sha256
    for count in (1, 7):
        batch = images(count, (48, 80) if live.input.varies else (64, 64))
        torch.testing.assert_close(loaded.network(batch), live.network(batch))


@pytest.mark.process
def test_it_loads_where_none_of_the_code_can_be_imported(original, tmp_path):
    live, folder = original
    script = (
        "import sys, json; from PIL import Image; from gradsight.models import load_model\n"
        "import importlib.util; assert importlib.util.find_spec('support') is None\n"
        "model = load_model(sys.argv[1])\n"
        "logits = model.network(model.preprocess(Image.open(sys.argv[2]))[0][None])\n"
        "print(json.dumps([model.name, model.labels, logits[0].tolist()]))"
    )
    command = [sys.executable, "-c", script, folder, SAMPLES["cat"]]
    name, labels, logits = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert name == "pets"
    assert labels == LABELS
    assert logits == pytest.approx(live.network(letterbox(CAT)[None])[0].tolist(), abs=1e-5)


def test_methods_find_the_same_layers_and_give_the_same_maps(original, tmp_path):
    attending = Model(seeded(Attending), input=SQUASH)
    for live, saved, methods in [
        (*original, (Auto, GradCAM, GuidedBackprop)),
        (attending, attending.save(tmp_path), (Auto, GradCAM)),
    ]:
        loaded = load_model(saved)
        for method in methods:
            own, other = (method(model.network)(images(2), 1) for model in (live, loaded))
            assert own.any()
            torch.testing.assert_close(other, own, rtol=1e-3, atol=1e-6)


def test_the_weights_train_under_their_own_names_and_can_be_saved_again(folder, tmp_path):
    loaded, own = load_model(folder), seeded(Plain)
    for network in (loaded.network, own):
        network(images(2)).square().sum().backward()
        torch.optim.SGD(network.parameters(), 0.1).step()
    again, fresh = loaded.save(tmp_path / "again").parent, Plain()
    fresh.load_state_dict(load_file(again / "model.safetensors"))
    torch.testing.assert_close(fresh.state_dict(), own.state_dict())
    torch.testing.assert_close(load_model(again).network(images(3)), own(images(3)))


def test_saving_leaves_a_training_run_as_it_was(tmp_path):
    network = seeded(Plain).train().half()
    model, state = Model(network, input=SQUASH), torch.get_rng_state()
    model.save(tmp_path)
    assert all(layer.training for layer in network.modules())
    assert network.fc.weight.dtype == torch.float16
    assert torch.equal(torch.get_rng_state(), state)


def test_a_changed_weight_is_caught_even_where_no_output_shows_it(folder):
    weights = load_file(folder / "model.safetensors")
    weights["spare.bias"] = weights["spare.bias"] + 1e-4
    save_file({name: value.clone() for name, value in weights.items()}, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"weights .* differ from those that were saved"):
        load_model(folder)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("model.toml", "mean = [\n    0.0,", "mean = [\n    0.001,", "mean was"),
        ("model.toml", '"softmax"', '"sigmoid"', "activation was 'softmax'"),
        ("model.toml", "format = 1", "format = 2", "format 2.* Upgrade"),
        ("model.json", "aten.gelu.default", "aten.relu.default", "outputs .* differ"),
        ("model.json", "aten.gelu.default", "aten.from_file.default", "not one of torch's own"),
        ("model.json", "aten.gelu.default", "builtins.print", "not one of torch's own"),
    ],
)
def test_an_edit_that_changes_the_answers_is_caught(folder, file, old, new, message):
    edit(folder / file, old, new)
    with pytest.raises(ModelError, match=message):
        load_model(folder)


def test_labels_may_be_renamed_but_not_reordered(folder):
    assert load_model(folder, labels=["a", "b", "c"]).labels == ("a", "b", "c")
    with pytest.raises(ModelError, match="another order"):
        load_model(folder, labels=LABELS[::-1])


@pytest.mark.parametrize("file", ["model.json", "model.safetensors", "constants.safetensors"])
@pytest.mark.parametrize("damage", ["cut", "foreign", "missing"])
def test_a_damaged_file_is_named(folder, file, damage):
    data = (folder / file).read_bytes()
    (folder / file).unlink()
    if damage != "missing":
        (folder / file).write_bytes(data[: len(data) // 2] if damage == "cut" else b'{"a": 1}')
    with pytest.raises(ModelError, match=file):
        load_model(folder)


def test_a_save_replaces_an_earlier_one_and_nothing_else(folder):
    model = Model(seeded(Plain), ["x", "y", "z"], input=SQUASH)
    (folder / "notes.txt").write_text("mine")
    model.save(folder)
    assert load_model(folder).labels == ("x", "y", "z")
    assert (folder / "notes.txt").read_text() == "mine"
    for name in ("model.toml", "model.safetensors"):
        (folder / name).write_text("mine")
        before = {path: path.read_bytes() for path in folder.iterdir()}
        with pytest.raises(ModelError, match="would be replaced"):
            model.save(folder)
        assert {path: path.read_bytes() for path in folder.iterdir()} == before


class Branching(Plain):
    def forward(self, x):
        return super().forward(x / 255 if x.max() > 100 else x)


class Shrinking(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 2, 1)

    def forward(self, x):
        return super().forward(x[..., ::2, ::2] if x.shape[3] > 900 else x)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


class OwnBackward(Plain):
    def forward(self, x):
        return super().forward(Doubled.apply(x))


@pytest.mark.parametrize(
    ("build", "keywords", "message"),
    [
        (Branching, {"input": SQUASH}, "branches on a tensor's values"),
        (
            Shrinking,
            {"input": SQUASH | {"size": (32, 1333), "resize": "fit"}, "task": "segmentation"},
            "another branch for a side above 900",
        ),
        (OwnBackward, {"input": SQUASH}, "another gradient"),
        (Plain, {"transform": UNSTATABLE["standardised"]()}, "changes the colours"),
    ],
)
def test_what_cannot_be_shown_equal_is_not_saved(build, keywords, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        Model(seeded(build), **keywords).save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_guess_is_still_a_guess_after_saving(tmp_path):
    network = torchvision.models.DenseNet(4, (1,), 4, num_classes=2).eval()
    loaded = load_model(Model(network).save(tmp_path))
    assert loaded.input.guessed
    assert any("is a guess" in note for note in loaded.notes)


def test_a_detectors_layers_may_be_only_torchs_own(tmp_path):
    build, keywords = LIBRARIES["torchvision ssdlite"]
    live = Model(seeded(build), **keywords)
    assert load_model(live.save(tmp_path)).sha256 == live.sha256
    torch.save(Plain(), tmp_path / "layers.pt")
    with pytest.raises(ValueError, match="Plain is not a layer"):
        read_layers(tmp_path / "layers.pt")


def test_a_refusal_to_load_advises_saving(tmp_path):
    torch.save(Plain().state_dict(), tmp_path / "best.pt")
    with pytest.raises(ModelError) as caught:
        load_model(tmp_path / "best.pt")
    assert str(caught.value).count(".save(") == 1
