"""The page on a server with keys, behind a proxy that serves it under a prefix."""

import numpy as np
import pytest
from playwright.sync_api import expect

from support.jobs import ENDLESS, submit
from support.service import photo

from .driving import (
    MARKUP,
    SECRET,
    button,
    downloaded,
    evaluated,
    expect_status,
    file,
    pixels,
    run_commands,
    shown_map,
)


@pytest.fixture(scope="module")
def home(guarded):
    return guarded.home


def enter_key(page, key):
    page.get_by_label("API key", exact=True).fill(key)
    page.keyboard.press("Enter")


def test_the_page_asks_for_a_key_until_it_is_right_and_can_forget_it(page):
    page.refusals = {"401"}
    page.goto("./#/?sample=cat.jpg")
    expect(page.get_by_label("API key", exact=True)).to_be_focused()
    page.keyboard.press("Escape")
    enter_key(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("The API key is unknown")
    enter_key(page, f" {SECRET} ")
    expect(page.locator(".overlay")).to_have_count(2)
    page.reload()
    expect(page.locator(".overlay")).to_have_count(2)
    assert page.evaluate("localStorage.length") == 0
    assert page.context.cookies() == []

    button(page, "Forget key").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_an_audit_from_upload_to_report_shows_the_secret_nowhere(page, tmp_path):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.refusals = {"401"}
    page.goto("./#/batches")
    enter_key(page, SECRET)
    page.locator("[multiple]").set_input_files([file("a.png", photo()), file(MARKUP, photo(1))])
    page.get_by_role("radio", name="Check the maps").check()
    page.get_by_text("More options").click()
    page.get_by_role("checkbox", name="gradient", exact=True).check()
    button(page, "Start").click()
    expect_status(page, "done")
    expect(page.locator(".verdicts h3")).to_have_text(["gradient inconclusive"])
    page.get_by_text("Files", exact=True).click()
    assert downloaded(page, button(page, "results.csv"))[1].startswith(b"\xef\xbb\xbfname,")

    page.get_by_role("link", name="Images", exact=True).click()
    expect(page.locator(".means table")).to_be_hidden()
    page.get_by_text("All scores").click()
    shown = page.locator(".means th").all_text_contents()[1:]
    assert sorted(page.locator(".means dt").all_text_contents()) == sorted(shown)
    assert {"usable_map", "control_edge"} <= set(shown)
    page.get_by_role("link", name=MARKUP).click()
    on_screen = shown_map(page)
    assert SECRET not in page.content()
    run_commands(page, tmp_path, GRADSIGHT_API_KEY=SECRET)
    [written] = tmp_path.iterdir()
    assert np.array_equal(pixels(written.read_bytes()), on_screen)

    page.go_back()
    page.set_viewport_size({"width": 360, "height": 740})
    page.get_by_role("link", name="Full report").click()
    report = page.frame_locator("iframe").frame_locator("iframe")
    expect(report.locator(".badge").first).to_have_css("font-weight", "600")
    report.get_by_role("link", name="exclusions and warnings").click()
    expect(report.locator("#exclusions")).to_be_in_viewport()
    assert report.locator("html").evaluate(
        "(html) => [origin, html.scrollWidth <= innerWidth]"
    ) == ["null", True]
    assert not [url for url in urls if SECRET in url]


def test_another_key_in_the_same_tab_sees_no_thumbnail(page, guarded):
    page.refusals = {"401", "404"}
    batch = evaluated(guarded, {"a.png": photo()}, analysis="maps")
    page.goto(f"./#/batches/{batch['id']}")
    enter_key(page, SECRET)
    expect(page.locator(".tile img[src]")).to_have_count(2)
    page.evaluate("sessionStorage.clear()")
    page.get_by_role("link", name="Batches").click()
    enter_key(page, "bens")
    expect(page.get_by_text("No batches yet.")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("alert")).to_contain_text("no such batch")
    expect(page.locator("main img")).to_have_count(0)


def test_the_printed_link_gives_the_key_which_leaves_the_address(page):
    page.goto(f"./#/?key={SECRET}&sample=cat.jpg")
    expect(page.locator(".overlay")).to_have_count(2)
    assert SECRET not in page.url


def test_deleting_a_batch_that_is_seen_to_be_gone_meanwhile_leads_to_the_list(page, guarded):
    page.refusals = {"404"}
    url = submit(guarded, {"a.png": photo()}, **ENDLESS)
    page.goto(f"./#/batches/{url.rpartition('/')[2]}?key={SECRET}")
    held = []
    page.route(
        f"**{url}", lambda r: held.append(r) if r.request.method == "DELETE" else r.continue_()
    )
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    with page.expect_response(lambda response: response.status == 404):
        guarded.delete(url)
    held[0].continue_()
    expect(page.get_by_role("heading", name="Your batches")).to_be_visible()
