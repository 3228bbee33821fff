"""Detectors, segmenters, embeddings and regressions, each against the API's own answer."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

from gradsight.app.samples import SAMPLES
from gradsight.models import InputSpec, Model
from support.service import encoded
from support.tasks import RAW, TASKS, Channels, patches, scene

from .batches import batch_in, names, rows_of
from .colours import serving
from .driving import (
    PHONE,
    asked,
    assert_accessible_everywhere,
    button,
    drag,
    evaluated,
    file,
    panel,
    pixels,
    run_commands,
    served_map,
    shown_map,
    upload,
)

SIZE = (96, 64)
STREET = ["road", "car", "tree", "sky"]  # Class 0 is no background.
PICTURE, OTHER = encoded(scene(0)), encoded(scene(1))


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    labels, spec = ["background", "red", "green", "blue"], InputSpec((32, 48), **RAW)
    channels = Model(Channels(), labels, name="channels", input=spec, task="segmentation")
    streets = Model(Channels(), STREET, name="streets", input=spec, task="segmentation")
    models = [*(model() for model, _ in TASKS.values()), channels, streets]
    with serving(*models, folder=tmp_path_factory.mktemp("data")) as client:
        yield client


def show(page, model, image=PICTURE):
    page.goto(f"./#/?model={model}")
    upload(page, image)
    return panel(page).locator(".sheet")


def predicted(server, model, image, **fields):
    return server.post("/v1/predict", params={"model": model} | fields, content=image).json()


def test_a_detection_is_followed_into_the_erased_picture(page, server):
    best, second = ((255, 0, 0), (4, 4, 28, 28)), ((204, 0, 0), (40, 30, 70, 60))
    sheet = show(page, "detector", encoded(patches(best, second)))
    expect(page.locator(".predictions .name")).to_have_text(["red (0)", "red (1)"])
    drag(sheet, SIZE, (50, 40))
    expect(page.get_by_label("Why")).to_have_value("1")

    # Without the best one, the API counts the chosen one as its first.
    drag(sheet, SIZE, (32, 30), (-1, -1))
    assert np.array_equal(
        shown_map(page), served_map(server, encoded(patches(second)), model="detector")
    )
    table = page.locator(".comparison")
    expect(table.locator("tbody tr").first.locator("td").nth(1)).to_have_text("none")
    score = predicted(server, "detector", encoded(patches(second)))["predictions"][0]["probability"]
    expect(page.locator(".outcome")).to_contain_text(
        f"red (1): {score:.1%} before, {score:.1%} after erasing"
    )
    assert_accessible_everywhere(page)

    button(table, "red (0)").click()
    expect(panel(page)).to_contain_text("does not find red (0) in the erased picture")
    upload(page, encoded(patches()))
    expect(page.locator(".empty")).to_contain_text("detects nothing")


def test_a_segmenters_region_is_drawn(page, server):
    sheet = show(page, "segmenter")
    found = predicted(server, "segmenter", PICTURE)["predictions"]
    expect(page.locator(".predictions .soft")).to_have_text(
        [f"{each['area'] / 96 / 64:.1%}" for each in found]
    )
    assert np.array_equal(shown_map(page), served_map(server, PICTURE, model="segmenter"))

    page.get_by_role("combobox", name="Why").fill("wall")
    page.keyboard.press("Enter")
    button(page, "Pick a region").click()
    drag(sheet, SIZE, (12, 8), (60, 48))
    assert "erase" not in asked(page)
    expected = served_map(server, PICTURE, model="segmenter", target="wall", box="12,8,60,48")
    assert np.array_equal(shown_map(page), expected)
    button(page, "Wherever it is predicted").click()
    assert "box" not in asked(page)


def test_a_segmenters_class_is_the_apis_where_class_0_is_no_background(page, server):
    def expect_explained(label, areas, **fields):
        answer = server.post("/v1/saliency", params={"model": "streets"} | fields, content=picture)
        assert answer.json()["target"]["label"] == label
        expect(panel(page).locator(".caption b")).to_have_text(label)
        expect(page.get_by_role("combobox", name="Why")).to_have_value(label)
        expect(page.locator(".why")).to_have_text(areas)
        expected = served_map(server, picture, model="streets", **fields)
        assert np.array_equal(shown_map(page), expected)

    picture = encoded(patches(("red", (24, 16, 48, 48))))
    sheet = show(page, "streets", picture)
    expect_explained("road", ["road 87.5%", "car 12.5%"])
    expect(page.locator(".swatch").first).not_to_have_css("background-color", "rgb(0, 0, 0)")
    button(page, "Pick a region").click()
    drag(sheet, SIZE, (24, 16), (56, 48))
    expect_explained("car", ["car 75.0%", "road 25.0%"], box="24,16,56,48")

    page.reload()
    button(page, "Pick a region").click()
    drag(sheet, SIZE, (46, 16), (86, 48))
    expect_explained("road", ["road 95.0%", "car 5.0%"], box="46,16,86,48")
    page.go_back()
    expect_explained("car", ["car 75.0%", "road 25.0%"], box="24,16,56,48")


def test_a_phone_shows_the_objects_and_the_predictions_at_once(page):
    page.set_viewport_size(PHONE)
    show(page, "detector", encoded(patches(("red", (4, 4, 28, 28)), ("navy", (40, 30, 70, 60)))))
    expect(page.get_by_text("tap an object")).to_be_in_viewport()
    expect(page.locator(".why").first).to_be_in_viewport(ratio=1)
    photo = page.locator(".subject .sheet")
    assert photo.bounding_box()["width"] > 300
    drag(photo, SIZE, (50, 40))
    expect(page.get_by_label("Why")).to_have_value("1")


def test_a_segmenters_class_can_be_erased_altogether(page):
    sheet = show(page, "channels", encoded(patches(("red", (24, 16, 48, 48)))))
    drag(sheet, SIZE, (12, 8), (60, 56))
    expect(page.locator(".outcome")).to_contain_text("Area of red: 12.5% before, none after")
    expect(panel(page)).to_contain_text("No pixel is predicted as “red”")


def test_a_segmenters_mask_and_table_follow_the_erasure_and_the_region(page, server):
    def colour(canvas, x, y):
        pixel = f"(c) => [...c.getContext('2d').getImageData({x}, {y}, 1, 1).data]"
        return "rgb({}, {}, {})".format(*canvas.evaluate(pixel))

    picture = encoded(patches(("red", (24, 16, 48, 48)), ("blue", (64, 16, 88, 32))))
    sheet = show(page, "channels", picture)
    button(page, "Pick a region").click()
    for name, corners in (("blue", [(60, 8), (92, 40)]), ("red", [(24, 16), (56, 48)])):
        drag(sheet, SIZE, *corners)
        expect(page.get_by_role("combobox", name="Why")).to_have_value(name)
    button(page, "Box").click()
    drag(sheet, SIZE, (12, 8), (36, 56))
    expect(page.locator(".outcome")).to_contain_text("red in the region: 75.0% before, 37.5% after")
    table, masks = page.locator(".comparison"), page.locator(".thumbnail .mask")
    red, ground = (button(table, name).locator(".swatch") for name in ("red", "background"))
    expect(masks).to_have_count(3)
    expect(red).to_have_css("background-color", colour(masks.first, 30, 30))
    for erased in (masks.nth(1), page.locator(".subject .mask")):
        expect(red).to_have_css("background-color", colour(erased, 42, 30))
        expect(ground).to_have_css("background-color", colour(erased, 30, 30))
    assert len({colour(masks.first, x, 20) for x in (4, 30, 70)}) == 3
    assert "does not apply" in str(predicted(server, "detector", picture, box="0,0,9,9"))
    assert "lies outside" in str(predicted(server, "channels", picture, box="200,0,209,9"))


def test_an_embedding_is_compared_with_a_reference(page, server, tmp_path):
    def cosine(**fields):
        one = predicted(server, "embedder", PICTURE, **fields)["vector"]
        other = predicted(server, "embedder", OTHER)["vector"]
        return f"{np.dot(one, other) / np.linalg.norm(one) / np.linalg.norm(other):.3f}"

    def like(reference, **fields):
        fields |= {"model": "embedder", "method": "auto", "format": "png"}
        return pixels(
            server.post(
                "/v1/saliency", data=fields, files={"image": PICTURE, "reference": reference}
            ).content
        )

    (tmp_path / "photo.png").write_bytes(PICTURE)
    sheet = show(page, "embedder")
    expect(page.locator(".empty")).to_contain_text("something to compare with")
    button(page, "Reference: cat.jpg").click()
    assert np.array_equal(shown_map(page), like(SAMPLES["cat"].read_bytes()))
    with page.expect_file_chooser() as chooser:
        button(page, "Choose a reference…").click()
    chooser.value.set_files(file("other.png", OTHER))
    expect(page.locator(".reference .name")).to_have_text("other.png")
    drag(sheet, SIZE, (48, 60), (-1, -1))
    page.reload()
    erase = "[[0,0,48,60]]"
    expect(page.locator(".outcome")).to_contain_text(
        f"{cosine()} before, {cosine(erase=erase)} after erasing"
    )
    assert np.array_equal(shown_map(page), like(OTHER, erase=erase))
    run_commands(page, tmp_path)
    [written] = tmp_path.glob("photo.auto.*.png")
    assert np.array_equal(pixels(written.read_bytes()), shown_map(page))
    assert_accessible_everywhere(page)
    expect(page.get_by_label("Text")).to_have_count(0)
    page.goto("./#/?sample=cat.jpg&model=embedder&reference_upload=gone&reference_name=mine.png")
    expect(page.locator(".notices")).to_contain_text("does not have the image mine.png")


def test_a_regressions_outputs_are_shown_in_their_units(page, server):
    sheet = show(page, "regressor")
    page.locator(".why", has_text="depth").click()
    assert np.array_equal(
        shown_map(page), served_map(server, PICTURE, model="regressor", target="depth")
    )

    def robustness(**more):
        fields = {"model": "regressor", "method": "auto", "target": "depth", **more}
        answer = server.post("/v1/robustness", data=fields, files={"images": PICTURE})
        return answer.json()["results"][0]["score"]

    with page.expect_response("**/v1/robustness") as scoring:
        button(panel(page), "Score robustness").click()
    [scored] = scoring.value.json()["results"]
    assert scored["score"] == pytest.approx(robustness(sign="signed"))  # As the map on screen is.
    assert scored["score"] != pytest.approx(robustness())
    sheet.scroll_into_view_if_needed()
    drag(sheet, SIZE, (48, 60), (-1, -1))
    before = predicted(server, "regressor", PICTURE)["predictions"]
    after = predicted(server, "regressor", PICTURE, erase="[[0,0,48,60]]")["predictions"]
    for row, one, other in zip(range(2), before, after, strict=True):
        text = f"{one['label']}{one['value']:.5g}{other['value']:.5g}".replace(
            "-", "\N{MINUS SIGN}"
        )
        expect(page.locator(".comparison tbody tr").nth(row)).to_contain_text(text)

    page.get_by_label("Beside").select_option("detector")
    expect(page.locator(".notices")).to_contain_text("The task of detector is detection")


@pytest.mark.parametrize("task", TASKS)
def test_an_image_of_a_batch_opens_with_the_batchs_question(page, server, task):
    model, question = TASKS[task]
    fields = {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in question.items()
    }
    fields |= {"model": model().name}
    batch = evaluated(server, {"a.png": PICTURE}, benchmarks="sparseness", **fields)
    [row] = map(json.loads, server.get(f"/v1/evaluations/{batch['id']}/results.jsonl").iter_lines())
    page.goto(f"./#/?evaluation={batch['id']}&position=0&scored={row['target']}")
    sign = {"sign": "absolute"} if task == "regression" else {}  # As a regression is scored.
    expected = served_map(server, PICTURE, method="auto", **sign, **fields)
    assert np.array_equal(shown_map(page), expected)
    expect(page.locator(".notices .info")).to_contain_text("have the batch")


@pytest.mark.parametrize("task", TASKS)
def test_a_batch_shows_and_sorts_by_the_number_explained(page, server, task):
    page.goto(f"./#/batches?kind=scores&model={TASKS[task][0]().name}")
    page.locator("[multiple]").set_input_files([file("a.png", PICTURE), file("b.png", OTHER)])
    page.get_by_text("More options").click()
    for ticked in ("auto", "gradient", "robustness", "sparseness"):
        page.get_by_role("checkbox", name=ticked, exact=True).click()
    if task == "embedding":
        page.refusals = {"422"}
        button(page, "Start").click()
        expect(page.get_by_role("alert")).to_contain_text("reference")
        expect(reference := page.get_by_label("Reference")).to_be_visible()
        reference.set_input_files(file("c.png", encoded(scene(2))))
    button(page, "Start").click()
    expect(page.locator(".tile .map[src]")).to_have_count(2)
    rows = sorted(rows_of(server, batch_in(page)), key=lambda row: -row["value"])
    page.get_by_label("Sort").select_option("highest")
    expect(names(page)).to_have_text([row["name"] for row in rows])
    text = page.locator(".tile .number").first.text_content().replace("\N{MINUS SIGN}", "-")
    number = float(text.removesuffix("%")) / (100 if task == "detection" else 1)
    assert number == pytest.approx(rows[0]["value"], abs=1e-3)
    expect(page.locator(".confusion")).to_be_hidden()
