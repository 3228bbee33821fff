"""A loaded model: how pictures become its inputs, and how work gets to its device."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel, Field
from torch import Tensor, nn

from gradsight.app.datasets import Annotations, Item, Listing, annotate
from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.imaging import arrays
from gradsight.app.imaging.budget import decoding
from gradsight.app.imaging.decode import Picture, decode, from_pillow
from gradsight.app.imaging.draw import Canvas, shrink
from gradsight.app.imaging.erase import Erasure
from gradsight.app.samples import SAMPLES
from gradsight.app.service.device_thread import DeviceCall, DeviceTime, Priority, run_here
from gradsight.app.service.identity import ModelIdentity
from gradsight.app.service.screening import screened
from gradsight.app.settings import Settings
from gradsight.explain import METHODS, Auto, Batch, Explainer, Gradient, SmoothGrad
from gradsight.explain.backend.runner import Runner
from gradsight.explain.geometry import Frame, PixelBox, Region
from gradsight.explain.methods.auto import AUTO
from gradsight.explain.methods.choice import Choice, choose
from gradsight.explain.screen.findings import remember
from gradsight.models import Labels, Model
from gradsight.models.fingerprint import architecture_digest
from gradsight.models.inputs.preprocessing import preprocess, preprocess_levels
from gradsight.models.remarks import Remark, texts
from gradsight.models.tasks.base import Found
from gradsight.models.tasks.classification import Classification

_T = TypeVar("_T")
_REMEMBERED_CHECKS = 256
_ERASING_BYTES_A_PIXEL = 20  # Beyond those of decoding; `benchmarks/memory.py` measures both.
ImageSource = bytes | str | Path | Image.Image | arrays.Array


class Prediction(BaseModel):
    index: int
    label: str
    probability: float | None
    value: float | None = Field(
        None,
        description="A logit, a regression's output, a cosine, a mean logit or a detection's "
        "score. A target's is the number that was explained.",
    )
    box: PixelBox | None = Field(
        None, description="In the upright upload's pixels.", exclude_if=lambda box: box is None
    )
    area: float | None = Field(
        None, description="In those pixels.", exclude_if=lambda area: area is None
    )

    @classmethod
    def of(cls, found: Found) -> Self:
        return cls(**vars(found))

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump()


@dataclass(frozen=True)
class Prepared:
    """What is kept of a picture. `size` and `region` are in the upright picture's pixels."""

    tensor: Tensor
    size: tuple[int, int]
    region: Region
    warnings: tuple[str, ...]
    canvas: Canvas | None

    @property
    def frame(self) -> Frame:
        return Frame(self.region, self.size, (self.tensor.shape[1], self.tensor.shape[2]))


class ServedModel:
    """`network` is the model's, or its accelerated form. `run` takes work to its device."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        network: nn.Module | None = None,
        run: Callable[[DeviceCall[Any, Any]], Any] = run_here,
    ) -> None:
        self.model, self.settings, self.run = model, settings, run
        self.name, self.labels = model.name, model.labels
        self.loaded_at = datetime.now(UTC)
        self.reload_error: str | None = None  #: Why newer files have not replaced this model.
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

    def annotated(self, listing: Listing, given: Annotations) -> tuple[list[Item], list[Remark]]:
        """A batch with its true classes and boxes, and the remarks for all of it."""
        found, remarks = annotate(listing, given, self.labels, labelled=bool(self.true_classes))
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

    def prepare(
        self, source: ImageSource, *, to_draw: bool = False, erasure: Erasure | None = None
    ) -> Prepared:
        with self._decoding(erasure):
            picture = self._picture(source, erasure)
            if picture.preprocessed is not None:
                tensor = torch.from_numpy(picture.preprocessed)
                region = Region(0.0, 0.0, *map(float, picture.image.size))
            elif picture.levels is None:
                tensor, region = self.model.preprocess(picture.image)
            else:
                tensor, region = preprocess_levels(picture.levels, self.model.input)
            canvas = Canvas.of(picture.image, region) if to_draw else None
            prepared = Prepared(tensor, picture.image.size, region, picture.warnings, canvas)
            del picture  # The block gives its memory back as it ends.
            return prepared

    def preview(
        self, source: ImageSource, erasure: Erasure | None = None
    ) -> tuple[Image.Image, tuple[int, int], Region]:
        """The upright picture at the size of its overlays, its own size, and the model's region."""
        with self._decoding(erasure):
            photo = self._picture(source, erasure).image
            size, (_, region) = photo.size, self.model.preprocess(photo)
            shrink(photo)
            return photo, size, region

    def samples(self) -> Tensor:
        """The pictures that ship with the package, as this model's inputs. No limit applies."""
        pictures = (decode(path.read_bytes()) for path in SAMPLES.values())
        spec = self.model.input.for_trials()
        tensors = [preprocess(picture.image, spec)[0] for picture in pictures]
        return torch.from_numpy(np.stack(tensors))  # torch.stack would start an OpenMP team here.

    def try_out(self) -> None:
        """Take one gradient, which raises only if the device has failed. Run it through `call`."""
        spec = self.model.input
        Gradient(self.network).explain(torch.zeros(1, spec.channels, *spec.trial_size))

    def prediction(self, logits: Tensor, index: int) -> Prediction:
        return Prediction.of(self.classifier.found(logits, [index])[0])

    def _decoding(self, erasure: Erasure | None) -> AbstractContextManager[None]:
        return decoding(self.settings.max_decoding_bytes, _ERASING_BYTES_A_PIXEL if erasure else 0)

    def _picture(self, source: ImageSource, erasure: Erasure | None) -> Picture:
        picture = self._decoded(source)
        return erasure.applied(picture, self.model.input) if erasure else picture

    def _decoded(self, source: ImageSource) -> Picture:
        managed, value_range = self.model.input.color_management, self.model.input.value_range
        if isinstance(source, np.ndarray | Tensor):
            source = arrays.interpreted(source)
            if isinstance(source, np.ndarray):
                return arrays.from_preprocessed(source, self.model.input)
        if isinstance(source, Image.Image):
            return from_pillow(source, color_management=managed, value_range=value_range)
        if isinstance(source, str | Path):
            source = self._read(Path(source))
        if not isinstance(source, bytes):
            raise arrays.not_an_image(source)
        if (preprocessed := arrays.preprocessed_in(source)) is not None:
            return arrays.from_preprocessed(preprocessed, self.model.input)
        if 0 < len(source) < 256 and source.isascii() and source.decode().isprintable():
            raise UserError(
                "The image is a line of text. If that is a path or URL, send the file itself "
                "(with curl, as @cat.jpg)."
            )
        most = self.settings.max_image_pixels
        return decode(source, max_pixels=most, color_management=managed, value_range=value_range)

    def _read(self, path: Path) -> bytes:
        try:
            if path.stat().st_size > self.settings.max_image_bytes:
                raise image_too_large(self.settings.max_image_bytes)
            return path.read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {path.name!r}: {error.strerror}.") from error


def image_too_large(most: int) -> TooLargeError:
    return TooLargeError(
        f"The image is larger than {most:,} bytes; scale it down, or raise "
        "GRADSIGHT_MAX_IMAGE_BYTES."
    )
