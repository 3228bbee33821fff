import contextlib
import os
import subprocess

import psycopg
import pytest

from support.postgres import find_postgres, running_postgres
from support.rigged import RIGGED, rig
from support.service import running_server, tiny_manifest, wait_for


class Gate:
    """Shut at first. It holds whichever process comes to a GATE image."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def holder(self):
        """Wait until a process stands at the gate, and give its id."""
        mark = wait_for(lambda: next(self.path.parent.glob(f"{self.path.name}.*"), None))
        mark.unlink()
        return int(mark.suffix[1:])

    def open(self):
        self.path.unlink(missing_ok=True)


@pytest.fixture(autouse=True)
def _small_and_exact(monkeypatch):
    monkeypatch.setenv("GRADSIGHT_CHUNK_SECONDS", "0.3")
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def gate(serve, tmp_path, monkeypatch):
    """It asks for `serve` so that it opens before any service has to stop."""
    made = Gate(tmp_path / "gate")
    monkeypatch.setenv("GRADSIGHT_TEST_GATE", str(made.path))
    rig(monkeypatch.setattr)
    yield made
    made.open()


@pytest.fixture(scope="module")
def postgres():
    if find_postgres() is None:
        stop = pytest.fail if os.environ.get("GRADSIGHT_TEST_POSTGRES") else pytest.skip
        stop("Postgres is not installed; .ci/run installs it and runs these tests")
    with running_postgres() as cluster:
        yield cluster


@pytest.fixture
def query(postgres, monkeypatch, tmp_path):
    """Runs SQL on a new database, which every process of the test is pointed at."""
    url = postgres.new_database()
    monkeypatch.setenv("GRADSIGHT_DATABASE_URL", url)
    monkeypatch.setenv("GRADSIGHT_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("GRADSIGHT_WORKER_TIMEOUT_SECONDS", "4")

    def run(sql):
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    return run


@pytest.fixture
def workers(query, gate, tmp_path):
    """Starts workers, and gives them by process id once they have all reported."""
    manifest = tiny_manifest(tmp_path / "model")
    with contextlib.ExitStack() as stack:

        def reported():
            with contextlib.suppress(psycopg.errors.UndefinedTable):
                return len(query("SELECT id FROM gradsight_members WHERE models <> '{}'"))

        def start(count, *flags):
            before = reported() or 0
            started = [
                subprocess.Popen([*RIGGED, "worker", manifest, *flags]) for _ in range(count)
            ]
            for process in started:
                stack.enter_context(process)
                stack.callback(process.kill)
            wait_for(lambda: reported() == before + count, 600)
            return {process.pid: process for process in started}

        yield start


@pytest.fixture
def server(tmp_path):
    """Starts a real server on the tiny model. Each start has the same data folder."""
    manifest, data = tiny_manifest(tmp_path / "model"), str(tmp_path / "data")
    return lambda *flags: running_server(manifest, *flags, command=RIGGED, GRADSIGHT_DATA_DIR=data)
