"""One image. What is on screen is compared, pixel for pixel, with what the API gives."""

import io
import json
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from gradsight.app.samples import SAMPLES
from support.service import encoded, photo

from .driving import (
    MARKUP,
    NAMES,
    asked,
    button,
    downloaded,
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

_SEND_FILE = """([kind, bytes]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([new Uint8Array(bytes)], `${kind}.png`));
    const event = kind === "drop"
        ? new DragEvent(kind, { dataTransfer: transfer, bubbles: true, cancelable: true })
        : new ClipboardEvent(kind, { clipboardData: transfer, bubbles: true });
    document.body.dispatchEvent(event);
}"""


def test_a_sample_gives_predictions_and_maps_side_by_side(page, server):
    page.goto("./")
    button(page, "Sample: cat.jpg").click()
    cat = SAMPLES["cat"].read_bytes()
    predictions = server.post("/v1/predict?model=tiny", content=cat).json()["predictions"]
    expect(page.locator(".predictions .name")).to_have_text(
        [NAMES[p["index"]] for p in predictions]
    )
    assert np.array_equal(shown_map(page, 0), served_map(server, cat))
    assert np.array_equal(shown_map(page, 1), served_map(server, cat, method="gradient"))


def test_an_image_can_be_dropped_or_pasted(page, server):
    page.goto("./")
    expect(button(page, "Choose an image")).to_be_visible()
    for seed, kind in enumerate(["drop", "paste"]):
        page.evaluate(_SEND_FILE, [kind, list(photo(seed))])
        expect(page.locator("h1")).to_have_text(f"{kind}.png")
        assert np.array_equal(
            shown_map(page, 1), served_map(server, photo(seed), method="gradient")
        )


def test_labels_that_repeat_or_look_like_numbers_explain_their_own_class(page, server):
    upload(page)
    for index, name in enumerate(NAMES):
        page.locator(".why").filter(has=page.get_by_text(name, exact=True)).click()
        expect(panel(page, 1).locator(".caption b")).to_have_text(name)
        expected = served_map(server, photo(), method="gradient", target=f"index:{index}")
        assert np.array_equal(shown_map(page, 1), expected)


def test_why_this_and_not_that(page, server):
    upload(page)
    pick_class(page, "Why", 1)
    page.get_by_role("combobox", name="and not").fill("ONERR")
    page.get_by_role("option", name=MARKUP).click()
    assert np.array_equal(
        shown_map(page), served_map(server, photo(), target="index:1", versus="index:3")
    )
    expect(panel(page).locator(".legend img")).to_have_attribute("src", "static/scales/signed.png")
    expect(button(panel(page), "Score robustness")).to_be_disabled()

    button(page, "Swap the classes").click()
    assert np.array_equal(
        shown_map(page), served_map(server, photo(), target="index:3", versus="index:1")
    )

    button(page, "And not crane #1").click()
    assert np.array_equal(shown_map(page), served_map(server, photo(), target="index:3"))
    expect(panel(page).locator(".legend img")).to_have_attribute(
        "src", "static/scales/unsigned.png"
    )


def test_a_search_that_is_left_unfinished_changes_nothing(page):
    upload(page)
    pick_class(page, "Why", 1)
    box = page.get_by_role("combobox", name="Why")
    box.fill("zebra")
    expect(page.get_by_text("No such class")).to_be_visible()
    box.press("Enter")
    other = page.get_by_role("combobox", name="and not")
    other.fill("#1")
    expect(page.get_by_text("That class is the one being explained")).to_be_visible()
    for text in ("crane #0", "label:crane", "alert, img"):
        other.fill(text)
        expect(page.get_by_role("listbox").get_by_role("option")).to_have_count(1)
    other.blur()
    expect(box).to_have_value("crane #1")
    expect(panel(page).locator(".caption b")).to_have_text("crane #1")


def test_every_parameter_of_every_method_has_a_control(page, server):
    upload(page)
    expect(panel(page, 1).locator(".overlay")).to_be_visible()
    page.route("**/v1/saliency", lambda route: None)  # Only the controls are wanted.
    for method in server.get("/v1/methods").json()["methods"]:
        pick_method(page, method["name"])
        labels = panel(page).locator(".params label").all_text_contents()
        assert labels == [*method["params"]["properties"], "sign"]


def test_parameters_are_read_by_their_schema(page, server):
    upload(page)
    pick_method(page, "gradcam")
    set_parameter(panel(page), "layer", "2")  # A name, though it looks like a number.
    panel(page).get_by_label("sign").select_option("signed")
    expected = served_map(server, photo(), method="gradcam", params='{"layer": "2"}', sign="signed")
    assert np.array_equal(shown_map(page), expected)

    button(page, "Add a method").click()
    panel(page, 2).get_by_label("Method", exact=True).select_option("integrated_gradients")
    set_parameter(panel(page, 2), "steps", "1")
    set_parameter(panel(page, 2), "baseline", "[9, -9, 0.5]")
    params = json.dumps({"steps": 1, "baseline": [9, -9, 0.5]})
    expected = served_map(server, photo(), method="integrated_gradients", params=params)
    assert np.array_equal(shown_map(page, 2), expected)
    expect(panel(page, 2).locator(".warning")).to_contain_text("miss the score's change")

    button(page, "Remove gradcam").click()
    expect(page.locator(".panel")).to_have_count(2)
    set_parameter(panel(page, 1), "baseline", "")
    expected = served_map(server, photo(), method="integrated_gradients", params='{"steps": 1}')
    assert np.array_equal(shown_map(page, 1), expected)


def test_a_turned_tiff_lies_exactly_under_its_map(page):
    upright, exif = Image.open(io.BytesIO(photo())), Image.Exif()
    exif[0x0112] = 6
    upload(page, encoded(upright.transpose(Image.Transpose.ROTATE_90), "TIFF", exif=exif), "a.tif")
    under, over = panel(page).locator(".photo"), panel(page).locator(".overlay")
    assert shown(over).shape == shown(under).shape
    assert np.array_equal(shown(under), upright)
    assert over.bounding_box() == under.bounding_box()
    page.get_by_label("Map opacity").fill("40")
    expect(over).to_have_css("opacity", "0.4")


def test_downloads_are_the_map_on_screen(page, server):
    upload(page)
    pick_class(page, "Why", 2)
    panel(page, 1).get_by_text("Download").click()
    for label, form, suffix in [
        ("Overlay PNG", "png", "png"),
        ("Gray PNG", "heatmap", "heatmap.png"),
        ("Values NPY", "npy", "npy"),
        ("Channels NPY", "npy_channels", "channels.npy"),
    ]:
        expected = server.post(
            f"/v1/saliency?model=tiny&method=gradient&target=index:2&format={form}", content=photo()
        )
        saved = downloaded(page, button(panel(page, 1), label))
        assert saved == (f"photo.gradient.2.{suffix}", expected.content)


def test_robustness_is_that_of_the_map_on_screen(page, server, tmp_path):
    page.goto("./#/?sample=cat.jpg&target=1&seed=5")
    page.get_by_text("Seed and robustness settings").click()
    set_parameter(page, "radius", "0.7")
    set_parameter(page, "threshold", "null")
    button(panel(page, 1), "Score robustness").click()
    fields = {"model": "tiny", "target": "index:1", "seed": 5, "radius": 0.7, "threshold": "null"}
    fields["method"] = "gradient"
    answer = server.post(
        "/v1/robustness", data=fields, files={"images": SAMPLES["cat"].read_bytes()}
    )
    score = answer.json()["results"][0]["score"]
    expect(page.locator(".score b")).to_have_text(f"{score:.3f}")
    assert json.loads(run_commands(page, tmp_path))["results"][0]["score"] == score

    pick_class(page, "Why", 2)
    expect(page.locator(".score")).to_have_count(0)


@pytest.mark.parametrize("name", ["-", 'it\'s a "cat"; $(touch x) `id`, é\\ !.png'])
def test_the_curl_command_gives_the_same_map(page, tmp_path, name):
    (tmp_path / name).write_bytes(photo())
    upload(page, name=name)
    pick_class(page, "Why", 1)
    pick_class(page, "and not", 2)
    button(page, "Remove gradient").click()
    pick_method(page, "smoothgrad")
    set_parameter(panel(page), "method", "integrated_gradients")
    set_parameter(panel(page), "method_params", '{"steps": 2, "baseline": "blur"}')
    page.get_by_text("Seed and robustness settings").click()
    set_parameter(page, "seed", str(2**63 - 1))
    on_screen = shown_map(page)

    run_commands(page, tmp_path)
    [written] = set(tmp_path.iterdir()) - {tmp_path / name}
    assert np.array_equal(pixels(written.read_bytes()), on_screen)


def test_reload_and_back_restore_the_question(page, server):
    upload(page)
    pick_method(page, "gradcam")
    set_parameter(panel(page), "layer", "2")
    pick_class(page, "Why", 1)
    first = shown_map(page)
    pick_class(page, "Why", 2)
    page.reload()
    fields = {"method": "gradcam", "target": "index:2", "params": '{"layer": "2"}'}
    assert np.array_equal(shown_map(page), served_map(server, photo(), **fields))
    upload(page, photo(1), "second.png")
    expect(page.locator("h1")).to_have_text("second.png")
    page.go_back()
    page.go_back()
    expect(panel(page).locator(".caption b")).to_have_text("crane #1")
    assert np.array_equal(shown_map(page), first)


def test_another_model_keeps_a_chosen_class_and_else_starts_from_its_prediction(page, server):
    page.goto("./#/?sample=cat.jpg")
    page.wait_for_url("**model=tiny")
    upload(page)
    page.get_by_label("Model", exact=True).select_option("other")
    page.wait_for_url("**model=other*")
    assert "target" not in asked(page)
    pick_class(page, "Why", 1)
    pick_class(page, "and not", 0)  # It has the same label.
    page.get_by_label("Model", exact=True).select_option("tiny")
    page.wait_for_url("**model=tiny*")
    assert np.array_equal(
        shown_map(page), served_map(server, photo(), target="index:1", versus="index:0")
    )


def test_a_search_takes_an_index_and_is_ready_for_the_next(page):
    upload(page)
    box = page.get_by_role("combobox", name="Why")
    box.fill("index:1")
    page.keyboard.press("Enter")
    expect(box).to_have_value("crane #1")
    page.keyboard.type("onerr")
    page.keyboard.press("Enter")
    expect(box).to_have_value(MARKUP)


def test_a_click_that_ends_the_typing_acts_on_the_new_map(page, server):
    page.goto('./#/?sample=cat.jpg&maps=[{"method":"smoothgrad"},{"method":"smoothgrad"}]')
    for summary in ("Download", "Parameters"):
        panel(page).get_by_text(summary, exact=True).click()
    expect(page.locator(".overlay")).to_have_count(2)
    panel(page).get_by_label("samples", exact=True).fill("2")
    name, content = downloaded(page, button(panel(page), "Overlay PNG"))
    cat = SAMPLES["cat"].read_bytes()
    assert np.array_equal(
        pixels(content), served_map(server, cat, method="smoothgrad", params='{"samples": 2}')
    )
    names = re.findall(r"-o (\S+)", page.get_by_role("region", name="curl commands").text_content())
    assert name == names[0] != names[1]

    set_parameter(panel(page), "method", "gradcam")
    expect(button(panel(page), "Channels NPY")).to_be_hidden()
    button(panel(page), "Remove smoothgrad").dblclick()
    expect(page.locator(".panel")).to_have_count(1)


def test_arrow_keys_browse_the_methods_without_drawing_each(page):
    upload(page)
    expect(page.locator(".overlay")).to_have_count(2)
    panel(page).get_by_text("Download").click()
    expect(button(panel(page), "Channels NPY")).to_be_hidden()  # `auto` picked Grad-CAM.
    page.evaluate(
        "void (window.setTimeout = () => 1)"
    )  # However slow this test is, it never pauses.
    chooser, steps = panel(page).get_by_label("Method", exact=True), page.evaluate("history.length")
    for _ in range(3):
        chooser.press("ArrowDown")
    assert "maps" not in asked(page)
    chooser.press("Tab")
    assert json.loads(asked(page)["maps"])[0]["method"] == chooser.input_value() != "auto"
    assert page.evaluate("history.length") == steps + 1


def test_names_and_labels_stay_text(page):
    upload(page, name=MARKUP)
    pick_class(page, "Why", 3)
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(panel(page).locator(".caption b")).to_have_text(MARKUP)
    expect(page.locator("[onerror]")).to_have_count(0)
