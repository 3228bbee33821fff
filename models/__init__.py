"""Image classifiers from the Hub, folders, checkpoints and manifests, with their preprocessing."""

from .errors import LabelError, ModelError
from .labels import Labels
from .loading import load_model
from .model import Model
from .preprocessing import InputSpec, Region

__all__ = ["InputSpec", "LabelError", "Labels", "Model", "ModelError", "Region", "load_model"]
