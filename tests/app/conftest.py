import contextlib
import os

import pytest
from fastapi.testclient import TestClient

from gradsight.app import create_app
from support.s3 import S3Server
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


@pytest.fixture(scope="session")
def _s3_server():
    server = S3Server()
    yield server
    server.stop()


@pytest.fixture
def s3(_s3_server, monkeypatch):
    """An empty bucket on 127.0.0.1, and an environment with its endpoint and made-up keys."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in _s3_server.environment.items():
        monkeypatch.setenv(name, value)
    _s3_server.reset()
    return _s3_server
