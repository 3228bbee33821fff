import pytest

from gradsight.app.service.served import ServedModel
from support.rigged import rigged_read
from support.service import wait_for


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
    monkeypatch.setattr(ServedModel, "_read", rigged_read)
    yield made
    made.open()
