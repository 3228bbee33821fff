"""Only the device's thread may do torch's parallel work.

Any other that does gets an OpenMP team of its own. With more such threads than cores, OpenMP stops
spinning between operations, and every pass is slower for as long as that thread lives.
"""

import threading
from pathlib import Path

import pytest
import torch

from support.jobs import finished, photos, submit
from support.service import photo, tiny_model, wait_for

TASKS = Path("/proc/self/task")


def native_threads():
    before = {thread.native_id for thread in threading.enumerate()}
    running = {int(path.name) for path in TASKS.iterdir()}
    return running - before - {thread.native_id for thread in threading.enumerate()}


@pytest.fixture(autouse=True)
def _two_threads():
    """With one, torch starts no team anywhere."""
    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(usual)


@pytest.mark.skipif(not TASKS.exists(), reason="needs Linux")
def test_no_route_starts_a_second_team(serve):
    client = serve(tiny_model(size=(224, 224)))
    array = {"instances": [[[[0.5] * 224] * 224] * 3]}
    boxes = "file,xmin,ymin,xmax,ymax\n0000.png,5,5,30,30\n0001.png,5,5,30,30"
    audit = {"audit": "true", "methods": "gradient", "benchmarks": "localization", "boxes": boxes}

    def audited():
        url = submit(client, photos(2), **audit)
        finished(client, url)
        return client.get(f"{url}/report.html")

    requests = {
        "card": lambda: client.get("/v1/models/tiny"),
        "predict": lambda: client.post("/v1/predict", content=photo()),
        "map": lambda: client.post("/v1/saliency", content=photo()),
        "channels": lambda: client.post(
            "/v1/saliency?format=npy_channels&method=gradient", content=photo()
        ),
        "robustness": lambda: client.post("/v1/robustness", files={"images": photo()}),
        "kserve": lambda: client.post("/v1/models/tiny:explain", json=array),
        "audit": audited,
    }
    usual = native_threads()
    for name, request in requests.items():
        assert request().is_success, name
        wait_for(lambda: native_threads() <= usual, 2)  # A Python thread may be just ending.
