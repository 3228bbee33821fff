"""A model on its device, and how work gets there. `factory.build_served` makes one."""

import threading
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from gradsight.app.datasets import Annotations, Item, Listing, annotate
from gradsight.app.datasets.volumes.labelling import annotate_volumes
from gradsight.app.errors import UserError
from gradsight.app.imaging.decode import decode
from gradsight.app.imaging.reader import ImageReader
from gradsight.app.samples import SAMPLES
from gradsight.app.service.answers import Prediction
from gradsight.app.service.device_thread import DeviceCall, DeviceTime, Priority, run_here
from gradsight.app.service.identity import ModelIdentity
from gradsight.app.service.screening import screened
from gradsight.app.service.snapshots import Snapshot
from gradsight.app.settings import Settings
from gradsight.explain import METHODS, Auto, Batch, Explainer, Gradient, SmoothGrad
from gradsight.explain.backend.runner import Runner
from gradsight.explain.methods.auto import AUTO
from gradsight.explain.methods.choice import Choice, choose
from gradsight.explain.screen.findings import remember
from gradsight.models import InputSpec, Labels, Model
from gradsight.models.fingerprint import architecture_digest
from gradsight.models.inputs.further import FurtherInput
from gradsight.models.inputs.preprocessing import preprocess_sample
from gradsight.models.remarks import Remark, texts
from gradsight.models.tasks.classification import Classification

_T = TypeVar("_T")
_REMEMBERED_CHECKS = 256


class ServedModel:
    """`network` is the model's, or its accelerated form. `run` takes work to its device."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        network: nn.Module | None = None,
        run: Callable[[DeviceCall[Any, Any]], Any] = run_here,
    ) -> None:
        settings = settings.for_input(model.input)
        self.model, self.settings, self.run = model, settings, run
        self.name, self.labels = model.name, model.labels
        self.inputs: dict[str, FurtherInput] = model.inputs
        self.reader = ImageReader(
            model.input,
            settings.max_image_bytes,
            settings.max_image_pixels,
            settings.max_decoding_bytes,
        )
        self.loaded_at = datetime.now(UTC)
        self.reload_error: str | None = None  #: Why newer files have not replaced this model.
        self.snapshot: Snapshot | None = None  #: Set for a model that its owner may change.
        self.network = model.network if network is None else network
        self.runner = Runner.of(self.network)
        self.runner.may_change = False  # A served network is not trained, so no pass checks it.
        self.activation = model.task_handler.activate
        self._applicable: set[str] = set()
        self._choice: Choice | None = None
        self.findings = screened(model, self.samples, settings.cache_dir)
        if self.runner.original is not model.network:
            remember(self.runner.original, self.findings)
        if any(finding.kind == "batch" for finding in self.findings):
            self.runner.max_pixels = 1  # One image a pass, so no request changes another's answer.

    @cached_property
    def identity(self) -> ModelIdentity:
        def architecture() -> str:
            return architecture_digest(self.runner.original, self.model.input, self.model.arch_args)

        return ModelIdentity.of(self.model, self.call(architecture, Priority.QUICK))

    @property
    def classifier(self) -> Classification:
        assert isinstance(self.model.task_handler, Classification)
        return self.model.task_handler

    def require_classifier(self, reason: str) -> None:
        if self.model.task != "classification":
            raise UserError(f"The task of {self.name} is {self.model.task}. {reason}.")

    def require_pictures(self, reason: str) -> None:
        if self.model.input.is_volume:
            raise UserError(f"The model {self.name} takes volumes or clips. {reason}.")

    def require_images_alone(self, reason: str) -> None:
        if self.model.inputs:
            names = ", ".join(self.model.inputs)
            raise UserError(f"{self.name} takes further inputs ({names}). {reason}.")

    @property
    def true_classes(self) -> Labels | None:
        """What an image's label may be. Only a classifier has one answer for a whole image."""
        return self.labels if self.model.task == "classification" else None

    @property
    def warnings(self) -> list[str]:
        """What casts doubt on this model's answers."""
        return self.warnings_for(None)

    @property
    def remarks(self) -> list[Remark]:
        """The model's `warnings`, to begin a run's remarks with."""
        return [Remark.warning(text) for text in self.warnings]

    def warnings_for(self, explainer: Explainer | None) -> list[str]:
        """Those of `warnings` that affect one method's maps."""
        return [
            *texts(self.model.notes, "warning"),
            *(f.message for f in self.findings if not explainer or explainer.is_misled_by(f)),
        ]

    @property
    def annotator(self) -> Callable[..., tuple[list[Item], list[Remark]]]:
        """`annotate`, or its counterpart for volumes."""
        if not self.model.input.is_volume:
            return annotate
        limits = self.settings
        return partial(
            annotate_volumes, max_bytes=limits.max_image_bytes, max_voxels=limits.max_image_pixels
        )

    def annotated(self, listing: Listing, given: Annotations) -> tuple[list[Item], list[Remark]]:
        """A batch with its true classes and boxes, and the remarks for all of it."""
        labelled, inputs = bool(self.true_classes), self.model.inputs
        found, remarks = self.annotator(
            listing, given, self.labels, labelled=labelled, inputs=inputs
        )
        return found, [*self.remarks, *remarks]

    def call(
        self,
        work: Callable[[], _T],
        priority: Priority = Priority.LONG,
        abandoned: threading.Event | None = None,
        time: DeviceTime | None = None,
    ) -> _T:
        """Do `work` on the thread that may use the model, and wait for its result."""
        time = time or DeviceTime()
        result: _T = self.run(DeviceCall(lambda _: [work()], None, priority, abandoned, time=time))
        return result

    def explainer(
        self, method: str, params: dict[str, Any] | None, sign: str | None, seed: int
    ) -> Explainer:
        explainer = METHODS[method].create(
            params, network=self.network, activation_fn=self.activation, sign=sign, seed=seed
        )
        explainer.runner = self.runner
        return explainer

    def settled_explainer(
        self, method: str, params: dict[str, Any] | None, sign: str | None, seed: int
    ) -> Explainer:
        """`explainer`, with the pick of any `auto` made and spelled out in its settings.

        This may wait for the device's thread, so it cannot be called from there.
        """
        explainer = self.explainer(method, params, sign, seed)
        if isinstance(explainer, Auto) and explainer.picked is None:
            explainer.settle(self.choice())
        elif isinstance(explainer, SmoothGrad) and explainer.method == AUTO:
            inner = self.settled_explainer(AUTO, explainer.method_params, None, seed).settings
            return self.explainer(method, {**(params or {}), "method_params": inner}, sign, seed)
        return explainer

    def choice(self) -> Choice:
        """What `auto` picks for this model. The first time costs a few passes."""
        if self._choice is None:
            shape = (1, self.model.input.channels, *self.model.input.trial_size)
            self._choice = self.call(
                lambda: choose(self.runner, self.runner.place(torch.zeros(shape))), Priority.QUICK
            )
        return self._choice

    def check(self, explainer: Explainer) -> None:
        """Raise if a method does not apply to this model. The first time costs about a gradient."""
        if (key := repr(explainer)) not in self._applicable:
            sample = self.samples()[:1]
            self.call(lambda: explainer.check(Batch(self.runner, sample)), Priority.QUICK)
            if len(self._applicable) < _REMEMBERED_CHECKS:
                self._applicable.add(key)

    def samples(self) -> Tensor:
        return sample_inputs(self.model.input)

    def try_out(self) -> None:
        """Take one gradient, which raises only if the device has failed. Run it through `call`."""
        spec = self.model.input
        Gradient(self.network).explain(torch.zeros(1, spec.channels, *spec.trial_size))

    def prediction(self, logits: Tensor, index: int) -> Prediction:
        return Prediction.of(self.classifier.found(logits, [index])[0])


def sample_inputs(spec: InputSpec) -> Tensor:
    """Preprocess the pictures that ship with the package. No limit applies."""
    pictures = (decode(path.read_bytes()) for path in SAMPLES.values())
    tensors = [preprocess_sample(picture.image, spec.for_trials()) for picture in pictures]
    return torch.from_numpy(np.stack(tensors))  # torch.stack would start an OpenMP team here.
