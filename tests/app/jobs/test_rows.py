"""What the rows of every analysis have in common."""

import csv
import io
from zipfile import ZipFile

import pytest

from gradsight.app.analyses import ANALYSES
from gradsight.app.jobs.store import Store
from support.jobs import finished, rows, submit
from support.service import photo

IMAGES = {"é.png": photo(), "bad.png": b"?"}
LABELS = "file,label\né.png,cat\nbad.png,dog\n"
CLASSES = "truth,truth_label,predicted,predicted_label,probability"
SCORES = "name,method,benchmark,score,error,target,target_label,predicted,truth,details,warnings"
RELEASED_COLUMNS = {
    "scores": f"{SCORES},position",
    "audit": f"{SCORES},position",
    "accuracy": f"name,error,{CLASSES},truth_rank,position",
    "discover": f"name,error,{CLASSES},warnings,position",
    "maps": "name,error,method,predicted,predicted_label,probability,target,target_label,"
    "target_probability,value,box,truth,truth_label,width,height,region,sign,legend,details,"
    "warnings,image_sha256,sha256,position",
}


@pytest.mark.parametrize("analysis", RELEASED_COLUMNS)
def test_new_columns_come_after_the_released_ones(analysis):
    columns = ANALYSES[analysis].cls.Row.columns()
    assert ",".join(columns).startswith(RELEASED_COLUMNS[analysis] + ",")


@pytest.mark.parametrize("analysis", ["scores", "accuracy", "maps", "discover"])
def test_a_row_has_a_status_and_names_its_classes(serve, analysis):
    client = serve()
    finished(client, url := submit(client, IMAGES, analysis=analysis, labels=LABELS))
    good, bad = rows(client, url)
    best = client.post("/v1/predict", content=photo()).json()["predictions"][0]
    assert good["status"] == "ok"
    assert good["truth_label"] == "cat"
    assert good["predicted_label"] == best["label"]
    assert good["probability"] == pytest.approx(best["probability"], abs=1e-5)
    assert bad["status"] == "failed"
    assert bad["truth_label"] == "dog"
    assert bad["predicted_label"] is None


def test_the_table_for_excel_differs_only_by_its_mark(serve):
    client = serve()
    finished(client, url := submit(client, IMAGES, benchmarks="sparseness", labels=LABELS))
    plain = client.get(f"{url}/results.csv").content
    assert client.get(f"{url}/results.csv?excel=true").content == b"\xef\xbb\xbf" + plain
    table = csv.DictReader(io.StringIO(plain.decode()))
    assert [row["truth_label"] for row in table] == ["cat", "dog"]


@pytest.mark.parametrize("npy", [True, False])
def test_the_overlays_are_located_where_zipfile_reads_them(serve, tmp_path, npy):
    client = serve()
    asked = {"analysis": "maps", "methods": "gradient,gradcam", "npy": npy}
    status = finished(client, submit(client, IMAGES | {"b.png": photo(1)}, **asked))
    folder = Store(tmp_path / "data").get(status["id"])
    content = folder.file("maps.zip").read_bytes()
    places = ANALYSES["maps"].cls.exhibits(folder)
    with ZipFile(io.BytesIO(content)) as archive:
        expected = [archive.read(name) for name in archive.namelist() if name.endswith(".png")]
    assert len(expected) == 4
    assert [content[each.offset : each.offset + each.size] for each in places] == expected
