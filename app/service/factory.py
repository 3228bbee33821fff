"""From what a user names to a model on its device, for servers, commands and Python calls alike."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from gradsight.app.memory import collection_paused, trim_heap
from gradsight.app.service.device_thread import DeviceThread, run_here
from gradsight.app.service.screening import screened
from gradsight.app.service.served import ServedModel, sample_inputs
from gradsight.app.service.snapshots import Snapshot, current_copy, snapshot_of
from gradsight.app.settings import Settings
from gradsight.explain import Accelerated, Gradient, accelerate
from gradsight.explain.accelerate.calibration import reason_to_stay_plain
from gradsight.explain.accelerate.optimise import UncopyableError
from gradsight.explain.accelerate.plans import PLAIN
from gradsight.explain.backend.devices import is_out_of_memory, pick_device
from gradsight.models import Model
from gradsight.models.loading import Description

log = logging.getLogger("gradsight")

ModelSource = Model | str | Path

# Measuring costs about 300 plain passes, and checking a known plan about 40. A model on which this
# many have been spent is likely to get more. They are counted, and not timed, so that a script
# always switches at the same call.
_PASSES_SPENT_TO_CALIBRATE = 100
# A plan saves about half of each pass, so this many repay it within one call.
_PASSES_AHEAD_TO_CALIBRATE = 600
# A run on a model's files usually finds its plan in the cache, which costs less.
_PASSES_OF_A_RUN_TO_CALIBRATE = 100


def build_served(
    source: ModelSource | ServedModel,
    settings: Settings,
    thread: DeviceThread | None = None,
    *,
    calibrate: bool = False,
) -> ServedModel:
    """Load a model if need be, screen it, and put it on its device.

    With a `thread`, the model runs there, and this must be called there. With none, it runs in the
    caller's thread, and a `Model` stays as and where its owner left it, with any plan that
    has been made for its present weights. `calibrate` picks the fastest plan that is
    precise enough, and warms it. A `ServedModel` is placed anew.
    """
    if isinstance(source, Model) and thread is None:
        return _of_snapshot(snapshot_of(source), settings)
    model = source.model if isinstance(source, ServedModel) else _loaded(source, settings)
    device = thread.device if thread else pick_device(settings.device)
    network = _calibrated(model, settings, device) if calibrate else model.network.to(device)
    served = ServedModel(model, settings, network, thread.run if thread else run_here)
    if calibrate:
        Gradient(network).explain(served.samples()[:1])
        trim_heap()  # Calibration has freed several copies of the network.
    return served


def calibrated(served: ServedModel) -> ServedModel:
    """Give a model that runs in the caller's thread the plan that a server would give it."""
    if isinstance(served.network, Accelerated):
        return served
    served.model.network.cpu()  # `accelerate` puts a copy of its own on the device.
    return build_served(served, served.settings, calibrate=True)


def planned_for_call(served: ServedModel, passes: int) -> ServedModel:
    """Give the model with a plan once its work repays one, counting the `passes` that come next.

    Call it before the work, so that all of a call has one plan.
    """
    is_due = _is_due(served, passes, _PASSES_AHEAD_TO_CALIBRATE)
    return _planned(served, passes, is_due=is_due)


def planned_for_run(models: Sequence[ServedModel], passes: int) -> list[ServedModel]:
    """As `planned_for_call`, for a run that takes `passes` on each of its models.

    If one gets a plan, all do. Otherwise a model would differ from its own copy by rounding.
    """
    is_due = any(_is_due(each, passes, _PASSES_OF_A_RUN_TO_CALIBRATE) for each in models)
    return [_planned(each, passes, is_due=is_due) for each in models]


def without_plan(served: ServedModel) -> ServedModel:
    """Give a model in memory with its owner's own network, which a custom explainer holds."""
    if served.snapshot is None or served.network is served.model.network:
        return served
    return ServedModel(served.model, served.settings)


def described(source: str | Path, settings: Settings) -> Description:
    """Gather all that the settings state about a model. Nothing else reads those settings."""
    return Description(
        source,
        arch=settings.arch,
        labels=settings.classes,
        task=settings.task,
        input=settings.input,
        transform=settings.input_transform,
        prompts=settings.prompts,
    )


def _loaded(source: ModelSource, settings: Settings) -> Model:
    if isinstance(source, Model):
        return current_copy(source)
    if not isinstance(source, str | Path):
        raise TypeError("give a path, a Hub id or a Model; wrap a network as Model(network)")
    with collection_paused():
        return described(source, settings).load()


def _is_due(served: ServedModel, passes: int, least_if_loaded: int) -> bool:
    if isinstance(served.network, Accelerated):
        return True
    if served.snapshot is None:
        return passes >= least_if_loaded
    spent = served.snapshot.passes
    return spent >= _PASSES_SPENT_TO_CALIBRATE or passes >= _PASSES_AHEAD_TO_CALIBRATE


def _planned(served: ServedModel, passes: int, *, is_due: bool) -> ServedModel:
    if (snapshot := served.snapshot) is None:
        return calibrated(served) if is_due else served
    if isinstance(served.network, Accelerated):
        return served
    snapshot.passes += passes
    precision = served.settings.precision
    if is_due and precision not in snapshot.networks:
        snapshot.networks[precision] = _planned_in_place(snapshot, served)
    return _of_snapshot(snapshot, served.settings) if snapshot.networks.get(precision) else served


def _of_snapshot(snapshot: Snapshot, settings: Settings) -> ServedModel:
    served = ServedModel(snapshot.model, settings, snapshot.networks.get(settings.precision))
    served.snapshot, served.runner.studies = snapshot, snapshot.studies
    return served


def _planned_in_place(snapshot: Snapshot, served: ServedModel) -> Accelerated | None:
    """Accelerate a copy on the network's own device. None means that the network itself runs."""
    model, settings = snapshot.model, served.settings
    choice = snapshot.choices.get(settings.precision)
    devices = {weight.device for weight in model.network.parameters()}
    if len(devices) != 1 or (choice and choice.recipe == PLAIN):
        return None
    (device,) = devices
    if device.type not in ("cpu", "cuda") or reason_to_stay_plain(model.network, device):
        return None
    try:
        network = accelerate(
            model.network,
            served.samples(),
            device=device,
            precision=settings.precision,
            cache_dir=None if choice else settings.cache_dir,
            weights_id=_weights_id(model),
            # A capture is not safe beside the owner's own graphs and threads.
            cuda_graphs=False,
            choice=choice,
        )
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        log.warning("Running the plain network, since a copy of it does not fit in memory.")
        return None
    assert network.choice is not None
    snapshot.choices[settings.precision] = network.choice
    return None if network.choice.recipe == PLAIN else network


def _weights_id(model: Model) -> str:
    return f"{model.arch} {model.sha256}"


def _calibrated(model: Model, settings: Settings, device: torch.device) -> Accelerated:
    samples = sample_inputs(model.input)
    screened(model, lambda: samples, settings.cache_dir)  # The findings decide which plans apply.
    accelerated = partial(
        accelerate,
        samples=samples,
        device=device,
        precision=settings.precision,
        cache_dir=settings.cache_dir,
        weights_id=_weights_id(model),
        cuda_graphs=settings.cuda_graphs,
    )
    try:
        return accelerated(model.network)
    except UncopyableError:
        return accelerated(model.network.to(device))
