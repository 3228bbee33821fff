"""Evaluations that name URLs. Every store here is the test's own, on 127.0.0.1."""

import posixpath
from types import SimpleNamespace
from urllib.parse import unquote

import httpx2
import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsight import app
from gradsight.app.allowed_urls import is_allowed
from gradsight.app.calls.remote import service
from gradsight.app.cli import main
from gradsight.app.errors import UserError
from gradsight.app.runs import loop
from gradsight.app.settings import read_settings
from support.jobs import (
    ROUTE,
    csv_rows,
    finished,
    photos,
    rows,
    write_all,
)
from support.service import LABELS, photo
from support.stored_images import hub_parquet, labelled_shard, parquet_bytes
from support.web import web_server

QUICK = {"methods": "gradient", "benchmarks": "deletion"}
IMAGES, TRUTHS = photos(4), [0, 1, 1, 0]
TABLE = "file,label\n" + "".join(f"{n},{LABELS[t]}\n" for n, t in zip(IMAGES, TRUTHS, strict=True))


def post(client, files=(), **fields):
    parts = [(name, (None, value)) for name, value in (QUICK | fields).items()]
    return client.post(ROUTE, files=[*parts, *files])


def submit(client, files=(), **fields):
    answer = post(client, files, **fields)
    assert answer.status_code == 202, answer.text
    return answer.headers["Location"]


def scores(client, files=(), **fields):
    finished(client, url := submit(client, files, **fields))
    return [(r["name"], r["truth"], pytest.approx(r["score"], abs=1e-5)) for r in rows(client, url)]


def put_all(s3, images, prefix="pets/loose"):
    for name, data in images.items():
        s3.put(f"{prefix}/{name}", data)
    return f"{s3.url}/{prefix}"


def test_every_form_gives_the_rows_of_an_upload_and_stays_in_its_store(s3, serve, tmp_path):
    client = serve(allowed_urls=[f"{s3.url}/pets"])
    labels = [("labels", ("labels.csv", TABLE))]
    uploaded = scores(client, [*labels, *(("images", each) for each in IMAGES.items())])
    assert [truth for _, truth, _ in uploaded] == TRUTHS

    folder = put_all(s3, IMAGES)
    s3.put("pets/shards/a-0.tar.gz", labelled_shard(IMAGES, TRUTHS, "w:gz"))
    assert scores(client, labels, url=folder) == uploaded
    assert (
        scores(client, url=f"{folder}/*.png", labels_url=s3.put("pets/l.csv", TABLE.encode()))
        == uploaded
    )
    assert scores(client, url=f"{s3.url}/pets/shards/a-{{0..0}}.tar.gz") == uploaded
    table = s3.put("pets/t.parquet", hub_parquet(IMAGES, TRUTHS, LABELS))
    assert scores(client, url=table) == uploaded

    [latest] = client.get(ROUTE, params={"limit": 1}).json()["evaluations"]
    assert latest["url"] == table
    assert scores(client, source=latest["id"]) == uploaded
    assert client.get(f"{ROUTE}/{latest['id']}/images/2").content == IMAGES["0002.png"]
    assert client.get(f"{ROUTE}/{latest['id']}/images/2/thumbnail").status_code == 200
    assert len(list((tmp_path / "data").glob("evaluations/*/images/*"))) == len(IMAGES)

    withdrawn = serve(allowed_urls=[f"{s3.url}/birds"])
    s3.requests.clear()
    assert withdrawn.get(f"{ROUTE}/{latest['id']}/images/1").status_code == 403
    assert post(withdrawn, source=latest["id"]).status_code == 403
    assert s3.requests == []


def test_by_default_no_url_is_allowed(s3, client):
    answer = post(client, url=put_all(s3, IMAGES))
    assert answer.status_code == 403
    assert "GRADSIGHT_ALLOWED_URLS" in answer.json()["detail"]
    assert s3.requests == []


def test_no_spelling_of_another_place_makes_a_connection(s3, serve, tmp_path):
    write_all(tmp_path / "www", {"pets/a.png": photo(), "private/a.png": photo()})
    (tmp_path / "www/pets/link").symlink_to(tmp_path / "www/private")
    with web_server(tmp_path / "www") as web:
        tops = [s3.url, web.url, f"file://{tmp_path}/www"]
        client = serve(allowed_urls=[f"{top}/pets" for top in tops])
        steps = ["..", "./..", "%2e%2e", "%2E.", "%252e%252e", ".\t.", "..;", "\uff0e\uff0e", ".. "]
        paths = [f"pets/{step}/private/a.png" for step in steps]
        paths += ["pets/..", "pets/..?a", "pets/..\\private", "pets/..%2fprivate", "pets/a\0.png"]
        paths += ["private/", "pets-private/", "PETS/", "%70ets/", "/pets/", "pets?/", "pets#/"]
        paths += ["*/", "pets*/", "p[e]ts/", "{pets,private}/", "pets/{..,..}/private/"]
        paths += ["pets/.{.,.}/private/", f"pets/a.png::{web.url}/private/a.png", ""]
        urls = [f"{top}/{path}" for top in tops for path in paths]
        urls += [f"{s3.url}-2/pets/", s3.url.upper() + "/pets/", f"s3a://{s3.bucket}/pets/"]
        urls += [f"{start}{s3.url}/pets/" for start in ("simplecache::", "zip://a::")]
        urls += [f"{web.url}@{s3.endpoint[7:]}/pets/", f"http://me@{web.url[7:]}/pets/a.png"]
        urls += [f"{s3.endpoint}/pets/", f"{tmp_path}/www/pets", f"{tops[2]}/pets/link/a.png"]
        for url in urls:
            assert post(client, url=url).status_code == 403, url
        for field in ("labels_url", "boxes_url", "holdout_url", "holdout_labels_url"):
            answer = post(client, url=f"{s3.url}/pets", **{field: f"{s3.url}/pets/../l.csv"})
            assert answer.status_code == 403, field
        assert post(client, url=f"{web.url}/pets/a.png?token=made-up").status_code == 422
        assert s3.requests == web.requests == []

        for cell in (f"{web.url}/private/a.png", "../private/a.png", f"{tmp_path}/www/pets/a.png"):
            table = s3.put("pets/t.parquet", parquet_bytes({"image": [cell]}))
            assert post(client, url=table).status_code == 403, cell
        assert web.requests == []
        assert {key for _, key in s3.requests} == {"pets/t.parquet"}


def test_a_web_server_cannot_lead_a_request_elsewhere(serve, tmp_path, monkeypatch):
    write_all(tmp_path / "www/pets", IMAGES)
    with web_server(tmp_path / "www") as web, web_server(tmp_path / "www") as other:
        client = serve(allowed_urls=[f"{web.url}/pets"])
        web.redirects = {
            "/pets/out.png": f"{other.url}/pets/0000.png",
            "/pets/up.png": "/pets/../private/a.png",
            "/pets/in.png": "/pets/0000.png",
        }
        for name in ("out.png", "up.png"):
            for field in ("url", "labels_url"):
                answer = post(
                    client, **{"url": f"{web.url}/pets/", field: f"{web.url}/pets/{name}"}
                )
                assert "redirects to a URL that is not allowed" in answer.json()["detail"]
        assert len(scores(client, url=f"{web.url}/pets/in.png")) == 1

        def redirect_first(items):  # It happens after the listing, as a worker begins to read.
            web.redirects["/pets/0001.png"] = f"{other.url}/pets/0001.png"

        monkeypatch.setattr(loop, "fetch_soon", redirect_first)
        finished(client, url := submit(client, url=f"{web.url}/pets"))
        assert [row["status"] for row in rows(client, url)] == ["ok", "failed", "ok", "ok"]
        assert other.requests == []
        assert all(path.startswith("/pets/") for path in web.requests)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(["/", ".", "..", "%2e", "%2f", "%25", "2e", "\\", "a", "?", "\n"])))
def test_an_allowed_url_stays_inside_however_a_server_decodes_it(pieces):
    url = "https://host/pets/" + "".join(pieces)
    if is_allowed(url, ["https://host/pets/"]):
        for text in (url, unquote(url), unquote(unquote(url))):
            path = httpx2.URL(text.replace("\\", "/")).path
            assert f"{posixpath.normpath(path)}/".startswith("/pets/")


@pytest.mark.parametrize(
    "prefix", ["s3://", "/data", "s3://b/*", "s3://b/../c", "https://me:made-up@host/", "a::s3://b"]
)
def test_a_loose_prefix_is_refused(prefix):
    with pytest.raises(UserError, match="GRADSIGHT_ALLOWED_URLS") as refusal:
        read_settings(allowed_urls=prefix)
    assert "made-up" not in str(refusal.value)


@pytest.fixture
def remote(s3, serve, monkeypatch):
    """Leads `Client` and `--server` to a service in this process, and keeps what they post."""
    server, posted = serve(allowed_urls=[f"{s3.url}/pets"]), []

    def answer(request):
        if request.method == "POST":
            posted.append(request.read())
        got = TestClient.request(
            server,
            request.method,
            request.url.path,
            headers=request.headers,
            content=request.read(),
        )
        return httpx2.Response(got.status_code, content=got.content)

    fake = SimpleNamespace(**vars(httpx2))
    fake.Client = lambda **given: httpx2.Client(transport=httpx2.MockTransport(answer), **given)
    monkeypatch.setattr(service, "httpx2", fake)
    return posted


def test_a_client_passes_an_allowed_url_on_and_uploads_any_other(s3, remote, tmp_path, capsys):
    folder, labels = put_all(s3, IMAGES), s3.put("pets/l.csv", TABLE.encode())
    line = ["evaluate", folder, "--server=http://127.0.0.1", "--methods=gradient"]
    line += ["--benchmarks=deletion", f"--labels={labels}", f"--out={tmp_path}/out"]
    assert main(line) == 0
    assert [row["truth"] for row in csv_rows(tmp_path / "out")] == list(map(str, TRUTHS))
    assert b"PNG" not in remote[0]
    assert TABLE.encode() not in remote[0]
    assert main(line) == 0
    s3.put("pets/loose/0000.png", photo(9))
    assert main(line) == 1
    assert "is the result of another run" in capsys.readouterr().err

    with app.Client("http://127.0.0.1") as client:
        maps = client.explain_many(folder, method="gradient")
        assert b"PNG" not in remote[-1]
        others = client.explain_many(put_all(s3, IMAGES, "birds"), method="gradient")
        assert b"PNG" in remote[-1]
    assert [each.name for each in maps] == [each.name for each in others] == list(IMAGES)
    assert (maps[1].map == others[1].map).all()
