"""Takes the pictures of docs/page.md. It needs Chromium, and a server that was started with:

gradsight serve timm/resnet18.a1_in1k timm/resnet50.a1_in1k facebook/detr-resnet-50
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

DOCS = Path(__file__).resolve().parent


def save(page: Page, name: str, maps: int) -> None:
    page.locator(".overlay").nth(maps - 1).wait_for()
    page.wait_for_function("() => !document.querySelector('.loading, [aria-busy]')")
    page.mouse.move(0, 0)
    page.screenshot(path=DOCS / name)


def main(address: str = "http://127.0.0.1:8000/") -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(base_url=address, viewport={"width": 1280, "height": 893})
        page.set_default_timeout(300_000)

        page.goto("./#/?sample=coffee.jpg&model=resnet18.a1_in1k&unerased=true")
        page.get_by_role("button", name="Erase the brightest part").first.click()
        page.locator(".comparison table").wait_for()
        save(page, "page.png", maps=2)

        page.set_viewport_size({"width": 1280, "height": 750})
        page.goto("./#/?sample=cat.jpg&model=resnet18.a1_in1k&beside=resnet50.a1_in1k")
        save(page, "page-models.png", maps=4)

        page.goto("./#/?sample=coffee.jpg&model=detr-resnet-50&detection=2")
        save(page, "page-detection.png", maps=2)


if __name__ == "__main__":
    main(*sys.argv[1:])
