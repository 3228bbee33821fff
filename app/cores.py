"""How many cores this process may use, which in a container is fewer than the machine has."""

import math
import os
from contextlib import suppress
from pathlib import Path


def cpu_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """A container's limit, in cores, as `docker run --cpus` and Kubernetes set it."""
    # Version 2 of cgroups has both numbers in one file. No limit is "max" there, and -1 before it.
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(n) for name in names for n in (cgroup / name).read_text().split())
            return quota / period if quota > 0 else math.inf
    return math.inf


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min(allowed or 1, cpu_quota())))


def fit_torch_to_cores(processes: int = 1) -> None:
    """Give torch this process's share of the cores, unless the user has chosen its threads.

    torch counts the host's cores. Its threads spin while they wait for each other, so any beyond
    the share use up the time that the working ones need.
    """
    import torch  # Decoding an image counts the cores too, and needs no torch.

    share = max(1, usable_cores() // processes)
    chosen = os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")
    if not chosen and share < torch.get_num_threads():
        torch.set_num_threads(share)
