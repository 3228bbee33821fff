"""`auto` wherever a method is named: the answer and the records say what it picked."""

import json

import numpy as np
import pytest

from gradsight import app
from gradsight.app.analyses.audit.options import DEFAULT_METHODS
from gradsight.app.analyses.audit.replay import differences, recorded_options
from gradsight.app.analyses.scores import Scores
from gradsight.app.cli import main
from gradsight.app.options.analyses import ScoresOptions
from gradsight.app.options.checking import checked
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import read_settings
from gradsight.explain import METHODS
from gradsight.explain.methods.choice import Choice
from support.families import FAMILIES, SIDE, awake
from support.jobs import finished, photos, post, rows, submit, write_all
from support.service import photo, tiny_manifest, tiny_model

PICK = {"layer": "blocks.0", "views": 2, "fill_sinks": True}
STORED = {"method": "libragrad", "method_params": PICK}


@pytest.fixture(scope="module")
def vit():
    return tiny_model(awake(FAMILIES["timm vit"]), list("abcdefghij"), size=(SIDE, SIDE))


def pick_otherwise(monkeypatch):
    """As a later release might."""
    monkeypatch.setattr(ServedModel, "choice", lambda self: Choice("gradient", {}))


def test_an_answer_names_what_gives_the_same_map_again(vit):
    result = app.explain(photo(), vit, method="auto")
    assert result.method == "libragrad"
    assert result.params == PICK
    assert result.details["layer"] == "blocks.0"
    again = app.explain(photo(), vit, method=result.method, params=result.params)
    assert np.array_equal(again.map, result.map)
    assert app.explain(photo(), vit).method == "libragrad"


def test_smoothgrad_spells_out_the_pick_too(vit):
    params = {"method": "auto", "samples": 2}
    result = app.explain(photo(), vit, method="smoothgrad", params=params)
    assert result.params["method_params"] == STORED


def test_every_route_names_the_pick(serve, vit):
    client, image = serve(vit), {"image": photo()}
    answer = client.post("/v1/saliency", files=image, data={"method": "auto"}).json()
    assert answer["method"] == "libragrad"
    assert answer["params"] == PICK
    png = client.post("/v1/saliency", files=image, data={"method": "auto", "format": "png"})
    named = [png.headers[f"Gradsight-{name}"] for name in ("Method", "Layer")]
    assert named == ["libragrad", "blocks.0"]

    fields = {"method": "auto", "num_perturbations": 1}
    answer = client.post("/v1/robustness", files={"images": ("a.png", photo())}, data=fields).json()
    assert answer["method"] == "libragrad"
    assert answer["params"] == PICK

    url = submit(client, photos(2), methods="auto", benchmarks="sparseness")
    assert finished(client, url)["params"]["auto"] == STORED
    found = {
        (r["method"], r["details"]["method"], r["details"]["layer"]) for r in rows(client, url)
    }
    assert found == {("auto", "libragrad", "blocks.0")}

    status = post(client, photos(1), analysis="audit").json()
    assert status["methods"] == ["libragrad", *(m for m in DEFAULT_METHODS if "guided" not in m)]
    assert status["params"]["libragrad"] == PICK


def test_a_parameter_that_the_pick_lacks_is_refused(client):
    fields = {"method": "auto", "params": json.dumps({"method_params": {"views": 2}})}
    answer = client.post("/v1/saliency", files={"image": photo()}, data=fields)
    assert answer.status_code == 422
    assert "gradcam has no parameter 'views'" in answer.text


def test_a_stored_run_keeps_its_pick(vit, monkeypatch):
    served = ServedModel(vit, read_settings())
    stored = json.dumps(Scores(served, checked(ScoresOptions, {"methods": ["auto"]})).options)
    pick_otherwise(monkeypatch)
    resumed = Scores(served, checked(ScoresOptions, json.loads(stored)))
    assert resumed.scorer.explainers["auto"].settings == STORED
    anew = Scores(served, checked(ScoresOptions, {"methods": ["auto"]}))
    assert anew.scorer.explainers["auto"].method == "gradient"


def test_a_replayed_audit_keeps_its_pick(vit, tmp_path, monkeypatch):
    folder = write_all(tmp_path, photos(1))
    asked = {"methods": ["auto", "libragrad"], "params": {"libragrad": PICK}, "benchmarks": []}
    then = app.audit(folder, vit, **asked).record
    judged = [then.verdicts[m].model_dump(exclude={"params", "details"}) for m in asked["methods"]]
    assert judged[0] == judged[1]  # The audit goes by the maps, whatever their method is called.
    assert then.verdicts["auto"].params == STORED
    assert then.verdicts["auto"].details["method"] == "libragrad"
    pick_otherwise(monkeypatch)
    now = app.audit(folder, vit, **recorded_options(then, METHODS)).record
    assert differences(then, now).reproduced
    assert now.verdicts == then.verdicts


def test_the_commands_take_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    tiny_manifest(tmp_path)
    write_all(tmp_path / "photos", photos(1))
    assert main(["explain", "photos", "--model", "tiny.toml", "--method", "auto"]) == 0
    assert "auto picked gradcam, with layer 5." in capsys.readouterr().out
    line = "audit photos --model tiny.toml --require auto --benchmarks sparseness"
    assert main(line.split()) == 3
    assert "auto is required, but its verdict is inconclusive" in capsys.readouterr().err
