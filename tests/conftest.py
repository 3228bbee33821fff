import os

import pytest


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
