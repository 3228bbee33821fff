"""The keywords of the calls on many images, which are also the flags of their commands."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import SkipValidation
from typing_extensions import TypedDict

from gradsight.app.options.analyses import (
    AuditOptions,
    DiscoverOptions,
    Inputs,
    MapFileOptions,
    Question,
    ScoresOptions,
)
from gradsight.app.options.compare import ComparisonQuestions
from gradsight.app.options.fields import REPEATED, option
from gradsight.app.options.repair import RepairOptions
from gradsight.app.options.whatif import WhatIfOptions

#: Whoever opens it says what is wrong with it.
_Path = Annotated[str | Path | None, SkipValidation]
Columns = Annotated[
    str | Mapping[str, str | int] | None,
    option(
        None,
        "Says how to read the label and box files, as in image=id,label=dx. A role that is not "
        "known is refused with the list of roles.",
    ),
]


class LabelKeywords(TypedDict, total=False):
    labels: Annotated[_Path, option(None, "A CSV or JSON table of true classes.")]
    columns: Columns
    inputs: Inputs


class OutputKeywords(TypedDict, total=False):
    out: Annotated[
        _Path, option(None, "A folder or a URL for the results. An interrupted run resumes by it.")
    ]
    overwrite: Annotated[
        bool,
        option(
            False,
            "Replace another run's results there. A file of your own, or one that you have "
            "changed, is never replaced.",
        ),
    ]


class BatchKeywords(LabelKeywords, OutputKeywords, total=False):
    boxes: Annotated[
        _Path, option(None, "Objects: a table, COCO, Pascal VOC, YOLO or masks, or a folder.")
    ]
    name: Annotated[str | None, option(None, "On a server, a name for the evaluation.")]


class ExplainManyKeywords(Question, MapFileOptions, LabelKeywords, OutputKeywords, total=False):
    pass


class EvaluateKeywords(ScoresOptions, BatchKeywords, total=False):
    pass


class AuditKeywords(AuditOptions, BatchKeywords, total=False):
    require: Annotated[
        Sequence[str] | str | None,
        REPEATED,
        option(None, "The gate passes only if these methods pass."),
    ]
    replay: Annotated[
        _Path, option(None, "An audit.json to run again with its own settings, and compare with.")
    ]


class DiscoverKeywords(DiscoverOptions, BatchKeywords, total=False):
    pass


class CompareKeywords(ComparisonQuestions, BatchKeywords, total=False):
    pass


class HoldoutKeywords(TypedDict, total=False):
    holdout: Annotated[
        Any,
        option(
            None,
            "A folder or an archive of other images, to judge on. If left out, some of the images "
            "are held out.",
        ),
    ]
    holdout_labels: Annotated[_Path, option(None, "The holdout's own table of true classes.")]


class RepairKeywords(RepairOptions, HoldoutKeywords, BatchKeywords, total=False):
    pass


class WhatIfKeywords(WhatIfOptions, BatchKeywords, total=False):
    pass
