"""What an audit keeps of an image beside its rows: a few kilobytes, however large the image is."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from gradsight.app.analyses.scorer import answers_of
from gradsight.app.datasets.items import file_digest
from gradsight.app.imaging.volumes.planes import shown
from gradsight.app.runs.analysis import Case
from gradsight.app.service.served import ServedModel
from gradsight.explain import ExplainedBatch, Remarks
from gradsight.explain.axes import is_volume
from gradsight.models.inputs.normalisation import as_seen

THUMBNAIL = (32, 32)


class ImageSummary(BaseModel):
    """Evaluations store these, so a new field needs a default."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    position: int
    sha256: str | None = None
    error: str | None = None  #: Why it was not measured.
    target: int | None = None
    predicted: int | None = None
    probability: float = 0  #: Of the target.
    picture: bytes = b""  #: A thumbnail of the model's input, as RGB planes.
    maps: dict[str, bytes] = {}  #: A thumbnail of each method's magnitudes.
    warnings: list[str] = []  #: From decoding the image.
    remarks: dict[str, Remarks] = {}  #: Each method's own details and warnings.


def image_summaries(
    served: ServedModel, cases: Sequence[Case], explained: Mapping[str, ExplainedBatch]
) -> list[ImageSummary]:
    first = next(iter(explained.values()))
    answers = answers_of(cases, first)
    inputs, spec = first.batch.inputs.float().cpu().numpy(), served.model.input
    pixels = np.stack([shown(x, spec) for x in inputs]) if spec.is_volume else as_seen(inputs, spec)
    pictures = _thumbnails(torch.from_numpy(pixels).movedim(-1, 1))
    maps = {method: _magnitudes(each.maps) for method, each in explained.items()}
    return [
        ImageSummary(
            position=case.position,
            sha256=file_digest(case.item),
            target=answers[n].target.index,
            predicted=next((each.index for each in answers[n].outcome.found), None),
            probability=answers[n].target.probability or 0,
            picture=_as_bytes(pictures[n]),
            maps={method: _as_bytes(each[n]) for method, each in maps.items()},
            warnings=list(case.prepared.warnings),
            remarks={method: each.remarks[n] for method, each in explained.items()},
        )
        for n, case in enumerate(cases)
    ]


def _magnitudes(maps: Tensor) -> Tensor:
    """Each from 0 to 1, so that every image has the same say in a mean."""
    small = _thumbnails(maps.float().cpu().abs())
    small -= small.amin((2, 3), keepdim=True)
    return (small / small.amax((2, 3), keepdim=True)).nan_to_num(0, 0, 0)


def _thumbnails(pictures: Tensor) -> Tensor:
    """Shrink a batch. A volume's thumbnail is the mean of its slices."""
    return F.adaptive_avg_pool2d(pictures.mean(2) if is_volume(pictures) else pictures, THUMBNAIL)


def _as_bytes(unit: Tensor) -> bytes:
    return (255 * unit).nan_to_num().round().byte().numpy().tobytes()
