"""A server takes up a saved folder that is saved again, and a graph's changed weights."""

import onnx
import pytest
import torch
from fastapi.testclient import TestClient
from torch import nn

from gradsight.app import create_app
from gradsight.models import Model, load_model
from support.exports import exported
from support.service import wait_for

pytestmark = pytest.mark.slow
INPUT = {"size": 16, "mean": 0.5, "std": 0.5, "resize": "squash"}


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(392, 2)).eval()


def save_folder(folder, seed):
    return Model(network(seed), input=INPUT).save(folder)


def save_graph(folder, seed):
    """Only the file of weights changes after the first time."""
    (draft := folder / f"draft{seed}").mkdir()
    path = exported(network(seed), draft / "net.onnx", (1, 3, 16, 16))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="net.data")
    for name in ("net.data",) if seed else ("net.data", "net.onnx"):
        (draft / name).replace(folder / name)
    return folder / "net.onnx"


@pytest.mark.parametrize("save", [save_folder, save_graph])
def test_new_weights_are_served(tmp_path, save):
    source = save(tmp_path, 0)
    settings = {"input": INPUT, "reload_seconds": 0.05, "precision": "exact"}
    with TestClient(create_app(str(source), data_dir=tmp_path / "data", **settings)) as client:

        def served():
            (name,) = client.get("/v1/models").json()["models"]
            return client.get(f"/v1/models/{name}").json()["sha256"]

        first = served()
        save(tmp_path, 1)
        wait_for(lambda: served() != first)
        assert served() == load_model(source, input=INPUT).sha256
