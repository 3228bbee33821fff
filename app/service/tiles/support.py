"""Whether a model can be given tiles, and how a tile becomes its input."""

from dataclasses import replace

from gradsight.app.errors import UserError
from gradsight.models import InputSpec, Model
from gradsight.models.inputs.spec import TransformedInput

_LARGEST_FREE_SIDE = 512  # For a network that takes any size.
_OTHER_TASKS = {
    "regression": "A regression's number is of a whole image, and no rule adds it up from tiles",
    "embedding": "An embedding is of a whole image, and no rule puts it together from tiles",
    "detection": "A detector's map is of one object, so crop the image around that",
}


def why_not_tiled(model: Model) -> str | None:
    """Give the reason that a model cannot be given tiles, if there is one."""
    spec = model.input
    if spec.is_volume:
        return "Tiles are cut from flat images, and this model takes volumes or clips"
    if model.inputs:
        return "The model's further inputs belong to a whole image, and not to any one tile"
    if isinstance(spec, TransformedInput) and spec.unstated:
        return (
            "Tiles skip the model's resizing, which cannot be taken out of your own transform; "
            "state the preprocessing as input instead"
        )
    return _OTHER_TASKS.get(model.task)


def tile_input(model: Model) -> InputSpec:
    """Give the model's preprocessing without its resizing and cropping. Its size is a tile's."""
    if reason := why_not_tiled(model):
        raise UserError(f"tiles does not apply to {model.name}. {reason}.")
    spec, size = model.input.plain(), model.input.size
    if spec.varies:
        side = max(1, min(_LARGEST_FREE_SIDE, *size) // spec.stride) * spec.stride
        size = side, side
    return replace(
        spec,
        size=size,
        resize="none",
        crop_fraction=1.0,
        resize_to=None,
        window=None,
        stride=1,
        anchor="top_left",
        flip_first=False,
    )
