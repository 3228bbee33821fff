"""Which of transformers' kinds of model a folder holds, and so which task it has."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from gradsight.explain.backend.wrapper import Wrapper
from gradsight.models.errors import ModelError, shorten
from gradsight.models.files.manifest import Manifest
from gradsight.models.parts import TaskName


@dataclass(frozen=True)
class Kind:
    noun: str
    task: TaskName | None  #: None for a classifier, whose head may also be a regression's.
    endings: tuple[str, ...]  #: Of the names of its classes.
    auto: str  #: transformers' class that builds one, or the model's own class.
    mapping: str  #: transformers' table of the model types that have one.


_CLASSIFIER = Kind(
    "an image classifier",
    None,
    ("ForImageClassification", "ForImageClassificationWithTeacher"),
    "AutoModelForImageClassification",
    "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
)
_BACKBONE = Kind(
    "an image backbone", "embedding", ("Model",), "AutoModel", "MODEL_FOR_IMAGE_MAPPING"
)
_KINDS = (
    _CLASSIFIER,
    Kind(
        "an object detector",
        "detection",
        ("ForObjectDetection",),
        "AutoModelForObjectDetection",
        "MODEL_FOR_OBJECT_DETECTION_MAPPING",
    ),
    Kind(
        "a semantic segmenter",
        "segmentation",
        ("ForSemanticSegmentation",),
        "AutoModelForSemanticSegmentation",
        "MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING",
    ),
    _BACKBONE,
    Kind(
        "a model of images and texts",
        "embedding",
        ("Model",),
        "AutoModel",
        "MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING",
    ),
)


def kind_of(manifest: Manifest, stated: Mapping[str, object], *, new_head: bool) -> Kind:
    """By the class that the folder was saved from. An adapter may give a backbone a `new_head`.

    Another kind is refused here, since transformers would list every class that it has.
    """
    import transformers

    source, model_type = manifest.checkpoint, str(stated["model_type"])
    if model_type not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"transformers cannot load {source}, since it has no model type "
            f"{shorten(model_type)!r}. Upgrade transformers, or build the network in a net.py: a "
            "folder's code is never run."
        )
    config, classes = transformers.CONFIG_MAPPING[model_type], stated.get("architectures")
    saved = str(classes[0]) if isinstance(classes, list) and classes else ""
    if saved.endswith("VisionModelWithProjection") and hasattr(transformers, saved):
        return replace(_BACKBONE, auto=saved)  # No automatic class builds these encoders.
    possible = [kind for kind in _KINDS if config in getattr(transformers, kind.mapping)]
    named = next((kind for kind in possible if saved.endswith(kind.endings)), None)
    headless = named is None or named.task == "embedding"
    wants_head = manifest.task != "embedding" and (new_head or not named or manifest.task)
    if headless and wants_head and _CLASSIFIER in possible:
        return _CLASSIFIER
    if named is None:
        raise ModelError(
            f"{source} is a {shorten(saved or f'{model_type} model')}, which is not an image "
            "classifier, a detector, a semantic segmenter or an image backbone. Use one of those."
        )
    if manifest.task == "embedding" and named.task not in (None, "embedding"):
        raise ModelError(
            f"{source} is {named.noun}, which has no one vector for an image. Leave out the task, "
            "or give its backbone."
        )
    return named


def without_head(classifier: Any) -> nn.Module:
    """A classifier's backbone, or else the classifier with its last linear layer taken out."""
    backbone: nn.Module = classifier.base_model
    if classifier.base_model is not classifier:  # CLIP's, among others, names no backbone.
        return backbone
    if classifier.config.num_labels:
        linear = [name for name, layer in backbone.named_modules() if isinstance(layer, nn.Linear)]
        backbone.set_submodule(linear[-1], nn.Identity())
    return _HeadInput(backbone)


class _HeadInput(Wrapper):
    """The features that a classifier whose head was taken out returns in place of logits."""

    def forward(self, images: Tensor) -> Any:
        return self.wrapped(images).logits


class ImageTower(Wrapper):
    """The image side of a model that also embeds texts, as CLIP does."""

    def forward(self, images: Tensor) -> Any:
        network: Any = self.wrapped
        return network.get_image_features(pixel_values=images)
