"""`make gpu-check`, as far as it goes with no GPU. `--rehearse` also runs its timed cases."""

import sys

import gpu_cases
import gpu_check
import pytest
import torch

from gradsight.explain.accelerate import graphs
from support.pretend_gpu import pretend_gpu


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    models = {k: gpu_check.seeded_model(folder / k, *tiny) for k, tiny in gpu_check.TINY.items()}
    small = {"batch_sizes": (3, 16), "other_plans": 1, "clients": 4, "judges_speed": False}
    return gpu_cases.Bench(torch.device("cuda:0"), models, folder, **small)


def test_with_no_gpu_it_says_so_and_fails(tmp_path):
    with pretend_gpu(gpus=0), pytest.raises(SystemExit, match="needs a GPU, and checked nothing"):
        gpu_check.main(["--out", str(tmp_path / "report.md")])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "case", ["methods_and_benchmarks", "graphs_after_other_plans", "out_of_memory"]
)
def test_a_case_passes_on_the_stand_in(bench, case):
    with pretend_gpu():
        rows = list(getattr(gpu_cases, case)(bench))
    assert len(rows) >= 3
    assert [row for row in rows if not row.passed] == []


def test_it_catches_graphs_that_share_a_stream(bench, monkeypatch):
    monkeypatch.setattr(graphs, "_RECORDERS", Forgetful())
    with pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "Stream", lambda device: "the only stream")
        with pytest.raises(RuntimeError, match="illegal memory access"):
            list(gpu_cases.graphs_after_other_plans(bench))


class Forgetful(set):
    def add(self, _):
        pass


@pytest.mark.parametrize(
    ("ending", "seconds", "fault"),
    [("pass", 60, None), ("1 / 0", 60, "exited with 1"), ("pass", 0, "ran out of time")],
)
def test_a_case_that_crashes_or_hangs_fails_alone(ending, seconds, fault):
    script = f"import time; time.sleep({0 if seconds else 600}); print('| a | b | ok |'); {ending}"
    text = gpu_check.section("Title", [sys.executable, "-S", "-c", script], seconds)
    assert ("| a | b | ok |" in text) == (seconds > 0)
    assert (f"| {fault} | **FAILED** |" in text) == ("FAILED" in text) == bool(fault)
    assert ("ZeroDivisionError" in text) == (ending == "1 / 0")
