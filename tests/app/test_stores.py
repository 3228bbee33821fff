"""A store that is large, stops, refuses, loses or changes objects, and URLs with secrets."""

import functools
import http.server
import logging
import threading
import traceback
from contextlib import nullcontext
from pathlib import Path

import fsspec
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsight import app
from gradsight.app.calls import remote
from gradsight.app.calls.remote.upload import Upload
from gradsight.app.cli import main
from gradsight.app.datasets.archive import BatchLimits, batch_limits
from gradsight.app.datasets.locations import list_location
from gradsight.app.datasets.samples import ListingOptions, unique_names
from gradsight.app.datasets.volumes.stacking import stacked
from gradsight.app.errors import USER_ERRORS
from gradsight.app.runs import loop
from gradsight.app.runs.folder import RunFolder
from gradsight.app.settings import read_settings
from gradsight.app.stores.cache import FetchCache
from gradsight.app.stores.single import fetched
from gradsight.models import load_model
from gradsight.models.stores import redacted
from support.jobs import ROUTE, write_all
from support.s3 import KEY, SECRET, S3Server
from support.service import LABELS, photo, tiny_manifest, tiny_model
from support.stored_images import hub_parquet, parquet_bytes, shard

IMAGES = {f"p{n:02d}.png": photo(n) for n in range(14)}
PLAN = {"methods": ["gradient"], "benchmarks": ["sparseness"]}
MODEL = tiny_model()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    write_all(Path("photos"), IMAGES)


@pytest.fixture
def after_first_chunk(monkeypatch):
    """Takes what to do once the first 8 images have their rows, and no later one is fetched."""
    monkeypatch.setattr(loop, "IMAGES_AHEAD", 0)
    save, actions = RunFolder.save_chunk, []

    def save_and_act(*arguments):
        save(*arguments)
        if actions:
            actions.pop(0)()

    monkeypatch.setattr(RunFolder, "save_chunk", save_and_act)
    return lambda *more: actions.extend(more)


@pytest.fixture
def web():
    """The URL of `photos` on a plain web server, which ignores ranges."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path.cwd())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/photos/"
        server.shutdown()


def rows_of(images, **keywords):
    return app.evaluate(images, MODEL, **PLAN, **keywords).rows


@functools.cache
def folder_rows():
    return rows_of("photos")


def errors_of(rows):
    return {row.name: row.error for row in rows if row.error}


def listed(location, **options):
    return list_location(location, ListingOptions(batch_limits(read_settings()), **options))[0]


def ctrl_c():
    raise KeyboardInterrupt


def test_a_listing_of_over_a_thousand_objects_is_whole_and_fetches_none(s3):
    names = [f"{n % 3}/{n:04d}.jpg" for n in range(1100)]
    for name in [*names, "0/", ".hidden/a.jpg"]:
        s3.put(f"many/{name}", b"x")
    s3.put("many-more/other.jpg", b"x")
    assert [item.name for item in listed(f"{s3.url}/many").images] == sorted(names)
    assert s3.fetched() == []

    s3.requests = []
    with pytest.raises(app.UserError, match="more than 10 images"):
        list_location(f"{s3.url}/many/", ListingOptions(BatchLimits(10, 9, 9, "")))
    first_page, s3.requests = s3.requests, []
    listed(f"{s3.url}/many/")
    assert first_page.count(("GET", "")) == s3.requests.count(("GET", "")) - 1


def test_odd_names_and_marks_of_folders_are_read(s3):
    names = ["10:00@c.png", "a b.png", "a#b.png", "a%20b.png", "a*.png", "a::b.png", "a?x=1.png"]
    for name in names:
        s3.put(f"v[1]/{name}", photo())
    s3.put("v[1]", b"")
    rows = rows_of(f"{s3.url}/v[1]")
    assert [(row.name, row.error) for row in rows] == [(name, None) for name in names]


def test_a_changed_endpoint_is_followed(s3, monkeypatch):
    url = s3.put("p00.png", IMAGES["p00.png"])
    assert fetched(url) == IMAGES["p00.png"]
    other = S3Server()
    for name, value in other.environment.items():
        monkeypatch.setenv(name, value)
    s3.requests.clear()
    try:
        assert fetched(url) == IMAGES["p00.png"]  # The two servers share their buckets.
    finally:
        other.stop()
    assert (s3.requests, other.fetched()) == ([], ["p00.png"])


def test_a_url_with_a_version_gives_that_version(s3):
    s3.keep_versions()
    first = s3.put_version("a.png", IMAGES["p00.png"])
    s3.put("a.png", IMAGES["p01.png"])
    assert rows_of([first])[0].score == pytest.approx(folder_rows()[0].score)
    manifest = s3.put_folder(tiny_manifest(Path("old"), seed=1).parent, "m") + "/tiny.toml"
    pinned = s3.put_version("m/tiny.toml", Path("old/tiny.toml").read_bytes())
    expected = load_model(manifest).sha256
    s3.put("m/tiny.toml", b"broken")
    assert load_model(pinned).sha256 == expected


def test_nifti_files_are_not_fetched_to_be_listed(s3):
    s3.put("a.nii.gz", b"x")
    assert len(stacked(listed(s3.url).images, 10**6)) == 1
    assert s3.fetched() == []


def test_a_mistaken_command_does_not_repeat_a_secret(capsys):
    assert main(["evaluate", "a.tar", "https://me:hunter2pass@127.0.0.1/b.tar?sig=hunter3"]) == 2
    assert "hunter" not in capsys.readouterr().err


def test_a_mistyped_setting_does_not_repeat_a_secret():
    with pytest.raises(app.UserError, match="api_key") as raised:
        read_settings(api_key="me:hunter2")
    assert "hunter" not in str(raised.value)


def test_urls_that_differ_only_in_their_queries_are_all_read(web):
    Path("photos/a.tar").write_bytes(shard({"k.png": photo()}))
    assert len(listed([f"{web}p00.png?id=1", f"{web}p00.png?id=2"]).images) == 2
    assert len(listed([f"{web}a.tar?part=1", f"{web}a.tar?part=2"]).images) == 2


@pytest.mark.parametrize("failure", ["stops", "refuses"])
def test_a_run_stops_with_its_store_and_ends_with_each_row_once(s3, after_first_chunk, failure):
    url = s3.put_folder(Path("photos"), "photos")

    def refuse():
        s3.refuse = lambda key: True

    after_first_chunk(s3.stop if failure == "stops" else refuse)
    cause = "Could not connect" if failure == "stops" else r"refuses the key \(Access Denied\)"
    for _ in ("midway", "as it lists"):
        with pytest.raises(app.StoreError, match=cause):
            rows_of(url, out="o")
    s3.start()
    s3.refuse, s3.requests = lambda key: False, []
    assert rows_of(url, out="o") == folder_rows()
    assert sorted(s3.fetched()) == [f"photos/{name}" for name in list(IMAGES)[8:]]


@pytest.mark.parametrize("kind", ["parquet", "tar"])
def test_packed_files_resume_without_their_first_images(s3, after_first_chunk, kind):
    first, rest = dict(list(IMAGES.items())[:8]), dict(list(IMAGES.items())[8:])
    for name, images in (("a", first), ("b", rest)):
        labels = [None] * len(images)
        s3.put(
            f"{name}.{kind}",
            shard(images) if kind == "tar" else hub_parquet(images, labels, LABELS),
        )
    after_first_chunk(s3.stop)
    with pytest.raises(app.StoreError):
        rows_of(s3.url, out="o")
    s3.start()
    s3.requests = []
    assert rows_of(s3.url, out="o") == folder_rows()
    if kind == "tar":  # The indexes are cached, and neighbours share a request.
        assert s3.fetched() == ["b.tar"]


@pytest.mark.parametrize(("changed", "first_fetched"), [(0, 0), (13, 8)])
def test_an_object_that_changed_between_runs_costs_only_its_chunk(
    s3, after_first_chunk, changed, first_fetched
):
    url, name = s3.put_folder(Path("photos"), "photos"), list(IMAGES)[changed]
    s3.put(f"photos/{name}", IMAGES["p01.png"].ljust(9000, b"\0"))
    after_first_chunk(ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        rows_of(url, out="o")
    s3.put(f"photos/{name}", IMAGES[name].ljust(9000, b"\0"))  # Only its version differs.
    s3.requests = []
    assert rows_of(url, out="o") == folder_rows()
    assert sorted(s3.fetched()) == [f"photos/{name}" for name in list(IMAGES)[first_fetched:]]
    assert not list(Path("o").glob(".unfinished-*"))


def test_objects_that_go_change_or_are_private_fail_alone(s3, after_first_chunk):
    url = s3.put_folder(Path("photos"), "photos")
    s3.put("photos/p03.png", b"\xff no image")
    s3.refuse = lambda key: key == "photos/p00.png"

    def disturb():
        s3.delete("photos/p09.png")
        s3.put("photos/p10.png", IMAGES["p10.png"][:-1] + b"!")

    after_first_chunk(disturb)
    errors = errors_of(rows_of(url, out="o"))
    assert list(errors) == ["p00.png", "p03.png", "p09.png", "p10.png"]
    assert "Access Denied" in errors["p00.png"]
    assert "No such object" in errors["p09.png"]
    assert "changed since it was listed" in errors["p10.png"]


def test_an_object_that_was_away_for_a_while_gets_its_rows_on_resuming(s3, after_first_chunk):
    url = s3.put_folder(Path("photos"), "photos")
    after_first_chunk(lambda: s3.delete("photos/p09.png"), ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        rows_of(url, out="o")
    s3.put("photos/p09.png", IMAGES["p09.png"])
    assert rows_of(url, out="o") == folder_rows()


def test_a_shard_that_is_replaced_gives_no_image_under_another_name(s3, after_first_chunk):
    padded = {name: data.ljust(9000, b"\0") for name, data in IMAGES.items()}
    url = s3.put("a.tar", shard(padded))
    after_first_chunk(lambda: s3.put("a.tar", shard(dict(reversed(padded.items())))))
    assert list(errors_of(rows_of(url, out="o"))) == list(IMAGES)[8:]


def test_in_a_list_of_urls_one_refusal_fails_alone_and_all_stop_the_run(s3):
    urls = [s3.put(f"{n}/a.png", photo(n)) for n in range(3)] + [f"{s3.url}/gone.png"]
    s3.refuse = lambda key: key == "0/a.png"
    assert list(errors_of(rows_of(urls))) == [urls[0], urls[3]]
    s3.refuse = lambda key: True
    with pytest.raises(app.StoreError, match="refuses the key"):
        rows_of(urls)


def test_wrong_places_are_named(s3):
    with pytest.raises(app.UserError, match=f"no files at {s3.url}/typo"):
        rows_of(f"{s3.url}/typo")
    with pytest.raises(app.StoreError, match="bucket does not exist"):
        rows_of("s3://no-such-bucket/photos")
    with pytest.raises(app.UserError, match="over 100,000 files"):
        rows_of(f"{s3.url}/{{0..99999999999}}.tar")
    s3.put("notes/a.txt", b"text")
    with pytest.raises(app.UserError, match="holds no images"):
        rows_of(f"{s3.url}/notes")


def test_an_object_past_the_limit_is_not_fetched(s3, monkeypatch):
    monkeypatch.setenv("GRADSIGHT_MAX_IMAGE_BYTES", "9000")
    s3.put("a.png", photo())
    s3.put("b.png", photo().ljust(9001))
    assert list(errors_of(rows_of(s3.url))) == ["b.png"]
    assert s3.fetched() == ["a.png"]


def test_a_prefix_is_sorted_as_a_folder_is(s3):
    files = {"cat/a.png": photo(0), "dog/b.png": photo(1), "dog/scan": photo(2), "x.bin": b"?"}
    folder = write_all(Path("classes"), files)
    app.explain_many(folder, MODEL, out=folder / "maps")
    (folder / "maps/index.csv").unlink()  # The overlays are then known by their marks alone.
    rows = rows_of(s3.put_folder(folder, "classes"))
    assert [(row.name, row.truth) for row in rows] == [
        ("cat/a.png", 0),
        ("dog/b.png", 1),
        ("dog/scan", 1),
    ]


def test_boxes_by_url_are_those_of_a_folder(s3):
    files = {f"labels/val/p0{n}.txt": b"0 0.5 0.5 0.%d 0.4" % (n + 2) for n in range(3)}
    write_all(Path("yolo"), files | {"data.yaml": b"names: [dog, cat]"})
    url, plan = s3.put_folder(Path("yolo"), "yolo"), {**PLAN, "benchmarks": ["relevance_mass"]}
    there, here = (
        app.evaluate("photos", MODEL, **plan, labels=place, boxes=place).rows
        for place in (f"{url}/labels/val", "yolo/labels/val")
    )
    assert [row.truth for row in here[:3]] == [1, 1, 1]
    assert there == here


def test_a_web_server_serves_a_folder_and_a_shard(web):
    expected = folder_rows()
    assert rows_of(web) == expected
    Path("photos/a.tar").write_bytes(shard(IMAGES))
    assert rows_of(f"{web}a.tar") == expected


def test_a_store_whose_listings_write_versions_otherwise_is_read():
    store = fsspec.filesystem("memory")
    store.put("photos", "/photos", recursive=True)
    try:
        assert rows_of("memory://photos") == folder_rows()
    finally:
        store.rm("/photos", recursive=True)


def test_a_broken_link_fails_alone():
    Path("photos/z.png").symlink_to("nowhere")
    assert list(errors_of(rows_of(Path("photos").absolute().as_uri()))) == ["z.png"]


def test_a_client_stops_with_the_store_before_the_server_has_a_job(s3, client, monkeypatch):
    monkeypatch.setattr(remote, "connect", lambda *_: nullcontext(remote.Service(client)))
    url, parts = s3.put_folder(Path("photos"), "photos"), Upload.parts
    monkeypatch.setattr(Upload, "parts", lambda upload: s3.stop() or parts(upload))
    with app.Client("http://testserver") as calls, pytest.raises(USER_ERRORS, match="The store of"):
        calls.evaluate(url, **PLAN)
    assert client.get(ROUTE).json()["evaluations"] == []


def test_no_secret_is_shown_or_stored(web, s3, after_first_chunk, capsys, caplog):
    caplog.set_level(logging.INFO)

    def signed(url):
        return url.replace("://", "://user:hunter2pass@") + "?X-Amz-Signature=0a1b2c3d4e5f"

    urls = [signed(web + name) for name in [*list(IMAGES)[:9], "gone.png"]]
    Path("photos/truth.csv").write_text("file,label\np00.png,dog\n")
    call = functools.partial(app.explain_many, pandas.DataFrame({"url": urls}), MODEL)
    after_first_chunk(ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        call(out="out/stopped")
    maps = list(call(out="out/done", labels=signed(f"{web}truth.csv")))
    assert [each.name for each in maps[-2:]] == [f"{web}p08.png", f"{web}gone.png"]
    assert [bool(each.error) for each in maps[-2:]] == [False, True]

    s3.stop()
    said = []
    for url in (signed(f"{s3.endpoint}/a.tar"), f"s3://{KEY}:{SECRET}/more@{s3.bucket}/a"):
        with pytest.raises(app.StoreError) as raised:
            rows_of(url)
        said += traceback.format_exception(raised.value)
        assert main(["evaluate", url, "--model", str(tiny_manifest(Path("model")))]) == 1
    said += [caplog.text, capsys.readouterr().err.split("gradsight:", 1)[1]]
    said += [path.read_text("latin-1") for path in Path("out").rglob("*") if path.is_file()]
    for secret in ("hunter2pass", "0a1b2c3d4e5f", KEY, SECRET):
        assert secret not in "\n".join(said)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://token@host/a.png?sig=1#x", "https://host/a.png"),
        ("ftp://me:p@ss@host:21/a@2x.png", "ftp://host:21/a@2x.png"),
        ("ftp://me:1234@host/a", "ftp://host/a"),
        ("s3://key:1/secret@bucket/a?b.png", "s3://bucket/a?b.png"),
        ("abfs://box@account.dfs.example/a?sv=1&sig=2", "abfs://box@account.dfs.example/a"),
        ("zip://a.png::https://me:pw@host/b.zip?k", "zip://a.png::https://host/b.zip"),
        *((url, url) for url in ("hf://datasets/a/b@main/c", "http://host:80/a@2x.png", "a?b=c")),
    ],
)
def test_redacting_keeps_all_but_the_secrets(url, shown):
    assert redacted(url) == shown


def test_every_url_is_permitted_before_it_is_opened(s3):
    hidden = s3.put("private/a.png", photo())
    url = s3.put("open/t.parquet", parquet_bytes({"url": [hidden]}))

    def permit(url):
        if not url.startswith(f"{s3.url}/open/"):
            raise PermissionError(url)

    for location in (url, f"{s3.url}/{{private,open}}/a.png"):
        with pytest.raises(PermissionError, match="private"):
            listed(location, permit=permit)
    assert not any(key.startswith("private") for _, key in s3.requests)


@settings(max_examples=50, derandomize=True, database=None)
@given(st.lists(st.sampled_from(["a", "a (2)", "a (3)", "a (2) (2)", "é", "e\u0301", "\0", "\1"])))
def test_names_become_unique_and_the_first_of_each_stays(names):
    found = list(unique_names(names))
    assert len(set(found)) == len(names)
    assert all(found[names.index(name)] == name for name in names if name.startswith("a"))


def test_the_cache_drops_its_older_half():
    cache = FetchCache(max_bytes=40)
    for key in range(5):
        cache.put(key, bytes([key]) * 10)
    assert [cache.get(key) for key in range(5)] == [None, None, b"\2" * 10, b"\3" * 10, b"\4" * 10]
