"""Files that were whole when they were written, and are not any more."""

import shutil
import threading

import pytest
from fastapi.testclient import TestClient

from gradsight.app import create_app
from gradsight.app.cli import main
from gradsight.app.errors import describe
from support.jobs import (
    ROUTE,
    assert_undisturbed,
    csv_rows,
    finished,
    killed_at,
    photos,
    rows,
    submit,
    until,
    write_all,
)
from support.service import tiny_manifest, tiny_model

DAMAGES = {
    "emptied": lambda data: b"",
    "cut in a line": lambda data: data[:-20],
    "cut after a line": lambda data: b"".join(data.splitlines(keepends=True)[:-1]),
    "zeroed": lambda data: data[:10] + bytes(30) + data[40:],
}
each_damage = pytest.mark.parametrize("damage", DAMAGES.values(), ids=list(DAMAGES))
AUDIT = {"analysis": "audit", "methods": "gradient", "benchmarks": "none"}


def spoil(root, pattern, damage):
    path = min(root.glob(pattern))
    path.write_bytes(damage(path.read_bytes()))


@pytest.fixture
def stopped(gate, tmp_path):
    """Submits 20 images to a server that is shut down in the middle of them."""

    def stop_midway(**fields):
        with TestClient(create_app(tiny_model(), data_dir=tmp_path / "data")) as client:
            url = submit(client, photos(20, gate_at=19), **fields)
            gate.holder()
            until(client, url, lambda status: 0 < status["progress"]["done"] < 20)
            client.app.state.jobs.worker.stopping.set()
            threading.Timer(0.2, gate.open).start()
        return url

    return stop_midway


@each_damage
def test_damaged_rows_of_an_unfinished_job_are_measured_again(stopped, serve, tmp_path, damage):
    url = stopped(benchmarks="robustness,sparseness")
    spoil(tmp_path, "data/*/*/rows/*", damage)
    client = serve()
    assert finished(client, url)["summary"][1]["count"] == 20
    assert_undisturbed(rows(client, url), photos(20), benchmarks=["robustness", "sparseness"])


def test_so_are_an_audits_damaged_image_summaries(stopped, serve, tmp_path):
    url = stopped(**AUDIT)
    spoil(tmp_path, "data/*/*/sightings/*", DAMAGES["cut after a line"])
    finished(client := serve(), url)
    assert not any(image["excluded"] for image in client.get(f"{url}/audit.json").json()["images"])


def test_so_are_a_local_runs(gate, tmp_path):
    line = ["evaluate", str(write_all(tmp_path / "photos", photos(20, gate_at=19)))]
    line += ["--model", str(tiny_manifest(tmp_path / "model")), "--out", str(tmp_path / "out")]
    killed_at(gate, line)
    spoil(tmp_path, "out/.unfinished-*/rows/*", DAMAGES["cut after a line"])
    assert main(line) == 0
    assert_undisturbed(csv_rows(tmp_path / "out"), photos(20))


@pytest.mark.parametrize("damage", ["emptied", "cut in a line", "cut after a line"])
def test_a_damaged_list_of_images_fails_the_job(stopped, serve, tmp_path, damage):
    url = stopped()
    spoil(tmp_path, "data/*/*/items.jsonl", DAMAGES[damage])
    assert "items.jsonl" in finished(client := serve(), url, "failed")["error"]
    assert client.get(f"{url}/images/19").status_code == 409


@each_damage
def test_damaged_results_of_a_finished_job_are_refused(serve, tmp_path, damage):
    client = serve()
    finished(client, url := submit(client, photos(2), **AUDIT))
    spoil(tmp_path, "data/*/*/rows/*", damage)
    spoil(tmp_path, "data/*/*/audit.json", DAMAGES["cut in a line"])
    for name in ("results.csv", "results.jsonl", "audit.json"):
        answer = client.get(f"{url}/{name}")
        assert answer.status_code == 409, name
        assert "is damaged" in answer.text, name


def test_so_are_results_that_have_lost_a_whole_file(serve, tmp_path):
    client = serve()
    finished(client, url := submit(client, photos(2)))
    min(tmp_path.glob("data/*/*/rows/*")).unlink()
    assert client.get(f"{url}/results.csv").status_code == 409


def test_empty_folders_may_vanish_at_any_time(serve, gate, tmp_path):
    client = serve()
    url = submit(client, photos(3, gate_at=0), **AUDIT)
    gate.holder()
    for pattern in ("trash", "incoming", "*/*/attempts", "*/*/rows", "*/*/sightings", "*/*/stages"):
        for folder in (tmp_path / "data").glob(pattern):
            shutil.rmtree(folder)
    gate.open()
    assert finished(client, url)["summary"][0]["count"] == 3
    assert client.delete(url).status_code == 204
    (tmp_path / "data/evaluations").rmdir()
    finished(client, submit(client, photos(1)))


def test_an_error_does_not_show_the_servers_paths(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        (tmp_path / "gone").read_bytes()
    assert describe(caught.value).startswith("FileNotFoundError: No such file or directory: gone ")


@pytest.mark.parametrize("document", ["start", "outcome", "evaluation"])
def test_one_with_no_status_is_listed_by_its_id(serve, tmp_path, document):
    client = serve()
    damaged, whole = (finished(client, submit(client, photos(1))) for _ in range(2))
    spoil(tmp_path, f"data/*/{damaged['id']}/{document}.json", DAMAGES["cut in a line"])
    assert f"{document}.json" in client.get(f"{ROUTE}/{damaged['id']}").json()["detail"]
    listed = {"evaluations": [whole], "next": None}
    assert client.get(ROUTE).json() == listed | {"damaged": [damaged["id"]]}
    assert client.delete(f"{ROUTE}/{damaged['id']}").status_code == 204
    assert client.get(ROUTE).json() == listed


@pytest.mark.parametrize(("document", "shown_to"), [("start", ["ana"]), ("evaluation", [])])
def test_but_never_to_another_name(serve, tmp_path, document, shown_to):
    client = serve(api_keys="ana:secret-of-ana,ben:secret-of-ben")
    client.headers["Authorization"] = "Bearer secret-of-ana"
    finished(client, submit(client, photos(1)))
    spoil(tmp_path, f"data/*/*/{document}.json", DAMAGES["emptied"])
    for name in ("ana", "ben"):
        page = client.get(ROUTE, headers={"Authorization": f"Bearer secret-of-{name}"}).json()
        assert ("damaged" in page) == (name in shown_to)
