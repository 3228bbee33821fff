"""PEFT's adapter_config.json, which holds the scale that a LoRA's weights do not."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gradsight.models.errors import ModelError, as_model_error, some

MERGE_IN_PEFT = "Call merge_and_unload() in PEFT, and save the network that it returns."

_READ = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora"),
    *("modules_to_save", "base_model_name_or_path", "revision", "init_lora_weights"),
}
# These describe training, or say which layers have weights, which the weights show too. PEFT itself
# overrules `fan_in_fan_out` by the type of each layer. Any other option that is on is refused,
# since each of PEFT's variants of LoRA is such an option.
_HARMLESS = {
    *("auto_mapping", "task_type", "inference_mode", "peft_version", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "bias", "lora_bias", "fan_in_fan_out", "eva_config", "merge_weights"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying"),
}
# The others (PiSSA, OLoRA, LoftQ and more) also change the base's weights before training.
_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class LoraConfig:
    path: Path
    rank: int
    alpha: float
    ranks: Mapping[str, int]
    alphas: Mapping[str, float]
    rank_stabilised: bool
    dora: bool
    saved_modules: tuple[str, ...]
    base: str | None
    revision: str | None

    @classmethod
    def read(cls, path: Path) -> Self:
        with as_model_error(f"Cannot read {path}", "Save the adapter again with save_pretrained."):
            data = dict(json.loads(path.read_bytes()))
            if data.get("peft_type") != "LORA":
                raise ModelError(
                    f"{path} is of the type {data.get('peft_type')}, and only PEFT's LORA can be "
                    f"merged. {MERGE_IN_PEFT}"
                )
            unknown = [key for key in data.keys() - _READ - _HARMLESS if data[key]]
            if data.get("init_lora_weights", True) not in _INITIALISATIONS:
                unknown.append(f"init_lora_weights = {data['init_lora_weights']}")
            if unknown:
                raise ModelError(
                    f"{path} sets {some(sorted(unknown))}, which cannot be merged exactly here. "
                    + MERGE_IN_PEFT
                )
            ranks, alphas = data.get("rank_pattern") or {}, data.get("alpha_pattern") or {}
            return cls(
                path=path,
                rank=int(data["r"]),
                alpha=float(data["lora_alpha"]),
                ranks={_pattern(key): int(value) for key, value in ranks.items()},
                alphas={_pattern(key): float(value) for key, value in alphas.items()},
                rank_stabilised=bool(data.get("use_rslora")),
                dora=bool(data.get("use_dora")),
                saved_modules=tuple(map(str, data.get("modules_to_save") or ())),
                base=str(data.get("base_model_name_or_path") or "") or None,
                revision=str(data.get("revision") or "") or None,
            )

    def scale(self, layer: str, rank: int) -> float:
        """What the product of a layer's two matrices is multiplied by."""
        stated = _first_match(self.ranks, layer, self.rank)
        if rank != stated or not rank:
            raise ModelError(
                f"The adapter of {layer} has rank {rank}, but {self.path} says {stated}. "
                "Use the adapter_config.json that was saved with these weights."
            )
        alpha = _first_match(self.alphas, layer, self.alpha)
        return alpha / (math.sqrt(rank) if self.rank_stabilised else rank)


def _pattern(key: str) -> str:
    """PEFT matches a key, as a regular expression, against the last levels of a layer's name."""
    return re.compile(rf"(.*\.)?({key})").pattern


def _first_match(patterns: Mapping[str, float], layer: str, default: float) -> float:
    return next((value for key, value in patterns.items() if re.fullmatch(key, layer)), default)
