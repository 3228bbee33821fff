"""What an analysis ran on, for the record that it leaves."""

import platform
from importlib.metadata import version
from typing import Any

import torch
from pydantic import BaseModel, Field

from gradsight.app.service.identity import ModelIdentity, stored_input
from gradsight.app.service.served import ServedModel
from gradsight.explain import Accelerated

_LIBRARIES = ("gradsight", "torch", "torchvision", "timm", "numpy", "pillow")


class ModelRecord(BaseModel):
    name: str
    source: str = Field(description="The path or the Hub id that it was loaded from.")
    arch: str | None
    sha256: str = Field(description="Of the weights.")
    classes: int = Field(description="How many it has.")
    activation: str
    preprocessing: dict[str, Any] = Field(description="The keys of a manifest's [input].")
    architecture: str | None = Field(None, description="A digest of its operations and code.")
    task: str = Field("classification", exclude_if=lambda task: task == "classification")
    threshold: float | None = Field(None, exclude_if=lambda threshold: threshold is None)
    prompts: list[str] | None = Field(None, exclude_if=lambda prompts: prompts is None)


class Environment(BaseModel):
    versions: dict[str, str]
    device: str
    hardware: str
    precision: str
    plan: str = Field(description="How the network was run at that precision.")


def model_record(served: ServedModel, identity: ModelIdentity) -> ModelRecord:
    model = served.model
    return ModelRecord(
        name=model.name,
        source=model.source,
        arch=model.arch,
        sha256=identity.sha256,
        architecture=identity.architecture,
        classes=len(model.labels),
        activation=identity.activation,
        task=model.task,
        threshold=identity.threshold,
        prompts=None if model.prompts is None else list(model.prompts),
        preprocessing=stored_input(model.input),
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
