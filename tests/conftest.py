import gc
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from xdist.scheduler import LoadFileScheduling

from gradsight.app.analyses import ANALYSES
from gradsight.explain import BENCHMARKS, METHODS

# A shell starts background jobs with Ctrl-C ignored, which the tests' own processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The libraries under test are millions of objects, which the garbage collector would search again
# and again. So it runs seldom, and not at all over what is there once the tests are collected.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    """No test reads the developer's settings, or writes to their data and cache folders."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("GRADSIGHT_")]:
            if not name.startswith("GRADSIGHT_TEST_"):
                patch.delenv(name)
        patch.setenv("GRADSIGHT_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        patch.setenv("GRADSIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    """What a test draws from torch's own generator does not depend on the tests before it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


@pytest.fixture
def own_registries(monkeypatch):
    """Whatever plugins a test loads into this process are forgotten after it."""
    for registry in (METHODS, BENCHMARKS, ANALYSES):
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    monkeypatch.setattr(sys, "path", list(sys.path))
    before, folders = set(sys.modules), len(sys.path)
    yield
    for name in set(sys.modules) - before:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
        if str(Path(file).parent) in sys.path[folders:]:
            del sys.modules[name]


#: Whole folders and files that `make quick` leaves out. A single test is marked where it stands.
#: They run first and in this order, so that no worker is left alone with a long file at the end.
MARKED = {
    "app/web/": "browser",
    "app/discover/": "slow",
    "docs/": "slow",
    "app/jobs/": "process",
    "promises/": "slow",
    "app/test_ways_in": "slow",
    "app/test_real_server": "process",
    "app/test_placement": "process",
    "app/test_connections": "process",
    "test_gpu_check": "slow",
    "test_packaging": "slow",
}


def marked_place(item):
    path = item.path.relative_to(Path(__file__).parent).as_posix()
    return next(filter(path.startswith, MARKED), None)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the markers.
def pytest_collection_modifyitems(items):
    places = [*MARKED, None]
    items.sort(key=lambda item: places.index(marked_place(item)))
    for item in items:
        if place := marked_place(item):
            item.add_marker(MARKED[place])


class ByFixtures(LoadFileScheduling):
    """Gives a worker a whole file, or a whole folder whose files share costly fixtures.

    The browsers and their servers would start again whenever a worker came back to their folder.
    """

    def _split_scope(self, nodeid):
        folders = ["tests/app/web/", "tests/app/discover/"]
        return next(filter(nodeid.startswith, folders), super()._split_scope(nodeid))


def pytest_xdist_make_scheduler(config, log):
    return ByFixtures(config, log)
