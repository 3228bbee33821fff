"""What an audit ran on, in enough detail to run it again."""

import copy
import platform
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import torch
from pydantic_core import to_jsonable_python

from gradsight.app.service.audit.auditor import Auditor
from gradsight.app.service.audit.planning import USABLE
from gradsight.app.service.audit.record import Environment, ModelRecord, PlanRecord
from gradsight.app.service.evaluation import TRUTH
from gradsight.app.service.served import ServedModel
from gradsight.explain import BENCHMARKS, METHODS, Accelerated
from gradsight.explain.registry import Registry
from gradsight.explain.settings import Configurable

_LIBRARIES = ("gradsight", "torch", "torchvision", "timm", "numpy", "pillow")


def plan_record(auditor: Auditor) -> PlanRecord:
    plan, labels = auditor.plan, auditor.served.labels
    benchmarks = [name for name in auditor.benchmarks if name != USABLE]
    params = {name: _open(METHODS, name, auditor.explainers[name]) for name in auditor.methods}
    params |= {name: _open(BENCHMARKS, name, auditor.benchmarks[name]) for name in benchmarks}
    target = None if plan.target is None else str(plan.target)
    if plan.target is not None and plan.target != TRUTH:
        target = f"index:{labels.resolve(plan.target)}"
    return PlanRecord(
        methods=auditor.methods,
        benchmarks=benchmarks,
        params=to_jsonable_python(params, fallback=lambda value: f"<{type(value).__name__}>"),
        target=target,
        sign=plan.sign,
        seed=plan.seed,
    )


def model_record(served: ServedModel) -> ModelRecord:
    model = copy.copy(served.model)
    vars(model).pop("sha256", None)  # A notebook's model may have been trained since it was cached.
    return ModelRecord(
        name=model.name,
        source=model.source,
        arch=model.arch,
        sha256=model.sha256,
        classes=len(model.labels),
        activation=model.activation,
        preprocessing=to_jsonable_python(asdict(model.input)),
    )


def environment(served: ServedModel) -> Environment:
    device = served.runner.place(torch.empty(0)).device
    plan = served.network.plan if isinstance(served.network, Accelerated) else None
    return Environment(
        versions={"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
        device=device.type,
        hardware=(
            torch.cuda.get_device_name(device)
            if device.type == "cuda"
            else f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        ),
        precision=plan.precision if plan else "exact",
        plan=plan.name if plan else "plain",
    )


def _open(registry: Registry[Any], name: str, made: Configurable) -> dict[str, Any]:
    """Its settings, but for those that its name fixes."""
    preset = registry[name].preset if name in registry else {}
    return {key: value for key, value in made.settings.items() if key not in preset}
