"""Comparing today's answers with those of an earlier release, to which they may only add."""

import csv
import io


def assert_holds(now, then):
    """`now` has all of `then`, and may have further fields."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == then


def assert_extends(now, then):
    """The CSV text `now` has the cells of `then` in their places, and may have further columns."""
    new, old = (list(csv.reader(io.StringIO(text))) for text in (now, then))
    assert [row[: len(old[0])] for row in new] == old
