"""Every option of every analysis gives the same result by command, Python, `Client` and HTTP."""

import csv
import io
import json
import subprocess
import sys
import zipfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from gradsight import app
from gradsight.app.calls import remote
from gradsight.app.cli import main
from gradsight.app.service import factory
from gradsight.models import load_model
from support import assert_alike, bars, image_text, tasks
from support.jobs import finished, photos, submit, write_all
from support.marked import head, marked_model, write_marked
from support.networks import tiny_cnn
from support.service import encoded, photo, tiny_manifest, tiny_model

BOX, MASK, REFERENCE = [4, 4, 30, 30], Path("mask.png"), Path("reference.png")
SHARES, FINDINGS, TAG = [0.2, 0.2, 0.6, 0.5], Path("findings.json"), Path("tag.json")
MAP = {"target": "dog", "sign": "positive", "seed": 3}
NOISY = {"methods": ["smoothgrad"], "params": {"smoothgrad": {"samples": 2}}}
CHEAP = {"methods": ["gradient"], "benchmarks": ["sparseness"]}
OTHER_TASKS = {
    "segmenter": {"box": BOX},
    "detector": {"detection": 1},
    "embedder": {"reference": REFERENCE},
    "clip": {"text": "a red cat"},
}
REQUESTS = [
    ("scores", "tiny", MAP | NOISY | {"benchmarks": ["sparseness"], "erase": MASK, "fill": "blur"}),
    *(("scores", model, CHEAP | asked) for model, asked in OTHER_TASKS.items()),
    ("maps", "tiny", MAP | NOISY | {"versus": "cat", "erase": [BOX], "fill": "black"}),
    ("maps", "tiny", {"weights": {"cat": 1, "dog": -2}, "npy": False, "skip_bands": True}),
    ("maps", "tiny", {"tiles": True}),
    *(("maps", model, asked) for model, asked in OTHER_TASKS.items()),
    ("audit", "tiny", MAP | NOISY | {"benchmarks": ["sparseness"]}),
    ("audit", "tiny", {"methods": ["gradient"], "quick": True}),
    *(("audit", model, CHEAP | asked) for model, asked in OTHER_TASKS.items()),
    (
        "discover",
        "marked",
        {"only": ["sick"], "recheck": Path("found/discovery.json"), "forbid": ["c0-1"], "seed": 2},
    ),
    ("whatif", "tiny", {"paste": REFERENCE, "at": SHARES, "target": "dog", "seed": 3}),
    ("whatif", "tiny", {"hide": SHARES, "fill": "blur"}),
    ("whatif", "tiny", {"findings": FINDINGS, "finding": "noise"}),
    ("whatif", "marked", {"swap": "border"}),
    *(("whatif", m, {"transform": "contrast:0.5"} | asked) for m, asked in OTHER_TASKS.items()),
    ("repair", "bars", {"findings": TAG, "remove": ["tag"], "seed": 2}),
    (
        "compare",
        "tiny",
        MAP
        | NOISY
        | {"against": "other", "against_params": {"smoothgrad": {"samples": 3}}}
        | {"benchmarks": ["sparseness"], "findings": FINDINGS, "forbid": ["noise"]}
        | {"min": ["sparseness=0.1"], "gate": True, "discover": True},
    ),
    *(("compare", m, CHEAP | {"against": m} | asked) for m, asked in OTHER_TASKS.items()),
    (
        "compare",
        "embedder",
        CHEAP | {"against": "embedder", "reference": REFERENCE, "against_reference": MASK},
    ),
]
CALLS = {
    "repair": "repair",
    "compare": "compare",
    "whatif": "what_if",
    "scores": "evaluate",
    "maps": "explain_many",
    "audit": "audit",
    "discover": "discover",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By name. A command that names one gets it too. Their files are in the working directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("project"))
        patch.setenv("GRADSIGHT_PRECISION", "exact")
        write_marked(Path("marked"), each=16)
        tagged = enumerate(bars.pictures(80, tagged=(0,), seed=2))
        write_all(Path("bars"), {f"{bars.LABELS[c]}/{n}.png": encoded(p) for n, (p, c) in tagged})
        write_all(Path("tiny"), photos(2))
        write_all(Path("scenes"), {f"{n}.png": encoded(tasks.scene(n)) for n in range(2)})
        noise = {"id": "noise", "change": {"kind": "transform", "name": "noise", "amount": 0.1}}
        FINDINGS.write_text(json.dumps({"probes": [noise]}))
        TAG.write_text(json.dumps(bars.tag_finding()))
        REFERENCE.write_bytes(photo(9))
        Image.fromarray(np.tri(40, 60, dtype=bool)).save(MASK)
        marked = marked_model(head(obeys=12, knows=0))
        app.discover("marked", marked, only="sick", out="found")
        made = [tiny_model(), tiny_model(tiny_cnn(seed=1), name="other"), marked, bars.planted()]
        made += [tasks.segmenter(), tasks.detector(), tasks.embedder()]
        image_text.saved("clip")
        made.append(load_model("clip"))
        named = {model.name: model for model in made}
        patch.setattr(
            factory, "described", lambda n, _: SimpleNamespace(load=lambda: named[n], files=list)
        )
        yield named


@pytest.fixture(scope="module")
def server(models):
    with TestClient(app.create_app(*models.values(), data_dir="served")) as client:
        yield client


def as_text(value):
    """As a user types it, for a flag or a field."""
    if isinstance(value, list) and not isinstance(value[0], list):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, str | Path) else json.dumps(value)


def by_one_method(options):
    """`explain` and `explain_many` take one method, where a job takes several."""
    options = dict(options)
    if methods := options.pop("methods", None):
        options |= {"method": methods[0], "params": options["params"][methods[0]]}
    return options


def flags_for(options):
    flags = []
    for name, value in options.items():
        if value is not False:
            flag = f"--{name}".replace("_", "-")
            flags += [flag] if value is True else [flag, as_text(value)]
    return flags


def result_in(analysis, read, names):
    """What a user gets, but for times and places."""
    if analysis == "maps":
        maps = {name: read(name) for name in names if name.endswith((".png", ".npy"))}
        return {
            name: np.asarray(Image.open(io.BytesIO(data))).mean((1, 2)).tolist()
            if name.endswith(".png")
            else (lambda values: (values / np.abs(values).max()).tolist())(
                np.load(io.BytesIO(data))
            )
            for name, data in maps.items()
        }
    if analysis == "discover":
        record = json.loads(read("discovery.json"))
        return {key: record[key] for key in ("cues", "recheck", "gate")}
    if analysis == "repair":
        record = json.loads(read("repair.json"))
        return [record["repaired"], record["splits"], record["training"]["parameters"]]
    rows = csv.DictReader(io.StringIO(read("results.csv").decode()))
    if analysis == "whatif":
        scores = [[float(row[arm]) for arm in ("before", "control", "after")] for row in rows]
        return [json.loads(read("whatif.json"))["change"], scores]
    keys = ("name", "method", "benchmark", "target", "error")
    return [
        [*map(row.get, keys), *(float(row.get(key) or 0) for key in ("score", "old_score"))]
        for row in rows
    ]


def test_the_requests_cover_every_option_of_every_analysis(server):
    for analysis in server.get("/v1/analyses").json()["analyses"]:
        tried = {key for name, _, asked in REQUESTS if name == analysis["name"] for key in asked}
        assert tried == analysis["options"].get("properties", {}).keys()


@pytest.mark.parametrize(("analysis", "model", "options"), REQUESTS)
def test_each_way_in_gives_the_same(
    server, models, tmp_path, monkeypatch, analysis, model, options
):
    monkeypatch.setattr(remote, "connect", lambda *_: nullcontext(remote.Service(server)))
    folder = Path("scenes" if model in OTHER_TASKS else model)
    images = {
        p.relative_to(folder).as_posix(): p.read_bytes() for p in sorted(folder.rglob("*.png"))
    }
    fields = {name: as_text(value) for name, value in options.items()}
    fields |= {
        name: value.read_bytes() for name, value in options.items() if type(value) is type(MASK)
    }
    url = submit(server, images, analysis=analysis, model=model, **fields)
    stored = finished(server, url)["options"]
    schema = next(a for a in server.get("/v1/analyses").json()["analyses"] if a["name"] == analysis)
    for name in options:
        assert stored[name] != schema["options"]["properties"][name]["default"]
    if analysis == "maps":
        archive = zipfile.ZipFile(io.BytesIO(server.get(f"{url}/maps.zip").content))
        expected = result_in(analysis, archive.read, archive.namelist())
    else:
        expected = result_in(analysis, lambda name: server.get(f"{url}/{name}").content, ())
    assert expected

    keywords = {"npy": True} | by_one_method(options) if analysis == "maps" else options
    call = CALLS[analysis]
    getattr(app, call)(folder, models[model], out=tmp_path / "python", **keywords)
    getattr(app.Client("x"), call)(folder, model, out=tmp_path / "client", **keywords)
    line = [
        call.removesuffix("_many").replace("_", ""),
        str(folder),
        "--model",
        model,
        *flags_for(keywords),
    ]
    assert main([*line, "--out", str(tmp_path / "command")]) == (3 if "forbid" in options else 0)
    for way in ("python", "client", "command"):
        files = {path.name: path for path in (tmp_path / way).iterdir()}
        assert_alike(result_in(analysis, lambda n, f=files: f[n].read_bytes(), files), expected)


TOY = """
import inspect, json, sys
from typing import Annotated
from gradsight.app.options import analyses, fields

# As if this line stood in the declaration.
analyses.ScoresOptions.__annotations__["gain"] = Annotated[float, fields.option(1.0, "A toy.")]

from fastapi.testclient import TestClient
from gradsight import app
from gradsight.app.analyses.scores import Scores
from gradsight.app.cli import main

seen, load = [], Scores.load
Scores.load = lambda self, *image: seen.append(self.options["gain"]) or load(self, *image)
main(["evaluate", "--help"])
main(["evaluate", "photos", "--model", "tiny.toml", "--gain", "2"])
app.evaluate("photos", "tiny.toml", gain=3)
with TestClient(app.create_app("tiny.toml", precision="exact")) as client:
    form = client.get("/openapi.json").json()["paths"]["/v1/evaluations"]["post"]["parameters"]
    with open("photos/0000.png", "rb") as file:
        status = client.post("/v1/evaluations", files={"images": file}, data={"gain": "4"}).json()
found = {"seen": seen[:2], "stored": status["options"]["gain"], "form": [f["name"] for f in form]}
print(json.dumps(found | {"keywords": list(inspect.signature(app.evaluate).parameters)}))
"""


@pytest.mark.process
def test_a_new_option_becomes_a_flag_a_field_and_a_keyword(tmp_path):
    tiny_manifest(tmp_path)
    write_all(tmp_path / "photos", photos(1))
    done = subprocess.run([sys.executable, "-c", TOY], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert "A toy." in done.stdout
    assert found["seen"] == [2, 3]
    assert found["stored"] == 4
    assert "gain" in found["form"]
    assert "gain" in found["keywords"]
