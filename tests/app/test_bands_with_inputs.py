"""Bands and scans together with further inputs. The answers are known in closed form."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from gradsight import app
from gradsight.models import Model
from support import bands, volumes


class Change(nn.Module):
    """Gives how far the mean has risen since `before`, plus the sum of `table`."""

    def forward(self, images, before, table):
        rise = (images - before).flatten(1).mean(1) + table.flatten(1).sum(1)
        return torch.stack([-rise, rise], 1)


def change_model(spec):
    inputs = {"before": "image", "table": [[0.0, 0.0], [0.0, 0.0]]}
    return Model(Change(), ["fell", "rose"], input=spec, inputs=inputs)


CHANGE, TABLE = change_model(bands.INPUT), np.array([[1, 2], [3, 4]], np.uint8)
NOW = np.full((6, 32, 32), 5000, np.uint16)
BEFORE = NOW - np.uint16(2000)  # That is two deviations.


@pytest.mark.parametrize(
    "before",
    [
        BEFORE,
        BEFORE.astype(np.float32).transpose(1, 2, 0),
        torch.tensor(BEFORE.astype(np.int32)),
        torch.zeros(6, 32, 32),
    ],
    ids=["planar", "interleaved floats", "tensor of samples", "preprocessed"],
)
def test_a_view_is_read_as_the_image_is(before):
    asked = {"inputs": {"before": before, "table": TABLE}, "target": "rose", "method": "gradient"}
    assert app.explain(NOW, CHANGE, **asked).target.value == pytest.approx(12, abs=1e-4)
    (row,) = app.explain_many([NOW], CHANGE, **asked)
    assert row.value == pytest.approx(12, abs=1e-4)
    assert row.input_values["table"] == TABLE.tolist()


def test_a_view_that_is_hardly_preprocessed_is_doubted():
    found = app.predict(NOW, CHANGE, inputs={"before": torch.tensor(BEFORE * 1.0), "table": TABLE})
    assert "before: The tensor was taken as preprocessed, but" in found.warnings[0]


def test_a_row_of_a_frame_gives_one_images_inputs():
    row = pd.DataFrame({"before": [BEFORE], "table": [TABLE]}).iloc[0]
    assert app.predict(NOW, CHANGE, inputs=row)[0].value == pytest.approx(12, abs=1e-4)


def test_a_scans_view_is_turned_as_the_scan_is():
    model, values = change_model(volumes.SCAN_INPUT | {"channels": 1}), volumes.spotted()
    inputs = {"before": volumes.as_nifti(values, "LIP"), "table": TABLE}
    scan = volumes.as_nifti(values)
    (row,) = app.explain_many([scan], model, inputs=inputs, method="gradient", target="rose")
    assert row.value == pytest.approx(10, abs=1e-4)
    assert row.view_attributions["before"].shape == (1, 16, 16, 16)


class Gated(nn.Module):
    """Reads the mark only as far as `gate` is open, which by default it is not."""

    def __init__(self):
        super().__init__()
        self.reader = bands.mark_reader().network

    def forward(self, images, gate):
        return self.reader(images) * gate[:, None]


def test_discovery_and_compare_hold_each_images_inputs_fixed():
    model = Model(Gated(), ["plain", "marked"], input=bands.INPUT, inputs={"gate": 0.0})
    images = [
        {"image": bands.scene(n, marked=n % 2), "label": n % 2, "gate": 1 + n / 100}
        for n in range(40)
    ]
    found = app.discover(images, model)
    cue = next(cue for cue in found.to_dict()["cues"] if cue["verdict"] == "relied_on")
    assert cue["class"] == "marked"
    ungated = bands.mark_reader()
    compared = app.compare(
        images, model, against=ungated, findings=found, benchmarks=["sparseness"]
    )
    (tried,) = (each for each in compared.to_dict()["findings"] if each["id"] == cue["id"])
    assert tried["new"]["verdict"] == "relied_on"
