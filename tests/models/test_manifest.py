import pytest
import timm

from gradsight.models import InputSpec, ModelError, load_model
from support.loading import load_stated

BASE = 'checkpoint = "best.pt"\narch = "net.py:build"\n'


def test_a_full_manifest_from_another_directory(make_net, saved, manifest, tmp_path, same_logits):
    network = make_net(classes=2, channels=1)
    saved(network.state_dict())
    (tmp_path / "labels.txt").write_text("fracture\neffusion\n")
    path = manifest(
        f"""\ufeff{BASE}
        name = "x-ray"
        labels = "labels.txt"
        activation = "sigmoid"
        [arch_args]
        classes = 2
        channels = 1
        [input]
        size = [16, 24]
        mean = [0.5]
        std = 0.25
        resize = "squash"
        color_management = false
        """
    )
    model = load_model(path)
    same_logits(model, network)
    assert model.name == "x-ray"
    assert model.activation == "sigmoid"
    assert model.arch == "net.py:build"
    assert list(model.labels) == ["fracture", "effusion"]
    assert model.input == InputSpec((16, 24), 1, (0.5,), (0.25,), "squash", color_management=False)
    assert not any("guess" in note for note in model.notes)
    other = load_model(path, name="other", labels=["a", "b"])
    assert other.name == "other"
    assert list(other.labels) == ["a", "b"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_manifest_opens_as_notepad_saves_it(encoding, net, saved, manifest):
    saved(net.state_dict())
    path = manifest("")
    path.write_text(BASE + 'labels = ["café", "thé", "bière", "eau"]', encoding)
    assert list(load_stated(path).labels) == ["café", "thé", "bière", "eau"]


def test_what_is_left_out_is_reported_as_guessed(saved, manifest):
    saved(timm.create_model("test_resnet").state_dict())
    text = 'checkpoint = "best.pt"\narch = "timm:test_resnet"\n[input]\nsize = 16\nmean = 0.5'
    model = load_model(manifest(text))
    assert model.name == "model"
    assert model.input.size == (16, 16)
    assert model.input.guessed
    assert any("state its std, resize" in note for note in model.notes)


def test_squash_shows_the_whole_picture_whatever_the_architecture_crops(saved, manifest):
    saved(timm.create_model("test_resnet").state_dict())
    text = 'checkpoint = "best.pt"\narch = "timm:test_resnet"\n'
    assert load_model(manifest(text)).input.crop_fraction < 1
    assert load_model(manifest(text + 'input.resize = "squash"')).input.crop_fraction == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('arch = "net.py:build"', "names no weights"),
        ('checkpoint = "C:\\Users\\best.pt"', "forward slashes"),
        ('checkpoint = "bset.pt"', "Did you mean 'best.pt'"),
        (BASE + 'lables = "a.txt"', "Did you mean 'labels'"),
        (BASE + 'labels = "absent.txt"', r"absent\.txt"),
        (BASE + "size = 224", r"below \[input\]"),
        (BASE + '[input]\nlabels = "a.txt"', r"above \[input\]"),
        (BASE + "[input]\nguessed = false", "unknown"),
        (BASE + "[input]\nmean = [123.7, 116.3, 103.5]", "Divide mean and std by 255"),
        (BASE + "[input]\ncrop_fraction = 9", "crop_fraction"),
        (BASE + "[input]\nchannels = 1", "size and channels"),
        (BASE + "name = 3", "Make it text"),
        (BASE + 'name = "a/b"', "cannot name"),
        (BASE + 'activation = "tanh"', "softmax"),
        (BASE + "ignore = [1]", "list of prefixes"),
    ],
)
def test_mistakes_are_named(text, message, net, saved, manifest):
    saved(net.state_dict())
    with pytest.raises(ModelError, match=message):
        load_stated(manifest(text))


@pytest.mark.parametrize(
    ("file", "name"),
    [("epoch=3 step=9.ckpt", "epoch-3-step-9"), ("modèle.pth.tar", "modele"), ("模型.pt", "model")],
)
def test_a_files_name_is_made_safe(file, name, net, arch, saved):
    assert load_stated(saved(net.state_dict(), file), arch=arch).name == name


@pytest.mark.parametrize(
    "source", ["", "resnet50", "runs/best.pt", "a\0b", "x" * 5000, "no.toml"], ids=len
)
def test_a_source_that_is_nowhere_is_a_model_error(source):
    with pytest.raises(ModelError, match=r"No model|no file|Cannot"):
        load_model(source)
