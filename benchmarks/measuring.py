"""Time and memory, for the benchmarks."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

Work = Callable[[], object]
clock = time.perf_counter  #: On a busy machine, a benchmark can put `time.process_time` here.


def seconds(work: Work, device: torch.device) -> float:
    _wait(device)
    start = clock()
    work()
    _wait(device)
    return clock() - start


def medians(works: Sequence[Work], rounds: int, device: torch.device) -> list[float]:
    """The works take turns, in an order that flips each round, so drift hits them alike."""
    times: list[list[float]] = [[] for _ in works]
    for number in range(rounds):
        for index in sorted(range(len(works)), reverse=number % 2 == 1):
            times[index].append(seconds(works[index], device))
    return [statistics.median(each) for each in times]


def with_peak_megabytes(work: Work, device: torch.device) -> tuple[object, float]:
    """The result, and the most memory in use beyond that before. On a CPU, NaN except on Linux."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return work(), (torch.cuda.max_memory_allocated(device) - before) / 1e6
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    except OSError:
        return work(), float("nan")
    before = _resident("VmRSS")
    return work(), _resident("VmHWM") - before


def _resident(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 / 1e6


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
