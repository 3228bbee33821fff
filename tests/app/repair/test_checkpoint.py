"""However a model was loaded, the manifest beside its new weights serves it as it was served."""

import copy
import tomllib

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import load_file

from gradsight.app.analyses.repair.checkpoint import write_model
from gradsight.app.samples import SAMPLES
from gradsight.app.service.factory import build_served
from gradsight.app.settings import Settings
from gradsight.models import Model, load_model
from support import bars

pytestmark = pytest.mark.slow
INPUT = {"size": 32, "mean": 0.4, "std": 0.3, "resize": "pad"}
OWN_CODE = """
import numpy as np, torch
from support.bars import network

def transform(image):
    return torch.tensor(np.array(image.resize((24, 24)))).permute(2, 0, 1).div(255).sqrt()
"""


def by_timm_name(folder):
    network = timm.create_model("test_resnet", num_classes=1)
    torch.save(network.state_dict(), folder / "best.pt")
    return load_model(
        folder / "best.pt", arch="timm:test_resnet", labels=["no", "yes"], input=INPUT
    )


def by_torchvision_name(folder):
    network = torchvision.models.squeezenet1_1(num_classes=2)
    torch.save({"model": network.state_dict()}, folder / "best.pt")
    arch = "torchvision:squeezenet1_1"
    return load_model(folder / "best.pt", arch=arch, labels=['a "b"', "c\\d"], input=INPUT)


def from_a_timm_folder(folder):
    network = timm.create_model("test_resnet", num_classes=3)
    timm.models.save_for_hf(network, folder, safe_serialization=True)
    return load_model(folder, input=INPUT)


def from_a_transformers_folder(folder):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
    config = transformers.ResNetConfig(**sizes, problem_type="multi_label_classification")
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    return load_model(folder, input=INPUT)


def with_its_own_transform(folder):
    (folder / "net.py").write_text(OWN_CODE)
    torch.save(bars.network().state_dict(), folder / "best.pt")
    keys = 'arch = "net.py:network"\ntransform = "net.py:transform"\nactivation = "sigmoid"'
    (folder / "own.toml").write_text(f'checkpoint = "best.pt"\n{keys}')
    return load_model(folder / "own.toml")


def from_a_saved_folder(folder):
    network = torch.nn.Sequential(*bars.network(), torch.nn.Softmax(1)).eval()
    return load_model(Model(network, ["a", "b"], input=bars.SPEC).save(folder))


@pytest.mark.parametrize(
    ("make", "names_its_architecture"),
    [
        (by_timm_name, True),
        (by_torchvision_name, True),
        (from_a_timm_folder, True),
        (from_a_transformers_folder, False),
        (with_its_own_transform, True),
        (from_a_saved_folder, False),
    ],
)
def test_the_manifest_serves_the_new_weights(tmp_path, make, names_its_architecture):
    source, out = tmp_path / "source", tmp_path / "out"
    source.mkdir()
    out.mkdir()
    original = make(source)
    network = copy.deepcopy(getattr(original.network, "wrapped", original.network))
    list(network.parameters())[-1].data += 0.5
    repaired, state = original.with_network(network), network.state_dict()
    assert write_model(out, repaired, state, build_served(original, Settings())) is None

    loaded, photo = load_model(out / "model.toml"), Image.open(SAMPLES["cat"])
    torch.testing.assert_close(load_file(out / "model.safetensors"), dict(state))
    assert (list(loaded.labels), loaded.activation) == (list(original.labels), original.activation)
    inputs = original.preprocess(photo)[0][None]
    torch.testing.assert_close(loaded.preprocess(photo)[0][None], inputs)
    torch.testing.assert_close(loaded.network(inputs), repaired.network(inputs))
    assert ("arch" in tomllib.loads((out / "model.toml").read_text())) == names_its_architecture
