import http.server
import os
import re
import shutil
import threading

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from support.pets import planted_project
from support.service import running_server

from .batches import batch_in
from .colours import serving
from .driving import DESKTOP, MARKUP, PATIENCE, SECRET, SETTINGS, button, manifest
from .firefox import started

PREFIX = "/tools/gradsight"


def program(name):
    if (path := shutil.which(name)) is None:
        if os.environ.get("GRADSIGHT_TEST_BROWSERS") == "required":
            pytest.fail(f"GRADSIGHT_TEST_BROWSERS=required, but there is no {name} on the PATH")
        pytest.skip(f"needs {name} on the PATH")
    return path


@pytest.fixture(scope="package")
def browser():
    chromium = program("chromium")
    expect.set_options(timeout=PATIENCE)
    # Playwright keeps an event loop running in this thread, so it must not outlast these tests.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture(scope="package")
def server(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models = manifest(folder, "tiny", seed=0), manifest(folder, "other", seed=1)
    with running_server(*models, **SETTINGS) as client:
        yield client


@pytest.fixture(scope="package")
def guarded(browser, tmp_path_factory):
    """A server with a key. Its `home` is a proxy that serves it under a prefix."""

    class Proxy(http.server.BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path, headers = self.path.removeprefix(PREFIX), self.headers.items()
            answer = keyless.request(self.command, path, headers=headers, content=body)
            self.send_response_only(answer.status_code)
            for name, value in answer.headers.items():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay  # noqa: N815

    model = manifest(tmp_path_factory.mktemp("models"), "tiny", seed=0)
    with (
        running_server(model, GRADSIGHT_API_KEYS=f"ann:{SECRET},ben:bens", **SETTINGS) as server,
        httpx2.Client(base_url=server.base_url, timeout=600) as keyless,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy,
    ):
        proxy.socket.listen(64)  # A browser asks for many modules at once.
        threading.Thread(target=proxy.serve_forever).start()
        server.home = f"http://127.0.0.1:{proxy.server_port}{PREFIX}/"
        server.headers["Authorization"] = f"Bearer {SECRET}"
        yield server
        proxy.shutdown()


@pytest.fixture(scope="package")
def running_firefox(server):
    with started(program("firefox"), program("geckodriver"), str(server.base_url.join("/"))) as one:
        yield one


@pytest.fixture
def firefox(running_firefox):
    """Fails its test on any error in the console."""
    running_firefox.resize(DESKTOP)
    running_firefox.faults.clear()
    yield running_firefox
    running_firefox.driver.get("about:blank")
    assert not running_firefox.faults


@pytest.fixture(scope="package")
def pets(browser, tmp_path_factory):
    """The walkthrough's two models, with markup for `cat`. `photos` are its files, by name."""
    project = planted_project(tmp_path_factory.getbasetemp())
    folder = shutil.copytree(project, tmp_path_factory.mktemp("models") / "pets")
    models = [folder / "first.toml", folder / "second.toml"]
    for path in models:
        path.write_text(path.read_text().replace('"cat"', f'"{MARKUP}"'))
    (folder / "photos/cat").rename(folder / "photos" / MARKUP)
    with serving(*map(str, models), folder=(data := tmp_path_factory.mktemp("data"))) as client:
        client.data = data
        client.folder, client.home = folder / "photos", str(client.base_url.join("/"))
        paths = sorted(client.folder.glob("*/*"))
        client.photos = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        yield client


@pytest.fixture(scope="package")
def discovery(browser, pets):
    """The id of one that was started from the page. It searches one class, to save time."""
    with browser.new_page(base_url=pets.home) as page:
        page.goto("./#/batches")
        page.locator("[webkitdirectory]").set_input_files(pets.folder)
        page.get_by_role("radio", name="Find what it has learnt").check()
        page.get_by_text("More options").click()
        page.get_by_role("combobox", name="Classes to search").fill("onerror")
        page.keyboard.press("Enter")
        expect(button(page, f"Remove {MARKUP}")).to_be_visible()
        button(page, "Start").click()
        expect(page.get_by_text("The result appears here at the end")).to_be_visible()
        expect(page.get_by_role("article", name="Cue c0-1")).to_be_visible()
        return batch_in(page)


@pytest.fixture(scope="module")
def home(server):
    return str(server.base_url.join("/"))


@pytest.fixture(scope="module")
def context(browser, home):
    """Tests can share it, since all that the page stores belongs to one tab."""
    with browser.new_context(base_url=home, reduced_motion="reduce", viewport=DESKTOP) as context:
        context.set_default_timeout(PATIENCE)
        context.new_page()  # Keeps the window open, which is slow to make.
        yield context


@pytest.fixture
def page(context, home):
    """Fails its test on any error in the console, and on any request that leaves `home`.

    Chromium logs every refusal as an error, so a test names those it expects in `page.refusals`.
    """
    faults = []

    def on_console(message):
        refusal = re.match(r"Failed to load resource: .*?(\d{3}|ERR_\w+)", message.text)
        if message.type == "error" and not (refusal and refusal[1] in page.refusals):
            faults.append(message.text)

    def on_request(request):
        if not request.url.startswith((home, "blob:", "data:")):
            faults.append(f"requested {request.url}")

    with context.new_page() as page:
        page.on("console", on_console)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("request", on_request)
        page.refusals = set()
        yield page
    assert not faults
