"""Browsing a batch's images, checked against its rows."""

import csv
import io
import re
from collections import Counter

import numpy as np
import pytest
from playwright.sync_api import expect

from .batches import names, positions_in_view, rows_of
from .driving import (
    MARKUP,
    PHONE,
    assert_accessible_everywhere,
    button,
    downloaded,
    evaluated,
    served_map,
    shown,
)


@pytest.fixture(scope="module")
def home(pets):
    return pets.home


@pytest.fixture(scope="module")
def batch(pets):
    plan = {"methods": "gradient,gradcam", "benchmarks": "sparseness,class_sensitivity"}
    return evaluated(pets, pets.photos, model="first", **plan)["id"]


@pytest.fixture(scope="module")
def rows(pets, batch):
    return rows_of(pets, batch)


def ranked(rows, method="gradient", benchmark="sparseness"):
    own = [row for row in rows if (row["method"], row["benchmark"]) == (method, benchmark)]
    return sorted(own, key=lambda row: (row["score"] is None, row["score"]))


def mistakes(rows):
    return [row for row in ranked(rows) if row["truth"] != row["predicted"]]


def expect_images(page, rows):
    expect(names(page)).to_have_text([row["name"] for row in rows])


def test_the_confusion_table_opens_its_images(page, pets, batch, rows):
    page.goto(f"./#/batches/{batch}")
    counts = Counter((row["truth"], row["predicted"]) for row in ranked(rows))
    cells = [str(counts[truth, predicted]) for truth in (0, 1) for predicted in (0, 1)]
    expect(page.locator(".matrix tbody td")).to_have_text(cells)
    page.get_by_role("link", name=f"of coffee predicted as {MARKUP}").click()
    expect_images(page, wrong := [row for row in mistakes(rows) if row["truth"] == 1])
    first = page.locator(".tile").first
    expect(first.locator("b .name")).to_have_text(MARKUP)
    expect(first.locator(".truth")).to_have_text("✗ True: coffee")
    expect(first.locator("small .number")).to_have_text(f"{wrong[0]['score']:.3f}")
    expect(first.locator(".map")).to_have_attribute("src", re.compile("^data:"))
    own, other = (
        served_map(pets, pets.photos[row["name"]], model="first", method="gradient").astype(int)
        for row in wrong[:2]
    )
    on_screen = shown(first.locator(".map"))
    assert 2 * np.abs(on_screen - own).mean() < np.abs(on_screen - other).mean()
    assert_accessible_everywhere(page)

    _, content = downloaded(page, button(page, "Download this list"))
    lines = csv.DictReader(io.StringIO(content.decode("utf-8-sig")))
    assert [(line["name"], float(line["score"])) for line in lines] == [
        (row["name"], row["score"]) for row in wrong
    ]


def test_filters_and_orders_combine_and_back_undoes_each(page, batch, rows):
    page.goto(f"./#/batches/{batch}")
    page.get_by_label("Show").select_option("mistakes")
    expect_images(page, mistakes(rows))
    page.get_by_label("Sort").select_option("sure")
    expect_images(page, sorted(mistakes(rows), key=lambda r: (-r["probability"], r["position"])))
    page.go_back()
    expect_images(page, mistakes(rows))
    button(page, "Clear the filters").click()
    page.get_by_label("Method", exact=True).select_option("gradcam")
    page.get_by_label("True class").select_option("1")
    page.get_by_label("Search").fill("/10")
    wanted = [r for r in ranked(rows, "gradcam") if r["truth"] == 1 and "/10" in r["name"]]
    expect_images(page, wanted)
    expect(page.locator(".gallery h2")).to_have_text(f"{len(wanted)} of 120 images")


def test_every_way_back_from_an_image_returns_to_its_place(page, batch, rows):
    page.goto(f"./#/batches/{batch}")
    page.locator(".means tbody tr").nth(1).get_by_role("link").nth(1).click()
    button(page, "Next").click()
    expect_images(page, second_page := ranked(rows, "gradcam", "class_sensitivity")[60:])
    tile = page.get_by_role("link", name=second_page[42]["name"])
    tile.scroll_into_view_if_needed()
    top = tile.bounding_box()["y"]
    for back in (page.get_by_role("link", name="Back to the batch").click, page.go_back):
        tile.click()
        expect(page.locator("h1")).to_have_text(second_page[42]["name"])
        back()
        expect(tile).to_be_focused()
        expect_images(page, second_page)
        assert tile.bounding_box()["y"] == pytest.approx(top, abs=2)

    page.set_viewport_size(PHONE)  # As when the address is sent to somebody else.
    page.goto(address := page.url.replace("#", "?again#"))
    expect(page.get_by_label("Benchmark")).to_have_value("class_sensitivity")
    assert re.search(r"at=image-\d+", address)
    expect(page.locator(".tile:focus")).to_be_in_viewport()


def test_back_finds_an_image_that_later_ones_have_pushed_to_another_page(page, batch, rows):
    moved = ranked(rows)[75]  # As if it had been on the first page while the batch ran.
    page.goto(f"./#/batches/{batch}?at=image-{moved['position']}&y=200")
    expect(page.locator(".tile:focus .file")).to_have_text(moved["name"])
    expect(page.locator(".tile:focus")).to_be_in_viewport()
    expect(page.get_by_text("Page 2 of 2")).to_be_visible()


def test_an_error_goes_by_itself_once_the_server_is_back(page, batch):
    page.refusals = {"502"}
    for path in ("**/images?*", "**/healthz"):
        page.route(path, lambda route: route.fulfill(status=502), times=1)
    page.goto(f"./#/batches/{batch}")
    expect(page.get_by_role("alert")).to_contain_text("status 502")
    expect(names(page)).to_have_count(60)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_an_outage_is_shown_at_the_users_place_and_keeps_it(page, batch):
    page.refusals = {"ERR_INTERNET_DISCONNECTED"}
    page.goto(f"./#/batches/{batch}?maps=off")
    tile = page.locator(".tile").nth(40)
    expect(tile).to_be_attached()
    page.context.set_offline(True)
    try:
        with page.expect_event("requestfailed", lambda request: "healthz" in request.url):
            tile.scroll_into_view_if_needed()
        expect(page.get_by_role("alert")).to_be_in_viewport()
    finally:
        page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(tile.locator("img").first).to_have_attribute("src", re.compile("^data:"))
    expect(tile).to_be_in_viewport()


def test_an_open_image_leads_to_its_neighbours_across_pages(page, batch, rows):
    ordered = [row["name"] for row in ranked(rows, "gradcam")]
    page.goto(f"./#/batches/{batch}?method=gradcam")
    page.get_by_role("link", name=ordered[59]).click()
    button(page, "Next image").click()
    expect(page.get_by_text("61 of 120")).to_be_visible()
    expect(page.locator("h1")).to_have_text(ordered[60])
    expect(button(page, "Next image")).to_be_focused()
    page.reload()
    expect(page.get_by_text("These maps have the batch")).to_be_visible()
    page.get_by_role("link", name="Back to the batch").click()
    expect(page.locator(".tile:focus .file")).to_have_text(ordered[60])


def test_only_the_thumbnails_in_view_are_fetched(page, batch):
    fetched = set()

    def note(request):
        fetched.update(map(int, re.findall(r"/(\d+)/thumbnail", request.url)))

    def once_drawn():
        expect(names(page)).to_have_count(60)
        for position in (in_view := positions_in_view(page)):
            expect(page.locator(f"[data-place=image-{position}] img[src]")).to_have_count(2)
        return in_view

    page.on("request", note)
    page.goto(f"./#/batches/{batch}")
    assert (first := once_drawn()) == fetched
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    assert first | once_drawn() == fetched
    assert len(first) < len(fetched) < 30


def test_an_address_says_what_the_batch_lacks(page, batch, rows):
    page.goto(f"./#/batches/{batch}?method=rise&order={MARKUP}&truth=cat&page=9")
    lacked = f"method “rise”, order “{MARKUP}”, truth “cat”, page 9"
    expect(page.locator(".gallery .warning")).to_contain_text(lacked)
    expect_images(page, ranked(rows)[60:])


def test_a_confusion_table_that_does_not_fit_becomes_a_list(page, pets, batch, rows):
    table = pets.get(f"/v1/evaluations/{batch}/confusion").json()
    for n in range(2, 12):
        table["classes"].append({"index": n, "label": "x", "true": 100, "predicted": 100})
        table["cells"].append({"truth": n, "predicted": n, "images": 100})
    page.route("**/confusion", lambda route: route.fulfill(json=table))
    page.goto(f"./#/batches/{batch}")
    last, card = (page.locator(each).last.bounding_box() for each in (".matrix a", ".confusion"))
    assert last["x"] + last["width"] < card["x"] + card["width"]
    page.set_viewport_size(PHONE)
    expect(page.locator(".matrix")).to_be_hidden()
    wrong = [row for row in mistakes(rows) if row["truth"] == 1]
    page.get_by_role("link", name=f"coffee → {MARKUP} {len(wrong)}").click()
    expect_images(page, wrong)


def test_a_tile_does_without_its_map_and_its_score(page, pets, batch):
    """The model may no longer be served, and a quick audit may have skipped the method."""
    page.refusals = {"409"}
    refusal = {"status": 409, "json": {"detail": "first is no longer served."}}
    page.route("**/thumbnail?method=*", lambda route: route.fulfill(**refusal))
    listing = pets.get(f"/v1/evaluations/{batch}/images?limit=1").json()
    listing["images"][0]["results"] = []
    page.route("**/images?*", lambda route: route.fulfill(json=listing))
    page.goto(f"./#/batches/{batch}")
    expect(page.get_by_role("alert")).to_have_text("first is no longer served.")
    expect(page.locator(".tile .map, .tile small .number")).to_have_count(0)
    expect(page.locator(".tile .photo[src]")).to_be_visible()


def test_in_firefox_on_a_phone_a_mistake_is_opened_and_left(firefox, pets, batch, rows):
    wrong = [row["name"] for row in mistakes(rows)]
    firefox.resize(PHONE)
    firefox.driver.get(f"{pets.home}#/batches/{batch}")
    firefox.click(f"{len(wrong)} mistakes")
    firefox.until(lambda: firefox.texts(".tile .file") == wrong)
    firefox.find(".tile .map[src]")
    assert firefox.driver.execute_script("return document.body.scrollWidth") <= PHONE["width"]
    firefox.all(".tile")[-1].click()
    firefox.click("Back to the batch")
    firefox.until(lambda: firefox.texts(".tile:focus .file") == wrong[-1:])
