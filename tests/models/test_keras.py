import json
import os
import shutil
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest
import torch

from gradsight.explain import GradCAM, compute_gradients
from gradsight.models import ModelError, load_model
from gradsight.models.networks.keras import files
from support import REFERENCE
from support.loading import load_sized

KERAS_2 = REFERENCE / "keras2.h5"
# The last grid has 8 channels of 8 by 8 cells, so its shape does not tell its layout.
_SAVING = """
import keras, numpy as np
from keras import layers

keras.utils.set_random_seed(0)
features = keras.Sequential([
    keras.Input((16, 16, 3)),
    layers.RandomRotation(0.1),
    layers.Rescaling(1 / 255),
    layers.Conv2D(6, 3, 2, "same", activation="swish"),
    layers.BatchNormalization(moving_mean_initializer="normal", beta_initializer="normal"),
    layers.SeparableConv2D(8, 3, padding="same", activation="tanh"),
    layers.Conv2D(8, 1, activation="swish", name="last"),
], name="features")
head = layers.Dense(3, "softmax")
model = keras.Sequential([features, layers.GlobalAveragePooling2D(), layers.Dropout(0.5), head])
images = np.random.default_rng(0).uniform(0, 255, (4, 16, 16, 3)).astype("float32")
outputs, cells = model.predict(images), features.predict(images)
model.save("net.keras")
np.savez("net", images=images, outputs=outputs, cells=cells, weights=head.get_weights()[0])
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model that Keras saved, and what Keras gave."""
    folder = tmp_path_factory.mktemp("keras")
    settings = os.environ | {"KERAS_BACKEND": "torch", "KERAS_HOME": str(folder)}
    subprocess.run([sys.executable, "-c", _SAVING], cwd=folder, env=settings, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "jax")
        patch.setenv("KERAS_HOME", str(folder / "home"))
        model = load_model(folder / "net.keras", input={"resize": "squash"})
    with np.load(folder / "net.npz") as arrays:
        recorded = {name: torch.from_numpy(values) for name, values in arrays.items()}
    return model, recorded["images"].permute(0, 3, 1, 2), recorded, folder


@pytest.mark.process
class TestKeras3:
    def test_outputs_are_keras_own(self, saved):
        model, images, recorded, _ = saved
        torch.testing.assert_close(model.network(images).softmax(1), recorded["outputs"])

    def test_a_model_that_rescales_is_given_levels(self, saved):
        tensor, _ = saved[0].preprocess(np.full((16, 16, 3), 200, np.uint8))
        torch.testing.assert_close(tensor, torch.full((3, 16, 16), 200.0))

    def test_gradients_agree_with_finite_differences(self, saved):
        model, images, _, _ = saved
        step = 0.5 * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
        slopes = (compute_gradients(model.network, images, [1] * 4) * step).sum((1, 2, 3))
        differences = (model.network(images + step) - model.network(images - step))[:, 1] / 2
        torch.testing.assert_close(slopes, differences, rtol=0.01, atol=1e-7)

    @pytest.mark.parametrize("layer", [None, "features.last"])
    def test_gradcam_is_the_class_activation_map(self, saved, layer):
        model, images, recorded, _ = saved
        cells = (recorded["cells"] @ recorded["weights"]).movedim(3, 1)
        target = int(cells.mean((0, 2, 3)).argmax())
        expected = torch.nn.functional.interpolate(cells.relu(), 16, mode="bilinear")[:, target]
        found = GradCAM(model.network, layer=layer)(images, [target] * 4)
        assert np.corrcoef(found[0].flatten(), expected[0].flatten())[0, 1] > 0.99

    def test_this_process_keeps_its_own_keras(self, saved):
        assert "keras" not in sys.modules
        assert not (saved[3] / "home").exists()

    def test_a_cut_archive_is_refused(self, saved, tmp_path):
        content = (saved[3] / "net.keras").read_bytes()
        (tmp_path / "cut.keras").write_bytes(content[: len(content) // 2])
        with pytest.raises(ModelError, match="truncated or corrupt"):
            load_sized(tmp_path / "cut.keras")


@pytest.mark.process
def test_a_file_of_keras_2_gives_tensorflows_outputs():
    model = load_model(KERAS_2, input={"mean": 0, "std": 1 / 255, "resize": "squash"})
    with np.load(REFERENCE / "keras2.npz") as recorded:
        images = torch.stack([model.preprocess(each)[0] for each in recorded["images"]])
        found = model.network(images).softmax(1).detach()
        np.testing.assert_allclose(found, recorded["outputs"], atol=1e-5)


@pytest.fixture
def without_keras(monkeypatch):
    """Makes a test fail if the file gets as far as Keras."""
    monkeypatch.delattr(subprocess, "run")


def archive_with(path, layer):
    first = {"class_name": "InputLayer", "config": {"batch_shape": [None, 8, 8, 3]}}
    config = {"module": "keras", "class_name": "Sequential", "config": {"layers": [first, layer]}}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("config.json", json.dumps(config))
        archive.writestr("metadata.json", '{"keras_version": "3.13.2"}')
        archive.writestr("model.weights.h5", "weights")
    return path


@pytest.mark.usefixtures("without_keras")
class TestRefusals:
    @pytest.mark.parametrize(
        ("module", "name"),
        [
            ("keras.layers", "Lambda"),
            ("keras.layers", "TorchModuleWrapper"),
            ("keras.utils", "get_file"),
            ("my_layers", "Attention"),
            (None, "Mine"),
        ],
    )
    def test_a_layer_that_is_not_built_in(self, tmp_path, module, name):
        layer = {"module": module, "class_name": name, "config": {}}
        with pytest.raises(ModelError, match=f"holds '{name}', which needs code"):
            load_sized(archive_with(tmp_path / "net.keras", layer))

    @pytest.mark.parametrize(
        ("old", "new", "cause"),
        [
            ('"Dropout"', '"Lambda"', "holds 'Lambda'"),
            ('"softmax"', '"hard_sigmoid"', "which Keras 3 computes otherwise"),
            ('"math.truediv"', '"math.erf"', "calls TensorFlow's math.erf"),
        ],
    )
    def test_what_keras_3_cannot_do_as_keras_2_did(self, tmp_path, old, new, cause):
        with h5py.File(shutil.copy(KERAS_2, tmp_path / "net.h5"), "r+") as file:
            file.attrs["model_config"] = file.attrs["model_config"].replace(old, new)
        with pytest.raises(ModelError, match=cause):
            load_sized(tmp_path / "net.h5")

    def test_a_cut_file(self, tmp_path):
        (tmp_path / "net.h5").write_bytes(KERAS_2.read_bytes()[:9000])
        with pytest.raises(ModelError, match="truncated or corrupt Keras file"):
            load_sized(tmp_path / "net.h5")

    def test_weights_alone_and_other_data(self, tmp_path):
        with h5py.File(tmp_path / "net.h5", "w") as file:
            file["temperatures"] = [1, 2]
        with pytest.raises(ModelError, match="holds no Keras model"):
            load_sized(tmp_path / "net.h5")
        with h5py.File(tmp_path / "net.h5", "w") as file:
            file.create_group("layers")
        with pytest.raises(ModelError, match="weights without its layers"):
            load_sized(tmp_path / "net.h5")

    def test_oversized_weights(self, tmp_path, monkeypatch):
        with h5py.File(shutil.copy(KERAS_2, tmp_path / "net.h5"), "r+") as file:
            file.create_dataset("model_weights/large", (2**20, 2**20), "f4")
        with pytest.raises(ModelError, match="4,194,304 MiB of weights"):
            load_sized(tmp_path / "net.h5")
        monkeypatch.setattr(files, "_LARGEST_CONFIG", 10)
        with pytest.raises(ModelError, match=r"MiB of config\.json"):
            load_sized(archive_with(tmp_path / "net.keras", {}))

    def test_weights_in_another_file(self, tmp_path):
        with h5py.File(shutil.copy(KERAS_2, tmp_path / "net.h5"), "r+") as file:
            file["model_weights/other"] = h5py.ExternalLink("other.h5", "/")
        with pytest.raises(ModelError, match="links to data elsewhere"):
            load_sized(tmp_path / "net.h5")

    def test_a_missing_extra(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "keras", None)
        with pytest.raises(ModelError, match=r"pip install 'gradsight\[keras\]'"):
            load_sized(KERAS_2)
