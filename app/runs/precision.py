"""A process's model, set up as one run needs it."""

import copy
import logging

import torch

from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.records import Start
from gradsight.app.runs.upgrades.inputs import with_earlier_input
from gradsight.app.service.served import ServedModel
from gradsight.explain import Accelerated, Plan
from gradsight.explain.accelerate.calibration import BY_METHOD
from gradsight.explain.accelerate.plans import PLAIN

log = logging.getLogger("gradsight")

_COARSEST_FIRST = ("fast", "auto", "exact")
_FLOAT32_ERROR = 1e-5  # Plans with less error than this differ only in their order of operations.
_SHARED_BATCH_PIXELS = 3 * 224 * 224


def model_for_job(
    served: ServedModel, folder: RunFolder, *, shares_device: bool, against: bool = False
) -> ServedModel:
    """The model with the run's limits and precision. The first call marks the run as started.

    `against` is for a run's second model, which has a plan of its own.

    A worker whose own plan is too coarse runs the plain float32 network, so any worker with the
    model can continue. Where the device is shared with requests, each of those waits for one pass
    of the run. On a CPU a pass's time grows with its batch, so the batches are then kept small.
    """
    record, network = folder.record, served.network
    served = served if against else with_earlier_input(served, record.model.input)
    own = network.plan if isinstance(network, Accelerated) else Plan(PLAIN.name, "exact", None)
    allowed = _COARSEST_FIRST.index(own.precision) >= _COARSEST_FIRST.index(record.precision)
    start = Start(plan=own.name, error=own.error) if allowed else Start(plan=PLAIN.name, error=None)
    start = folder.begin(start, against=against)
    if not _as_precise(own, start):
        log.warning("Running %s on the plain network, since it began as %s", folder.id, start.plan)
        network = served.runner.original
    limits = record.model_dump(include={"max_image_bytes", "max_image_pixels"})
    for_job = ServedModel(
        served.model, served.settings.model_copy(update=limits), network, served.run
    )
    if shares_device and served.runner.place(torch.empty(0)).is_cpu:
        runner = for_job.runner = copy.copy(for_job.runner)  # Requests keep their batch size.
        runner.max_pixels = min(runner.max_pixels or _SHARED_BATCH_PIXELS, _SHARED_BATCH_PIXELS)
    return for_job


def _as_precise(own: Plan, start: Start) -> bool:
    if own.name in (start.plan, PLAIN.name) or own.precision == "exact":
        return True
    if own.name.endswith(BY_METHOD) and not start.plan.endswith(BY_METHOD):
        return False
    return own.error is not None and own.error <= max(start.error or 0, _FLOAT32_ERROR)
