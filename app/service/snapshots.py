"""What earlier Python calls have learnt of a model in memory, which its owner may be training."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from gradsight.app.service.model_state import ModelState, state_of, zero_weights
from gradsight.explain import Accelerated
from gradsight.explain.accelerate.calibration import ChosenRecipe
from gradsight.explain.backend.runner import structural
from gradsight.models import Model


@dataclass
class Snapshot:
    """It holds for one `state` of the model.

    Hashing a network's weights and studying its layers take several times as long as one map.
    """

    state: ModelState
    model: Model  #: A copy, which caches the SHA-256 of these weights.
    zeros: list[bool]
    studies: dict[Hashable, Any] = field(default_factory=dict)
    #: By precision, what calibration chose, for these weights or for earlier ones.
    choices: dict[str, ChosenRecipe] = field(default_factory=dict)
    #: By precision, the plan for these weights, or None if the plain network is the best.
    networks: dict[str, Accelerated | None] = field(default_factory=dict)
    passes: int = 0  #: How many have run on these weights with no plan.


_SNAPSHOTS: WeakKeyDictionary[Model, Snapshot] = WeakKeyDictionary()


def snapshot_of(model: Model) -> Snapshot:
    """Give the snapshot of the model as it is now.

    New weights end its plans. They keep the choice of plan, and what is known of the structure.
    """
    state, earlier = state_of(model), _SNAPSHOTS.get(model)
    if earlier and earlier.state == state:
        return earlier
    snapshot = Snapshot(state, current_copy(model), zero_weights(model.network))
    if earlier and earlier.state.structure == state.structure and earlier.zeros == snapshot.zeros:
        snapshot.studies, snapshot.choices = structural(earlier.studies), earlier.choices
    _SNAPSHOTS[model] = snapshot
    return snapshot


def current_copy(model: Model) -> Model:
    """Copy the model, but not its network, and forget a hash that training may have outdated."""
    model.require_input()
    current = copy.copy(model)
    vars(current).pop("sha256", None)
    return current
