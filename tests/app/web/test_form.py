"""The form for a new batch: its questions, and that it loses nothing that the user gave it."""

import io
import os
import re

import pytest
from playwright.sync_api import expect
from torch import nn

from gradsight.models import InputSpec, Model
from support.jobs import ROUTE

from .batches import batch_in, names, rows_of
from .colours import PICTURE, RED, SIZE, colour_model, picture, serving
from .driving import PHONE, assert_accessible, button, evaluated, expect_status, file

QUESTIONS = ["See where", "Check the maps", "Find what", "Test a suspicion", "Compare two"]
_REGION_STEPS = """async ([evaluation, box, size]) => {
    const main = document.querySelector("script[type=module]").src;
    const { regionSteps } = await import(new URL("batches/region.js", main));
    const picture = new Image();
    picture.src = `v1/evaluations/${evaluation.id}/images/0/thumbnail`;
    const asked = { model: "first", evaluation, boxes: [box], size, fill: "black", picture };
    document.querySelector("main").append(regionSteps(asked));
}"""


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    network = nn.Sequential(nn.Conv2d(3, 1, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    models = [
        colour_model("first", ["red", "blue"]),
        colour_model("second", ["green", "blue", "red"]),
        Model(network, ["age"], name="ages", task="regression", input=InputSpec((8, 8))),
    ]
    (shelf := tmp_path_factory.mktemp("shelf")).joinpath("stored.png").write_bytes(PICTURE)
    folder = tmp_path_factory.mktemp("data")
    with serving(*models, folder=folder, allowed_urls=[shelf.as_uri()]) as client:
        client.shelf = shelf.as_uri()
        yield client


@pytest.fixture(scope="module")
def earlier(server):
    return evaluated(server, {"a.png": PICTURE}, model="first", analysis="maps")


def add(page, *files):
    page.locator("[multiple]").set_input_files([file(name, PICTURE) for name in files])


def started(page, server):
    button(page, "Start").click()
    expect_status(page, "done")
    return server.get(f"{ROUTE}/{batch_in(page)}").json()


def test_on_a_phone_start_is_in_view_for_every_question_and_no_method_is(page):
    page.set_viewport_size(PHONE | {"height": 640})
    page.goto("./#/batches")
    for question in QUESTIONS:
        page.get_by_role("radio", name=question).check()
        expect(button(page, "Start")).to_be_in_viewport(ratio=1)
        expect(page.get_by_role("checkbox", name="gradcam", exact=True)).to_be_hidden()
        assert page.evaluate("scrollY") == 0
    page.get_by_role("radio", name="Test a suspicion").check()
    page.get_by_label("What might it rely on?").select_option("hide")
    assert_accessible(page)


def test_a_question_that_the_model_cannot_answer_has_the_servers_reason(page, server):
    listed = server.get("/v1/analyses?model=ages").json()["analyses"]
    reasons = {each["name"]: each["refusal"] for each in listed if each["refusal"]}
    assert set(reasons) == {"accuracy", "compare", "discover", "repair"}
    refused = server.post(
        ROUTE, files={"images": PICTURE}, data={"model": "ages", "analysis": "discover"}
    )
    assert refused.json()["detail"] == reasons["discover"]

    page.goto("./#/batches?kind=discover&model=ages")
    expect(reason := page.locator("form .warning")).to_have_text(reasons["discover"])
    page.get_by_role("radio", name="Compare two").check()
    expect(reason).to_contain_text("compare two models of one task")
    page.get_by_label("Model", exact=True).select_option("first")
    expect(page.get_by_label("Old model").locator("option")).to_have_text(["second"])
    expect(reason).to_have_count(0)


def test_chosen_files_add_up_and_can_be_removed(page, server):
    page.goto("./#/batches")
    add(page, "a.png", "b.png")
    add(page, "c.png")
    button(page, "Remove b.png").click()
    page.get_by_text("More options").click()
    page.get_by_label("Labels", exact=True).set_input_files(file("x.csv", b"name,label\na.png,red"))
    expect(page.get_by_text("More options, with x.csv")).to_be_visible()
    button(page, "Remove").click()
    status = started(page, server)
    expect(names(page)).to_have_text(["a.png", "c.png"])
    assert [row["truth"] for row in rows_of(server, status["id"])] == [None, None]


def test_a_file_that_has_changed_on_disk_is_named(page, server, tmp_path):
    page.refusals = {"ERR_UPLOAD_FILE_CHANGED"}
    (labels := tmp_path / "truth.csv").write_text("name,label\na.png,red\n")
    page.goto("./#/batches?open=labels")
    add(page, "a.png")
    page.get_by_label("Labels", exact=True).set_input_files(labels)
    # A dialog notes the file's time as it is chosen, and a driven browser at the first look.
    page.get_by_label("Labels", exact=True).evaluate("(input) => input.files[0].lastModified")
    labels.write_text("name,label\na.png,blue\n")
    os.utime(labels, (0, labels.stat().st_mtime + 60))
    button(page, "Start").click()
    expect(page.get_by_role("alert")).to_contain_text("truth.csv has changed")
    button(page, "Remove").click()
    page.get_by_label("Labels", exact=True).set_input_files(labels)
    [row] = rows_of(server, started(page, server)["id"])
    assert row["truth_label"] == "blue"


def held_upload(page, press_start):
    """Start a batch, and give the list that gets its request, which waits to be continued."""
    held = []
    page.route("**/v1/evaluations", lambda route: held.append(route), times=1)
    page.goto("./#/batches")
    add(page, "a.png")
    with page.expect_request(lambda request: request.method == "POST"):
        press_start()
    return held


def test_an_upload_that_is_stopped_too_late_leaves_no_batch(page, server):
    held = held_upload(page, button(page, "Start").click)
    button(page, "Stop the upload").click()
    expect(button(page, "Start")).to_be_focused()
    expect(page.get_by_text("The upload was stopped")).to_be_visible()
    with page.expect_response(lambda response: response.request.method == "DELETE") as deleted:
        held[0].continue_()
    assert deleted.value.status == 204
    assert server.get(deleted.value.url).status_code == 404
    started(page, server)


def test_a_double_click_on_start_does_not_stop_the_upload(page):
    held = held_upload(page, button(page, "Start").dblclick)
    expect(button(page, "Stop the upload")).to_be_visible()
    held[0].continue_()
    expect_status(page, "done")


def test_what_the_model_refuses_cannot_be_chosen(page):
    page.goto("./#/batches?kind=scores&model=first")
    page.get_by_text("More options").click()
    guided = page.get_by_role("checkbox", name="guided_backprop")
    guided.check()
    page.get_by_label("Model", exact=True).select_option("ages")  # It has no ReLU and no classes.
    for name in ("deconvolution", "class_sensitivity"):
        expect(page.get_by_role("checkbox", name=name)).to_be_disabled()
    expect(page.locator(".ticked .warning")).to_contain_text("no ReLU")
    guided.uncheck()
    expect(guided).to_be_disabled()
    page.get_by_role("radio", name="See where").check()
    expect(page.get_by_label("versus")).to_be_hidden()
    page.get_by_label("Model", exact=True).select_option("first")
    expect(page.get_by_label("versus")).to_be_visible()

    page.goto("./#/?sample=cat.jpg&model=ages")
    menu = page.get_by_label("Method", exact=True).first
    refused = ["deconvolution", "guided_backprop", "guided_gradcam"]
    expect(menu.locator("optgroup:disabled option")).to_have_text(refused)
    expect(menu).to_have_value("auto")


def test_a_lost_answer_is_asked_for_again_as_the_same_batch(page, server):
    page.refusals = {"ERR_FAILED"}
    page.route("**/v1/evaluations", lambda route: route.abort(), times=1)
    keys = []
    page.on("request", lambda request: keys.append(request.headers.get("idempotency-key")))
    page.goto("./#/batches")
    add(page, "a.png")
    button(page, "Start").click()
    expect(page.get_by_role("alert")).to_contain_text("did not answer")
    started(page, server)
    first, second = filter(None, keys)
    assert first == second


def test_an_abandoned_label_file_does_not_pass_to_reused_images(page, server, earlier):
    page.goto("./#/batches?open=labels")
    page.get_by_label("Labels", exact=True).set_input_files(file("x.csv", b"name,label\na.png,red"))
    page.goto(f"./#/batches/{earlier['id']}")
    page.get_by_role("link", name="Reuse the images").click()
    status = started(page, server)
    assert status["source"] == earlier["id"]
    assert [row["truth"] for row in rows_of(server, status["id"])] == [None]


def test_a_typed_class_is_used_or_refused_and_follows_its_name_to_another_model(page, server):
    page.goto("./#/batches?open=labels")
    add(page, "a.png")
    page.get_by_label("Class to explain").select_option("class")
    (box := page.get_by_role("combobox", name="Class", exact=True)).fill("purple")
    button(page, "Start").click()
    expect(page.get_by_role("alert")).to_contain_text("There is no class 'purple'")
    box.fill("blue")
    assert started(page, server)["options"]["target"] == "index:1"

    page.go_back()
    box.fill("red")
    box.press("Enter")
    page.get_by_label("Model", exact=True).select_option("second")
    assert started(page, server)["options"]["target"] == "index:2"


def test_a_folder_is_named_by_its_url_and_an_audited_method_keeps_its_settings(page, server):
    page.goto('./#/batches?method=smoothgrad&settings={"samples":3}&sign=positive')
    page.get_by_label("Or the URL of a folder").fill(server.shelf)
    status = started(page, server)
    expect(names(page)).to_have_text(["stored.png"])
    assert status["params"]["smoothgrad"]["samples"] == 3
    assert status["sign"] == "positive"


def test_a_what_if_on_another_task_has_no_flips_and_no_repair(page, server, earlier):
    page.goto(f"./#/batches?kind=whatif&model=ages&source={earlier['id']}")
    suspicions = page.get_by_label("What might it rely on?")
    expect(suspicions.locator(":disabled")).to_have_text(["The background", re.compile("border")])
    suspicions.select_option("transform")
    page.get_by_label("Property").select_option("brightness")
    status = started(page, server)
    sentence = server.get(f"{ROUTE}/{status['id']}/whatif.json").json()["sentence"]
    assert "brightness" in sentence
    expect(page.locator(".verdict p")).to_have_text(sentence)
    expect(page.locator(".steps a")).to_have_text(["Test another suspicion"])


def test_a_drawn_region_is_hidden_in_every_image(page, server, earlier):
    page.goto(f"./#/batches/{earlier['id']}")
    page.locator(".tile").wait_for()
    page.evaluate(_REGION_STEPS, [earlier, RED, SIZE])
    page.get_by_role("link", name="Hide it in every image").click()
    status = started(page, server)
    assert status["options"]["hide"] == [0.3, 0.1, 0.475, 0.4]
    assert status["options"]["fill"] == "black"
    [row] = rows_of(server, status["id"])
    assert [row["predicted_label"], row["after_label"]] == ["red", "blue"]


def test_a_drawn_region_is_pasted_on_every_image(page, server, earlier):
    page.goto(f"./#/batches/{earlier['id']}")
    page.locator(".tile").wait_for()
    page.evaluate(_REGION_STEPS, [earlier, RED, SIZE])
    button(page, "Paste it on every image").click()
    expect(page.get_by_label("Picture of the mark")).not_to_have_value("")
    picture(("black", RED)).save(blue := io.BytesIO(), "PNG")
    page.locator("[multiple]").set_input_files(file("blue.png", blue.getvalue()))
    [row] = rows_of(server, started(page, server)["id"])
    assert [row["predicted_label"], row["after_label"]] == ["blue", "red"]
