"""A model from a folder in the Hugging Face Hub's form, as timm or transformers saves it."""

from pathlib import Path

from gradsight.models.files.hub import read_config
from gradsight.models.files.manifest import Manifest
from gradsight.models.networks.adapters.files import Adapter
from gradsight.models.networks.pretrained import timm_folder, transformers_folder
from gradsight.models.parts import ModelParts


def load(folder: Path, manifest: Manifest, adapter: Adapter | None = None) -> ModelParts:
    config = read_config(folder)
    manifest.refuse_architecture("A model's folder")
    if "architecture" in config:
        return timm_folder.load(folder, config, manifest, adapter)
    return transformers_folder.load(folder, config, manifest, adapter)
