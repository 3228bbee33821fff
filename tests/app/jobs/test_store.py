import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsight.app.jobs.store import Store
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.records import RunOutcome
from gradsight.app.runs.spans import cut, gaps
from support.service import tiny_model, wait_for

FORMATS = Path(__file__).with_name("formats")
spans = st.builds(range, st.integers(0, 60), st.integers(0, 60)).filter(len)


@pytest.fixture
def data(tmp_path):
    """Format 1. Oldest first, its evaluations are succeeded, cancelled and half done."""
    return shutil.copytree(FORMATS / "1", tmp_path / "data")


def test_retention_removes_only_what_has_ended_long_enough_ago(data, serve):
    store = Store(data)
    unfinished, *ended = store.ids()
    for evaluation in ended:
        outcome = RunOutcome(status="cancelled", at="2020-01-01T00:00:00Z")
        record = store.folder(evaluation).record.model_copy(update={"created_at": outcome.at})
        (store.folder(evaluation).path / "evaluation.json").write_text(record.model_dump_json())
        (store.folder(evaluation).path / "outcome.json").write_text(outcome.model_dump_json())
    for days in (None, 100_000):
        store.tidy(days)
        assert len(store.ids()) == 3
    serve(tiny_model(crop_fraction=1.0), retention_days=1)
    wait_for(lambda: store.ids() == [unfinished])


def test_only_uploads_that_went_silent_are_cleared(tmp_path):
    store = Store(tmp_path)
    with store.draft() as live, store.draft() as dead:
        for path in (dead.images, dead.path):
            os.utime(path, (0, 0))
        store.tidy(None)
        assert live.path.exists()
        assert not dead.path.exists()


def test_images_that_were_measured_twice_are_read_once(data):
    store = Store(data)
    folder = store.folder(store.ids()[0])  # It has two rows an image.
    for path in folder.path.glob("rows/*"):
        path.unlink()
    for span in (range(3, 6), range(4), range(1, 2), range(8, 9), range(3, 5)):
        folder.save_chunk(span, [json.dumps([n, m]) for n in span for m in "ab"], [])
    expected = [[n, m] for n in (0, 1, 2, 3, 4, 5, 8) for m in "ab"]
    assert list(map(json.loads, folder.rows())) == expected


def test_the_first_outcome_stands(tmp_path):
    folder = RunFolder(tmp_path)
    first = folder.end(RunOutcome(status="cancelled"))
    assert folder.end(RunOutcome(status="succeeded")) == first == folder.outcome()


@settings(deadline=None)
@given(st.lists(spans, max_size=5), spans, st.integers(1, 20))
def test_sharing_out_reaches_each_missing_image_once(done, whole, size):
    measured, queue = [], [whole]
    while queue:
        parts = cut(gaps(done, queue.pop()), size)
        assert all(len(chunk) <= 1.5 * size for chunk in parts[:1])
        measured += [position for chunk in parts[:1] for position in chunk]
        queue += parts[1:]
    assert sorted(measured) == [n for n in whole if not any(n in span for span in done)]
