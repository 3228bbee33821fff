"""Erasing, and two models side by side. The oracle is a picture that was painted beforehand."""

import json
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from support.service import encoded

from .batches import batch_in
from .colours import BLUE, PICTURE, RED, SIZE, colour_model, coverage, picture, serving
from .driving import (
    PHONE,
    asked,
    assert_accessible_everywhere,
    button,
    drag,
    evaluated,
    expect_rows,
    expect_status,
    on_screen,
    panel,
    pick_class,
    pick_method,
    pixels,
    run_commands,
    served_map,
    set_parameter,
    shown,
    shown_map,
    upload,
)

LABELS = ["red", "green", "blue", "teal", "gray", "pink"]


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    first = colour_model("first", LABELS)
    second = colour_model("second", ["blue", "red", "olive"], gain=40, stem="entry")
    with serving(first, second, folder=tmp_path_factory.mktemp("data")) as client:
        yield client


def percents(server, image, labels, model="first"):
    answer = server.post(
        "/v1/predict", params={"model": model, "include": ",".join(labels)}, content=encoded(image)
    )
    found = {each["label"]: each["probability"] for each in answer.json()["predictions"]}
    return [f"{found[label]:.1%}" for label in labels]


def marks(page):
    return json.loads(asked(page).get("erase", "[]"))


def random_part(table):
    """The boxes in the last column's thumbnail."""
    path = table.locator(".thumbnail path").last.get_attribute("d")
    return [tuple(map(int, box)) for box in re.findall(r"M(\d+) (\d+)H(\d+)V(\d+)", path)]


def sheet(page):
    return panel(page).locator(".sheet").first


def test_a_box_on_a_turned_photo_gives_what_painting_it_would(page, server, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = encoded(picture().transpose(Image.Transpose.ROTATE_90), exif=exif)
    (tmp_path / "photo.png").write_bytes(turned)
    upload(page, turned)
    pick_class(page, "and not", 5)  # Not among the likeliest five.
    drag(sheet(page), SIZE, (100, 45), (80, 20), (55, 5))
    assert marks(page) == [[55, 5, 100, 45]]
    page.get_by_label("Fill with").select_option("white")
    expect(page.locator(".outcome")).to_contain_text("before")

    table, painted = page.locator(".comparison table"), picture(("white", (55, 5, 100, 45)))
    [other] = random_part(table)
    assert (other[2] - other[0], other[3] - other[1]) == (45, 40)
    labels = ["red", "blue", "green", "teal", "gray", "pink"]
    columns = [
        percents(server, each, labels) for each in (picture(), painted, picture(("white", other)))
    ]
    assert len({column[0] for column in columns}) == 3
    expect_rows(table, zip(labels, *columns, strict=True))
    expect(page.locator(".comparison")).to_contain_text("18.0% of what the model sees")

    question = {"model": "first", "target": "red", "versus": "pink"}
    assert np.array_equal(shown_map(page), served_map(server, encoded(painted), **question))
    assert np.array_equal(shown(page.locator(".subject .photo")), painted)
    run_commands(page, tmp_path)
    [written] = tmp_path.glob("photo.auto.*.erased.*.png")
    assert np.array_equal(pixels(written.read_bytes()), shown_map(page))
    assert_accessible_everywhere(page)

    button(page, "Another random part").click()
    expect(page.locator(".outcome")).to_contain_text("before")
    assert (another := random_part(table)) != [other]
    page.get_by_label("Show the maps from before erasing").check()
    page.reload()
    assert np.array_equal(shown_map(page), served_map(server, PICTURE, **question))
    assert random_part(table) == another


def test_the_brightest_part_is_what_the_model_needs(page, server):
    page.refusals = {"422"}
    upload(page, PICTURE)
    button(panel(page), "Erase the brightest part").click()
    expect(page.locator(".comparison")).to_contain_text("10.0% of what the model sees")
    [mark] = marks(page)
    erased = picture(*(("black", box) for box in mark["boxes"]))
    red_left = (np.asarray(erased)[..., 0] > 0).sum()
    assert red_left == 35 * 30 - 1000  # All of the tenth lies on the red patch.
    before, after = (percents(server, each, ["red"])[0] for each in (picture(), erased))
    expect(page.locator(".outcome")).to_contain_text(f"red: {before} before, {after} after erasing")
    expect(panel(page).locator(".caption b")).to_have_text("red")  # Though blue now leads.

    pick_class(page, "Why", 3)  # No pixel counts for teal.
    button(panel(page), "Erase the brightest part").click()
    expect(panel(page).get_by_role("alert")).to_contain_text("no bright part")
    assert marks(page) == [mark]


def test_the_keyboard_draws_and_undoes(page):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    upload(page, PICTURE)
    sheet(page).focus()
    press("Enter", "ArrowUp", "Escape", "Enter", "ArrowLeft", "ArrowUp", "Shift+ArrowUp", "Enter")
    box = [92, 33, 100, 42]
    assert marks(page) == [box]
    button(page, "Brush").press("Enter")
    sheet(page).focus()
    press("Space", "ArrowDown", "ArrowRight", "Space")
    stroke = {"radius": 8, "path": [92, 33, 92, 41, 100, 41]}
    for step, expected in [
        (lambda: None, [box, stroke]),
        (lambda: press("Control+z"), [box]),
        (lambda: press("Control+Shift+Z"), [box, stroke]),
        (button(page, "Clear").click, []),
        (button(page, "Undo").click, [box, stroke]),
        (page.reload, [box, stroke]),
        (button(page, "Undo").click, [box]),
        (page.go_back, [box, stroke]),
    ]:
        step()
        assert marks(page) == expected


def test_a_finger_scrolls_until_it_has_a_tool(browser, home):
    with browser.new_context(
        base_url=home, viewport=PHONE, has_touch=True, is_mobile=True
    ) as phone:
        page = phone.new_page()
        session = phone.new_cdp_session(page)

        def swipe(*points):
            kinds = ["touchStart", *["touchMove"] * (len(points) - 1)]
            for kind, (x, y) in zip(kinds, on_screen(sheet(page), SIZE, points), strict=True):
                session.send(
                    "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]}
                )
            # A finger that lifts at speed starts a fling, and the next tap would only stop that.
            page.wait_for_timeout(200)
            session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

        upload(page, PICTURE)
        expect(panel(page).locator(".overlay")).to_be_in_viewport(ratio=1)
        button(page, "Brush").tap()
        swipe((70, 80), (70, 50), (90, 20))
        expect(page.locator(".outcome")).to_contain_text("after erasing")
        expect(page.locator(".outcome")).to_be_in_viewport()
        assert marks(page) == [{"radius": 8, "path": [70, 80, 70, 50, 90, 20]}]
        assert page.evaluate("scrollY") == 0

        button(page, "Brush").tap()
        swipe((70, 90), (70, 50), (70, 10))
        page.wait_for_function("() => scrollY > 0")
        assert len(marks(page)) == 1


def test_zoomed_maps_move_together_and_are_drawn_on_exactly(page):
    upload(page, PICTURE)
    page.get_by_label("Zoom").fill("2")
    first, second = page.locator(".panel .viewport").all()
    first.evaluate("(each) => each.scrollTo(0.3 * each.scrollWidth, 0)")
    expect(second).to_have_js_property("scrollTop", 0)
    assert second.evaluate("(each) => each.scrollLeft") == first.evaluate(
        "(each) => each.scrollLeft"
    )
    assert sheet(page).bounding_box()["width"] > 3.5 * first.bounding_box()["width"]
    drag(sheet(page), SIZE, (71, 3), (93, 17))
    assert marks(page) == [[71, 3, 93, 17]]


def test_a_part_that_the_model_never_sees_is_called_that(page):
    upload(page, PICTURE)
    drag(page.locator(".subject .sheet"), SIZE, (30, 60), (-9, -9))
    assert marks(page)[0][:2] == [0, 0]
    expect(page.locator(".comparison .warning")).to_contain_text("cropped away")
    expect(page.locator(".comparison thead th")).to_have_text(["Before", "Erased"])


def test_two_models_are_matched_by_label(page, server):
    upload(page, PICTURE)
    page.get_by_label("Beside").select_option("second")
    labels = ["red", "blue", "green", "teal", "gray"]
    second = [*percents(server, picture(), labels[:2], "second"), "n/a", "n/a", "n/a"]
    expect_rows(
        page.locator(".comparison"),
        zip(labels, percents(server, picture(), labels), second, strict=True),
    )

    button(page.locator(".comparison"), "blue").click()
    drag(sheet(page), SIZE, (BLUE[0], BLUE[1]), (125, BLUE[3]))
    painted = picture(("black", (*BLUE[:2], 125, BLUE[3])))
    for place, model in enumerate(["first", "second"]):
        expected = served_map(server, encoded(painted), model=model, target="blue")
        assert np.array_equal(
            shown(panel(page).locator(".map").nth(place).locator(".overlay")), expected
        )
        [before], [after] = (
            percents(server, each, ["blue"], model) for each in (picture(), painted)
        )
        expect(page.locator(".outcome")).to_contain_text(f"{before} → {after} by {model}")
    assert_accessible_everywhere(page)

    pick_class(page, "Why", 1)
    expect(panel(page).locator(".map").last).to_contain_text("second has no “green”.")
    expect(button(panel(page), "Erase the brightest part")).to_have_count(1)


def test_another_model_keeps_the_classes_and_drops_a_layer_that_it_lacks(page, server):
    upload(page, PICTURE)
    pick_method(page, "gradcam")
    set_parameter(panel(page), "layer", "stem")
    pick_class(page, "Why", 2)
    page.get_by_role("combobox", name="and not").fill("crims")
    page.keyboard.press("Tab")
    page.get_by_label("Model", exact=True).select_option("second")
    expect(page.get_by_role("combobox", name="Why")).to_have_value("blue")
    page.wait_for_url("**model=second*")
    expected = served_map(
        server, PICTURE, model="second", method="gradcam", target="blue", versus="red"
    )
    assert np.array_equal(shown_map(page), expected)
    expect(page.locator(".notices")).to_contain_text("lacks the layer")


def test_another_model_keeps_the_view_and_names_a_class_that_it_lacks(page):
    upload(page, PICTURE)
    pick_class(page, "and not", 1)
    page.get_by_label("Zoom").fill("1")
    page.get_by_label("Map opacity").fill("40")
    page.get_by_label("Model", exact=True).select_option("second")
    expect(page.locator(".notices")).to_contain_text("“And not” is cleared")
    expect(panel(page).locator(".overlay")).to_have_css("opacity", "0.4")
    window = panel(page).locator(".viewport").bounding_box()
    assert sheet(page).bounding_box()["width"] > 1.8 * window["width"]


def test_the_photo_is_erased_once_an_outage_is_over(page):
    page.refusals = {"ERR_CONNECTION_REFUSED"}
    upload(page, PICTURE)
    expect(page.locator(".overlay")).to_have_count(2)
    page.route(re.compile("/v1/|/healthz"), lambda route: route.abort("connectionrefused"))
    with page.expect_event("requestfailed", lambda request: request.url.endswith("healthz")):
        drag(sheet(page), SIZE, RED[:2], RED[2:])
    expect(message := page.locator(".subject .message")).to_have_text("Not erased")
    page.unroute_all()
    expect(message).to_have_text("")
    assert np.array_equal(shown(page.locator(".subject .photo")), picture(("black", RED)))


def test_an_erased_part_leads_to_a_what_if_on_a_batch(page, server):
    batch = evaluated(server, {"a.png": PICTURE, "b.png": PICTURE}, model="first", analysis="maps")
    page.goto(f"./#/?evaluation={batch['id']}&position=0")
    drag(sheet(page), SIZE, RED[:2], RED[2:])
    page.get_by_role("link", name="Hide it in every image").click()
    button(page, "Start").click()
    expect_status(page, "done")
    options = server.get(f"/v1/evaluations/{batch_in(page)}").json()["options"]
    assert options["hide"] == [edge / SIZE[side % 2] for side, edge in enumerate(RED)]


def test_a_link_to_a_file_that_this_tab_lacks_keeps_its_question(page):
    upload(page, PICTURE)
    expect(page.locator(".overlay")).to_have_count(2)
    link = f"{page.url}&target=crimson&erase=[{list(RED)}]"
    page.evaluate("sessionStorage.clear()")
    page.goto("about:blank")
    page.goto(link)
    expect(page.get_by_role("alert")).to_contain_text("does not have the image photo.png")
    upload(page, encoded(picture(("green", RED))))
    expect(page.locator(".notices")).to_contain_text("not the file that the link was made with")
    assert marks(page) == []

    page.go_back()
    expect(page.get_by_role("alert")).to_be_visible()
    upload(page, PICTURE)
    expect(page.locator(".outcome")).to_contain_text("red: ")
    assert marks(page) == [list(RED)]


def test_answers_from_replaced_weights_are_not_compared(page):
    page.goto("./#/?sample=cat.jpg&maps=[]")
    expect(page.locator(".predictions")).to_be_visible()
    answer = {"sha256": "0" * 64, "predictions": [], "warnings": []}
    page.route("**/v1/predict", lambda route: route.fulfill(json=answer))
    drag(page.locator(".subject .sheet"), (1, 1), (0.4, 0.4), (0.6, 0.6))
    expect(page.locator(".comparison").get_by_role("alert")).to_contain_text("other weights")


_SHAPES = """async ([cases, frame]) => {
    const { shapeOf } = await import("./static/scripts/explain/erasing/marks.js");
    return JSON.stringify(JSON.parse(cases).map((marks) => shapeOf(marks, frame)));
}"""


def distance_to(path):
    centres = np.indices(SIZE[::-1]).transpose(1, 2, 0)[..., ::-1] + 0.5
    distances = []
    for start, end in zip(path, [*path[1:], path[-1]], strict=True):
        along = ((centres - start) @ (end - start) / max((end - start) @ (end - start), 1)).clip(
            0, 1
        )
        distances.append(
            np.linalg.norm(centres - start - along[..., None] * (end - start), axis=-1)
        )
    return np.min(distances, 0)


def test_any_drawing_becomes_its_own_pixels(page):
    rng, cases = np.random.default_rng(0), []
    for _ in range(40):
        corners = np.sort(rng.uniform(-20, 20 + np.array(SIZE), (rng.integers(3), 2, 2)), 1)
        path = rng.integers(0, SIZE, (rng.integers(1, 5), 2))
        cases.append(
            [
                *corners.reshape(-1, 4).tolist(),
                {"radius": int(rng.integers(2, 15)), "path": path.ravel().tolist()},
            ]
        )
    page.goto("./")
    results = json.loads(page.evaluate(_SHAPES, [json.dumps(cases), [0, 0, *SIZE]]))

    for (*boxes, stroke), shape in zip(cases, results, strict=True):
        beyond = distance_to(np.reshape(stroke["path"], (-1, 2))) - stroke["radius"]
        expected = (coverage(boxes) > 0) | (beyond < 0)
        assert (coverage(shape) == expected)[np.abs(beyond) > 0.05].all()
