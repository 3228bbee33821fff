"""`accelerate`, which finds the fastest way to run a network that still gives true gradients."""

import copy
import logging
import math
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor, nn

from gradsight.explain.accelerate.accelerated import Accelerated
from gradsight.explain.accelerate.building import Build
from gradsight.explain.accelerate.calibration import Calibration
from gradsight.explain.accelerate.engines import Eager
from gradsight.explain.accelerate.plan_cache import PlanCache
from gradsight.explain.accelerate.plans import PLAIN, Plan, Precision
from gradsight.explain.backend.batch import check_images
from gradsight.explain.backend.devices import is_out_of_memory, pick_device
from gradsight.explain.backend.readout import Readout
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
) -> Accelerated:
    """Copy `network` to `device`, and run it by the fastest plan that is right on `samples`.

    `samples` are a few preprocessed pictures, (N, C, H, W), in the size to be explained. `auto`
    allows their median gradient to be 2% from float64, `exact` keeps to float32, and `fast` allows
    any rounding. An optimisation that fails or disagrees is dropped, with a line in the log.

    With both `cache_dir` and `weights_id`, a digest of the weights, the choice is kept on disk.
    Without `cuda_graphs`, no plan captures any.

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
        if isinstance(original, Readout):
            # Plans are checked on class logits, which say nothing of this network's questions.
            plain, plan = Build(PLAIN, Eager(original), original), Plan(PLAIN.name, precision, None)
            return Accelerated(original, plain, plan, samples, source)
        calibration = Calibration(original, samples, precision, cuda_graphs)
        cache = None
        if cache_dir is not None and weights_id is not None:
            cache = PlanCache(
                Path(cache_dir), weights_id, original, samples, precision, cuda_graphs
            )
        choice = cache.load() if cache else None
        if choice is None or (build := calibration.restore(choice)) is None:
            choice, build = calibration.choose()
            allow_interrupt()  # An interruption drops sound plans too, so cache nothing then.
            # A lack of memory may pass, and so may whatever kept the network from float64.
            if cache and choice.error is not None and not calibration.was_short_of_memory:
                cache.save(choice)
    if samples.is_cuda:
        torch.cuda.empty_cache()  # The runner sizes its batches by the memory that is free.
    plan = Plan(choice.recipe.name, precision, choice.error)
    logger.info("Running %s on %s by %s", type(original).__name__, place, plan)
    accelerated = Accelerated(original, build, plan, samples, source)
    if choice.batch_size is not None:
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
