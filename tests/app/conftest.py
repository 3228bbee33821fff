import contextlib

import pytest
from fastapi.testclient import TestClient

from gradsight.app import create_app
from support.service import tiny_model


@pytest.fixture
def serve(tmp_path):
    """Starts the service in this process, on the given models and settings."""
    with contextlib.ExitStack() as stack:

        def start(*models, **settings):
            settings = {"precision": "exact", "data_dir": tmp_path / "data"} | settings
            return stack.enter_context(
                TestClient(create_app(*models or [tiny_model()], **settings))
            )

        yield start


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    app = create_app(tiny_model(), precision="exact", data_dir=tmp_path_factory.mktemp("data"))
    with TestClient(app) as started:
        yield started
