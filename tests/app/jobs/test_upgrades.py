"""Data folders of each format, which are never rewritten here."""

import json
import shutil
import tarfile
from itertools import count
from pathlib import Path

import pytest
from safetensors.torch import load_file

from gradsight.app.jobs.store import Store
from gradsight.app.runs import files
from gradsight.app.runs.upgrades import data_folder
from gradsight.app.runs.upgrades.evaluation import KnownModel, upgrade
from gradsight.app.service.identity import ModelIdentity
from support.jobs import ROUTE, finished, photos, post, rows
from support.networks import tiny_cnn
from support.service import photo, tiny_model

FORMATS = Path(__file__).with_name("formats")


@pytest.fixture
def data(tmp_path):
    """Format 1. Oldest first, its evaluations are succeeded, cancelled and half done."""
    return shutil.copytree(FORMATS / "1", tmp_path / "data")


@pytest.fixture
def model():
    network = tiny_cnn()
    network.load_state_dict(load_file(FORMATS / "weights.safetensors"))
    return tiny_model(network)


def unpack(version, into):
    with tarfile.open(FORMATS / f"{version}.tar.gz") as archive:
        archive.extractall(into, filter="data")
    return into / "data"


def contents(folder):
    paths = (path for path in folder.rglob("*.json*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def test_format_1_opens_and_its_unfinished_evaluation_continues(data, model, serve):
    client = serve(model)
    half, cancelled, whole = (f"{ROUTE}/{e['id']}" for e in client.get(ROUTE).json()["evaluations"])
    assert client.get(cancelled).json()["status"] == "cancelled"
    assert [(s["count"], s["failed"]) for s in finished(client, whole)["summary"]] == [(3, 1)] * 2
    finished(client, half)
    for new, old in zip(rows(client, half), rows(client, whole), strict=True):
        for field in ("name", "truth", "truth_label", "predicted_label"):
            assert new.get(field) == old.get(field)
        assert new["score"] == pytest.approx(old["score"], abs=0.005)


@pytest.mark.parametrize("version", range(2, data_folder.VERSION + 1))
def test_a_later_format_opens_and_its_unfinished_audit_continues(tmp_path, model, serve, version):
    unpack(version, tmp_path)
    client = serve(model)
    half, whole = (f"{ROUTE}/{e['id']}" for e in client.get(ROUTE).json()["evaluations"])
    assert [finished(client, url)["name"] for url in (half, whole)] == ["cut off", "whole"]
    new, old = (client.get(f"{url}/audit.json").json()["verdicts"] for url in (half, whole))
    gains = [verdicts["gradient"]["scores"]["relevance_gain"]["mean"] for verdicts in (new, old)]
    assert gains[0] == pytest.approx(gains[1], abs=1e-4)


def test_an_upgrade_may_be_cut_off_at_any_write(data, model, tmp_path, monkeypatch):
    known = [KnownModel(ModelIdentity.of(model, "its architecture"), model.labels)]
    assert Store(data, known).id
    write = files.write
    for allowed in count():
        copy = shutil.copytree(FORMATS / "1", tmp_path / str(allowed))
        writes = count()

        def crashing(path, content, writes=writes, allowed=allowed):
            if next(writes) == allowed:
                raise KeyboardInterrupt
            write(path, content)

        monkeypatch.setattr(files, "write", crashing)
        try:
            Store(copy, known).ids()
        except KeyboardInterrupt:
            Store(copy, known).ids()
            assert contents(copy) == contents(data)
        else:
            break
    assert allowed > 10


def test_upgrading_again_changes_nothing(tmp_path):
    data = unpack(data_folder.VERSION, tmp_path)
    before = contents(data / "evaluations")
    (data / "format.json").write_text('{"version": 2, "id": "0"}')
    assert len(Store(data).ids()) == 2
    assert contents(data / "evaluations") == before


def test_an_evaluation_is_completed_when_its_model_is_first_served(data, model):
    store = Store(data)
    oldest = store.ids()[-1]
    assert "predicted_label" not in json.loads(next(store.folder(oldest).rows()))

    identity = ModelIdentity.of(model, "its architecture")
    folder = Store(data, [KnownModel(identity, model.labels)]).get(oldest)
    row = json.loads(next(folder.rows()))
    assert row["predicted_label"] == model.labels[row["predicted"]]
    assert folder.record.model == identity
    assert json.loads((data / "format.json").read_text())["incomplete"] == []


def test_the_model_that_format_2_matched_stays(data, model):
    run = max((data / "evaluations").iterdir())
    matched = ModelIdentity.of(model, "matched").model_copy(update={"name": "renamed"})
    (run / "model.json").write_text(matched.model_dump_json())
    other = KnownModel(ModelIdentity.of(model, "another"), model.labels)
    folder = Store(data, [other]).get(run.name)
    assert folder.record.model.digest == matched.digest
    assert "continued on renamed" in folder.warnings()[-1]


def test_an_unfinished_robustness_keeps_its_noise_on_a_model_that_takes_levels(tmp_path):
    [run] = (
        r for r in unpack(2, tmp_path).glob("evaluations/*") if not (r / "audit.json").exists()
    )
    record = json.loads((run / "evaluation.json").read_text())
    record["plan"]["params"]["robustness"] = {"radius": 10}
    record["model"]["input"] |= {"mean": [0] * 3, "std": [1 / 255] * 3}
    (run / "evaluation.json").write_text(json.dumps(record))
    for _ in range(2):
        upgrade(run)
        settings = json.loads((run / "evaluation.json").read_text())["plan"]["params"]["robustness"]
        assert settings["radius"] * 57.63 == pytest.approx(10, abs=0.01)


def test_a_gain_whose_curve_has_gaps_is_void_in_an_unfinished_audit(tmp_path):
    data = unpack(2, tmp_path)
    run = max((data / "evaluations").iterdir())
    path = min(run.glob("rows/*"))
    stored = [json.loads(line) for line in path.read_text().splitlines()]
    place = [row["benchmark"] for row in stored].index("relevance_gain")
    stored[place]["details"]["least_first"][2] = None
    path.write_text("".join(json.dumps(row) + "\n" for row in stored))
    upgraded = [json.loads(line) for line in Store(data).get(run.name).rows()]
    assert upgraded[place]["score"] is None
    assert upgraded[place]["status"] == "failed"


@pytest.mark.parametrize("damage", ["", "[]", '{"plan": {}, "model": {}}'])
def test_a_damaged_evaluation_does_not_hold_up_the_others(data, model, serve, damage):
    run = min((data / "evaluations").iterdir())
    (run / "evaluation.json").write_text(damage)
    listed = serve(model).get(ROUTE).json()
    assert listed["damaged"] == [run.name]
    assert len(listed["evaluations"]) == 2


def test_a_newer_format_is_refused_and_left_alone(data, serve):
    (data / "format.json").write_text(json.dumps({"version": data_folder.VERSION + 1, "id": "0"}))
    before, client = sorted(data.rglob("*")), serve(retention_days=1e-9)
    for answer in (client.get(ROUTE), post(client, photos(1))):
        assert answer.status_code == 503
        assert "upgrade Gradsight" in answer.text
    assert client.post("/v1/predict", files={"image": photo()}).status_code == 200
    assert sorted(data.rglob("*")) == before
