import os
import signal
import sys
from pathlib import Path

import pytest

from gradsight.app.analyses import ANALYSES
from gradsight.explain import BENCHMARKS, METHODS

# A shell starts background jobs with Ctrl-C ignored, which the tests' own processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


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
MARKED = {
    "browser": ["app/web/"],
    "process": ["app/jobs/", "app/test_connections", "app/test_real_server", "app/test_placement"],
    "slow": [
        "app/discover/",
        "app/test_ways_in",
        "docs/",
        "promises/",
        "test_gpu_check",
        "test_packaging",
    ],
}


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the markers.
def pytest_collection_modifyitems(items):
    for item in items:
        path = item.path.relative_to(Path(__file__).parent).as_posix()
        for marker, places in MARKED.items():
            if path.startswith(tuple(places)):
                item.add_marker(marker)
