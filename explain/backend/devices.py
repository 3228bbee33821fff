"""Choosing a device, and knowing when its memory is short."""

import logging
import re

import torch
from torch import Tensor

from gradsight.explain.errors import SettingError

logger = logging.getLogger("gradsight")

# Only torch's GPU allocator raises `OutOfMemoryError`. The CPU's allocator, CUDA itself, cuBLAS and
# cuDNN raise a plain `RuntimeError` with one of these. cuDNN finds no engine when none of them gets
# its workspace (https://github.com/pytorch/pytorch/issues/108645).
_OUT_OF_MEMORY = re.compile(
    "DefaultCPUAllocator: |out of memory|ALLOC(ATION)?_FAILED|unable to find an engine"
)


def pick_device(name: str = "auto") -> torch.device:
    """`auto` is the first GPU that torch can use. Otherwise it is the CPU, and the log says why."""
    if name == "cpu":
        return torch.device("cpu")
    gpus = usable_gpus()
    if name in ("auto", "cuda") and gpus:
        return gpus[0]
    if name in map(str, gpus):
        return torch.device(name)
    obstacles = " ".join(dict.fromkeys(filter(None, _obstacles())))
    if name != "auto":
        choices = ", ".join(["auto", "cpu", *map(str, gpus)])
        refusal = f"device {name!r} is not available here; use one of {choices}"
        raise SettingError(f"{refusal}. {obstacles}" if obstacles else refusal)
    if obstacles:
        logger.warning("Running on the CPU. %s", obstacles)
    return torch.device("cpu")


def usable_gpus() -> list[torch.device]:
    return [torch.device("cuda", i) for i, obstacle in enumerate(_obstacles()) if not obstacle]


def _obstacles() -> list[str]:
    """For each of the machine's GPUs, why this build of torch cannot use it, or an empty string."""
    count = torch.cuda.device_count()  # This asks the driver, and works even if CUDA cannot start.
    advice = "install a build of torch for an older CUDA"
    if count and not torch.cuda.is_available():
        return count * [
            f"There is a GPU, but CUDA {torch.version.cuda} does not start on its driver; "
            f"update the driver (CUDA 13 needs 580), or {advice}."
        ]
    built_for = re.findall(r"sm_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    oldest = min(((int(major), int(minor)) for major, minor in built_for), default=(0, 0))
    return [
        f"The {torch.cuda.get_device_name(index)} is older than the compute capability "
        f"{oldest[0]}.{oldest[1]} that this torch needs; {advice}."
        if torch.cuda.get_device_capability(index) < oldest
        else ""
        for index in range(count)
    ]


def precise(tensor: Tensor) -> Tensor:
    """In float64, for sums and scores. Apple's GPUs have none, and so get float32."""
    return tensor.to(torch.float32 if tensor.is_mps else torch.float64)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
