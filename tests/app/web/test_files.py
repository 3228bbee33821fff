"""What the page is given by the server. No browser is needed."""

import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from gradsight.app.api.routes import page
from gradsight.app.api.routes.page import assets
from gradsight.app.imaging.draw import Canvas
from gradsight.models import Region
from support.service import encoded, photo

from .driving import pixels


def test_the_shell_forbids_foreign_and_inline_code(client):
    policy = client.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "require-trusted-types-for 'script'" in policy
    assert not re.search(r"unsafe|\*|http", policy)


def test_an_unchanged_file_is_not_sent_again(client):
    first = client.get("/static/scripts/main.js")
    assert first.headers["content-type"].startswith("text/javascript")
    again = client.get(first.url, headers={"If-None-Match": first.headers["etag"]})
    assert again.status_code == 304
    assert again.content == b""


def test_a_browser_keeps_the_code_until_any_of_it_changes(client, monkeypatch, tmp_path):
    def script(shell):
        return re.search(r'<script type="module" src="(.*?)"', shell)[1]

    shell = client.get("/")
    assert shell.headers["cache-control"] == "no-cache"
    imported = client.get(script(shell.text).replace("main.js", "lib/dom.js"))
    assert "immutable" in imported.raise_for_status().headers["cache-control"]

    copy = shutil.copytree(page._FOLDER, tmp_path / "web")
    monkeypatch.setattr(page, "_FOLDER", copy)
    (copy / "static/scripts/lib/dom.js").write_text("// Another release.")
    assert script(assets.__wrapped__()["index.html"].content.decode()) != script(shell.text)


@pytest.mark.parametrize(
    "name", ["", "scripts", "%2e%2e/__init__.py", "samples/__init__.py", "%00"]
)
def test_only_the_pages_own_files_are_served(client, name):
    assert client.get(f"/static/{name}").status_code == 404


def test_the_preview_is_in_the_openapi_document_and_the_page_is_not(client):
    paths = client.get("/openapi.json").json()["paths"]
    assert "/v1/preview" in paths
    assert not [path for path in paths if path == "/" or path.startswith("/static")]


@pytest.mark.parametrize(("name", "low"), [("unsigned", 0), ("signed", -1)])
def test_a_legend_has_the_colours_of_an_overlay(name, low):
    canvas = Canvas.of(Image.new("RGB", (256, 1), "gray"), Region(0, 0, 256, 1))
    ramp = np.linspace(low, 1, 256, dtype=np.float32)[None]
    overlay = np.asarray(canvas.overlay(ramp, signed=name == "signed"), int)
    assert np.abs(pixels(assets()[f"static/scales/{name}.png"].content) - overlay).max() <= 6


@pytest.mark.parametrize("size", [(60, 40), (1501, 997), (333, 2049), (3000, 1)])
def test_the_preview_has_the_size_of_the_overlay(client, size):
    image = photo(size=size)
    preview, overlay = (
        client.post(p, content=image) for p in ("/v1/preview", "/v1/saliency?format=png")
    )
    assert pixels(preview.content).shape == pixels(overlay.content).shape
    assert preview.headers["Gradsight-Region"] == overlay.headers["Gradsight-Region"]


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_the_preview_is_upright_and_leaves_a_browser_nothing_to_turn(client, kind):
    upright, exif = Image.open(io.BytesIO(photo())), Image.Exif()
    exif[0x0112] = 6
    stored = encoded(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)
    preview = client.post("/v1/preview", files={"image": stored}).content
    assert np.array_equal(pixels(preview), upright)
    assert not Image.open(io.BytesIO(preview)).getexif()


def test_the_preview_has_the_limits_of_a_map(serve):
    client = serve(max_image_bytes=20_000, max_image_pixels=10_000, max_queue=1)

    def status(content, **query):
        return client.post("/v1/preview", content=content, params=query).status_code

    assert status(bytes(20_001)) == status(encoded(Image.new("L", (101, 100)))) == 413
    assert status(b"\0not an image") == 415
    assert status(photo(), model="absent") == 404
    client.app.state.admission.free = 0
    assert status(photo()) == 503
