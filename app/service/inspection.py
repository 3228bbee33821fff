"""What a model is, and whether it can be explained."""

import threading
from weakref import WeakKeyDictionary

import torch

from gradsight.app.service.card import ImageKind, Layers, ModelCard, PrecisionPlan, TileSupport
from gradsight.app.service.device_thread import Priority
from gradsight.app.service.served import ServedModel
from gradsight.app.service.tiles.support import tile_input, why_not_tiled
from gradsight.explain import METHODS, Accelerated, NotApplicableError
from gradsight.explain.backend.batch import Batch
from gradsight.explain.layers.survey import survey
from gradsight.explain.screen.verification import Verification, verify_gradient
from gradsight.models import InputSpec, Model
from gradsight.models.tasks.segmentation import Segmentation

_UNUSABLE: WeakKeyDictionary[ServedModel, dict[str, str]] = WeakKeyDictionary()
_FINDING_UNUSABLE = threading.Lock()


def card(served: ServedModel) -> ModelCard:
    model, network = served.model, served.network
    assert isinstance(network, Accelerated)

    def look() -> tuple[str, Layers]:
        placed = served.runner.place(torch.zeros(1, model.input.channels, *model.input.trial_size))
        found = survey(served.runner, placed)
        default = found.main[-1].name if found.main else None
        return str(placed.device), Layers(default=default, usable=list(found.usable))

    device, layers = served.call(look, Priority.QUICK)
    plan, task = network.plan, model.task_handler
    return ModelCard(
        name=model.name,
        ready=True,
        arch=model.arch,
        sha256=model.sha256,
        identity=served.identity.digest,
        input=model.input,
        inputs=model.inputs,
        task=model.task,
        asks=list(task.usable_asks),
        takes=_image_kind(model.input),
        activation=model.activation or "none",
        labels=list(model.labels),
        aliases=[list(each) for each in model.labels.aliases] if any(model.labels.aliases) else [],
        background=0 if isinstance(task, Segmentation) and task.has_background else None,
        scored_sign=task.scored_sign,
        device=device,
        precision=PrecisionPlan(requested=plan.precision, plan=plan.name, error=plan.error),
        layers=layers,
        tiles=_tile_support(model),
        notes=list(model.notes),
        warnings=served.warnings,
        loaded_at=served.loaded_at,
        reload_error=served.reload_error,
    )


def _image_kind(spec: InputSpec) -> ImageKind:
    if spec.is_volume:
        return "scans" if spec.is_scan else "clips"
    return "bands" if spec.has_bands else "pictures"


def _tile_support(model: Model) -> TileSupport:
    if refusal := why_not_tiled(model):
        return TileSupport(refusal=refusal)
    height, width = tile_input(model).size
    return TileSupport(size=(width, height))


def refusals(served: ServedModel, layer: str | None = None) -> dict[str, str | None]:
    """Say why each method does not apply, or None if it does. Those that can read `layer` do."""
    sample = served.samples()[:1]

    def check() -> dict[str, str | None]:
        batch = Batch(served.runner, sample)
        found: dict[str, str | None] = dict.fromkeys(METHODS)
        for name in METHODS:
            reads_layer = layer and "layer" in METHODS[name].schema()["properties"]
            params = {"layer": layer} if reads_layer else None
            try:
                served.explainer(name, params, None, 0).check(batch)
            except NotApplicableError as error:
                found[name] = str(error)
        return found

    return served.call(check)


def unusable_methods(served: ServedModel) -> dict[str, str]:
    """Give the `refusals` that naming a layer would not lift. They are found once for a model."""
    if served not in _UNUSABLE:
        with _FINDING_UNUSABLE:  # It costs a dozen gradients, so those who ask meanwhile wait.
            if served not in _UNUSABLE:
                _UNUSABLE[served] = _find_unusable(served)
    return _UNUSABLE[served]


def _find_unusable(served: ServedModel) -> dict[str, str]:
    found = {name: reason for name, reason in refusals(served).items() if reason}
    layers = card(served).layers
    if layers.default or not layers.usable:
        return found
    with_layer = refusals(served, layers.usable[-1])
    return {name: reason for name, reason in found.items() if with_layer[name]}


def verified_gradient(served: ServedModel) -> Verification:
    """What finite differences say of the input gradient, near the sample pictures."""
    samples = served.samples()

    def check() -> Verification:
        return verify_gradient(served.runner.original, served.runner.place(samples))

    return served.call(check)
