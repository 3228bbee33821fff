"""Every command and Python example of the manual runs, in the demo project that it sets up."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import timm
import torch

from gradsight.app.cli import main
from gradsight.app.samples import SAMPLES
from gradsight.models import load_model
from support import ROOT, image_text
from support.exports import exported
from support.manual import PAGES, RECIPE, RECIPES, Reader, blocks, run
from support.service import running_server
from support.stand_ins import save_stand_ins

DOCS = ROOT / "docs"
FIRST = DOCS / "getting-started.md"
pytestmark = pytest.mark.filterwarnings("ignore::gradsight.explain.ExplanationWarning")


class Silent:
    def readouterr(self):
        return "see the captured output"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The folder of a reader who has followed the first page, with stand-ins for other models."""
    folder = tmp_path_factory.mktemp("manual")
    with Reader(Silent()) as reader:
        reader.patch.chdir(folder)
        reader.patch.setenv("GRADSIGHT_PRECISION", "exact")
        for script in (*DOCS.glob("*/*.py"), DOCS / "example_plugin.py"):
            shutil.copy(script, folder)
        shutil.copytree(SAMPLES["cat"].parent, "app/samples")
        torch.manual_seed(0)
        save_stand_ins()
        image_text.saved("google/siglip-base-patch16-224", "Siglip")
        torch.save(timm.create_model("resnet18").state_dict(), "best.ckpt")
        reader.follow(FIRST)
        exported(load_model("first.toml").network, "net.onnx")
    return folder


@pytest.fixture
def reader(project, tmp_path, capsys, own_registries):
    with Reader(capsys) as reader:
        reader.patch.chdir(shutil.copytree(project, tmp_path / "project"))
        reader.patch.syspath_prepend(Path.cwd())
        reader.patch.setenv("GRADSIGHT_PRECISION", "exact")
        yield reader


@pytest.mark.parametrize("page", [page for page in PAGES if page != FIRST], ids=lambda p: p.name)
def test_a_page(reader, page):
    if page.name == "audit.md":  # Each photo takes hundreds of passes, and no example needs many.
        for photo in Path("photos").glob("*/*"):
            if int(photo.stem) >= 20:
                photo.unlink()
    if "Client(" in page.read_text():
        reader.server = reader.enter_context(running_server("first.toml"))
    reader.follow(page)


def test_the_first_page_tells_the_truth(reader):
    found = json.loads(Path("first/discovery.json").read_text())
    assert "(c0-1)" in found["headline"]
    assert json.loads(Path("compared/compare.json").read_text())["gate"]["passed"]
    gate = ["--against", "first.toml", "--findings", "first/discovery.json", "--forbid", "c0-1"]
    unrepaired = ["compare", "photos", "--model", "first.toml", "--benchmarks", "none", *gate]
    assert main(unrepaired) == 3


def test_the_plugin_is_shown_as_it_is_written():
    (shown,) = (code for _, code in blocks(DOCS / "python.md") if "@METHODS" in code)
    assert shown[shown.index("@METHODS") :] in (DOCS / "example_plugin.py").read_text()


CHECK_RECIPES = """
logged = mlflow.last_active_run()
assert logged.data.metrics["accuracy"] == found.accuracy.new
assert logged.data.tags["gate"] == "passed"
assert [file.path for file in mlflow.MlflowClient().list_artifacts(logged.info.run_id)] == [
    "report.html"
]
assert len(dataset) == 120
assert np.array_equal(dataset.last()["map"].map, values)
assert dataset.last()["predicted"].label == each.predicted_label
"""


def test_the_recipes_for_mlflow_and_fiftyone(reader):
    if not (RECIPES / "installed").exists() and "GRADSIGHT_TEST_RECIPES" not in os.environ:
        pytest.skip("`make recipes` has not run")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    Path("database").mkdir()
    line = [RECIPES / "mongodb/bin/mongod", "--bind_ip", "127.0.0.1", "--port", port]
    database = subprocess.Popen([*line, "--dbpath", "database"], stdout=subprocess.DEVNULL)
    reader.callback(database.wait)
    reader.callback(database.kill)
    recipes = [code for _, code in blocks(DOCS / "python.md") if RECIPE.search(code)]
    variables = {
        "HOME": str(Path.cwd()),
        "FIFTYONE_DATABASE_URI": f"mongodb://127.0.0.1:{port}",
        "FIFTYONE_DO_NOT_TRACK": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    script = "\n".join([*recipes, CHECK_RECIPES])
    run(RECIPES / "bin/python", "-c", script, env=os.environ | variables)
