"""Texts, volumes, bands, further inputs and tiles, each against the API's own answer."""

import base64
import gzip
import io
import json

import nibabel
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from selenium.webdriver import Keys

from gradsight.models import Model, load_model
from support import bands, image_text, volumes
from support.service import encoded, photo
from support.tasks import patches
from support.two_inputs import DEFAULTS, INPUT, Clinical, TwoViews, seeded

from .batches import batch_in, names
from .colours import colour_model, serving
from .driving import (
    DESKTOP,
    MARKUP,
    PHONE,
    asked,
    assert_accessible_everywhere,
    button,
    downloaded,
    evaluated,
    file,
    panel,
    pixels,
    run_commands,
    served_map,
    shown_map,
    upload,
)

SCAN = gzip.compress(volumes.as_nifti(volumes.spotted()).to_bytes())
SCENE = bands.geotiff(bands.scene(0, marked=True))
SPOT = (1300, 60, 1330, 90)  # It lies in the second piece.
STRIP = encoded(patches(("red", SPOT), size=(1500, 120)))
LONG_NAME = "colours-of-a-very-long-training-run-epoch-41"
_CANVAS = "(canvas) => canvas.toDataURL().split(',')[1]"


class OddlyNamed(Clinical):
    def forward(self, images, **inputs):
        return super().forward(images, inputs[MARKUP], inputs["labs"], inputs["site"])


@pytest.fixture(scope="module")
def varied(browser, tmp_path_factory):
    image_text.saved(folder := tmp_path_factory.mktemp("models") / "words")
    defaults = {MARKUP: 50, "labs": DEFAULTS["labs"], "site": 0}
    band_names = [*bands.NAMES[:4], MARKUP, "swir2"]
    side = {"side": np.zeros((3, 16, 16), np.float32)}
    models = [
        load_model(folder),
        volumes.scan_model(),
        volumes.scan_model("segmentation"),
        volumes.clip_model(),
        bands.level_reader([0.0, 0, 0, 1, 9, 0], band_names=band_names),
        Model(seeded(OddlyNamed), name="clinical", input=INPUT, inputs=defaults),
        Model(seeded(TwoViews), name="views", input=INPUT, inputs=side),
        colour_model(LONG_NAME, ["red", "blue"]),
    ]
    with serving(*models, folder=tmp_path_factory.mktemp("data")) as client:
        yield client


@pytest.fixture(scope="module")
def home(varied):
    return str(varied.base_url.join("/"))


def show(page, model, image, name, folder=None):
    if folder:
        (folder / name).write_bytes(image)
    page.goto(f"./#/?model={model}")
    upload(page, image, name)


def explained(server, model, image, **fields):
    fields |= {"model": model}
    return server.post("/v1/saliency", params=fields, content=image).raise_for_status()


def with_view(server, image, view):
    inputs = json.dumps({"side": f"data:;base64,{base64.b64encode(view).decode()}"})
    fields = {"model": "views", "format": "png", "inputs": inputs}
    return pixels(server.post("/v1/saliency", data=fields, files={"image": image}).content)


def decoded(text):
    return pixels(base64.b64decode(text))


def cell(slices, place):
    row, column = divmod(place, slices["columns"])
    top, left = row * slices["height"], column * slices["width"]
    return decoded(slices["overlay_png"])[top:, left:][: slices["height"], : slices["width"]]


def shown_slice(page, place=0):
    return decoded(panel(page, place).locator("canvas.overlay").evaluate(_CANVAS))


def written(folder, pattern):
    [path] = folder.glob(pattern)
    return path.read_bytes()


def test_a_text_is_typed_and_a_refused_one_stays_to_be_mended(page, varied, tmp_path):
    page.refusals = {"422"}
    show(page, "words", photo(), "photo.png", tmp_path)
    box, text = page.get_by_label("Text"), f"a red bird {MARKUP}"
    box.fill("zebra")
    box.press("Enter")
    expect(page.locator(".notices")).to_contain_text("The text is left out")
    expect(box).to_have_value("zebra")
    box.fill(text)
    box.press("Enter")
    expect(panel(page).locator(".caption b")).to_have_text(f"“{text}”")
    page.reload()
    assert np.array_equal(shown_map(page), served_map(varied, photo(), model="words", text=text))
    run_commands(page, tmp_path)
    assert np.array_equal(pixels(written(tmp_path, "photo.auto.*.png")), shown_map(page))
    assert_accessible_everywhere(page)

    button(page, "Reference: cat.jpg").click()
    expect(page.locator(".reference .name")).to_have_text("cat.jpg")
    expect(box).to_have_value("")


def test_a_scans_slices_are_stepped_through_and_its_map_is_saved(page, varied, tmp_path):
    show(page, "classification", SCAN, "scan.nii.gz", tmp_path)
    slices = explained(varied, "classification", SCAN, format="slices").json()["slices"]
    assert np.array_equal(shown_slice(page), cell(slices, slices["best"]))
    assert slices["indices"][slices["best"]] in range(9)[volumes.SPOT[2]]
    expect(panel(page).locator(".edges span")).to_have_text(list(slices["edges"]))
    for name in ("Box", "Erase the brightest part", "Sample: cat.jpg"):
        expect(button(page, name)).to_have_count(0)
    assert_accessible_everywhere(page)

    panel(page, 1).get_by_label("Slice").fill("2")
    expect(page.locator(".slicer output")).to_have_text(["Slice 2"] * 2)
    page.reload()
    assert np.array_equal(shown_slice(page), cell(slices, 2))
    panel(page).get_by_label("Plane").select_option("Sagittal")
    slices = explained(varied, "classification", SCAN, format="slices", axis=0).json()["slices"]
    assert np.array_equal(shown_slice(page), cell(slices, slices["best"]))

    panel(page).get_by_text("Download").click()
    name, content = downloaded(page, button(panel(page), "Map as NIfTI"))
    saved = nibabel.Nifti1Image.from_bytes(gzip.decompress(content))
    assert np.allclose(saved.affine, volumes.AFFINE)
    assert np.nanmax(saved.get_fdata()) == np.nanmax(saved.get_fdata()[volumes.SPOT])
    run_commands(page, tmp_path)
    assert gzip.decompress(written(tmp_path, name)) == gzip.decompress(content)

    page.get_by_label("Model", exact=True).select_option("segmentation")
    expect(page.locator(".why").last).to_contain_text("voxels")
    expect(page.get_by_role("combobox", name="Why")).to_have_value("spot")
    expect(page.locator("canvas.overlay")).to_have_count(2)
    expect(button(page, "Pick a region")).to_have_count(0)


def test_a_batch_of_scans_offers_only_the_steps_that_its_model_takes(page, varied):
    status = evaluated(varied, {"a.nii.gz": SCAN}, model="classification", analysis="maps")
    page.goto(f"./#/batches/{status['id']}")
    expect(page.locator(".steps a")).to_have_text(["Check the maps"])


def test_a_clip_has_frames_and_no_nifti(page):
    np.save(clip := io.BytesIO(), volumes.spotted_clip())
    show(page, "clips", clip.getvalue(), "clip.npy")
    expect(panel(page).locator("output")).to_have_text("Frame 7, the strongest")
    panel(page).get_by_text("Download").click()
    expect(button(panel(page), "Values NPY")).to_be_visible()
    expect(button(page, "Map as NIfTI").or_(page.get_by_label("Plane"))).to_have_count(0)


def test_the_bands_are_ranked_and_the_map_is_saved_in_its_place(page, varied, tmp_path):
    page.goto("./#/?model=levels")
    expect(page.get_by_text("This model takes bands")).to_be_visible()
    expect(page.locator(".samples")).to_have_count(0)
    show(page, "levels", SCENE, "scene.tif", tmp_path)
    answer = explained(varied, "levels", SCENE).json()
    first = page.locator(".shares tbody tr").first
    expect(first.locator("th")).to_have_text(MARKUP)
    expect(first.locator("td").first).to_have_text(f"{answer['bands'][4]['share']:.0%}")
    assert_accessible_everywhere(page)

    button(page, "Remove auto").click()
    expect(first.locator("th")).to_have_text(MARKUP)
    panel(page).get_by_text("Download").click()
    name, content = downloaded(page, button(page, "Map as GeoTIFF"))
    expected = explained(varied, "levels", SCENE, method="gradient", format="geotiff").content
    assert content == expected
    run_commands(page, tmp_path)
    assert written(tmp_path, name) == expected
    assert json.loads(written(tmp_path, "*.json"))["bands"] == answer["bands"]


def test_further_inputs_are_set_and_get_their_attributions(page, varied, tmp_path):
    page.refusals = {"422"}
    show(page, "clinical", photo(), "photo.png", tmp_path)
    form = page.get_by_role("region", name="Further inputs")
    for name, text in {MARKUP: "71", "labs": "1, -2, 0.5", "site": "9"}.items():
        form.get_by_label(name).fill(text)
    page.keyboard.press("Enter")
    expect(form.get_by_role("alert")).to_contain_text("from 0 to 3")
    assert "inputs" not in asked(page)
    form.get_by_label("site").fill("2")
    button(form, "Apply").click()
    page.wait_for_url("**inputs=*")

    inputs = json.dumps({MARKUP: 71, "labs": [1, -2, 0.5], "site": 2})
    answer = explained(varied, "clinical", photo(), method="gradient", inputs=inputs).json()
    assert np.array_equal(shown_map(page, 1), decoded(answer["overlay_png"]))
    row = panel(page, 1).get_by_role("row", name="labs[1] = -2")
    amount = float(row.locator("td").text_content().replace("\N{MINUS SIGN}", "-"))
    assert amount == pytest.approx(answer["inputs"]["labs"][1], abs=5e-4)
    expect(panel(page, 1).get_by_role("row", name=f"{MARKUP} = 71")).to_be_visible()
    button(panel(page, 1), "Score robustness").click()
    fields = {"model": "clinical", "method": "gradient", "inputs": inputs}
    [scored] = varied.post("/v1/robustness", data=fields, files={"images": photo()}).json()[
        "results"
    ]
    expect(page.locator(".score b")).to_have_text(f"{scored['score']:.3f}")
    run_commands(page, tmp_path)
    assert json.loads(written(tmp_path, "*gradient*.json"))["inputs"] == answer["inputs"]
    assert_accessible_everywhere(page)


def test_a_second_view_is_chosen_as_a_file(page, varied, tmp_path):
    view = encoded(Image.fromarray(np.random.default_rng(0).integers(0, 255, (300, 300, 3), "u1")))
    (tmp_path / "it's a side.png").write_bytes(view)
    show(page, "views", photo(), "photo.png", tmp_path)
    with page.expect_file_chooser() as chooser:
        button(page, "Choose…").click()
    chooser.value.set_files(file("it's a side.png", view))
    page.wait_for_url("**inputs=*")

    expected = with_view(varied, photo(), view)
    assert np.array_equal(shown_map(page), expected)
    run_commands(page, tmp_path)
    assert np.array_equal(pixels(written(tmp_path, "photo.auto.*.png")), expected)


def test_an_image_of_a_batch_opens_with_its_own_inputs(page, varied, tmp_path):
    images = {"a.png": photo(1), "b.png": photo(2), "a2.png": photo(3), "b2.png": photo(4)}
    table = "image,side\na.png,a2.png\nb.png,b2.png"
    page.refusals = {"422"}
    page.goto("./#/batches?model=views")
    page.locator("[multiple]").set_input_files([file(*each) for each in images.items()])
    inputs = page.get_by_label("Further inputs")
    inputs.set_input_files(file("views.csv", table.replace("side", "sides").encode()))
    button(page, "Start").click()
    expect(page.get_by_role("alert")).to_contain_text("Did you mean 'sides'?")
    inputs.set_input_files(file("views.csv", table.encode()))
    button(page, "Start").click()
    expect(names(page)).to_have_text(["a.png", "b.png"])
    page.goto(f"./#/?evaluation={batch_in(page)}&position=1")
    expected = with_view(varied, photo(2), photo(4))
    assert np.array_equal(shown_map(page), expected)
    expect(page.locator(".notices .info")).to_contain_text("have the batch")
    run_commands(page, tmp_path)
    assert np.array_equal(pixels(written(tmp_path, "*.png")), expected)


def test_a_map_in_tiles_is_zoomed_into(page, varied, tmp_path):
    show(page, LONG_NAME, STRIP, "strip.png", tmp_path)
    expect(page.locator(".models small")).to_have_text(LONG_NAME)
    page.get_by_role("link", name="Explain it in tiles").click()
    expect(page.locator(".caption")).to_contain_text("tiles of 40 × 40")  # noqa: RUF001
    expect(page.get_by_role("combobox", name="Why")).to_have_value("red")
    expect(page.locator(".piece")).to_have_count(3)
    assert_accessible_everywhere(page)

    button(page, "Zoom to the strongest tile").click()
    expect(piece := page.locator(".piece[data-factor='1']")).to_have_count(
        1
    )  # Only one is in view.
    drawn = decoded(piece.locator(".overlay").evaluate(_CANVAS)).sum(2)
    row, column = np.unravel_index(drawn.argmax(), drawn.shape)
    assert SPOT[0] <= 1024 + column < SPOT[2]
    assert SPOT[1] <= row < SPOT[3]
    sheet, window = (page.locator(part).bounding_box() for part in (".sheet", ".viewport"))
    assert sheet["width"] > 4 * window["width"]
    assert 0 < sheet["x"] + sheet["width"] * SPOT[0] / 1500 - window["x"] < window["width"]

    run_commands(page, tmp_path)
    expected = served_map(varied, STRIP, model=LONG_NAME, tiles=True)
    assert np.array_equal(pixels(written(tmp_path, "strip.auto.tiles*.png")), expected)


def test_tiles_show_their_progress_and_an_answer_that_breaks_off(page):
    stream = """() => {
        const [real, lines] = [fetch, new TextEncoderStream()];
        window.writer = lines.writable.getWriter();
        window.fetch = async (url, options) =>
            url.includes("tiles") ? new Response(lines.readable) : real(url, options);
        writer.write('{"progress": {"about": "explaining tiles", ');
        writer.write('"done": 7, "total": 1200}}\\n');
    }"""
    page.goto(f"./#/?model={LONG_NAME}&tiles=true")
    page.evaluate(stream)
    upload(page, STRIP)
    expect(page.locator(".working")).to_have_text("Explaining tiles: 7 of 1,200")
    page.evaluate("writer.close()")
    expect(page.get_by_role("alert")).to_contain_text("The server did not answer")


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_slices_and_tiles_in_firefox(firefox, varied, home, tmp_path, size):
    def choose(address, name, content):
        (tmp_path / name).write_bytes(content)
        firefox.driver.get("about:blank")
        firefox.driver.get(home + address)
        firefox.find("input[type=file]").send_keys(str(tmp_path / name))

    def fits():
        return firefox.driver.execute_script("return document.body.scrollWidth <= innerWidth")

    firefox.resize(size)
    choose("#/?model=classification", "scan.nii.gz", SCAN)
    slices = explained(varied, "classification", SCAN, format="slices").json()["slices"]
    firefox.until(lambda: len(firefox.all("canvas.overlay")) == 2)
    firefox.centred(firefox.find(".slicer input")).send_keys(Keys.LEFT)
    drawn = firefox.driver.execute_script(
        f"return ({_CANVAS})(arguments[0])", firefox.find("canvas.overlay")
    )
    assert np.array_equal(decoded(drawn), cell(slices, slices["best"] - 1))
    assert fits()

    choose(f"#/?model={LONG_NAME}&tiles=true", "strip.png", STRIP)
    firefox.find(".piece .overlay")
    firefox.click("Zoom to the strongest tile")
    firefox.until(lambda: "zoom=" in firefox.driver.current_url)
    assert fits()
