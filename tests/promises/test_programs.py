"""The examples in e95b2d3's user docs run as they are written.

A folder comes before a Hub id of the same name, so tiny models stand in under the docs' ids. One
also stands in for timm's ResNet-50, since tests/docs checks a real ResNet.
Only the server's address is changed.
"""

import re
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from torch import nn

from gradsight.app.cli import main
from gradsight.app.samples import SAMPLES
from gradsight.models import load_model
from support.jobs import ROUTE, finished
from support.service import running_server
from support.stand_ins import save_stand_ins

RELEASE = Path(__file__).with_name("e95b2d3")
_, *SECTIONS = re.split(r"(?m)^@ (\S+)$", (RELEASE / "programs.txt").read_text())
PAGES = dict(zip(SECTIONS[::2], SECTIONS[1::2], strict=True))
# These install or start something, train what the project below holds already, or are fragments.
NOT_RUN = re.compile(
    r"^(make|docker|cp|key=|echo|export|createdb|python|GRADSIGHT_API_KEYS=)"
    r"|^gradsight (serve|worker)|from kserve|todo\(|FOLDER|\$key"
)
pytestmark = pytest.mark.filterwarnings("ignore::gradsight.explain.ExplanationWarning")


def save_shape_models():
    Path("shapes.py").write_text(
        "from torch import nn\n"
        "def segmenter(): return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 3, 1))\n"
        "def meter(): return nn.Sequential(segmenter(), nn.Flatten(), nn.Linear(6348, 1))\n"
    )
    builders = {}
    exec(Path("shapes.py").read_text(), builders)
    for name, task, labels in (
        ("segmenter", "segmentation", ["background", "disc", "square"]),
        ("meter", "regression", ["area"]),
    ):
        state = builders[name]().state_dict()
        if task == "segmentation":
            state["2.bias"][1] = 5  # Every pixel is a disc's.
        torch.save(state, f"{name}.pt")
        Path(f"{name}.toml").write_text(
            f'arch = "shapes.py:{name}"\ncheckpoint = "{name}.pt"\ntask = "{task}"\n'
            f'labels = {labels}\n[input]\nsize = [48, 48]\nmean = 0\nstd = 1\nresize = "squash"\n'
        )


def save_photos():
    shutil.copytree(SAMPLES["cat"].parent, "app/samples")
    cat = Image.open(SAMPLES["cat"])
    for name in ("cat.jpg", "coffee.jpg", "mosaic.png", "shapes.png"):
        cat.resize((384, 384)).save(name)
    for folder in ("photos", "crops", "val/tabby", "validation/tabby"):
        Path(folder).mkdir(parents=True)
        for n in range(2):
            cat.rotate(90 * n).resize((64, 64)).save(f"{folder}/{n}.png")
    shutil.make_archive("photos", "zip", "photos")
    for name in ("labels.csv", "crops/labels.csv"):
        Path(name).write_text("file,class_index\n0.png,281\n1.png,281\n")
    Path("train.csv").write_text("id_code,dx\n0,tabby\n1,lynx\n")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with all that the examples name. `pets` in it is the walkthrough's."""
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng():
        patch.chdir(folder)
        torch.manual_seed(0)
        save_stand_ins()
        save_shape_models()
        save_photos()
        with tarfile.open(RELEASE / "stored.tar.xz") as archive:
            archive.extractall("pets", filter="data")
        shutil.rmtree("pets/first")
        torch.save(timm.create_model("test_resnet").state_dict(), "best.ckpt")
        Path("labels.txt").write_text("\n".join(["tabby", *(f"kind {n}" for n in range(999))]))
    return folder


@pytest.fixture(scope="module")
def server(project):
    with running_server(cwd=project, GRADSIGHT_PRECISION="exact") as client:
        yield client


@pytest.fixture
def run(project, server, tmp_path, monkeypatch, capsys, own_registries):
    """Runs a page's examples in a copy of the project, and gives how many there were."""
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    builders = timm.models._registry._model_entrypoints
    monkeypatch.setitem(builders, "resnet50", builders["test_resnet"])

    def run_command(line):
        if "/ID" in line:
            newest = server.get(ROUTE).json()["evaluations"][0]["id"]
            finished(server, f"{ROUTE}/{newest}")
            line = line.replace("/ID", f"/{newest}")
        program, *arguments = shlex.split(line, comments=True)
        if program == "curl":
            answer = subprocess.run(
                ["curl", "-sS", "--fail-with-body", *arguments], capture_output=True
            )
            assert answer.returncode == 0, (line, answer.stdout[:500], answer.stderr)
        else:
            assert main(arguments) == 0, (line, capsys.readouterr().err)

    def run_page(page, languages="sh|python", **names):
        text = re.sub("(localhost|gpu-box):8000", server.base_url.netloc.decode(), PAGES[page])
        count = 0
        for language, code in re.findall(rf"(?ms)^```({languages})\n(.*?)^```$", text):
            programs = [code] if language == "python" else code.replace("\\\n", " ").splitlines()
            for program in programs:
                if NOT_RUN.search(program):
                    continue
                count += 1
                # The examples that write there are alternatives, and no run replaces another's.
                for folder in ("results", "gradsight-out"):
                    shutil.rmtree(folder, ignore_errors=True)
                if language == "python":
                    exec(program, names)
                else:
                    run_command(program)
        return count

    return run_page


@pytest.mark.parametrize(
    ("page", "count"),
    [
        ("README.md", 5),
        ("adapters.md", 3),
        ("cli.md", 5),
        ("deployment.md", 1),
        ("evaluations.md", 5),
        ("http.md", 5),
        ("inputs.md", 1),
        ("maps.md", 4),
    ],
)
def test_a_page_that_stands_alone(run, page, count):
    assert run(page) == count


def test_python(run):
    assert run("python.md", key=None) == 5


def test_models(run):
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    torch.save(network.state_dict(), "best.ckpt")
    assert run("models.md", network=network) == 1


@pytest.mark.parametrize(("language", "count"), [("sh", 4), ("python", 1)])
def test_audit(run, language, count):
    model = load_model("timm/resnet18.a1_in1k")
    assert run("audit.md", language, model=model, fn=lambda inputs, classes: inputs) == count


def test_tasks(run):
    model = load_model("facebook/detr-resnet-50")
    assert run("tasks.md", model=model, photo=Image.open("coffee.jpg")) == 8


def test_performance(run):
    model = load_model("timm/resnet18.a1_in1k")
    images = torch.stack([model.preprocess(Image.open(path))[0] for path in SAMPLES.values()])
    names = {"network": model.network, "samples": images, "images": images, "targets": 281}
    assert run("performance.md", **names) == 1


def test_plugins(run, monkeypatch):
    """The page's Python is the plugin's file, so its commands load that."""
    page, _, commands = PAGES["plugins.md"].partition("```sh")
    Path("example_plugin.py").write_text(page.strip().removeprefix("```python").rstrip("`"))
    monkeypatch.setitem(PAGES, "plugins.md", f"```sh{commands}")
    assert run("plugins.md") == 2


def test_the_walkthrough(run, monkeypatch):
    monkeypatch.chdir("pets")
    assert run("walkthrough.md") == 2
