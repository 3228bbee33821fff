"""Evaluations belong to a key's name."""

import pytest
from typer.testing import CliRunner

from gradsight.app.cli import cli
from support.jobs import ENDLESS, ROUTE, finished, photos, post, submit, write_all
from support.service import photo, running_server, tiny_manifest

KEYS = "ana:secret-of-ana,ben:secret-of-ben"


def holding(client, secret):
    client.headers["Authorization"] = f"Bearer {secret}"
    return client


def listed(client, **paging):
    page = client.get(ROUTE, params=paging).json()
    return [f"{ROUTE}/{status['id']}" for status in page["evaluations"]], page["next"]


def test_to_another_name_an_evaluation_does_not_exist(serve):
    client = serve(api_keys=KEYS)
    url = submit(holding(client, "secret-of-ana"), photos(1))
    finished(client, url)
    routes = [
        (method, path.format(evaluation_id=url.rpartition("/")[2], position=0, file="audit.json"))
        for path, operations in client.get("/openapi.json").json()["paths"].items()
        for method in operations
        if "{evaluation_id}" in path
    ]
    assert len(routes) == 18
    holding(client, "secret-of-ben")
    for method, path in routes:
        answer = client.request(method, path, json={"name": "x"} if method == "patch" else None)
        assert answer.status_code == 404
        assert answer.json()["detail"][:22] == "There is no evaluation"
    assert listed(client) == ([], None)
    assert listed(holding(client, "secret-of-ana")) == ([url], None)


def test_pages_hold_only_ones_own(serve):
    client, urls = serve(api_keys=KEYS), {"ana": [], "ben": []}
    for name in ["ben", "ana", "ben", "ana", "ben", "ben", "ana"]:
        urls[name].insert(0, submit(holding(client, f"secret-of-{name}"), photos(1)))
    first, after = listed(client, limit=2)
    assert first == urls["ana"][:2]
    assert listed(client, limit=2, after=after) == (urls["ana"][2:], None)
    assert listed(client, limit=3) == (urls["ana"], None)


def test_they_outlive_a_change_of_secret_and_hold_none(serve, tmp_path):
    before = holding(serve(api_keys=KEYS), "secret-of-ana")
    url = submit(before, photos(2), audit="true", methods="gradient", benchmarks="none")
    finished(before, url)
    after = serve(api_keys="ana:new-secret")
    assert holding(after, "secret-of-ana").get(url).status_code == 401
    assert listed(holding(after, "new-secret")) == ([url], None)
    stored = [path for path in (tmp_path / "data").rglob("*") if path.is_file()]
    assert "report.html" in {path.name for path in stored}
    assert not any(b"secret-of" in path.read_bytes() for path in stored)


def test_those_made_with_no_key_go_to_the_name_default(serve):
    url = submit(serve(), photos(1))
    client = serve(api_keys="default:one,ana:two")
    assert listed(holding(client, "one")) == ([url], None)
    assert listed(holding(client, "two")) == ([], None)


def test_each_name_has_its_own_idempotency_keys(serve):
    client = serve(api_keys=KEYS)
    anas = submit(holding(client, "secret-of-ana"), photos(1), key="nightly")
    assert submit(holding(client, "secret-of-ben"), photos(2), key="nightly") != anas
    assert submit(holding(client, "secret-of-ana"), photos(1), key="nightly") == anas


@pytest.mark.parametrize("key", [None, "other"])
def test_a_full_backlog_sheds_only_its_owners_new_work(serve, key):
    client = serve(api_keys=KEYS, max_unfinished_evaluations=1)
    url = submit(holding(client, "secret-of-ana"), photos(1), key="first", **ENDLESS)
    refused = post(client, photos(1), key=key)
    assert refused.status_code == 429
    assert refused.headers["Retry-After"] == "30"
    assert submit(client, photos(1), key="first", **ENDLESS) == url
    submit(holding(client, "secret-of-ben"), photos(1))
    holding(client, "secret-of-ana").post(f"{url}/cancel")
    submit(client, photos(1), key=key)


def test_an_uploaded_image_comes_back_as_it_was(serve):
    client = serve(max_image_bytes=10_000)
    url = submit(client, {"a.png": photo(1), "b.html": b"<script>", "c.png": bytes(10_001)})
    answers = [client.get(f"{url}/images/{position}") for position in (0, 1, 2, 3, -1, 10**30)]
    assert [answer.status_code for answer in answers] == [200, 200, 404, 404, 422, 404]
    assert [answer.content for answer in answers[:2]] == [photo(1), b"<script>"]
    assert answers[1].headers["Content-Type"] == "application/octet-stream"
    assert "larger than 10,000 bytes" in answers[2].json()["detail"]


def test_the_command_sends_its_key(tmp_path, monkeypatch):
    images = write_all(tmp_path / "images", photos(1))
    with running_server(tiny_manifest(tmp_path / "model"), GRADSIGHT_API_KEYS=KEYS) as server:
        line = ["evaluate", str(images), "--server", str(server.base_url), "--out", str(tmp_path)]
        assert "set GRADSIGHT_API_KEY" in str(CliRunner().invoke(cli, line).exception)
        monkeypatch.setenv("GRADSIGHT_API_KEY", "secret-of-ben\n")
        assert CliRunner().invoke(cli, line).exit_code == 0
        assert len(listed(holding(server, "secret-of-ben"))[0]) == 1
