"""Starting a comparison from the form for a new batch."""

from playwright.sync_api import expect

from support.jobs import ROUTE
from support.service import photo

from .batches import batch_in, names
from .driving import button, expect_status, file


def test_the_old_model_is_picked_from_those_that_are_served(page, server):
    page.goto("./#/batches?kind=compare")
    page.locator("[multiple]").set_input_files(file("a.png", photo()))
    page.get_by_label("Against", exact=True).select_option("other")
    button(page, "Start").click()
    status = f"{ROUTE}/{batch_in(page)}"
    expect_status(page, "succeeded")
    assert server.get(status).json()["against"]["model"] == "other"
    expect(names(page)).to_have_text(["a.png"])
