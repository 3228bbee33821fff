"""Takes the pictures of the page's batches. It needs Chromium, and the walkthrough's project.

In a folder with walkthrough/pets.py, run `python pets.py`, `python pets.py --fixed` and
`gradsight serve first.toml second.toml`. Give this script the link that the server prints, and
that folder's `photos`.
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

DOCS = Path(__file__).resolve().parent
_IS_DRAWN = """() => !document.querySelector(".loading") && [...document.images].every(
    (image) => image.src || image.getBoundingClientRect().top > innerHeight
)"""


def save(page: Page, name: str, shown: str, height: int) -> None:
    page.set_viewport_size({"width": 1280, "height": height})
    page.locator(shown).first.wait_for()
    page.evaluate("scrollTo(0, 0); document.activeElement.blur()")
    page.wait_for_function(_IS_DRAWN)
    page.mouse.move(0, 0)
    page.screenshot(path=DOCS / name)


def follow(page: Page, name: str) -> None:
    page.get_by_role("link", name=name).first.click()


def start(page: Page) -> None:
    page.get_by_role("button", name="Start").click()


def main(link: str, photos: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        page.set_default_timeout(300_000)

        page.goto(link)
        follow(page, "Batches")
        page.get_by_role("radio", name="Find what it has learnt").check()
        page.locator("[webkitdirectory]").set_input_files(photos)
        save(page, "page-form.png", ".chosen button", height=830)
        start(page)
        save(page, "page-cues.png", ".crops", height=1100)

        follow(page, "See the mistakes")
        save(page, "page-gallery.png", ".tile", height=1060)

        follow(page, "Test c0-1")
        start(page)
        save(page, "page-whatif.png", ".versions", height=1020)

        follow(page, "Repair the model")
        start(page)
        save(page, "page-repair.png", ".before-after", height=720)

        # The retrained model stands in for the repaired one, which is not served.
        home, _, repair = page.url.partition("#/batches/")
        form = "kind=compare&model=second&against=first&finding=c0-1"
        page.goto(f"{home}#/batches?{form}&from={repair.partition('?')[0]}")
        page.locator("[webkitdirectory]").set_input_files(photos)
        page.locator(".chosen button").wait_for()
        start(page)
        save(page, "page-compare.png", ".before-after", height=1362)


if __name__ == "__main__":
    main(*sys.argv[1:])
