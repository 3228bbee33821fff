"""From a finding to a what-if, a repair and its download, and a comparison of two models."""

import io
import json
import shlex
import zipfile

import pytest
from playwright.sync_api import expect

from gradsight.app.analyses.repair.record import RepairRecord
from gradsight.app.analyses.whatif.stored import FindingsFile
from gradsight.app.gallery.conclusion import conclusion_of
from gradsight.app.keys import DEFAULT_NAME
from gradsight.app.runs.folder import RunFolder
from gradsight.models import load_model
from support.jobs import ROUTE

from .batches import batch_in, names
from .colours import colour_model, serving
from .driving import (
    MARKUP,
    PHONE,
    assert_accessible_everywhere,
    button,
    downloaded,
    evaluated,
    expect_rows,
    expect_status,
)


@pytest.fixture(scope="module")
def home(pets):
    return pets.home


def follow(page, step):
    """Takes a next step, starts the form as it was filled in, and gives the new batch's id."""
    page.get_by_role("group", name="Next").get_by_role("link", name=step).click()
    button(page, "Start").click()
    expect(page.locator(".verdict")).to_be_visible()
    return batch_in(page)


@pytest.fixture(scope="module")
def what_if(context, discovery):
    with context.new_page() as page:
        page.goto(f"./#/batches/{discovery}")
        return follow(page, "Test c0-1 on every image")


@pytest.fixture(scope="module")
def repair(context, what_if):
    with context.new_page() as page:
        page.set_viewport_size(PHONE)
        page.goto(f"./#/batches/{what_if}")
        return follow(page, "Repair the model")


def test_a_finding_is_tested_on_every_image(page, pets, what_if):
    record = pets.get(f"{ROUTE}/{what_if}/whatif.json").json()
    assert record["id"] == "c0-1"
    page.goto(f"./#/batches/{what_if}")
    expect(page.locator(".verdict[data-tone=fail] p")).to_have_text(record["sentence"])
    expect_status(page, "done")  # The cue's own class is skipped, which is no failure.
    answers = page.locator(".versions").first.locator("b")
    expect(answers).to_have_text(["coffee", "coffee", MARKUP])
    assert_accessible_everywhere(page)
    page.get_by_role("link", name=f"See the {record['flips']} flipped images").click()
    expect(names(page)).to_have_text(sorted(flip["name"] for flip in record["flipped"]))
    expect(page.locator(".tile .change").first).to_have_text(f"Flips to {MARKUP}")
    expect(page.get_by_role("link", name="Repair the model")).to_be_visible()


def test_a_repair_reads_as_a_success_and_its_model_loads(page, pets, repair, tmp_path):
    record = pets.get(f"{ROUTE}/{repair}/repair.json").json()
    removed = next(each for each in record["comparison"]["findings"] if each["id"] == "c0-1")
    page.goto(f"./#/batches/{repair}")
    expect(page.locator(".verdict[data-tone=pass] h2")).to_have_text("The model is repaired")
    expect(page.locator("[data-tone=fail], [data-state=fail], .overview .warning")).to_have_count(0)
    flips = [f"{removed[side]['flips']} of {removed[side]['tested']}" for side in ("old", "new")]
    bars = page.get_by_role("article", name="Finding c0-1").locator(".bars").first
    expect(bars.locator("b")).to_have_text(flips)
    assert_accessible_everywhere(page)

    _, content = downloaded(page, button(page, "Download the repaired model"))
    zipfile.ZipFile(io.BytesIO(content)).extractall(tmp_path)
    repaired = load_model(tmp_path / "model.toml")
    assert repaired.sha256 == record["comparison"]["models"]["new"]["sha256"]

    # The model is not served, so the ways to compare it are a command and a repair with a holdout.
    expect(page.get_by_role("link", name="Compare it with the original")).to_have_count(0)
    page.get_by_text("To compare it on other images").click()
    name, findings = downloaded(page, button(page, "Save findings.json"))
    assert FindingsFile.of(findings).finding("c0-1").restored().favours == MARKUP
    words = shlex.split(page.locator(".command").first.text_content())
    assert words[-3:] == ["--findings", name, "--forbid=c0-1"]
    page.get_by_role("link", name="Images", exact=True).click()
    expect(page.get_by_text("These are the original model")).to_be_visible()
    page.get_by_role("link", name="Repair again").click()
    expect(page.get_by_label("Images to judge it on")).to_be_visible()
    expect(page.get_by_role("checkbox", name="c0-1")).to_be_checked()


def test_a_repair_lists_the_answers_that_it_changed(page, pets, repair):
    path = pets.data / "evaluations" / repair
    record = RepairRecord.model_validate_json(pets.get(f"{ROUTE}/{repair}/repair.json").content)
    images = record.comparison.images
    for image in images:
        image.old.predicted = image.new.predicted = image.truths[0]
    images[0].old.predicted = images[1].new.predicted = "other"
    fixed, broken = images[:2]
    found = conclusion_of(RunFolder(path), lambda _: record.model_dump_json().encode(), {})
    page.route(f"**/{repair}/conclusion", lambda route: route.fulfill(body=found.model_dump_json()))
    page.goto(f"./#/batches/{repair}")
    expect(page.get_by_text(f"differently on 2 of the {len(images)} held-out")).to_be_visible()
    rows = [
        [f"{broken.name} broken", *broken.truths * 2, "other"],
        [f"{fixed.name} fixed", *fixed.truths, "other", *fixed.truths],
    ]
    expect_rows(page.get_by_role("region", name="Changed answers"), rows)
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_repair_that_fails_says_so_and_offers_no_model(page, pets, what_if):
    """No model relies on a corner pixel, so there is nothing to remove."""
    findings = pets.get(f"{ROUTE}/{what_if}/whatif.json").json()
    findings["change"] = {"kind": "hide", "box": [0, 0, 0.02, 0.02]}
    asked = {"analysis": "repair", "remove": "c0-1", "findings": json.dumps(findings)}
    status = evaluated(pets, dict(list(pets.photos.items())[::2]), model="second", **asked)
    page.goto(f"./#/batches/{status['id']}")
    expect(page.locator(".verdict[data-tone=fail]")).to_contain_text("Not repaired.")
    expect(button(page, "Download the repaired model")).to_have_count(0)
    expect(page.get_by_role("link", name="Try again on other images")).to_be_visible()


def test_two_models_are_compared_with_the_images_that_changed(page, pets, repair):
    served = pets.get(f"{ROUTE}/{repair}/conclusion").json() | {"served_as": "second"}
    page.route(f"**/{repair}/conclusion", lambda route: route.fulfill(json=served))
    page.goto(f"./#/batches/{repair}")
    page.get_by_role("link", name="Compare it with the original").click()
    page.locator("[webkitdirectory]").set_input_files(pets.folder)
    page.get_by_text("More options").click()
    for benchmark in ("robustness", "sparseness"):  # The second costs no passes.
        page.get_by_role("checkbox", name=benchmark).click()
    button(page, "Start").click()
    expect(page.locator(".verdict[data-tone=pass] h2")).to_have_text("The new model passes")
    expect(page.get_by_role("article", name="Finding c0-1").locator(".badge")).to_have_text("gone")
    record = pets.get(f"{ROUTE}/{batch_in(page)}/compare.json").json()
    assert record["models"]["old"]["name"] == "first"
    assert_accessible_everywhere(page)

    page.get_by_role("link", name=f"See the {len(record['changed'])} changed images").click()
    page.get_by_label("Sort").select_option("name")
    expect(names(page)).to_have_text(sorted(record["changed"]))
    page.get_by_label("Show").select_option("fixed")
    expect(names(page)).to_have_text(sorted(record["fixed"]))
    expect(page.locator(".tile .change").first).to_have_text(f"Fixed: was {MARKUP}")
    names(page).first.click()
    expect(page.locator("[data-key=beside]")).to_have_value("first")


def test_a_status_can_leave_out_its_findings(pets, repair):
    whole = pets.get(f"{ROUTE}/{repair}").json()
    brief = pets.get(f"{ROUTE}/{repair}", headers={"Prefer": "return=minimal"}).json()
    assert whole["options"]["findings"]["cues"]
    assert brief == whole | {"options": whole["options"] | {"findings": True}}


def test_another_key_gets_no_findings_and_no_model(browser, pets, discovery, repair, tmp_path):
    paths = [f"{discovery}/{name}" for name in ("cues", "discovery.json", "files.zip")]
    paths += [f"{repair}/{name}" for name in ("conclusion", "model.safetensors", "files.zip")]
    keys = f"{DEFAULT_NAME}:owners,ben:bens"
    # Only the weights tell a served repair, since another one of this model has the same name.
    zipfile.ZipFile(io.BytesIO(pets.get(f"{ROUTE}/{repair}/files.zip").content)).extractall(
        tmp_path
    )
    repaired = load_model(tmp_path / "model.toml")
    namesake, repaired.name = colour_model(repaired.name, ["red", "blue"]), "renamed"
    with serving(namesake, repaired, folder=pets.data, api_keys=keys) as server:
        server.headers["Authorization"] = "Bearer owners"
        assert server.get(f"{ROUTE}/{repair}/conclusion").json()["served_as"] == "renamed"
        for key, status in (("owners", 200), ("bens", 404)):
            server.headers["Authorization"] = f"Bearer {key}"
            assert {server.get(f"{ROUTE}/{path}").status_code for path in paths} == {status}
        with browser.new_page(base_url=str(server.base_url)) as page:
            page.goto(f"/#/batches?kind=repair&from={discovery}&finding=c0-1&key=bens")
            expect(page.get_by_role("alert")).to_contain_text("no such batch")
            expect(page.get_by_text("No batches yet.")).to_be_visible()
            assert "relies on" not in page.locator("main").text_content()


def test_in_firefox_on_a_phone_a_suspicion_is_tested_and_a_repair_is_read(firefox, pets, repair):
    firefox.resize(PHONE)
    firefox.driver.get(f"{pets.home}#/batches/{repair}")
    firefox.until(lambda: firefox.texts(".verdict h2") == ["The model is repaired"])
    firefox.find(".before-after img")
    assert firefox.driver.execute_script("return document.body.scrollWidth") <= PHONE["width"]
    firefox.driver.get(f"{pets.home}#/batches?kind=whatif&change=transform&source={repair}")
    firefox.until(lambda: firefox.texts(".dropzone b") == ["120 images"])
    firefox.click("Start")
    firefox.until(lambda: "sharpness" in "".join(firefox.texts(".verdict p")))
