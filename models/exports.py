"""The public names of `gradsight.models`."""

from gradsight.explain.geometry import Region
from gradsight.models.errors import LabelError, ModelError, QuestionError
from gradsight.models.files.parameters import load_checkpoint, load_param_into_net
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.labels import Labels
from gradsight.models.loading import load_model
from gradsight.models.model import Model

__all__ = [
    "InputSpec",
    "LabelError",
    "Labels",
    "Model",
    "ModelError",
    "QuestionError",
    "Region",
    "load_checkpoint",
    "load_model",
    "load_param_into_net",
]
