"""A model's outputs on one image as it is, under a control, and under a change."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

BEFORE, CONTROL, AFTER = range(3)


@dataclass(frozen=True)
class Observation:
    """One trial. The outputs are (K,) logits, or for any other task the one number to follow."""

    image: str  #: The name of the image that was changed.
    before: ArrayLike
    control: ArrayLike
    after: ArrayLike
    truths: tuple[int, ...] = ()  #: Empty if it has no label.
    #: The class that the change favours if the suspicion is right, where that is known beforehand.
    toward: int | None = None
    #: The image that lent what was put in. Trials that share one are not independent.
    source: str | None = None

    def outputs(self) -> NDArray[np.float64]:
        """Stack the three as (3, K), in the order of `BEFORE`, `CONTROL` and `AFTER`."""
        return np.stack([np.asarray(o, float) for o in (self.before, self.control, self.after)])


def altered(logits: NDArray[np.float64], *, independent: bool) -> NDArray[np.bool_]:
    """Mark, as (3, K), the classes that each arm adds to the answer from before or takes from it.

    The answer is the top class, or every `independent` class with a probability over 0.5.
    """
    chosen = logits > 0 if independent else np.arange(logits.shape[1]) == logits.argmax(1)[:, None]
    result: NDArray[np.bool_] = chosen != chosen[BEFORE]
    return result


def flipped_by(arm: int, logits: NDArray[np.float64], *, independent: bool) -> tuple[int, ...]:
    """List the classes whose place in the answer this arm alters, where the other arm does not."""
    classes = altered(logits, independent=independent)
    by_other = classes[CONTROL if arm == AFTER else AFTER]
    alone = classes[arm] & ~(by_other if independent else by_other.any())
    return tuple(np.flatnonzero(alone).tolist())


def margins(logits: NDArray[np.float64], *, independent: bool) -> NDArray[np.float64]:
    """Compute every class's log-odds. An `independent` class has a sigmoid of its own."""
    if independent or logits.shape[1] == 1:
        return logits
    rows, top = np.arange(len(logits)), logits.argmax(1)
    others = logits.copy()
    others[rows, top] = -np.inf
    # The top class is summed apart, since taking it from the total would lose the rest to rounding.
    rest = np.logaddexp.reduce(others, 1)
    total = np.logaddexp(rest, logits[rows, top])[:, None]
    result: NDArray[np.float64] = logits - total - np.log1p(-np.exp(others - total))
    result[rows, top] = logits[rows, top] - rest
    return result
