"""Refusing a random transform, and finding the step that makes it so."""

import hashlib
import random
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from gradsight.models.errors import TransformError
from gradsight.models.inputs.transforms.calling import TransformCall, TransformTrial

FEW_RUNS = 6
#: A step that changes one image in 50 is missed once in 400 times.
MANY_RUNS = 300
_MOST_PIXELS = MANY_RUNS * 500 * 500  # In all the runs on one picture.


class _Step(NamedTuple):
    """One call of an object inside the transform, such as a member of a `Compose`."""

    owner: object
    given: str  #: A digest of its image, as `result` is.
    result: str


def refuse_random(call: TransformCall, picture: Image.Image, runs: int = FEW_RUNS) -> None:
    """Raise if the results for one picture differ, or if a step says that they may.

    Drawing a number proves nothing, since a flip with p=1 draws one. It only calls for more runs.
    """
    before = _random_state()
    first, steps = _watched(call, picture)
    for step in steps:
        chance = getattr(step.owner, "p", None)
        if isinstance(chance, float) and 0 < chance < 1:
            raise _refusal(call, f"{type(step.owner).__name__}, with p={chance:g},")
    for _ in _runs(picture, runs if _random_state() == before else MANY_RUNS):
        refuse_other_result(call, TransformTrial(picture, first))


def refuse_other_result(call: TransformCall, example: TransformTrial) -> None:
    """Run the transform once more, and raise if its result is not the example's."""
    if not np.array_equal(call(example.picture), example.planes, equal_nan=True):
        raise _refusal(call, _random_step(call, example.picture))


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Leave the global generators as they were, so that a seeded training run stays the same."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _random_state() -> object:
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2], torch.get_rng_state().numpy().tobytes()


def _runs(picture: Image.Image, wanted: int) -> range:
    return range(min(wanted, max(_MOST_PIXELS // (picture.width * picture.height), 2)))


def _random_step(call: TransformCall, picture: Image.Image) -> str:
    """Name the innermost step that gives one image two results. A function's own code has none."""
    results: dict[tuple[int, type, str], str] = {}
    for _ in _runs(picture, MANY_RUNS):
        steps = _watched(call, picture)[1]
        for place, (owner, given, result) in enumerate(steps):
            if results.setdefault((place, type(owner), given), result) != result:
                return type(owner).__name__
        if not steps:
            break
    return "its own code"


def _watched(call: TransformCall, picture: Image.Image) -> tuple[Any, list[_Step]]:
    """Run the transform, and list its steps in the order in which they finish."""
    steps: list[_Step] = []
    images: list[str] = []  # The digests of what the unfinished calls were given.

    def note(frame: FrameType, event: str, result: object) -> None:
        if frame.f_code.co_name not in ("__call__", "forward"):
            return
        if event == "call":
            images.append(_digest([*frame.f_locals.values()]))
        elif event == "return":
            step = _Step(frame.f_locals.get("self"), images.pop(), _digest(result))
            if step.result and step.owner not in (None, call):
                steps.append(step)

    def run() -> Any:
        sys.setprofile(note)
        try:
            return call(picture)
        finally:
            sys.setprofile(None)

    with ThreadPoolExecutor(1) as thread:  # The caller's thread may have a profiler of its own.
        return thread.submit(run).result(), steps


def _digest(result: object) -> str:
    """Digest an image in any form, or several. Other values give no text."""
    if isinstance(result, list | tuple):
        return "".join(map(_digest, result))
    if isinstance(result, Mapping):
        result = result.get("image")
    if isinstance(result, torch.Tensor):
        result = result.detach().cpu().float().numpy()
    if not isinstance(result, np.ndarray | Image.Image):
        return ""
    return hashlib.sha256(result.tobytes()).hexdigest()


def _refusal(call: TransformCall, step: str) -> TransformError:
    return TransformError(
        f"The transform {call.name} is random: {step} can give one image different results. "
        "Give the transform that is used for validation, and not the one for training."
    )
