"""Which of transformers' kinds of model a folder holds, and so which task it has."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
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
    #: How the names begin of the saved weights that this kind has no use for.
    unused: tuple[str, ...] = ()

    def skeleton(self, config: Any) -> Any:
        """Build the network with no memory for its weights."""
        import transformers

        built = getattr(transformers, self.auto)
        with torch.device("meta"):
            if issubclass(built, transformers.PreTrainedModel):
                return built(config)
            return built.from_config(config, trust_remote_code=False)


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
IMAGES_AND_TEXTS = Kind(
    "a model of images and texts",
    "embedding",
    ("Model",),
    "AutoModel",
    "MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING",
)
_PRETRAINING = ("ForPreTraining", "ForMaskedImageModeling")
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
    IMAGES_AND_TEXTS,
)


def check_model_type(source: str, stated: Mapping[str, object]) -> None:
    import transformers

    if (model_type := str(stated["model_type"])) not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"transformers cannot load {source}, since it has no model type "
            f"{shorten(model_type)!r}. Upgrade transformers, or build the network in a net.py: a "
            "folder's code is never run."
        )


def kind_of(manifest: Manifest, config: Any, adapted: Collection[str]) -> Kind:
    """Go by the class that the folder was saved from, or by the names of an adapter's tensors.

    Another kind is refused here, since transformers would list every class that it has.
    """
    import transformers

    source, saved = manifest.checkpoint, str(next(iter(config.architectures or ()), ""))
    if saved.endswith("VisionModelWithProjection") and hasattr(transformers, saved):
        return replace(_BACKBONE, auto=saved)  # No automatic class builds these encoders.
    possible = [kind for kind in _KINDS if type(config) in getattr(transformers, kind.mapping)]
    named = next((kind for kind in possible if saved.endswith(kind.endings)), None)
    if saved.endswith(_PRETRAINING) and _BACKBONE in possible:
        mask_tokens = ("embeddings.mask_token", f"{config.model_type}.embeddings.mask_token")
        named = replace(_BACKBONE, unused=("decoder.", *mask_tokens))
    if manifest.prompts is not None and IMAGES_AND_TEXTS in possible and not saved:
        named = IMAGES_AND_TEXTS
    if adapted:
        named = _adapted_kind(named, possible, config, adapted)
    if named is IMAGES_AND_TEXTS:
        return named
    headless = named is None or named.task == "embedding"
    wants_head = manifest.task != "embedding" and (not named or manifest.task)
    if headless and wants_head and _CLASSIFIER in possible:
        return _CLASSIFIER
    if named is None:
        raise ModelError(
            f"{source} is a {shorten(saved or f'{config.model_type} model')}, which is not an "
            "image classifier, a detector, a semantic segmenter or an image backbone. Use one of "
            "those."
        )
    if manifest.task == "embedding" and named.task not in (None, "embedding"):
        raise ModelError(
            f"{source} is {named.noun}, which has no one vector for an image. Leave out the task, "
            "or give its backbone."
        )
    return named


def _adapted_kind(
    named: Kind | None, possible: list[Kind], config: Any, adapted: Collection[str]
) -> Kind | None:
    """Find the kind that has the adapter's outer layers, as a segmenter has a `decode_head`."""
    outer = {name.partition(".")[0] for name in adapted if "." in name}
    for kind in filter(None, (named, *possible)):
        if outer <= dict(kind.skeleton(config).named_children()).keys():
            if kind is named or named is None:
                return kind
            return replace(kind, unused=("classifier.",) if named is _CLASSIFIER else named.unused)
    # An older release's names are found later, by their weights.
    is_new_head = "classifier" in outer and _CLASSIFIER in possible
    return _CLASSIFIER if is_new_head else named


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


class Unmasked(Wrapper):
    """A masked autoencoder's encoder that sees all of its patches, in their own order."""

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        network.config.mask_ratio = 0.0
        self.patches: int = network.embeddings.patch_embeddings.num_patches

    def forward(self, images: Tensor) -> Any:
        # The network sorts its patches by this noise, which it would otherwise draw at random.
        order = torch.arange(self.patches, device=images.device).expand(len(images), -1)
        return self.wrapped(images, noise=order)
