"""Calibration's result on disk, so that a restart need not measure again."""

import hashlib
import json
import logging
import platform
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from gradsight.explain.accelerate.calibration import ChosenRecipe
from gradsight.explain.accelerate.plans import FOLDED, PLAIN, Precision, Recipe, recipes

logger = logging.getLogger("gradsight")

_VERSION = 3  # Increase this when the candidates, their checks or the file's format change.


class PlanCache:
    """Stores the chosen plan in a file named after everything that the choice depends on.

    A file that cannot be read or written is logged, and calibration runs again.
    """

    def __init__(
        self,
        folder: Path,
        weights_id: str,
        network: nn.Module,
        samples: Tensor,
        precision: Precision,
        cuda_graphs: bool,
    ) -> None:
        layers = [(name, type(layer).__name__) for name, layer in network.named_modules()]
        self._key = {
            "version": _VERSION,
            "weights": weights_id,
            "layers": _digest(layers),
            "input": [*samples.shape[1:], str(samples.dtype)],
            "precision": precision,
            "device": device_name(samples.device),
            "torch": str(torch.__version__),
        }
        if samples.is_cuda:
            self._key["cuda_graphs"] = cuda_graphs
        self._allowed = [PLAIN, FOLDED, *recipes(samples.device, precision)]
        self.path = folder / f"plan-{_digest(self._key)}.json"

    def load(self) -> ChosenRecipe | None:
        try:
            return self._parsed(self.path.read_text(encoding="utf-8"))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError) as error:
            logger.warning("Ignoring the cached plan in %s: %s", self.path, error)
            return None

    def save(self, choice: ChosenRecipe) -> None:
        text = json.dumps({"key": self._key, **asdict(choice)}, indent=2)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(text, encoding="utf-8")  # Half a file is not JSON, and is ignored.
        except OSError as error:
            logger.warning("Could not cache the plan in %s: %s", self.path.parent, error)

    def _parsed(self, text: str) -> ChosenRecipe:
        match json.loads(text):
            case {
                "key": self._key,
                "recipe": dict(fields),
                "error": float() | None as error,
                "batch_size": int() | None as size,
                "rounds": bool(rounds),
            } if size is None or size > 0:
                recipe = Recipe(**fields)
                if replace(recipe, graphs=False, compiled=False) in self._allowed:
                    return ChosenRecipe(recipe, error, size, rounds)
        raise ValueError("it is not a plan for this network")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        model = next(line for line in lines if line.startswith("model name")).partition(":")[2]
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{model.strip()}, {capability}, {torch.get_num_threads()} threads"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
