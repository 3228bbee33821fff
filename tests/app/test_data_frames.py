"""`to_pandas()` has the rows of `results.csv`, in columns of their own types."""

import sys

import pandas as pd
import pytest

from gradsight import app
from support.jobs import csv_rows
from support.service import photo, tiny_model

CHEAP = {"methods": ["gradient"], "benchmarks": ["sparseness"]}
CALLS = {
    "evaluate": CHEAP,
    "audit": CHEAP,
    "discover": {},
    "what_if": {"hide": (0.2, 0.2, 0.5, 0.5)},
    "compare": CHEAP | {"against": tiny_model()},
}


@pytest.fixture
def folder(tmp_path):
    """Names that a reader of CSV would take for a number or a missing value, and a broken file."""
    for label, name, content in (
        ("cat", "007.png", photo(0)),
        ("cat", "NA.png", photo(1)),
        ("dog", "a.png", photo(2)),
        ("dog", "broken.png", photo(3)[:40]),
    ):
        (tmp_path / "photos" / label).mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / label / name).write_bytes(content)
    return tmp_path / "photos"


@pytest.mark.parametrize("call", CALLS)
def test_a_frame_has_the_rows_of_the_csv_file(call, folder, tmp_path):
    frame = getattr(app, call)(
        folder, tiny_model(), out=tmp_path / "out", **CALLS[call]
    ).to_pandas()
    saved = csv_rows(tmp_path / "out")
    assert list(frame.columns) == list(saved[0])
    assert frame.name.tolist() == [row["name"] for row in saved]
    assert frame.status.tolist() == [row["status"] for row in saved]
    assert frame.predicted.isna().tolist() == [row["predicted"] == "" for row in saved]
    assert frame.predicted.dropna().tolist() == [
        int(r["predicted"]) for r in saved if r["predicted"]
    ]
    assert frame.predicted.dtype == "Int64"
    assert frame.probability.dtype == "float64"
    assert list(frame.status.cat.categories) == ["ok", "skipped", "failed"]


def test_a_column_keeps_its_type_when_every_value_is_missing():
    frame = app.what_if([photo(0)], tiny_model(), hide=(0.2, 0.2, 0.5, 0.5)).to_pandas()
    assert frame.truth.isna().all()
    assert frame.truth.dtype == "Int64"
    assert frame.truth_label.dtype == "string"
    assert frame.flipped.dtype == "boolean"


def test_scores_can_be_grouped(folder):
    found = app.evaluate(folder, tiny_model(), **CHEAP)
    means = found.to_pandas().groupby("method").score.mean()
    assert means["gradient"] == pytest.approx(found.summary[0].mean)


def test_maps_have_their_files_and_regions(folder):
    maps = app.explain_many(folder, tiny_model())
    frame = maps.to_pandas()
    assert frame.files.tolist() == [[str(path) for path in each.files] for each in maps]
    assert pd.json_normalize(frame.region.dropna()).width.tolist() == [
        each.region.width for each in maps if each.region
    ]


def test_without_pandas_the_install_command_is_named(monkeypatch):
    found = app.evaluate([photo(0)], tiny_model(), **CHEAP)
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(app.UserError, match=r"gradsight\[pandas\]"):
        found.to_pandas()
