"""`accelerate`, which finds the fastest way to run a network that still gives true gradients."""

import copy
import logging
import math
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor, nn

from gradsight.explain.accelerate.accelerated import Accelerated
from gradsight.explain.accelerate.calibration import Calibration, ChosenRecipe
from gradsight.explain.accelerate.plan_cache import PlanCache
from gradsight.explain.accelerate.plans import Plan, Precision
from gradsight.explain.axes import is_volume
from gradsight.explain.backend.batch import check_images
from gradsight.explain.backend.devices import is_out_of_memory, pick_device
from gradsight.explain.backend.runner import Runner
from gradsight.explain.copying import copy_of
from gradsight.explain.errors import SettingError
from gradsight.explain.state import allow_interrupt, exact_arithmetic, recording

logger = logging.getLogger("gradsight")


class UncopyableError(SettingError):
    """The network is on another device than the one asked for, and no copy can go there."""


def accelerate(
    network: nn.Module,
    samples: Tensor,
    *,
    device: str | torch.device = "auto",
    precision: Precision = "auto",
    cache_dir: Path | None = None,
    weights_id: str | None = None,
    cuda_graphs: bool = True,
    choice: ChosenRecipe | None = None,
) -> Accelerated:
    """Copy `network` to `device`, and run it by the fastest plan that is right on `samples`.

    `samples` are a few preprocessed pictures, (N, C, H, W), in the size to be explained. `auto`
    allows their median gradient to be 2% from float64, `exact` keeps to float32, and `fast` allows
    any rounding. An optimisation that fails or disagrees is dropped, with a line in the log.
    A plan for volumes or clips is compared with the plain network in float32.

    With both `cache_dir` and `weights_id`, a digest of the weights, the choice is kept on disk.
    Without `cuda_graphs`, no plan captures any. After training, give the `choice` of the earlier
    result: its plan is then only checked on the new weights, and nothing is timed again.

    >>> fast = accelerate(network, images)
    >>> maps = Gradient(fast)(images)
    """
    check_images(samples)
    if precision not in get_args(Precision):
        raise SettingError(f"precision must be auto, exact or fast, not {precision!r}")
    Runner.of(network).notice_changes()
    source = Runner.of(network).original
    place = pick_device(str(device))
    with recording():
        with exact_arithmetic():
            original = _own_copy(source, place)
        samples = Runner(original).place(samples).to(place).clone()
        calibration = Calibration(original, samples, precision, cuda_graphs)
        cache = None
        if cache_dir is not None and weights_id is not None:
            cache = PlanCache(
                Path(cache_dir), weights_id, original, samples, precision, cuda_graphs
            )
        if choice is None and cache:
            choice = cache.load()
        if choice is None or (build := calibration.restore(choice)) is None:
            choice, build = calibration.choose()
            allow_interrupt()  # An interruption drops sound plans too, so cache nothing then.
            # A lack of memory may pass, and so may whatever kept the network from float64.
            is_final = choice.error is not None or is_volume(samples)
            if cache and is_final and not calibration.was_short_of_memory:
                cache.save(choice)
    if samples.is_cuda:
        torch.cuda.empty_cache()  # The runner sizes its batches by the memory that is free.
    plan = Plan(choice.name, precision, choice.error)
    logger.info("Running %s on %s by %s", type(original).__name__, place, plan)
    accelerated = Accelerated(original, build, plan, samples, source, choice)
    if choice.batch_size is not None and not accelerated.runner.traits.singly:
        accelerated.runner.max_pixels = choice.batch_size * math.prod(samples.shape[2:])
    return accelerated


def _own_copy(network: nn.Module, device: torch.device) -> nn.Module:
    try:
        own = copy_of(network)
    except (TypeError, RuntimeError, copy.Error) as error:  # It holds a lock or a file, say.
        if is_out_of_memory(error):
            raise
        if any(weight.device != device for weight in network.parameters()):
            raise UncopyableError(
                f"the network cannot be copied ({error}), so move it to {device} yourself"
            ) from None
        logger.warning("Running the network itself, since it cannot be copied: %s", error)
        return network
    return own.to(device).eval()
