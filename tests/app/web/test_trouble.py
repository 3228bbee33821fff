"""Late answers, refusals and addresses that lead nowhere."""

import subprocess
from urllib.parse import quote

import numpy as np
import pytest
from playwright.sync_api import expect

from support.service import photo

from .driving import (
    MARKUP,
    button,
    panel,
    pick_class,
    pick_method,
    run_commands,
    served_map,
    set_parameter,
    shown_map,
    upload,
)

# The next answer is held until `release()`, whatever the page does to abort it.
_HOLD_ONE_ANSWER = """(path) => {
    const real = fetch;
    window.fetch = async (url, options) => {
        if (url !== path) return real(url, options);
        window.fetch = real;
        const response = await real(url, { ...options, signal: null });
        const text = await response.text();
        await new Promise((resolve) => (window.release = resolve));
        return { ok: true, text: async () => text };
    };
}"""
_CHANGES = {
    "image": (lambda page: upload(page, photo(1)), photo(1), {}),
    "class": (lambda page: pick_class(page, "Why", 2), photo(), {"target": "index:2"}),
    "params": (
        lambda page: (pick_method(page, "gradcam"), set_parameter(panel(page), "layer", "2")),
        photo(),
        {"target": "index:1", "method": "gradcam", "params": '{"layer": "2"}'},
    ),
}


def release(page):
    """Lets the held answer arrive, and then waits for a later round trip and picture."""
    page.evaluate("""async () => {
        while (!window.release) await fetch("healthz");
        release();
        await fetch("healthz");
        await Object.assign(new Image(), { src: "static/samples/cat.jpg" }).decode();
    }""")


@pytest.mark.parametrize("what", _CHANGES)
def test_a_late_map_never_shows_under_a_newer_question(page, server, what):
    change, image, fields = _CHANGES[what]
    upload(page)
    button(page, "Remove gradient").click()
    pick_class(page, "Why", 0)
    expect(page.locator(".overlay")).to_be_visible()
    page.evaluate(_HOLD_ONE_ANSWER, "v1/saliency")
    pick_class(page, "Why", 1)
    expect(panel(page).get_by_role("status")).to_contain_text("Drawing the map")
    assert page.locator(".overlay, .caption").count() == 0

    change(page)
    expect(page.locator(".overlay")).to_be_visible()
    release(page)
    assert np.array_equal(shown_map(page), served_map(server, image, **fields))
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_late_prediction_or_score_is_dropped_too(page):
    upload(page)
    pick_class(page, "Why", 0)
    page.evaluate(_HOLD_ONE_ANSWER, "v1/robustness")
    button(panel(page), "Score robustness").click()
    pick_class(page, "Why", 1)
    release(page)
    assert page.locator(".score").count() == 0

    page.evaluate("delete window.release")
    page.evaluate(_HOLD_ONE_ANSWER, "v1/predict")
    with page.expect_response("**/v1/predict"):
        button(page, "Sample: cat.jpg").click()
    page.go_back()
    expect(page.locator("h1")).to_have_text("photo.png")
    release(page)
    assert page.locator("h1").text_content() == "photo.png"


def test_a_bad_file_or_parameter_says_why_and_can_be_mended(page):
    page.refusals = {"415", "422"}
    upload(page, b"\0no image")
    expect(page.get_by_role("alert")).to_contain_text("not a known kind of image")
    upload(page)
    button(page, "Add a method").click()
    set_parameter(panel(page, 2), "steps", "many")
    expect(panel(page, 2).get_by_role("alert")).to_contain_text("steps must be")
    expect(page.locator(".overlay")).to_have_count(2)
    set_parameter(panel(page, 2), "steps", "3")
    expect(page.locator(".overlay")).to_have_count(3)
    pick_method(page, "smoothgrad")
    set_parameter(panel(page), "method_params", "3")
    expect(panel(page).get_by_role("alert")).to_contain_text("must be names with values, such as")


def test_a_busy_server_is_asked_again_and_a_lost_one_on_request(page):
    page.refusals = {"503", "ERR_CONNECTION_REFUSED"}
    busy = {"status": 503, "headers": {"Retry-After": "0"}, "json": {"detail": "Too many."}}
    page.route("**/v1/predict", lambda route: route.fulfill(**busy), times=2)
    page.route("**/v1/saliency", lambda route: route.abort("connectionrefused"), times=1)
    upload(page)
    expect(page.get_by_role("alert")).to_contain_text("The server did not answer")
    button(page, "Try again").click()
    expect(page.locator(".map:focus")).to_have_count(1)
    expect(page.locator(".overlay")).to_have_count(2)

    page.route("**/v1/predict", lambda route: route.fulfill(**busy))
    upload(page)
    expect(page.get_by_role("alert")).to_contain_text("Too many.")


def test_addresses_that_lead_nowhere_say_so(page):
    page.refusals = {"404", "422"}
    for address, complaint in {
        "#/nowhere": "no such page",
        "#/?upload=gone": "does not have the image",
        "#/?sample=cat.jpg&model=absent": "absent",
        "#/?sample=dog.jpg": "no sample named dog.jpg",
        '#/?sample=cat.jpg&maps=[{"method":"magic"}]': "unknown method",
        f"#/batches/{'0' * 32}": "no such batch",
    }.items():
        page.goto(f"./{address}")
        expect(page.get_by_role("alert").first).to_contain_text(complaint)


def test_a_link_with_an_unknown_model_can_be_opened_with_another(page):
    page.refusals = {"404"}
    page.goto("./#/?sample=cat.jpg&model=absent&erase=[[9,9,200,200]]")
    page.get_by_role("link", name="other").click()
    expect(page.locator(".outcome")).to_contain_text("after erasing")
    page.goto("./#/?sample=cat.jpg&model=absent")
    button(page, "Sample: coffee.jpg").click()
    expect(page.locator(".overlay")).to_have_count(2)


def test_each_part_of_an_address_that_is_left_out_is_named(page):
    page.refusals = {"404"}
    parts = [
        "target=crane",
        "versus=9",
        'maps=[{"method":"gr',
        "erase=[[5,5,1,9]]",
        "box=[0,0,9,9]",
        "seeed=1",
    ]
    page.goto(f"./#/?sample=cat.jpg&beside=absent&{'&'.join(parts)}")
    expect(page.locator(".notices .warning")).to_contain_text(["no model named absent", *parts])
    expect(page.locator(".notices")).to_contain_text("'crane' names 2 classes")
    expect(page.locator(".overlay")).to_have_count(2)
    page.get_by_role("link", name="Dismiss").last.click()
    expect(page.locator(".notices .warning")).to_have_count(len(parts))
    page.goto(f"./#/?sample=cat.jpg&model=tiny&target={quote(MARKUP)}&erase=[[900,0,990,9]]")
    expect(page.locator(".notices .warning")).to_contain_text(["covers no pixel"])
    expect(panel(page).locator(".caption b")).to_have_text(MARKUP)
    page.goto("./#/?sample=cat.jpg&model=tiny&target=label:crane")  # The view stays open.
    expect(page.locator(".notices")).to_contain_text("'crane' names 2 classes")


def test_a_refused_file_leaves_the_last_photo_for_a_reload(page):
    page.refusals = {"415"}
    upload(page)
    expect(page.locator(".overlay")).to_have_count(2)
    upload(page, b"\0no image", "notes.txt")
    expect(page.get_by_role("alert")).to_be_visible()
    page.go_back()
    page.reload()
    expect(page.locator("h1")).to_have_text("photo.png")


def test_a_refused_curl_command_writes_no_picture(page, tmp_path):
    page.refusals = {"422"}
    page.goto('./#/?sample=cat.jpg&maps=[{"method":"magic"}]')
    expect(page.get_by_role("alert")).to_be_visible()
    with pytest.raises(subprocess.CalledProcessError):
        run_commands(page, tmp_path)
    assert not list(tmp_path.iterdir())
