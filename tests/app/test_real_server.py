"""A real server process, with a real ResNet-18."""

import io
import json
import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from tempfile import TemporaryDirectory

import captum.attr
import captum.metrics
import httpx2
import numpy as np
import pytest
import timm
import torch
from PIL import Image

from gradsight.app.samples import SAMPLES
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.runner import Runner
from support import DATA, RESNET18, needs_data, relative_error
from support.service import photo, running_server, tiny_manifest, wait_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:captum")
CAT = SAMPLES["cat"].read_bytes()


@pytest.fixture(scope="module")
def server():
    with running_server(RESNET18, "--device", "cpu") as client:
        yield client


@pytest.fixture(scope="module")
def reference():
    """Captum on timm's own network and preprocessing, and the cat as its input."""
    network = timm.create_model(f"hf-hub:{RESNET18}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return captum.attr.Saliency(network), transform(Image.open(io.BytesIO(CAT)))[None]


def saliency(server, image=CAT, **options):
    params = {"format": "npy", "method": "gradient", **options}
    response = server.post("/v1/saliency", content=image, params=params)
    return np.load(io.BytesIO(response.raise_for_status().content))


def test_the_log_begins_with_the_plan_that_was_chosen(server):
    lines = [line for line in server.log.read_text().splitlines() if line.startswith("{")]
    messages = [json.loads(line)["message"] for line in lines]
    plan = server.get("/v1/models/resnet18.a1_in1k").json()["precision"]["plan"]
    assert any(message.startswith("Running ResNet") and plan in message for message in messages)


def test_the_map_agrees_with_captum(server, reference):
    theirs, x = reference
    expected = theirs.attribute(x, target=285)[0].amax(0).numpy()
    assert (
        server.post("/v1/predict", content=CAT).json()["predictions"][0]["label"] == "Egyptian cat"
    )
    assert relative_error(saliency(server), expected) < 0.02


def test_max_sensitivity_agrees_with_captum_on_the_same_perturbations(server, reference):
    theirs, x = reference
    clean = Batch(Runner(theirs.forward_func), x)
    noise = torch.stack([clean.uniform(0, 0, "robustness", n, 0) for n in range(10)])
    expected = captum.metrics.sensitivity_max(
        lambda v: (theirs.attribute(v, target=285)[0].amax(1, keepdim=True),),
        (x,),
        perturb_func=lambda *_: (x + 0.02 * noise,),
    )
    answer = server.post(
        "/v1/robustness?method=gradient&radius=0.02&threshold=null", files={"images": CAT}
    ).json()
    assert answer["results"][0]["max_sensitivity"] == pytest.approx(expected.item(), rel=0.01)


def test_the_torchserve_route_agrees_with_captum(server, reference):
    theirs, x = reference
    integrated = captum.attr.IntegratedGradients(theirs.forward_func)
    expected = integrated.attribute(x, target=285, n_steps=15)[0].detach().numpy()
    answer = server.put("/explanations/resnet18.a1_in1k", content=CAT)
    assert relative_error(np.array(answer.json()), expected) < 0.02


def test_swapping_target_and_versus_negates_the_map(server):
    forward = saliency(server, target="tabby", versus="lynx")
    assert relative_error(-saliency(server, target="lynx", versus="tabby"), forward) < 1e-6


def test_concurrent_requests_give_the_serial_answers(server):
    questions = [
        {},
        {"target": "espresso"},
        {"method": "layercam"},
        {"method": "guided_backprop"},
        {"versus": "tench"},
    ]
    requests = [(path.read_bytes(), options) for path in SAMPLES.values() for options in questions]
    requests += [
        (CAT, {"method": "smoothgrad", "params": '{"samples": 4}', "seed": s}) for s in (1, 2)
    ]

    def ask(request):
        return saliency(server, request[0], **request[1])

    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(ask, requests))
    errors = [relative_error(found, ask(r)) for found, r in zip(together, requests, strict=True)]
    assert max(errors) < 0.01


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs Linux")
def test_work_stops_when_its_client_has_gone():
    """The map takes 40 million passes, so the server goes idle only if it drops it."""
    params = {"samples": 10_000, "method": "integrated_gradients", "method_params": {"steps": 2000}}
    endless = {"method": "smoothgrad", "params": json.dumps(params)}
    with (
        TemporaryDirectory() as folder,
        running_server(tiny_manifest(Path(folder)), GRADSIGHT_MAX_PASSES=str(10**9)) as client,
    ):
        with pytest.raises(httpx2.ReadTimeout):
            client.post(
                "/v1/saliency", content=CAT, params=endless, timeout=httpx2.Timeout(60, read=1)
            )

        def ticks():
            fields = Path(f"/proc/{client.process.pid}/stat").read_text().rpartition(")")[2].split()
            return int(fields[11]) + int(fields[12])

        def idle():
            before = ticks()
            time.sleep(1)
            return ticks() - before < 10

        wait_for(idle)
        assert "gradsight_requests_in_progress 0.0" in client.get("/metrics").text


@needs_data
def test_64_photos_in_one_call(server):
    paths = sorted((DATA / "photos").glob("*.JPEG"))

    def score(chosen):
        files = [("images", (path.name, path.read_bytes())) for path in chosen]
        answer = server.post("/v1/robustness", files=files, data={"num_perturbations": 2})
        return answer.raise_for_status().json()

    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(score, paths)
        while not wait([call], timeout=0.5).done:
            assert server.get("/healthz", timeout=10).is_success
    answer = call.result()
    assert answer["summary"]["count"] == 64
    assert answer["summary"]["failed"] == 0
    scores = {result["name"]: result["score"] for result in answer["results"]}
    for chosen in (paths[9:10], paths[40:35:-1]):
        for result in score(chosen)["results"]:
            assert math.isclose(result["score"], scores[result["name"]], abs_tol=2e-3)

    status = Path(f"/proc/{server.process.pid}/status")
    if status.exists():
        assert int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 < 2e9


def test_images_and_folders_are_explained_without_importing_torch(server, tmp_path):
    script = """
import sys
import numpy as np
from gradsight.app import Client
from gradsight.app.cli import main

url, array = sys.argv[1], np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
with Client(url) as client:
    model = client.models()[0]
    found = client.explain("photo.png", model)
    found.overlay.save("overlay.png")
    client.predict(array, model, erase=found.brightest(), fill="road")
assert main(["explain", "photo.png", "--server", url, "--model", model, "--npy"]) == 0
assert main(["explain", "photos", "--server", url, "--model", model, "--out", "many"]) == 0
heavy = {"torch", "torchvision", "timm", "transformers", "fastapi", "dbos", "skimage", "pydicom"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
"""
    (tmp_path / "photos").mkdir()
    for name in ("photo.png", "photos/one.png"):
        (tmp_path / name).write_bytes(photo())
    line = [sys.executable, "-P", "-c", script, str(server.base_url)]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(list((tmp_path / "many").glob("*.png"))) == 1
