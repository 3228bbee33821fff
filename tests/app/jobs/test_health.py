import socket

import httpx2
import pytest

from gradsight.app.errors import UserError
from gradsight.app.jobs.health import answering_probes


def test_a_worker_is_ready_until_its_device_has_a_fault():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refused = pytest.raises(UserError, match="GRADSIGHT_WORKER_HEALTH_PORT")
        with refused, answering_probes("127.0.0.1", port, lambda: None):
            pass
    faults = [None]
    with (
        answering_probes("127.0.0.1", port, lambda: faults[-1]),
        httpx2.Client(base_url=f"http://127.0.0.1:{port}") as client,
    ):
        assert client.get("/readyz").status_code == 200
        faults.append("cuda:0 is stuck")
        assert client.get("/readyz").status_code == 503
        assert "cuda:0 is stuck" in client.get("/readyz").text
        assert client.get("/healthz").status_code == 200
        assert client.get("/v1/models").status_code == 404
