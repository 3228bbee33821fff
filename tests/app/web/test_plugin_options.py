"""The form for a new batch, with an analysis that the page has never heard of."""

import json
from typing import Annotated, Any, Literal

import pytest
from playwright.sync_api import expect
from typing_extensions import TypedDict

from gradsight.app.analyses import ANALYSES
from gradsight.app.options.fields import File, option
from gradsight.app.runs.analysis import Analysis, ImageResult, ImageRow

from .batches import batch_in, rows_of
from .colours import PICTURE, colour_model, serving
from .driving import assert_accessible_everywhere, button, expect_status, file


class EchoOptions(TypedDict, total=False):
    scale: Annotated[float, option(1.5, "Multiplies nothing.")]
    side: Annotated[Literal["left", "right"], option("left", "Where to begin.")]
    loud: Annotated[bool, option(False, "Whether to shout.")]
    letter: Annotated[Any, File(100), option(None, "A file to read out.")]


class EchoRow(ImageRow):
    heard: str | None = None


class Echo(Analysis):
    """Says what it was asked."""

    Options, Row = EchoOptions, EchoRow

    @classmethod
    def plan(cls, served, options, items):
        return super().plan(served, options | {"letter": options["letter"].decode()}, items)

    def measure(self, cases, batch):
        heard = json.dumps(self.options)
        return [
            ImageResult([EchoRow(position=case.position, name=case.item.name, heard=heard)])
            for case in cases
        ]


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ANALYSES, "_entries", dict(ANALYSES._entries))
        ANALYSES.register("echo")(Echo)
        model = colour_model("first", ["red", "blue"])
        with serving(model, folder=tmp_path_factory.mktemp("data")) as client:
            yield client


def test_a_plugins_analysis_is_offered_with_its_options(page, server):
    page.goto("./#/batches")
    page.locator("[multiple]").set_input_files(file("a.png", PICTURE))
    page.get_by_text("Other analyses").click()
    page.get_by_role("radio", name="Echo Says what it was asked.").check()
    expect(scale := page.get_by_label("scale")).to_be_hidden()
    page.get_by_text("More options").click()
    expect(scale).to_have_attribute("placeholder", "1.5")
    expect(scale).to_have_accessible_description("Multiplies nothing.")
    scale.fill("4")
    page.get_by_label("loud").select_option("true")
    page.get_by_label("letter").set_input_files(file("letter.txt", b"Dear all"))
    assert_accessible_everywhere(page)
    button(page, "Start").click()
    expect_status(page, "done")
    [row] = rows_of(server, batch_in(page))
    expected = {"scale": 4, "side": "left", "loud": True, "letter": "Dear all"}
    assert json.loads(row["heard"]) == expected
