"""From a folder to a planted cue, its images, and a recheck on the retrained model."""

import csv
import io
import json
import re
from urllib.parse import parse_qs

import numpy as np
import pytest
from playwright.sync_api import expect

from support.jobs import ROUTE

from .batches import batch_in, names
from .driving import (
    MARKUP,
    assert_accessible_everywhere,
    button,
    downloaded,
    expect_status,
    served_map,
    shown,
    shown_map,
)


@pytest.fixture(scope="module")
def home(pets):
    return pets.home


@pytest.fixture(scope="module")
def batch(discovery):
    return discovery


@pytest.fixture(scope="module")
def found(pets, batch):
    return pets.get(f"{ROUTE}/{batch}/discovery.json").json()


def size_of(effect):
    """As the page rounds it."""
    return re.compile(f"{abs(effect['effect']) + 1e-9:.2f}|{abs(effect['effect']) - 1e-9:.2f}")


def test_the_findings_are_those_of_the_record(page, batch, found):
    assert found["plan"]["only"] == [MARKUP]
    page.goto(f"./#/batches/{batch}")
    expect(page.locator(".verdict p")).to_have_text(found["summary"])
    expect(page.get_by_role("article")).to_have_count(len(found["cues"]))
    for cue in found["cues"]:
        card = page.get_by_role("article", name=f"Cue {cue['id']}")
        expect(card.locator(".badge").first).to_have_text(cue["verdict"].replace("_", " "))
        effects = [cue["paste"], cue["removal"]]
        if together := cue["together"]:
            effects.append(together[together["repeated"]])
        expect(card.locator(".effect b")).to_have_text([*map(size_of, effects)])
        expect(card.locator(".signs li")).to_have_text([sign["text"] for sign in cue["signs"]])
    expect(page.locator(".cue .sentence").first).to_have_text(found["headline"])
    background = page.locator("[data-finding=background]")
    expect(background).to_contain_text(found["background"]["sentence"])
    assert background.locator("img").first.evaluate("image => image.decode().then(() => true)")
    expect(page.locator(".probes .effect b")).to_have_text([*map(size_of, found["probes"])])
    crop = page.locator(".crops img").first
    crop.scroll_into_view_if_needed()
    expect(crop).to_have_attribute("src", re.compile("^data:"))
    red, _, blue = shown(crop)[80, 80].astype(int)
    assert blue - red > 100  # The photos are gray, and only the sticker is blue.
    assert_accessible_everywhere(page)
    page.get_by_role("link", name="Images", exact=True).click()
    expect(page.locator(".gallery h2")).to_have_text("120 images")


def test_a_cue_lists_its_images_and_opens_one_with_it_erased(page, pets, batch, found):
    images = found["cues"][0]["images"]
    page.goto(f"./#/batches/{batch}")
    page.get_by_role("article", name="Cue c0-1").get_by_role("link", name="Its ").click()
    expect(names(page)).to_have_count(len(images))
    _, content = downloaded(page, button(page, "Download this list"))
    lines = [*csv.DictReader(io.StringIO(content.decode("utf-8-sig")))]
    edges = ("left", "top", "right", "bottom")
    boxes = {line["name"]: [float(line[edge]) for edge in edges] for line in lines}
    assert boxes == {image["name"]: image["box"] for image in images}
    expect(names(page)).to_have_text([*boxes])
    assert_accessible_everywhere(page)

    page.get_by_label("Show").select_option("mistakes")
    wrong = [line["name"] for line in lines if line["truth"] != line["predicted"]]
    expect(names(page)).to_have_text(wrong)
    names(page).first.click()
    expect(page.locator("h1")).to_have_text(wrong[0])
    for step, name in (("Next image", wrong[1]), ("Previous image", wrong[0])):
        button(page, step).click()
        expect(page.locator("h1")).to_have_text(name)
        assert json.loads(parse_qs(page.url.partition("?")[2])["erase"][0]) == [boxes[name]]
    fields = {"model": "first", "erase": json.dumps([boxes[name]]), "target": "index:0"}
    assert np.array_equal(shown_map(page), served_map(pets, pets.photos[name], **fields))
    expect(page.locator(".true-class b")).to_have_text("coffee")
    button(page, "Why not that?").click()
    expect(page.get_by_role("combobox", name="and not")).to_have_value("coffee")
    page.get_by_role("link", name="Back to the batch").click()
    expect(names(page)).to_have_text(wrong)
    page.goto(f"./#/batches/{batch}/cues/c9-9")
    expect(page.get_by_role("alert")).to_have_text("This discovery has no cue c9-9.")


def test_a_recheck_shows_that_retraining_cured_the_cue(page, pets, batch):
    page.route("**/v1/models", lambda route: route.fulfill(json={"models": ["first"]}), times=1)
    page.goto(f"./#/batches/{batch}")
    expect((menu := page.get_by_label("Test again on")).locator("option")).to_have_text(["first"])
    page.evaluate("dispatchEvent(new Event('focus'))")  # The user is back from a restart.
    menu.select_option("second")
    button(page, "Recheck").click()
    expect(page.locator("h1")).to_have_text("Discovery on 120 images, on second")
    expect_status(page, "done")
    again = pets.get(f"{ROUTE}/{batch_in(page)}/discovery.json").json()
    assert again["model"]["name"] == "second"
    assert again["plan"]["only"] == [MARKUP]
    row, cue = page.locator(".recheck tbody tr").first, again["recheck"][0]
    expect(row).to_contain_text(re.compile("c0-1.*no effectwas relied on"))
    effects = [size_of(cue[when]["paste"]) for when in ("before", "now", "difference")]
    expect(row.locator(".effect b")).to_have_text(effects)
    expect(page.locator(".recheck .sentence").first).to_contain_text("no longer relies on")
    expect(page.locator(".verdict[data-tone=pass] h2")).to_contain_text("is free of c0-1")
    expect(page.locator(".accuracies dt")).to_have_count(3)
    assert_accessible_everywhere(page)
    page.get_by_role("link", name="The earlier batch").click()
    assert batch_in(page) == batch


def test_in_firefox_a_cue_leads_to_its_images(firefox, pets, batch, found):
    images = found["cues"][0]["images"]
    firefox.driver.get(f"{pets.home}#/batches/{batch}")
    firefox.click(f"Its {len(images)} images")
    firefox.until(lambda: set(firefox.texts(".tile .file")) == {each["name"] for each in images})
    firefox.driver.back()
    firefox.find("article:focus .crops img[src]")


def test_a_cue_that_only_grew_noisier_does_not_pass_for_cured(page, pets, batch):
    findings = pets.get(f"{ROUTE}/{batch}/cues").json()
    cue = findings["cues"][0]

    def rechecked(name, no_effect):
        verdicts = {"verdict": "unconfirmed", "verdict_before": "relied_on", "no_effect": no_effect}
        return cue | verdicts | {"id": name, "before": cue, "now": cue, "difference": cue}

    findings["recheck"] = [
        rechecked("cured", no_effect=True),
        rechecked("noisier", no_effect=False),
    ]
    page.route("**/cues", lambda route: route.fulfill(json=findings))
    page.goto(f"./#/batches/{batch}")
    expect(page.locator("tr", has_text="not shown to be gone")).to_contain_text("noisier")


def test_a_mistake_shows_the_cue_that_favours_its_answer(page, batch, found):
    favouring = {cue["id"] for cue in found["cues"] if cue["verdict"] == "relied_on"}
    mistakes = found["errors"]["misclassified"]
    marked = {m["name"] for m in mistakes if m["predicted"] == MARKUP and favouring & {*m["cues"]}}
    assert 0 < len(marked) < len(mistakes)
    page.goto(f"./#/batches/{batch}")
    page.get_by_role("link", name="See the mistakes").click()
    expect(names(page)).to_have_count(len(mistakes))
    expect(page.locator(".tiles li:has(.tile + a) .file")).to_have_text(sorted(marked))
    page.locator(".tiles li:has(.tile + a) .file").first.click()
    expect(page.locator(".subject .detection").first).to_be_visible()
    page.locator(".subject").get_by_role("link", name="It has the cue c0-1").click()
    expect(page.get_by_role("article", name="Cue c0-1")).to_be_visible()


def test_the_reports_lists_can_be_downloaded_from_its_frame(page, batch, found):
    page.goto(f"./#/batches/{batch}")
    page.get_by_role("link", name="Full report").click()
    report = page.frame_locator("iframe").frame_locator("iframe")
    name, content = downloaded(page, report.get_by_role("link", name="The list, as CSV").first)
    assert name == "c0-1.csv"
    assert len(content.splitlines()) == 1 + len(found["cues"][0]["images"])


def test_in_firefox_too_the_reports_lists_can_be_downloaded(firefox, pets, batch):
    firefox.driver.get(f"{pets.home}#/batches/{batch}/report")
    firefox.driver.switch_to.frame(firefox.find("iframe"))
    firefox.driver.switch_to.frame(firefox.find("iframe[srcdoc]"))
    firefox.find("a[download]").click()
    firefox.until((firefox.downloads / "c0-1.csv").exists)
    firefox.driver.switch_to.default_content()
