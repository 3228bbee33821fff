"""The flags and the help of every command: one dataclass each, from which typer builds a parser.

This module imports nothing else of Gradsight, so that `--help` does not wait for torch. The names
and defaults that the help repeats are compared with their sources in `tests/app/test_start_up.py`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

# Exit codes. 1 is an error, and 2 a mistake in the command line.
NOT_PASSED = 3
NOT_REPRODUCED = 4

_METHODS = (
    "auto, deconvolution, deeplift, gradcam, gradcam_plus_plus, gradient, gradient_shap, "
    "guided_backprop, guided_gradcam, hirescam, input_x_gradient, integrated_gradients, "
    "layercam, libragrad, occlusion, rise, smoothgrad, vargrad"
)
_BENCHMARKS = (
    "class_sensitivity, deletion, faithfulness, focus, infidelity, insertion, iosr, "
    "localization, randomisation, relevance_gain, relevance_mass, robustness, sparseness"
)
_ANALYSES = "accuracy, audit, discover, maps, scores"
_MODEL_FORMS = "A Hub id, a folder, a checkpoint or a manifest."
_MODEL = f"{_MODEL_FORMS} [default: timm/resnet50.a1_in1k]"
DEFAULT_OUT = Path("gradsight-out")

Model = Annotated[str | None, Option("--model", help=f"With --server, a served name. {_MODEL}")]
Models = Annotated[list[str] | None, Argument(help=_MODEL)]
Sign = Annotated[str | None, Option(help="absolute, positive or signed.")]
Seed = Annotated[int, Option(help="With an image's content, fixes all randomness.")]
Server = Annotated[str | None, Option(help="A service's URL, to run there and not here.")]
Name = Annotated[str | None, Option(help="With --server, a name for the evaluation.")]
Overwrite = Annotated[
    bool,
    Option(
        "--overwrite",
        help="Replace another run's results in --out. A file of your own, or one that you have "
        "changed, is never replaced.",
    ),
]
Folder = Annotated[Path, Argument(help="A folder or an archive of images.", exists=True)]
Labels = Annotated[Path | None, Option(help="A CSV or JSON table of true classes.")]
Boxes = Annotated[
    Path | None,
    Option(help="Objects: a table, COCO, Pascal VOC, YOLO or masks, or a folder of them."),
]
Columns = Annotated[
    str | None,
    Option(
        help="Names the columns of the label and box files, by heading or by number from 1, as in "
        "image=id,label=dx. The roles are image, label, box_image, box_label, left, top, "
        "right, bottom, width, height, center_x, center_y, xywh, xyxy, cxcywh, image_width, "
        "image_height, units, folders, numbers, yolo.",
        metavar="ROLE=HEADING,...",
    ),
]
Params = Annotated[
    str | None, Option(help="JSON, from a method's or a benchmark's name to its parameters.")
]
BatchTarget = Annotated[
    str | None,
    Option(help="A class, or `truth` for each image's label; the prediction if left out."),
]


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
    plugin: Annotated[
        list[str] | None,
        Option(
            "--plugin",
            metavar="FILE_OR_MODULE",
            help="Python code that registers your own methods or benchmarks. May be repeated.",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class Asking(Loading):
    """With the flags that make a question of a model that is no classifier."""

    box: Annotated[
        str | None,
        Option(
            help="For a segmenter, in the upright image's pixels. [default: the pixels predicted "
            "as the target]",
            metavar="LEFT,TOP,RIGHT,BOTTOM",
        ),
    ] = None
    detection: Annotated[
        int | None, Option(help="For a detector: which detection, from 0. [default: the best]")
    ] = None
    reference: Annotated[
        str | None,
        Option(help="For an embedding: an image to compare with, or a vector as JSON or a file."),
    ] = None


@dataclass(frozen=True)
class ServeFlags(Loading):
    """Serve one or more models over HTTP."""

    models: Models = None
    host: Annotated[str | None, Option(help="[default: 127.0.0.1]")] = None
    port: Annotated[int | None, Option(help="[default: 8000]")] = None
    data_dir: Annotated[Path | None, Option(help="Where evaluations are kept.")] = None
    no_auth: Annotated[bool, Option("--no-auth", help="Ask for no API key, whatever the host.")] = (
        False
    )


@dataclass(frozen=True)
class ExplainFlags(Asking):
    """Draw an overlay for each image. Run it again to resume."""

    images: Annotated[
        list[Path], Argument(help="Image files and folders of them, or one archive.", exists=True)
    ]
    model: Model = None
    method: Annotated[str | None, Option(help=f"One of {_METHODS}. [default: auto]")] = None
    params: Annotated[str | None, Option(help="The method's parameters, as JSON.")] = None
    target: Annotated[
        str | None,
        Option(help="A class, or `truth` for each image's label. [default: the prediction]"),
    ] = None
    versus: Annotated[str | None, Option(help="Explain the target minus this class.")] = None
    weights: Annotated[str | None, Option(help="JSON, from class to weight.")] = None
    erase: Annotated[
        str | None,
        Option(help="Erase this first: JSON [[left, top, right, bottom], ...], or a PNG mask."),
    ] = None
    fill: Annotated[
        str | None, Option(help="What replaces it: blur, road or a colour. [default: mean]")
    ] = None
    sign: Sign = None
    seed: Seed = 0
    out: Annotated[Path, Option(help="The folder for the maps and index.csv.", file_okay=False)] = (
        DEFAULT_OUT
    )
    overwrite: Annotated[
        bool,
        Option("--overwrite", help="Replace an image's earlier map by the same method in --out."),
    ] = False
    npy: Annotated[bool, Option("--npy", help="Also save each raw map.")] = False
    labels: Labels = None
    columns: Columns = None
    server: Server = None


@dataclass(frozen=True)
class EvaluateFlags(Asking):
    """Score methods under benchmarks on a folder of images. Run it again to resume."""

    context: Context
    folder: Folder
    model: Model = None
    methods: Annotated[str, Option(help=f"Comma-separated, of {_METHODS}.")] = "auto"
    benchmarks: Annotated[str, Option(help=f"Comma-separated, of {_BENCHMARKS}.")] = "robustness"
    params: Params = None
    labels: Labels = None
    boxes: Boxes = None
    columns: Columns = None
    target: BatchTarget = None
    sign: Sign = None
    seed: Seed = 0
    out: Annotated[
        Path | None,
        Option(
            help="The folder for results.csv, and for the analysis's other files. "
            f"[default: {DEFAULT_OUT}]",
            file_okay=False,
        ),
    ] = None
    overwrite: Overwrite = False
    analysis: Annotated[str, Option(help=f"One of {_ANALYSES}.")] = "scores"
    server: Server = None
    name: Name = None


@dataclass(frozen=True)
class AuditFlags(Asking):
    """Say which methods can be trusted on a model, in a report. Run it again to resume."""

    folder: Folder
    model: Model = None
    methods: Annotated[
        str | None,
        Option(
            help="Comma-separated. [default: gradient,input_x_gradient,integrated_gradients,"
            "guided_backprop,gradcam, and auto's pick]"
        ),
    ] = None
    benchmarks: Annotated[
        str | None,
        Option(
            help="Comma-separated, to show beside the verdicts; '' for none. "
            "[default: robustness,class_sensitivity, and localization with boxes]"
        ),
    ] = None
    params: Params = None
    labels: Labels = None
    boxes: Boxes = None
    columns: Columns = None
    target: BatchTarget = None
    sign: Sign = None
    seed: Annotated[int | None, Option(help="Fixes all randomness. [default: 0]")] = None
    quick: Annotated[
        bool,
        Option(
            "--quick",
            help="Measure only what decides a verdict, on only as many images as that takes.",
        ),
    ] = False
    require: Annotated[
        list[str] | None,
        Option(
            help=f"Exit with {NOT_PASSED} unless this method passes. May be repeated.",
            metavar="METHOD",
        ),
    ] = None
    replay: Annotated[
        Path | None,
        Option(
            help=f"Run this audit.json again, and exit with {NOT_REPRODUCED} if it comes out "
            "otherwise.",
            exists=True,
            dir_okay=False,
        ),
    ] = None
    out: Annotated[
        Path | None,
        Option(
            file_okay=False,
            help="The folder for results.csv, audit.json and report.html. "
            f"[default: {DEFAULT_OUT}, or replay beside the replayed file]",
        ),
    ] = None
    overwrite: Overwrite = False
    server: Server = None
    name: Name = None


@dataclass(frozen=True)
class DiscoverFlags(Loading):
    """Find what a model relies on in a folder of images, and prove it. Run it again to resume."""

    folder: Folder
    model: Model = None
    labels: Labels = None
    boxes: Boxes = None
    columns: Columns = None
    only: Annotated[
        list[str] | None,
        Option(
            help="Search this class, and not the largest ones. May be repeated.", metavar="CLASS"
        ),
    ] = None
    recheck: Annotated[
        Path | None,
        Option(
            help="An earlier discovery.json of this folder, whose cues are tested on this model "
            "too.",
            exists=True,
            dir_okay=False,
        ),
    ] = None
    forbid: Annotated[
        list[str] | None,
        Option(
            help=f"Exit with {NOT_PASSED} unless this cue of --recheck is shown to have next to no "
            "effect, and the accuracy has not fallen. May be repeated.",
            metavar="CUE_ID",
        ),
    ] = None
    seed: Seed = 0
    out: Annotated[
        Path | None,
        Option(
            help="The folder for report.html, discovery.json, cues.csv and results.csv. "
            f"[default: {DEFAULT_OUT}, or recheck beside the rechecked file]",
            file_okay=False,
        ),
    ] = None
    overwrite: Overwrite = False
    server: Server = None
    name: Name = None


@dataclass(frozen=True)
class CheckFlags(Loading):
    """See whether a model loads whole, its gradient is right and its preprocessing fits."""

    model: Annotated[str, Argument(help=f"{_MODEL_FORMS} With --server, a served name.")]
    folder: Annotated[
        Path | None, Argument(help="Labelled images, to measure accuracy on.", exists=True)
    ] = None
    labels: Labels = None
    columns: Columns = None
    server: Server = None


@dataclass(frozen=True)
class WorkerFlags(Loading):
    """Take evaluation work for these models from the Postgres in GRADSIGHT_DATABASE_URL."""

    models: Models = None
    data_dir: Annotated[Path | None, Option(help="The server's data folder, shared.")] = None


COMMANDS: dict[str, type[Loading]] = {
    "serve": ServeFlags,
    "explain": ExplainFlags,
    "evaluate": EvaluateFlags,
    "audit": AuditFlags,
    "discover": DiscoverFlags,
    "check": CheckFlags,
    "worker": WorkerFlags,
}
"""Each command is run by `run` in the module of its name."""
