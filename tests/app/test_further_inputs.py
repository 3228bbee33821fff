"""Further inputs by every way in. The network itself, called by hand, is the reference."""

import base64
import csv
import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image
from torch.utils.data import DataLoader

from gradsight import app
from gradsight.app.calls import remote
from gradsight.app.cli import main
from gradsight.app.errors import UserError
from gradsight.app.service import factory
from gradsight.models import Model, QuestionError
from support.jobs import csv_rows, finished, photos, post, rows, submit, write_all
from support.service import photo
from support.two_inputs import DEFAULTS, INPUT, Clinical, TwoViews, seeded

CLASSES = ["a", "b", "c"]
NETWORK, TWO_VIEWS = seeded(Clinical), seeded(TwoViews)
MODEL = Model(NETWORK, CLASSES, name="clinical", input=INPUT, inputs=DEFAULTS)
VIEWS = Model(TWO_VIEWS, CLASSES, name="views", input=INPUT, inputs={"side": "image"})
PHOTOS = photos(4)
VALUES = {
    name: {"age": 20.0 * n + 1, "labs": [n, -1.5, n / 2], "site": 3 - n}
    for n, name in enumerate(PHOTOS)
}
FIRST = VALUES["0000.png"]
TABLE = "File,label,Age (years),labs_0,labs_1,labs_2,site\n" + "".join(
    f"{name},a,{each['age']},{','.join(map(str, each['labs']))},{each['site']}\n"
    for name, each in reversed(VALUES.items())
)
PAIRS = "file,side\n0002.png,0001.png\n0003.png,0000.png\n"
GRADIENT = {"method": "gradient", "target": "b"}
CHEAP = {"methods": ["gradient"], "benchmarks": ["sparseness"], "target": "b"}


def tensor_of(data):
    return MODEL.preprocess(Image.open(io.BytesIO(data)))[0][None].requires_grad_()


def by_hand(name, values=None):
    """The logit of `b`, and its gradients at the image, the age and the labs."""
    values, image = values or VALUES[name], tensor_of(PHOTOS[name])
    age, labs = (torch.tensor([values[key]]).float().requires_grad_() for key in ("age", "labs"))
    logit = NETWORK(image, age, labs, torch.tensor([values["site"]]))[0, 1]
    return logit.item(), *(
        each[0].numpy() for each in torch.autograd.grad(logit, [image, age, labs])
    )


def of_views(front, side):
    views = tensor_of(PHOTOS[front]), tensor_of(PHOTOS[side])
    logit = TWO_VIEWS(*views)[0, 1]
    return logit.item(), torch.autograd.grad(logit, views[1])[0][0].numpy()


def near(expected):
    return pytest.approx(expected, rel=1e-3, abs=1e-6)


LOGITS = near([by_hand(name)[0] for name in PHOTOS])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"precision": "exact", "data_dir": tmp_path_factory.mktemp("data")}
    with TestClient(app.create_app(MODEL, VIEWS, **settings)) as client:
        yield client


@pytest.fixture(params=["here", "client"])
def calls(request, server, monkeypatch):
    """The calls, and what names a model for them."""
    monkeypatch.setattr(remote, "connect", lambda *_: nullcontext(remote.Service(server)))
    return (app, lambda m: m) if request.param == "here" else (app.Client("x"), lambda m: m.name)


@pytest.fixture
def folder(tmp_path):
    return write_all(tmp_path / "photos", PHOTOS)


def table(folder, text=TABLE, name="../table.csv"):
    (folder / name).write_text(text)
    return folder / name


class TestOneImage:
    def test_the_attributions_equal_autograds(self, calls):
        calls, named = calls
        given = FIRST | {"labs": np.array(FIRST["labs"]), "site": torch.tensor(3)}
        found = calls.explain(PHOTOS["0000.png"], named(MODEL), inputs=given, **GRADIENT)
        logit, image, age, labs = by_hand("0000.png")
        assert found.channels == near(image)
        assert found.inputs["age"].shape == ()
        assert found.inputs["age"] == near(age)
        assert found.inputs["labs"] == near(labs)
        assert found.input_values == FIRST
        predictions = calls.predict(PHOTOS["0000.png"], named(MODEL), inputs=given)
        assert next(each.value for each in predictions if each.label == "b") == near(logit)

    def test_a_second_view_is_an_image(self, calls, folder):
        calls, named = calls
        logit, gradient = of_views("0000.png", "0001.png")
        path = folder / "0001.png"
        picture = Image.open(io.BytesIO(PHOTOS["0001.png"]))
        for side in (path, str(path), picture, np.asarray(picture)):
            found = calls.explain(photo(0), named(VIEWS), inputs={"side": side}, **GRADIENT)
            assert found.target.value == near(logit)
            assert found.inputs["side"] == near(gradient)

    def test_a_default_is_named(self):
        found = app.explain(photo(0), MODEL, inputs="labs=[0,-1.5,0],site=3", **GRADIENT)
        assert found.target.value == near(by_hand("0000.png", FIRST | {"age": 50})[0])
        assert "no age was given, so it is the model's default (50.0)" in found.warnings

    def test_requests_at_one_time_keep_their_own(self, server):
        def ask(job):
            route, age = job
            fields = {"model": "clinical", "inputs": json.dumps(FIRST | {"age": age})}
            answer = server.post(f"/v1/{route}", files={"image": photo(0)}, data=fields).json()
            return next(each["value"] for each in answer["predictions"] if each["label"] == "b")

        jobs = [(route, age) for route in ("predict", "saliency") for age in range(0, 120, 10)]
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(ask, jobs))
        assert found == near([by_hand("0000.png", FIRST | {"age": age})[0] for _, age in jobs])

    @pytest.mark.parametrize(
        ("inputs", "message"),
        [
            ('{"agee": 1}', "no input 'agee'. Did you mean 'age'?"),
            ('{"age": null}', "The input age is None; give one number"),
            ('{"age": NaN}', "has the value nan"),
            ('{"age": "old"}', "The input age is 'old'"),
            ('{"age": 1, "age": 2}', "one name twice"),
            ('{"labs": [1, 2]}', "is 2 numbers; give 3 numbers"),
            ('{"labs": [[1], 2, 3]}', "give 3 numbers"),
            ('{"site": 4}', "whole and from 0 to 3"),
            ('{"site": -1}', "whole and from 0 to 3"),
            ('{"site": 1.5}', "whole and from 0 to 3"),
            ("[61]", "JSON from name to value"),
        ],
    )
    def test_a_wrong_value_is_refused(self, server, inputs, message):
        fields = {"model": "clinical", "inputs": inputs}
        answer = server.post("/v1/saliency", files={"image": photo(0)}, data=fields)
        assert answer.status_code in (400, 422)
        assert message in answer.json()["detail"]

    def test_a_server_takes_a_data_url_and_opens_no_path(self, server, folder):
        def ask(side):
            fields = {"model": "views", "inputs": json.dumps({"side": side})} | GRADIENT
            return server.post("/v1/saliency", files={"image": photo(0)}, data=fields).json()

        assert "give an image" in ask(str(folder / "0001.png"))["detail"]
        answer = ask(f"data:image/png;base64,{base64.b64encode(photo(1)).decode()}")
        assert np.array(answer["inputs"]["side"]) == near(of_views("0000.png", "0001.png")[1])

    def test_the_card_lists_them(self, server):
        site = {"shape": [], "kind": "integer", "default": 0, "is_view": False, "categories": 4}
        assert server.get("/v1/models/clinical").json()["inputs"]["site"] == site


class TestManyImages:
    @pytest.mark.parametrize(
        ("calls", "way"),
        [("here", "labels"), ("here", "sidecar"), ("client", "inputs")],
        indirect=["calls"],
    )
    def test_each_image_has_its_own_row(self, calls, folder, way):
        calls, named = calls
        path = table(folder, name="patients.csv" if way == "sidecar" else "../table.csv")
        given = {} if way == "sidecar" else {way: path}
        maps = calls.explain_many(folder, named(MODEL), **given, **GRADIENT)
        assert [each.input_values for each in maps] == list(VALUES.values())
        for each in maps:
            _, image, age, _ = by_hand(each.name)
            assert each.map == near(np.abs(image).max(0))
            assert each.inputs["age"] == near(age)
        assert not maps.warnings
        assert maps.to_pandas().inputs.tolist() == [each.inputs for each in maps]

    def test_second_views_are_named_in_the_table(self, calls, folder):
        calls, named = calls
        maps = calls.explain_many(folder, named(VIEWS), inputs=table(folder, PAIRS), **GRADIENT)
        pairs = [line.split(",") for line in PAIRS.split()[1:]]
        assert [each.value for each in maps] == near([of_views(*pair)[0] for pair in pairs])
        for each, pair in zip(maps, pairs, strict=True):
            assert each.view_attributions["side"] == near(of_views(*pair)[1])
        assert maps[0].files[2].name == "0002.gradient.views.png"
        with maps.index_file.open(encoding="utf-8-sig") as file:
            assert [row["path"] for row in csv.DictReader(file)] == [
                str(folder / front) for front, _ in pairs
            ]

    @pytest.mark.parametrize(
        ("calls", "form"),
        [("client", "frame"), ("here", "parquet"), ("here", "dicts"), ("here", "loader")],
        indirect=["calls"],
    )
    def test_rows_in_memory_bring_their_own(self, calls, folder, form):
        calls, named = calls
        images = [{"image": str(folder / name), **values} for name, values in VALUES.items()]
        if form == "loader":
            images = DataLoader([row | {"labs": torch.tensor(row["labs"])} for row in images], 3)
        elif form == "frame":
            images = pd.DataFrame(images)
        elif form == "parquet":
            pd.DataFrame(images).to_parquet(images := folder / "../rows.parquet")
        found = calls.evaluate(images, named(MODEL), **CHEAP)
        assert [row.value for row in found.rows] == LOGITS

    def test_a_frame_may_have_views_but_no_misspelt_column(self, calls, folder):
        calls, named = calls
        frame = pd.DataFrame({"path": [folder / "0002.png"], "side": [folder / "0001.png"]})
        [row] = calls.evaluate(frame, named(VIEWS), **CHEAP).rows
        assert row.value == near(of_views("0002.png", "0001.png")[0])
        with pytest.raises(UserError, match="takes the input side"):
            calls.evaluate(frame.rename(columns={"side": "sdie"}), named(VIEWS), **CHEAP)

    def test_a_frame_of_inputs_may_have_the_images_as_its_index(self, folder):
        frame = pd.DataFrame.from_dict(VALUES, "index").rename_axis("file").iloc[::-1]
        found = app.evaluate(folder, MODEL, inputs=frame, **CHEAP)
        assert [row.value for row in found.rows] == LOGITS
        assert "4 images matched by 'file'" in found.notes[0]

    def test_columns_may_have_other_names(self, folder):
        renamed = table(folder, TABLE.replace("Age (years)", "alter").replace("labs_", "blood"))
        with pytest.raises(UserError, match=r"no column of that name.*input.age=HEADING"):
            app.evaluate(folder, MODEL, labels=renamed, **CHEAP)
        columns = "input.age=alter,input.labs=blood0+blood1+blood2"
        found = app.evaluate(folder, MODEL, labels=renamed, columns=columns, **CHEAP)
        assert [row.value for row in found.rows] == LOGITS

    def test_a_vectors_columns_may_have_leading_zeros(self, folder):
        padded = table(folder, TABLE.replace("labs_", "labs_0"))
        found = app.evaluate(folder, MODEL, inputs=padded, **CHEAP)
        assert [row.value for row in found.rows] == LOGITS

    def test_a_spreadsheets_decimal_commas_are_read(self, folder):
        text = TABLE.replace(",", ";").replace(".", ",").replace(",png", ".png")
        found = app.evaluate(folder, MODEL, inputs=table(folder, text), **CHEAP)
        assert [row.value for row in found.rows] == LOGITS

    def test_a_missing_cell_or_row_fails_only_its_image(self, folder):
        lines = TABLE.replace("21.0", "").splitlines(keepends=True)
        found = app.evaluate(folder, MODEL, inputs=table(folder, "".join(lines[:-1])), **CHEAP)
        assert "No row gives '0000.png' its input age" in found.rows[0].error
        assert "Line 4 of the inputs file: The input age has an empty cell" in found.rows[1].error
        assert [row.status for row in found.rows] == ["failed", "failed", "ok", "ok"]

    def test_an_input_is_not_taken_for_the_class(self, folder):
        sites = table(folder, "file,site\n" + "".join(f"{name},1\n" for name in PHOTOS))
        found = app.evaluate(folder, MODEL, labels=sites, inputs="age=5,labs=1 2 3", **CHEAP)
        assert [(row.truth, row.input_values["site"]) for row in found.rows] == [(None, 1)] * 4

    def test_with_no_table_the_defaults_are_named(self, folder):
        found = app.evaluate(folder, MODEL, **CHEAP)
        assert "Every image has the model's default for age, labs, site" in found.warnings[0]
        with pytest.raises(QuestionError, match="no input 'sight'"):
            app.evaluate(folder, MODEL, inputs={"sight": 1}, **CHEAP)

    def test_other_values_make_another_run(self, folder, tmp_path, server):
        app.evaluate(folder, MODEL, inputs=table(folder), out=tmp_path / "out", **CHEAP)
        assert json.loads(csv_rows(tmp_path / "out")[0]["input_values"]) == FIRST
        changed = TABLE.replace("21.0", "22.0")
        with pytest.raises(UserError, match="overwrite"):
            app.evaluate(
                folder, MODEL, inputs=table(folder, changed), out=tmp_path / "out", **CHEAP
            )
        fields = {"model": "clinical", "analysis": "maps", "key": "same"}
        assert post(server, PHOTOS, inputs=TABLE.encode(), **fields).status_code == 202
        assert post(server, PHOTOS, inputs=changed.encode(), **fields).status_code in (409, 422)

    def test_a_later_evaluation_of_the_same_images_has_their_views(self, server):
        fields = {"model": "views", "target": "b", "methods": "gradient"}
        first = submit(server, PHOTOS, inputs=PAIRS.encode(), analysis="maps", **fields)
        source = finished(server, first)["id"]
        with zipfile.ZipFile(io.BytesIO(server.get(f"{first}/maps.zip").content)) as archive:
            assert b"0001.png" in archive.read("index.csv")
        later = submit(server, {}, source=source, benchmarks="sparseness", **fields)
        finished(server, later)
        assert rows(server, later)[0]["value"] == near(of_views("0002.png", "0001.png")[0])

    @pytest.mark.parametrize("calls", ["client"], indirect=True)
    def test_an_audit_replays_with_them(self, calls, folder, tmp_path):
        calls, named = calls
        asked = CHEAP | {"out": tmp_path / "audit"}
        calls.audit(folder, named(MODEL), inputs=table(folder), **asked)
        replay = {"replay": tmp_path / "audit/audit.json", "out": tmp_path / "again"}
        assert not calls.audit(folder, named(MODEL), **replay).differences.results
        values = {row["name"]: float(row["value"]) for row in csv_rows(tmp_path / "again")}
        assert list(values.values()) == LOGITS

    def test_what_if_holds_them_fixed(self, folder):
        found = app.what_if(folder, MODEL, inputs=table(folder), hide=(0, 0, 1, 0.5), target="b")
        for row in found.rows:
            asked = {"inputs": VALUES[row.name], "erase": [[0, 0, 60, 20]]}
            hidden = app.predict(PHOTOS[row.name], MODEL, **asked)
            assert row.after == near(next(p.probability for p in hidden if p.label == "b"))

    def test_a_comparison_gives_each_model_its_own(self, folder):
        paired = TABLE.replace("\n", ",0000.png\n").replace("site,0000.png", "site,side")
        found = app.compare(folder, MODEL, VIEWS, labels=table(folder, paired), **CHEAP)
        assert [row.value for row in found.rows if row.benchmark == "sparseness"] == LOGITS

    def test_a_regression_takes_them_too(self, folder):
        model = Model(NETWORK, CLASSES, input=INPUT, inputs=DEFAULTS, task="regression")
        maps = app.explain_many(folder, model, inputs=table(folder), target="b")
        assert [each.value for each in maps] == LOGITS
        shares = [VALUES[name]["age"] * by_hand(name)[2] for name in PHOTOS]
        assert [each.inputs["age"] for each in maps] == near(shares)

    def test_repair_says_why_it_refuses(self, folder):
        with pytest.raises(
            UserError, match=r"inputs \(age, labs, site\). A repair trains on images"
        ):
            app.repair(folder, MODEL, labels=table(folder), findings={"cues": []}, remove=["c0-1"])


def test_the_commands_take_them(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    described = SimpleNamespace(load=lambda: MODEL, files=list)
    monkeypatch.setattr(factory, "described", lambda *_: described)
    model = "clinical"
    assert main(["check", model, str(folder), "--labels", str(table(folder))]) == 0
    assert "site: one number, whole and from 0 to 3; by default 0" in capsys.readouterr().out
    line = ["explain", str(folder / "0000.png"), "--model", model, "--out", str(tmp_path / "out")]
    given = ["--inputs", "age=1,labs=[0,-1.5,0],site=3", "--method", "gradient", "--target", "b"]
    assert main([*line, *given]) == 0
    assert f"{by_hand('0000.png')[2]:+.3g}" in capsys.readouterr().out
