"""The flags and the help of every command, from which typer builds a parser.

A command's own flags are a dataclass. Its others are made from the keywords of its Python call.
Nothing here needs torch, so `--help` is quick. The names that the help repeats are compared with
their sources in `tests/app/test_start_up.py`.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic.fields import FieldInfo
from typer import Argument, BadParameter, Option

from gradsight.app.options.analyses import NoOptions
from gradsight.app.options.calls import (
    AuditKeywords,
    CompareKeywords,
    DiscoverKeywords,
    EvaluateKeywords,
    ExplainManyKeywords,
    LabelKeywords,
    RepairKeywords,
    WhatIfKeywords,
)
from gradsight.app.options.fields import REPEATED, fields_of, kinds_of

# Exit codes. 1 is an error, and 2 a mistake in the command line.
NOT_PASSED = 3
NOT_REPRODUCED = 4
DEFAULT_OUT = Path("gradsight-out")

_METHODS = (
    "The methods are auto, deconvolution, deeplift, gradcam, gradcam_plus_plus, gradient, "
    "gradient_shap, guided_backprop, guided_gradcam, hirescam, input_x_gradient, "
    "integrated_gradients, kernel_shap, layercam, libragrad, lime, occlusion, rise, scorecam, "
    "smoothgrad, vargrad, xrai."
)
_BENCHMARKS = (
    "The benchmarks are class_sensitivity, deletion, faithfulness, focus, infidelity, insertion, "
    "iosr, localization, randomisation, relevance_gain, relevance_mass, robustness, sparseness."
)
_ANALYSES = "accuracy, audit, compare, discover, maps, repair, scores, whatif"
_MODEL_FORMS = "A Hub id, a folder, a checkpoint or a manifest."
_MODEL = f"{_MODEL_FORMS} [default: timm/resnet50.a1_in1k]"
_OUT = f"Results go to {DEFAULT_OUT} unless --out is given"

Model = Annotated[str | None, Option("--model", help=f"With --server, a served name. {_MODEL}")]
Models = Annotated[list[str] | None, Argument(help=_MODEL)]
_IMAGES = "A folder, an archive, Parquet files or tar shards, by a path, a URL or a quoted glob."


def _existing(location: str) -> str:
    """Refuse a path that is not there, before the model is loaded."""
    if not (Path(location).exists() or re.search(r"://|[*?\[{]", location)):
        raise BadParameter(f"Path {location!r} does not exist.")
    return location


Folder = Annotated[str, Argument(help=_IMAGES, parser=_existing)]


@dataclass(frozen=True, kw_only=True)
class Loading:
    """The flags that say how a model is loaded in this process. Each overrides a setting."""

    device: Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N. [default: auto]")] = None
    precision: Annotated[str | None, Option(help="auto, exact or fast. [default: auto]")] = None
    arch: Annotated[
        str | None, Option(help="A checkpoint's architecture, such as timm:resnet50.")
    ] = None
    classes: Annotated[
        str | None, Option(help="A text or JSON file of the model's class names.")
    ] = None
    prompts: Annotated[
        list[str] | None,
        Option(
            help="Texts that make CLIP or SigLIP a classifier: comma-separated, or a file with one "
            "a line. If repeated, each is one whole text."
        ),
    ] = None
    task: Annotated[
        str | None,
        Option(
            help="What the output means: classification, regression, embedding, segmentation or "
            "detection. [default: the model's own, or classification]"
        ),
    ] = None
    input: Annotated[
        str | None,
        Option(
            help="The preprocessing, with the keys of a manifest's [input], as in "
            "size=224,mean=0.5,std=0.5,resize=squash. [default: the model's own]",
            metavar="KEY=VALUE,...",
        ),
    ] = None
    input_transform: Annotated[
        str | None,
        Option(
            help="Your own preprocessing, from a PIL image to a tensor, in place of --input.",
            metavar="FILE.py:NAME",
        ),
    ] = None
    plugin: Annotated[
        list[str] | None,
        Option(
            "--plugin",
            metavar="FILE_OR_MODULE",
            help="Python code that registers your own methods or benchmarks. May be repeated.",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class Flags(Loading):
    keywords: ClassVar[type] = NoOptions  #: Those of its call, each of which becomes a flag.
    epilog: ClassVar[str] = ""
    #: The keywords' flags that were given, as they were typed.
    given: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class CallFlags(Flags):
    server: Annotated[str | None, Option(help="A service's URL, to run there and not here.")] = None


@dataclass(frozen=True)
class ServeFlags(Flags):
    """Serve one or more models over HTTP."""

    models: Models = None
    host: Annotated[str | None, Option(help="[default: 127.0.0.1]")] = None
    port: Annotated[int | None, Option(help="[default: 8000]")] = None
    data_dir: Annotated[Path | None, Option(help="Where evaluations are kept.")] = None
    no_auth: Annotated[bool, Option("--no-auth", help="Ask for no API key, whatever the host.")] = (
        False
    )


@dataclass(frozen=True)
class ExplainFlags(CallFlags):
    """Draw an overlay for each image. Run it again to resume."""

    keywords = ExplainManyKeywords
    epilog = f"{_OUT}.\n\n{_METHODS}"

    images: Annotated[
        list[str],
        Argument(
            help="Images, folders, an archive, Parquet files or shards, by paths or URLs.",
            parser=_existing,
        ),
    ]
    model: Model = None


@dataclass(frozen=True)
class EvaluateFlags(CallFlags):
    """Score methods under benchmarks on a folder of images. Run it again to resume."""

    keywords = EvaluateKeywords
    epilog = f"{_OUT}.\n\n{_METHODS}\n\n{_BENCHMARKS}"

    folder: Folder
    model: Model = None
    analysis: Annotated[str, Option(help=f"One of {_ANALYSES}.")] = "scores"


@dataclass(frozen=True)
class AuditFlags(CallFlags):
    """Say which methods can be trusted on a model, in a report. Run it again to resume."""

    keywords = AuditKeywords
    epilog = (
        f"{_OUT}, and a replay's beside its file. It exits with {NOT_PASSED} if the gate fails, "
        f"and with {NOT_REPRODUCED} if a replay comes out otherwise.\n\n{_METHODS}\n\n{_BENCHMARKS}"
    )

    folder: Folder
    model: Model = None


@dataclass(frozen=True)
class DiscoverFlags(CallFlags):
    """Find what a model relies on in a folder of images, and prove it. Run it again to resume."""

    keywords = DiscoverKeywords
    epilog = (
        f"{_OUT}, and a recheck's beside its file. It exits with {NOT_PASSED} if the gate fails."
    )

    folder: Folder
    model: Model = None


@dataclass(frozen=True)
class WhatIfFlags(CallFlags):
    """Test a suspicion: change every image, and compare with a control. Run it again to resume."""

    keywords = WhatIfKeywords
    epilog = f"Give one of --paste, --hide, --swap, --transform and --findings. {_OUT}."

    folder: Folder
    model: Model = None


@dataclass(frozen=True)
class RepairFlags(CallFlags):
    """Train a copy of a model to ignore some findings, and judge it. Run it again to resume."""

    keywords = RepairKeywords
    epilog = f"{_OUT}. If the repair does not work, it writes no model and exits with {NOT_PASSED}."

    folder: Folder
    #: A flag takes one word, so the further ids of `--remove A B` arrive as arguments.
    more: Annotated[list[str] | None, Argument(metavar="ID", hidden=True)] = None
    model: Model = None


@dataclass(frozen=True)
class CompareFlags(CallFlags):
    """Set a new model against an old one, and gate a release on it. Run it again to resume."""

    keywords = CompareKeywords
    epilog = (
        "--arch, --classes and --input describe both models, or if only one is a bare checkpoint, "
        f"that one. {_OUT}. With --gate, --forbid or --min, it exits with {NOT_PASSED} if the gate "
        f"fails.\n\n{_METHODS}\n\n{_BENCHMARKS}"
    )

    folder: Folder
    against: Annotated[str, Option(help=f"The old model. {_MODEL_FORMS} Or a served name.")]
    model: Model = None
    against_arch: Annotated[str | None, Option(help="The old model's own --arch.")] = None
    against_classes: Annotated[str | None, Option(help="The old model's own --classes.")] = None
    against_prompts: Annotated[list[str] | None, Option(help="The old model's own --prompts.")] = (
        None
    )
    against_input: Annotated[
        str | None, Option(help="The old model's own --input.", metavar="KEY=VALUE,...")
    ] = None
    against_input_transform: Annotated[
        str | None, Option(help="The old model's own --input-transform.", metavar="FILE.py:NAME")
    ] = None


@dataclass(frozen=True)
class CheckFlags(CallFlags):
    """See whether a model loads whole, its gradient is right and its preprocessing fits."""

    keywords = LabelKeywords

    model: Annotated[str, Argument(help=f"{_MODEL_FORMS} With --server, a served name.")]
    folder: Annotated[
        str | None, Argument(help="Labelled images, to measure accuracy on.", parser=_existing)
    ] = None


@dataclass(frozen=True)
class WorkerFlags(Flags):
    """Take evaluation work for these models from the Postgres in GRADSIGHT_DATABASE_URL."""

    models: Models = None
    data_dir: Annotated[Path | None, Option(help="The server's data folder, shared.")] = None


COMMANDS: dict[str, type[Flags]] = {
    "serve": ServeFlags,
    "explain": ExplainFlags,
    "evaluate": EvaluateFlags,
    "audit": AuditFlags,
    "discover": DiscoverFlags,
    "whatif": WhatIfFlags,
    "repair": RepairFlags,
    "compare": CompareFlags,
    "check": CheckFlags,
    "worker": WorkerFlags,
}
"""Each command is run by `run` in the module of its name."""


def parser_of(kind: type[Flags]) -> Callable[..., Flags]:
    """Make the function whose parameters typer shows as flags, and which gives their values."""
    keywords = fields_of(kind.keywords)

    def parse(**values: Any) -> Flags:
        given = {name: values.pop(name) for name in keywords}
        return kind(given={k: v for k, v in given.items() if v not in (None, [])}, **values)

    own = [each for each in inspect.signature(kind).parameters.values() if each.name != "given"]
    first = [each for each in own if each.kind is not each.KEYWORD_ONLY]
    flags = [_flag(name, field) for name, field in keywords.items()]
    parse.__signature__ = inspect.Signature([*first, *flags, *own[len(first) :]])  # type: ignore[attr-defined]
    parse.__doc__ = kind.__doc__
    return parse


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """A flag that is left out is None, so that its call can tell what was given."""
    kinds, flag, about = (
        kinds_of(field.annotation),
        f"--{name}".replace("_", "-"),
        field.description,
    )
    kind: Any = str
    if REPEATED in field.metadata:
        kind, about = list[str], f"{about} May be repeated."
    elif kinds == {bool}:
        kind = bool
    elif kinds - {type(None)} in ({int}, {float}):
        [kind] = kinds - {type(None)}
    elif list in kinds:
        about = f"{about} Comma-separated."
    shown = ",".join(field.default) if isinstance(field.default, tuple) else field.default
    if kind is not bool and shown not in (None, {}, ""):
        about = f"{about} [default: {shown}]"
    annotation = Annotated[kind | None, Option(flag, help=about)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
