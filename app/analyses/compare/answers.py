"""A model's output in words and numbers that can be set beside another model's."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from gradsight.app.analyses.compare.record import ModelAnswer
from gradsight.explain.geometry import Frame, area
from gradsight.models import Model
from gradsight.models.tasks.base import Found, ImageOutput

_LEAST_AREA = 0.001  # Of an image. A segmenter's answer is not changed by a few stray pixels.


def answer_of(
    model: Model, names: Sequence[str], output: ImageOutput, logits: Tensor, frame: Frame
) -> ModelAnswer:
    """`names` are those of the model's outputs in the pair. Only a classifier has `logits`."""

    def named(found: Found) -> str:
        return names[found.index] if 0 <= found.index < len(names) else found.label

    if model.task == "classification":
        best, present = output.found[0], None
        if model.activation == "sigmoid":
            present = sorted(names[n] for n in (logits > 0).nonzero()[:, 0].tolist())
        return ModelAnswer(predicted=named(best), probability=best.probability, present=present)
    if model.task == "detection":
        counts = sorted(Counter(map(named, output.found)).items())
        things = (name if count == 1 else f"{name} ({count})" for name, count in counts)
        return ModelAnswer(
            predicted=", ".join(things) or "nothing",
            present=[name for name, _ in counts],
            values={"objects": len(output.found)},
        )
    if model.task == "segmentation":
        shares = dict.fromkeys(names, 0.0)
        shares |= {named(each): (each.area or 0) / area(frame.seen) for each in output.found}
        present = sorted(name for name, share in shares.items() if share >= _LEAST_AREA)
        return ModelAnswer(
            predicted=", ".join(present) or "nothing",
            present=present,
            values={f"share of {name}": share for name, share in shares.items()},
        )
    return ModelAnswer(values={named(f): f.value for f in output.found if f.value is not None})
