import csv
import itertools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsight.app.datasets import csv_lines


def written(value):
    _, (cell,) = csv.reader(csv_lines(["value"], [{"value": value}]))
    return cell


def test_a_header_and_a_line_for_each_row():
    rows = [{"score": 0.5, "name": 'a, "b".jpg', "extra": 1}, {"name": "é"}]
    lines = ["name,score\r\n", '"a, ""b"".jpg",0.5\r\n', "é,\r\n"]
    assert list(csv_lines(["name", "score"], rows)) == lines


def test_rows_are_streamed():
    endless = ({"n": n} for n in itertools.count())
    assert list(itertools.islice(csv_lines(["n"], endless), 3)) == ["n\r\n", "0\r\n", "1\r\n"]


@pytest.mark.parametrize(
    "text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\rx", " =1", "\uff1d1"]
)
def test_a_formula_becomes_text(text):
    assert written(text) == f"'{text}"


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        (-3, "-3"),
        (-1e-9, "-1e-09"),
        (np.float32(-0.5), "-0.5"),
        (np.float64(-0.25), "-0.25"),
        ("-0.5", "-0.5"),
        ("a-b=c.jpg", "a-b=c.jpg"),
        (None, ""),
        (float("nan"), ""),
        (True, "true"),
        (("é", 1), '["é", 1]'),
    ],
)
def test_other_values_keep_their_meaning(value, cell):
    assert written(value) == cell


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text('=+-@;,\t\r\n" a', max_size=8))
def test_no_separator_exposes_a_formula_and_no_text_is_lost(text):
    cell = written(text)
    assert cell.replace("'", "") == text
    assert not any(
        part.lstrip(' "').startswith(tuple("=+-@")) for part in re.split("[;\t\r\n]", cell)
    )
