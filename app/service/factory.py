"""From what a user names to a model on its device, for servers, commands and Python calls alike."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from gradsight.app.memory import collection_paused, trim_heap
from gradsight.app.service.device_thread import DeviceThread, run_here
from gradsight.app.service.model_state import state_of
from gradsight.app.service.screening import screened
from gradsight.app.service.served import ServedModel, sample_inputs
from gradsight.app.settings import Settings
from gradsight.explain import Accelerated, Gradient, accelerate
from gradsight.explain.accelerate.optimise import UncopyableError
from gradsight.explain.backend.devices import pick_device
from gradsight.models import Model
from gradsight.models.loading import Description

ModelSource = Model | str | Path


@dataclass(frozen=True)
class _Snapshot:
    """What earlier calls learnt of a model in memory, which holds while its state is the same.

    Hashing a network's weights and studying its layers take several times as long as one map.
    """

    state: list[object]
    model: Model  #: A copy, which caches the SHA-256 of these weights.
    studies: dict[Hashable, Any] = field(default_factory=dict)


_SNAPSHOTS: WeakKeyDictionary[Model, _Snapshot] = WeakKeyDictionary()


def build_served(
    source: ModelSource | ServedModel,
    settings: Settings,
    thread: DeviceThread | None = None,
    *,
    calibrate: bool = False,
) -> ServedModel:
    """Load a model if need be, screen it, and put it on its device.

    With a `thread`, the model runs there, and this must be called there. With none, it runs in the
    caller's thread, and a `Model` stays as and where its owner left it. `calibrate` picks the
    fastest plan that is precise enough, and warms it. A `ServedModel` is placed anew.
    """
    if isinstance(source, Model) and thread is None:
        return _as_it_is(source, settings)
    model = source.model if isinstance(source, ServedModel) else _loaded(source, settings)
    device = thread.device if thread else pick_device(settings.device)
    network = _calibrated(model, settings, device) if calibrate else model.network.to(device)
    served = ServedModel(model, settings, network, thread.run if thread else run_here)
    if calibrate:
        Gradient(network).explain(served.samples()[:1])
        trim_heap()  # Calibration has freed several copies of the network.
    return served


def described(source: str | Path, settings: Settings) -> Description:
    """Gather all that the settings state about a model. Nothing else reads those settings."""
    return Description(
        source,
        arch=settings.arch,
        labels=settings.classes,
        task=settings.task,
        input=settings.input,
    )


def _loaded(source: ModelSource, settings: Settings) -> Model:
    if isinstance(source, Model):
        source.require_input()
        current = copy.copy(source)
        vars(current).pop("sha256", None)  # It may have been trained since its hash was cached.
        return current
    if not isinstance(source, str | Path):
        raise TypeError("give a path, a Hub id or a Model; wrap a network as Model(network)")
    with collection_paused():
        return described(source, settings).load()


def _as_it_is(model: Model, settings: Settings) -> ServedModel:
    state, known = state_of(model), _SNAPSHOTS.get(model)
    if known is None or known.state != state:
        known = _SNAPSHOTS[model] = _Snapshot(state, _loaded(model, settings))
    served = ServedModel(known.model, settings)
    served.runner.studies = known.studies
    return served


def _calibrated(model: Model, settings: Settings, device: torch.device) -> Accelerated:
    samples = sample_inputs(model.input)
    screened(model, lambda: samples, settings.cache_dir)  # The findings decide which plans apply.
    accelerated = partial(
        accelerate,
        samples=samples,
        device=device,
        precision=settings.precision,
        cache_dir=settings.cache_dir,
        weights_id=f"{model.arch} {model.sha256}",
        cuda_graphs=settings.cuda_graphs,
    )
    try:
        return accelerated(model.network)
    except UncopyableError:
        return accelerated(model.network.to(device))
