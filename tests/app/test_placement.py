"""A process's share of its machine, and the whole service under a stand-in for a GPU."""

import io
import logging
import math
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient

from gradsight import app
from gradsight.app import cores
from gradsight.app.analyses import ANALYSES
from gradsight.app.service.catalog import Catalog
from gradsight.app.service.placement import share_of_machine
from gradsight.app.settings import Settings
from support import assert_alike
from support.jobs import finished, rows, submit
from support.plans import let_folding_win
from support.pretend_gpu import pretend_gpu
from support.service import encoded, tiny_model
from support.tasks import TASKS, scene


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"cpu.max": "250000 100000\n"}, 2.5),
        ({"cpu.max": "max 100000\n"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ({}, math.inf),
    ],
)
def test_a_containers_quota_is_read_from_either_version_of_cgroups(tmp_path, files, quota):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cores.cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(
    ("quota", "workers", "chosen", "threads"),
    [(math.inf, 0, "", 32), (6.5, 0, "", 6), (6.5, 2, "", 2), (0.5, 2, "", 1), (2, 0, "32", 32)],
)
def test_torch_gets_its_share_of_the_quota(monkeypatch, quota, workers, chosen, threads):
    pool = [32]
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    monkeypatch.setattr(torch, "get_num_threads", lambda: pool[-1])
    monkeypatch.setattr(torch, "set_num_threads", pool.append)
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    with share_of_machine(Settings(local_workers=workers, device="cpu")):
        assert pool[-1] == threads


def test_processes_of_one_machine_take_the_gpus_in_turn(monkeypatch, tmp_path):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def start(stack, **given):
        settings = Settings(**{"local_workers": 2, "cache_dir": tmp_path} | given)
        return stack.enter_context(share_of_machine(settings)).index

    with pretend_gpu(), ExitStack() as lasting:
        with ExitStack() as passing:
            assert [start(lasting), start(passing), start(lasting)] == [0, 1, 0]
        assert [start(lasting, local_workers=0), start(lasting, device="cuda:0")] == [0, 0]
        assert start(lasting) == 1, "a restarted process takes the GPU that was left"


def test_a_network_that_cannot_be_copied_is_served_on_the_gpu_itself():
    model = tiny_model()
    model.network.lock = threading.Lock()
    with pretend_gpu(), Catalog(Settings(), [model]) as catalog:
        assert next(catalog.get().runner.original.parameters()).is_cuda


PICTURES = {f"{('cat', 'dog')[n]}/{n}.png": encoded(scene(n)) for n in range(2)}
QUESTIONS = {"classification": (tiny_model, {"target": "dog"}), **TASKS}
CHEAP = '{"relevance_gain": {"steps": 2}}'
METHODS = {"gradient": "{}", "auto": "{}", "occlusion": '{"window": 16, "stride": 16}'}
HIDING = b'{"id": "corner", "change": {"kind": "hide", "box": [0, 0, 0.5, 0.5]}}'
JOBS = {
    "maps": {"methods": "auto"},
    "scores": {"methods": "gradient", "benchmarks": "robustness,sparseness"},
    "audit": {"methods": "gradient", "benchmarks": "randomisation", "params": CHEAP},
    "accuracy": {},
    "whatif": {"hide": "0,0,0.5,0.5"},
    "compare": {"methods": "gradient", "benchmarks": "sparseness", "findings": HIDING},
}


def test_every_analysis_is_covered():
    built_in = {name for name in ANALYSES if ANALYSES[name].module.startswith("gradsight.")}
    assert built_in == {*JOBS, "discover", "repair"}


@pytest.mark.parametrize("task", QUESTIONS)
def test_a_task_is_served_on_a_gpu_as_on_the_cpu(task, tmp_path, monkeypatch, caplog):
    make, question = QUESTIONS[task]
    fields = {name: str(value) for name, value in question.items()}
    jobs = [(name, job) for name, job in JOBS.items() if name != "accuracy"]
    if task == "classification":
        jobs += [
            ("accuracy", JOBS["accuracy"]),
            ("audit", {"methods": "gradient", "quick": "true"}),
        ]

    def answers(device):
        service = app.create_app(make(), device=device, data_dir=tmp_path / device)
        with TestClient(service) as client:
            photo = PICTURES["cat/0.png"]
            found = [client.post("/v1/predict", content=photo).json()]
            for method, params in METHODS.items():
                asked = fields | {"method": method, "params": params, "format": "npy"}
                raw = client.post("/v1/saliency", params=asked, content=photo).raise_for_status()
                values = np.load(io.BytesIO(raw.content))
                found.append((values / np.abs(values).max())[::3, ::3].tolist())
            for name, job in jobs:
                asked = {} if name == "accuracy" else fields
                if name == "compare":
                    asked = asked | {"against": make().name}
                finished(client, url := submit(client, PICTURES, analysis=name, **job, **asked))
                found.append(rows(client, url))
            return found, client.app.state.catalog.get().identity.digest

    let_folding_win(monkeypatch)
    caplog.set_level(logging.INFO, "gradsight")
    expected, identity = answers("cpu")
    with pretend_gpu() as machine:
        found, identity_there = answers("cuda:1")
        assert machine.peak > 0
    assert identity_there == identity, "or workers on a GPU would not take a CPU server's jobs"
    assert_alike(found, expected)
    # The screen and calibration log an error and carry on, which would hide a misplaced tensor.
    assert ("folded, CUDA graphs" in caplog.text) == (task == "classification")
    assert "stopped early" not in caplog.text
    assert "same device" not in caplog.text
