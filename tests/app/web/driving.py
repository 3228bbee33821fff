"""Working the page as a user does, and reading what it shows."""

import base64
import io
import os
import subprocess
from urllib.parse import parse_qsl

import numpy as np
from axe_playwright_python.sync_playwright import Axe
from PIL import Image
from playwright.sync_api import expect

from support.service import photo, tiny_manifest, wait_for

PATIENCE = 240_000  # In milliseconds. It only keeps a failure from hanging.
# A tiny model gains nothing from more threads, and the browser needs the cores.
SETTINGS = {"GRADSIGHT_PRECISION": "exact", "OMP_NUM_THREADS": "1"}
DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 360, "height": 740}
SECRET = "s3cret-of-ann"
MARKUP = "<img src=x onerror=alert(1)>"
LABELS = ["crane", "crane", "0", MARKUP]
NAMES = ["crane #0", "crane #1", "0", MARKUP]
_PIXELS = """async (image) => {
    await image.decode();
    const size = { width: image.naturalWidth, height: image.naturalHeight };
    const canvas = Object.assign(document.createElement("canvas"), size);
    canvas.getContext("2d").drawImage(image, 0, 0);
    return canvas.toDataURL().split(",")[1];
}"""


def manifest(folder, name, seed):
    path = tiny_manifest(folder / name, seed)
    path.with_name("labels.txt").write_text("\n".join(LABELS))
    return path.rename(path.with_stem(name))


def file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def upload(page, content=None, name="photo.png"):
    if page.url == "about:blank":
        page.goto("./")
    with page.expect_file_chooser() as chooser:
        button(page, "Choose an image").or_(button(page, "Change…")).click()
    chooser.value.set_files(file(name, photo() if content is None else content))


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def panel(page, place=0):
    return page.locator(".panel").nth(place)


def pick_class(page, box, index):
    page.get_by_role("combobox", name=box).fill(f"#{index}")
    page.keyboard.press("Enter")


def pick_method(page, name):
    panel(page).get_by_label("Method", exact=True).select_option(name)


def set_parameter(within, name, text):
    control = within.get_by_label(name, exact=True)
    if not control.is_visible():
        within.get_by_text("Parameters", exact=True).click()
    control.fill(text)
    control.press("Enter")


def assert_accessible(page):
    """What is on screen has no serious finding from axe, and does not scroll sideways."""
    findings = [
        (found["id"], node["html"], node["failureSummary"])
        for found in Axe().run(page).response["violations"]
        if found["impact"] in ("serious", "critical")
        for node in found["nodes"]
    ]
    assert findings == []
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def assert_accessible_everywhere(page):
    """On a phone in the dark, and then on a desktop in the light."""
    for size, scheme in ((PHONE, "dark"), (DESKTOP, "light")):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        assert_accessible(page)


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))


def shown(image):
    return pixels(base64.b64decode(image.evaluate(_PIXELS)))


def shown_map(page, place=0):
    return shown(panel(page, place).locator(".overlay"))


def served_map(server, image, **fields):
    fields = {"model": "tiny", "method": "auto", "format": "png"} | fields
    return pixels(
        server.post("/v1/saliency", params=fields, content=image).raise_for_status().content
    )


def downloaded(page, trigger):
    with page.expect_download() as download:
        trigger.click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def run_commands(page, folder, **variables):
    """Pastes the page's curl commands into a shell, and gives what they print."""
    script = page.get_by_role("region", name="curl commands").text_content()
    environment = os.environ | {"no_proxy": "*"} | variables
    line = ["sh", "-ec", script]
    return subprocess.run(line, cwd=folder, env=environment, check=True, capture_output=True).stdout


def evaluated(server, images, **fields):
    """The status of a new evaluation of these files, by name, once it has ended."""
    files = [("images", each) for each in images.items()]
    sent = server.post("/v1/evaluations", files=files, data={"model": "tiny"} | fields)
    path = f"/v1/evaluations/{sent.raise_for_status().json()['id']}"
    return wait_for(lambda: (status := server.get(path).json())["finished_at"] and status)


def expect_status(page, status):
    expect(page.locator(".overview .badge")).to_have_text(status)


def asked(page):
    """The parameters of the address."""
    return dict(parse_qsl(page.evaluate("location.hash").partition("?")[2]))


def on_screen(sheet, size, points):
    """Where these pixels of an image of this size are in the window."""
    box = sheet.bounding_box()
    scale = box["width"] / size[0], box["height"] / size[1]
    return [(box["x"] + x * scale[0], box["y"] + y * scale[1]) for x, y in points]


def drag(sheet, size, *points):
    first, *others = on_screen(sheet, size, points)
    mouse = sheet.page.mouse
    mouse.move(*first)
    mouse.down()
    for point in others:
        mouse.move(*point)
    mouse.up()


def expect_rows(table, rows):
    """Each row is its name and its figures."""
    expect(table.locator("tbody").locator("th, td")).to_have_text(
        [cell for row in rows for cell in row]
    )
