"""What a call needs of one model, whether that runs in this process or on a server."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from gradsight.app.datasets import Annotations, Listing
from gradsight.app.errors import UserError
from gradsight.app.imaging.arrays import ImageSource
from gradsight.app.runs.folder import Results
from gradsight.app.runs.output import OutputFolder
from gradsight.app.runs.progress import Progress
from gradsight.app.runs.summary import Summary
from gradsight.app.service.answers import Predictions, Saliency
from gradsight.app.service.card import ModelCard
from gradsight.app.settings import Settings
from gradsight.models.inputs.further import FurtherInput
from gradsight.models.labels import Labels

if TYPE_CHECKING:
    from gradsight.app.runs.analysis import Analysis
    from gradsight.explain import Explainer


@dataclass(frozen=True)
class RunRequest:
    """One analysis of many images."""

    analysis: str
    declaration: type  #: Of its options.
    options: Mapping[str, Any]  #: Only those that the user gave.
    images: Listing | Path  #: A path is that of an archive.
    #: None for images that are taken as they are, with only the labels that they have.
    annotations: Annotations | None
    out: OutputFolder | None = None  #: Gets `results.csv` and the analysis's files.
    keep_in: Path | None = None  #: Where an interrupted run waits for the same request.
    warnings: Sequence[str] = ()  #: Those that came of listing the images.
    name: str | None = None
    stays_on_server: bool = True
    #: The methods that it must turn out to have, once its defaults are filled in.
    required_methods: Sequence[str] = ()
    custom: Mapping[str, "Explainer"] = field(default_factory=dict)
    against: "Backend | None" = None  #: The old model of a comparison, which is in the same place.
    #: Further images that only judge, with their own annotations.
    holdout: tuple[Listing | Path, Annotations] | None = None
    #: What a server reads for itself, by keyword. Such images are an empty listing here.
    urls: Mapping[str, str] = field(default_factory=dict)


class RunResults(Results, Protocol):
    def summary(self) -> list[Summary]: ...
    def sha256(self) -> str: ...


class Observer:
    """Is told how a run goes. This one shows nothing, as suits a Python call."""

    def uploading(self) -> AbstractContextManager[object]:
        return nullcontext()

    def submitted(self, evaluation: str) -> None:
        pass

    def remarked(self, notes: Sequence[str], warnings: Sequence[str]) -> None:
        """Gets all the remarks so far: before the first image, and again at the end."""

    def starting(self, analysis: "Analysis", progress: Progress) -> None:
        """Is called only in the process that does the work."""

    def advanced(self, progress: Progress) -> None:
        pass

    def ended(self) -> None:
        """Is called whether or not the run has succeeded."""


class Backend(Protocol):
    """Its methods get only the options that the user gave, with the content of any file."""

    def card(self) -> ModelCard:
        """Describe the model as it is when it is served, which takes a precision plan."""

    def notes(self) -> Sequence[str]:
        """How the model was loaded."""

    def warnings(self) -> Sequence[str]:
        """What casts doubt on the model's answers."""

    def true_classes(self) -> Labels | None:
        """What an image's label may be, which only a classifier has."""

    def takes_volumes(self) -> bool:
        """Whether several files may make one image, as a DICOM series does."""

    def limits(self) -> Settings:
        """This process's settings, with the limits on the files of this model."""

    def further_inputs(self) -> Mapping[str, FurtherInput]: ...
    def allowed_urls(self) -> Sequence[str]:
        """The prefixes under which a server reads URLs for itself."""

    def methods(self) -> Collection[str]: ...
    def predict(self, image: ImageSource, options: Mapping[str, Any]) -> Predictions: ...
    def explain(self, image: ImageSource, question: Mapping[str, Any]) -> Saliency: ...

    def run(self, request: RunRequest, observer: Observer) -> AbstractContextManager[RunResults]:
        """Run to the end. Unless the block ends well, the same request finds the work again."""


def check_required(required: Sequence[str], options: Mapping[str, Any]) -> None:
    """Refuse a gate that cannot be decided, once the options' defaults are filled in."""
    if missing := [name for name in required if name not in options["methods"]]:
        methods = ",".join(options["methods"])
        raise UserError(f"--require {missing[0]} is not among the methods: {methods}.")
