import json

import pytest

from gradsight import app
from gradsight.app.analyses.audit.options import DEFAULT_METHODS
from gradsight.app.analyses.audit.record import AuditRecord
from gradsight.app.analyses.audit.replay import differences
from support.jobs import ENDLESS, finished, photos, post, submit, write_all
from support.service import photo, tiny_model


def test_an_audit_in_chunks_gives_what_one_process_gives(serve, tmp_path):
    client = serve(chunk_seconds=0.1)
    images = photos(18) | {"bad.png": b"not a picture", "copy.png": photo(3)}
    url = submit(client, images, audit="true", methods="gradient", benchmarks="sparseness", seed=2)
    assert finished(client, url)["audit"] is True
    assert len(list((tmp_path / "data").rglob("sightings/*.jsonl"))) > 1

    record = AuditRecord.parse(client.get(f"{url}/audit.json").content)
    asked = {"methods": ["gradient"], "benchmarks": ["sparseness"], "seed": 2}
    local = app.audit(write_all(tmp_path / "photos", images), tiny_model(), **asked).record
    assert differences(local, record).reproduced
    assert record.images == local.images
    assert record.counted == 18
    report = client.get(f"{url}/report.html")
    assert report.headers["content-type"] == "text/html; charset=utf-8"
    assert record.summary in report.text


def test_an_audit_has_its_own_defaults(serve):
    status = post(serve(), photos(1), analysis="audit").json()
    assert status["methods"] == list(DEFAULT_METHODS)
    assert status["audit"] is True
    assert "every verdict is inconclusive" in status["warnings"][0]


def test_an_audit_is_another_request_than_scores_with_all_the_same_options(serve):
    client, asked = serve(), {"methods": "gradient", "benchmarks": "none", "key": "once"}
    status = post(client, photos(1), audit="true", **asked).json()
    asked |= {"benchmarks": ",".join(status["benchmarks"]), "params": json.dumps(status["params"])}
    assert post(client, photos(1), analysis="audit", **asked).json()["id"] == status["id"]
    assert "use a new key" in post(client, photos(1), **asked).json()["detail"]
    scores = post(client, photos(1), **asked | {"key": "other"}).json()
    assert scores["options"] == status["options"]


def test_only_an_audit_may_have_no_further_benchmarks(serve):
    client = serve()
    status = post(client, photos(1), audit="true", methods="gradient", benchmarks="none").json()
    assert "relevance_gain" in status["benchmarks"]
    assert "robustness" not in status["benchmarks"]
    assert post(client, photos(1), benchmarks="none").status_code == 422


@pytest.mark.parametrize("name", ["audit.json", "report.html"])
def test_only_a_finished_audit_has_the_files(serve, name):
    client = serve()
    plain = client.get(f"{submit(client, photos(1))}/{name}")
    assert plain.status_code == 404
    assert "audit=true" in plain.json()["detail"]
    url = submit(client, photos(1), audit="true", **ENDLESS)
    assert "has not finished" in client.get(f"{url}/{name}").json()["detail"]
    client.post(f"{url}/cancel")
    cancelled = client.get(f"{url}/{name}")
    assert cancelled.status_code == 409
    assert "cancelled" in cancelled.json()["detail"]
