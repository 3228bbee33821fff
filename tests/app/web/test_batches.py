"""Starting, following and managing batches."""

import io
import re
import zipfile

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from gradsight.app.imaging.png import png_bytes
from support.jobs import ENDLESS, submit, write_all
from support.service import photo

from .batches import batch_in, names, rows_of
from .driving import (
    MARKUP,
    assert_accessible_everywhere,
    button,
    downloaded,
    evaluated,
    expect_status,
    file,
    pick_class,
    served_map,
    set_parameter,
    shown_map,
)

SEED = 2**63 - 1  # A JavaScript number cannot hold it.


def choose(page, files, kind="scores"):
    page.goto(f"./#/batches?kind={kind}")
    with page.expect_file_chooser() as chooser:
        button(page, "Choose images").click()
    chooser.value.set_files([file(*each) for each in files.items()])
    page.get_by_text("More options").click()


@pytest.fixture(scope="module")
def finished(server):
    return evaluated(
        server,
        {"broken.png": b"\0", "a.png": photo(1), "b.png": photo(2)},
        model="other",
        methods="smoothgrad",
        benchmarks="robustness",
        params='{"smoothgrad": {"samples": 3}, "robustness": {"radius": 0.9}}',
        target="index:1",
        sign="positive",
        seed=SEED,
    )


@pytest.mark.parametrize(("analysis", "file"), [("maps", "maps.zip"), ("discover", "report.html")])
def test_a_finished_evaluation_offers_each_of_its_files(page, server, analysis, file):
    url = submit(server, {"a.png": photo()}, model="tiny", analysis=analysis)
    page.goto(f"./#/batches/{url.rpartition('/')[2]}")
    expect_status(page, "done")
    page.get_by_text("Files", exact=True).click()
    for name in server.get(url).json()["files"]:
        expect(button(page, name)).to_be_visible()
    assert downloaded(page, button(page, file)) == (file, server.get(f"{url}/{file}").content)
    server.delete(url)


def test_a_batch_is_scored_and_listed_worst_first(page, server):
    others = dict.fromkeys([MARKUP, "x.md", "old.zip", "0.xmp", "sheet.xlsx"], b"\0")
    choose(page, {f"{seed}.png": photo(seed) for seed in range(4)} | others)
    expect(page.locator(".dropzone b")).to_have_text("5 images")
    expect(page.get_by_text("Left out: old.zip, 0.xmp, x.md.")).to_be_visible()
    page.get_by_role("checkbox", name="auto", exact=True).uncheck()
    button(page, "Start").click()
    expect(page.get_by_role("alert")).to_have_text("Tick at least one of the methods.")
    page.get_by_role("checkbox", name="gradient", exact=True).check()
    page.get_by_role("checkbox", name="sparseness").check()
    page.get_by_role("group", name="About robustness").get_by_text("Parameters").click()
    page.get_by_label("radius").fill("0.5")
    button(page, "Start").click()
    expect_status(page, "done, 1 failed")

    evaluation = batch_in(page)
    status = server.get(f"/v1/evaluations/{evaluation}").json()
    assert status["methods"] == ["gradient"]
    assert status["params"]["robustness"]["radius"] == 0.5
    for benchmark in ("robustness", "sparseness"):
        rows = [row for row in rows_of(server, evaluation) if row["benchmark"] == benchmark]
        ranked = [row["name"] for row in sorted(rows[:4], key=lambda row: row["score"])]
        page.get_by_label("Benchmark").select_option(benchmark)
        expect(names(page)).to_have_text([*ranked, MARKUP])
    page.get_by_label("Sort").select_option("best")
    page.reload()
    expect(names(page)).to_have_text([*reversed(ranked), MARKUP])
    page.get_by_label("Show").select_option("failed")
    expect(page.locator(".tile")).to_contain_text(["not a known kind of image"])

    csv = server.get(f"/v1/evaluations/{evaluation}/results.csv?excel=true").content
    page.get_by_text("Files", exact=True).click()
    assert downloaded(page, button(page, "results.csv")) == ("results.csv", csv)


def test_a_quick_audit_takes_no_benchmarks_and_says_what_it_used(page):
    boxes = b"file,xmin,ymin,xmax,ymax\na.png,10,10,40,30\n"
    choose(page, {"a.png": photo(1), "b.png": photo(2), "boxes.csv": boxes}, "audit")
    page.get_by_role("checkbox", name="gradient", exact=True).check()
    (benchmark := page.get_by_role("checkbox", name="sparseness", exact=True)).check()
    page.get_by_role("checkbox", name="Quick").check()
    expect(benchmark).to_be_hidden()
    button(page, "Start").click()
    expect_status(page, "done")
    expect(page.get_by_role("heading", name="Quick audit of 2 images")).to_be_visible()
    expect(page.get_by_text("This quick audit used 2 of 2 images.")).to_be_visible()
    expect(page.get_by_text("A quick audit ignores the boxes")).to_be_visible()
    assert_accessible_everywhere(page)


def test_a_folder_keeps_its_paths_which_serve_as_labels(page, server, tmp_path):
    (folder := tmp_path / "val" / MARKUP).mkdir(parents=True)
    for name in ("a.png", ".hidden.png"):
        (folder / name).write_bytes(photo())
    page.goto("./#/batches")
    page.locator("[webkitdirectory]").set_input_files(tmp_path / "val")
    page.get_by_text("More options").click()
    page.get_by_label("Class to explain").select_option("truth")
    button(page, "Start").click()
    expect(names(page)).to_have_text([f"val/{MARKUP}/a.png"])
    [row] = rows_of(server, batch_in(page))
    assert row["truth_label"] == MARKUP
    assert row["target_label"] == MARKUP


def test_a_folder_is_sorted_as_the_server_would_sort_it(page, server, tmp_path):
    overlay = png_bytes(Image.new("RGB", (40, 40)))
    files = {"a.png": photo(), "IM1": photo(1), "out/a.auto.png": overlay, "LICENSE": b"MIT"}
    write_all(tmp_path / "set", files | {"clip.avi": b"RIFF\0\0\0\0AVI "})
    page.goto("./#/batches")
    page.locator("[webkitdirectory]").set_input_files(tmp_path / "set")
    expect(page.get_by_text("Left out: LICENSE, clip.avi.")).to_be_visible()
    button(page, "Start").click()
    expect(page.locator(".overview")).to_contain_text("is left out: 'set/out/a.auto.png'")
    expect(names(page)).to_have_count(2)


def test_a_table_among_the_files_gives_the_labels(page, server):
    table = b'file,label\n"a""b.png",index:1\nc.png,index:3\n'
    choose(page, {'a"b.png': photo(1), "c.png": photo(2), "labels.csv": table}, "maps")
    expect(page.locator(".dropzone")).to_contain_text("May hold labels or boxes: labels.csv.")
    button(page, "Start").click()
    expect(page.locator(".confusion")).to_contain_text("in 2 labelled images")
    expect(page.locator(".overview")).to_contain_text("labels.csv")
    assert [row["truth"] for row in rows_of(server, batch_in(page))] == [1, 3]


def test_back_finds_the_form_as_it_was_and_the_next_batch_gets_a_new_one(page, server):
    choose(page, {"a.png": photo()}, "maps")
    page.get_by_label("Name", exact=True).fill(MARKUP)
    page.get_by_label("Model", exact=True).select_option("other")
    labels = page.get_by_label("Labels", exact=True)
    labels.set_input_files(file("truth.csv", b"file,label\na.png,index:1\n"))
    assert_accessible_everywhere(page)
    page.get_by_role("link", name="Explain").click()
    page.get_by_role("link", name="Batches").click()
    button(page, "Start").click()
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator(".overview .title")).to_contain_text("Maps of 1 image · other")
    expect(page.locator(".confusion")).to_contain_text("in 1 labelled image")

    page.go_back()
    expect(page.locator(".dropzone b")).to_have_text("a.png")
    expect(labels).to_have_value(re.compile("truth.csv"))
    page.go_forward()
    button(page, "Rename").click()
    page.keyboard.type("Second try\n")
    expect(page).to_have_title("Second try · Gradsight")
    page.get_by_role("link", name="Batches").click()
    expect(page.locator(".history b").first).to_have_text("Second try")
    expect(labels).to_have_value("")


def test_the_list_keeps_its_page(page, server):
    for number in range(9):
        submit(server, {"a.png": b"\0"}, model="tiny", name=f"Number {number}")
    page.goto("./#/batches")
    button(page, "Older").click()
    page.get_by_role("link", name="Number 0").click()
    expect_status(page, "every image failed")
    page.go_back()
    page.reload()
    expect(page.locator(".history b").first).to_have_text("Number 0")


def test_an_address_for_the_form_says_what_is_missing(page):
    page.refusals = {"404"}
    page.goto(f"./#/batches?kind=guess&model=gone&source={'0' * 32}")
    expect(page.locator("form .warning")).to_contain_text("kind “guess”")
    expect(page.get_by_role("alert")).to_contain_text(["no such batch", "gone is not served"])


def test_a_batch_of_the_first_release_with_no_score_is_no_success(page, server):
    status = evaluated(server, {"a.png": b"\0"}) | {"failed_images": None}
    page.route(f"**/v1/evaluations/{status['id']}", lambda route: route.fulfill(json=status))
    page.goto(f"./#/batches/{status['id']}")
    expect_status(page, "nothing scored")


def test_a_waiting_batch_says_why_and_a_deleted_one_is_gone(page, server):
    page.refusals = {"404"}
    url = submit(server, {"a.png": photo()}, model="tiny", **ENDLESS)
    waiting = server.get(url).json() | {"waiting": "The disk is full."}
    page.route(f"**{url}", lambda route: route.fulfill(json=waiting))
    page.goto(f"./#/batches/{waiting['id']}")
    expect(page.get_by_text("0 of 1 image done. The disk is full.")).to_be_visible()
    server.delete(url)
    page.unroute_all()
    expect(page.get_by_role("alert")).to_contain_text("no such batch")
    expect(page.locator(".badge")).to_have_count(0)


def test_a_long_batch_is_watched_cancelled_and_deleted(page, server):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        for seed in range(200):
            zipped.writestr(f"{seed}.png", photo(seed))
    choose(page, {"photos.zip": archive.getvalue()})
    page.get_by_role("checkbox", name="rise").check()
    button(page, "Start").click()
    expect(page.get_by_role("progressbar", name="Progress")).to_have_attribute("max", "200")
    expect_status(page, "running")
    button(page, "Cancel").click()
    expect_status(page, "cancelled")
    evaluation = batch_in(page)

    page.get_by_role("link", name="Batches").click()
    page.get_by_role("link", name="Scores of 200 images").click()
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    expect(page.get_by_text("Your batches")).to_be_visible()
    assert server.get(f"/v1/evaluations/{evaluation}").status_code == 404


def test_a_refused_batch_says_why_and_keeps_the_form(page, server):
    page.refusals = {"422"}
    page.goto("./#/batches")
    button(page, "Start").click()
    expect(page.get_by_role("alert")).to_have_text("Choose the images first.")
    choose(page, {"a.png": photo()})
    page.get_by_role("checkbox", name="localization").check()
    button(page, "Start").click()
    expect(page.get_by_role("alert")).to_contain_text("localization needs boxes")

    boxes = file("boxes.csv", b"file,xmin,ymin,xmax,ymax\na.png,10,10,40,30\n")
    page.get_by_label("Boxes", exact=True).set_input_files(boxes)
    page.get_by_label("Class to explain").select_option("class")
    page.get_by_role("combobox", name="Class", exact=True).fill("#2")
    page.keyboard.press("Enter")
    set_parameter(page, "Seed", "7")
    expect_status(page, "done")
    status = server.get(f"/v1/evaluations/{batch_in(page)}").json()
    assert status["target"] == "index:2"
    assert status["seed"] == 7


def test_an_image_opens_with_the_maps_that_were_scored(page, server, finished):
    page.goto(f"./#/batches/{finished['id']}")
    page.get_by_role("link", name="b.png").click()
    plan = {
        "model": "other",
        "method": "smoothgrad",
        "params": '{"samples": 3}',
        "sign": "positive",
    }
    expected = served_map(server, photo(2), target="index:1", seed=SEED, **plan)
    assert np.array_equal(shown_map(page), expected)
    expect(page.locator(".info")).to_contain_text("These maps have the batch")
    button(page, "Score robustness").click()
    scored = rows_of(server, finished["id"])[2]["score"]
    expect(page.locator(".score b")).to_have_text(f"{scored:.3f}")

    pick_class(page, "Why", 2)
    expect(page.get_by_text("no longer the maps of the batch")).to_be_visible()
    page.get_by_role("link", name="Show the batch\N{RIGHT SINGLE QUOTATION MARK}s maps").click()
    page.reload()
    assert np.array_equal(shown_map(page), expected)


def test_no_map_is_drawn_with_another_model_under_the_same_name(page, finished):
    replaced = finished | {"identity": "0" * 32}
    page.route(f"**/v1/evaluations/{finished['id']}", lambda route: route.fulfill(json=replaced))
    page.goto(f"./#/batches/{finished['id']}")
    page.get_by_role("link", name="b.png").click()
    expect(page.get_by_role("alert")).to_contain_text("no longer served")
    expect(page.locator(".overlay")).to_have_count(0)


def test_a_batch_is_followed_through_a_restart(page, finished):
    page.refusals = {"502"}
    running = finished | {
        "status": "running",
        "progress": {"done": 1, "total": 3, "seconds_left": 4},
    }
    path = f"**/v1/evaluations/{finished['id']}"
    page.route(path, lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    page.route(path, lambda route: route.fulfill(json=running), times=1)
    page.goto(f"./#/batches/{finished['id']}")
    expect(page.get_by_text("1 of 3 images done, about 4 seconds left")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("status 502. This page keeps trying.")
    page.unroute_all()
    expect_status(page, "done, 1 failed")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_in_firefox_images_are_uploaded_with_their_labels(firefox, tmp_path):
    write_all(tmp_path, {"a.png": photo(), "labels.csv": b"file,label\na.png,index:3\n"})
    firefox.open("#/batches")
    firefox.find("[multiple]").send_keys("\n".join(map(str, tmp_path.iterdir())))
    firefox.click("Start")
    firefox.find(".tile .truth")
    assert firefox.texts(".tile .file") == ["a.png"]
