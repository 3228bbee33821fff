"""A limit on the memory that all the pictures being decoded take together.

A file's size says little: 2 MB of PNG can be 400 MB of pixels. So a reader calls `reserve` once it
has the header, and waits there until its pixels fit.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from gradsight.app.cores import usable_cores
from gradsight.app.memory import trim_heap

_PASSING_SHARE = 1 / 8
# What a smaller picture frees, the next one uses. Giving it back would only cost page faults.
_TRIM_AFTER_BYTES = 100_000_000


@dataclass(eq=False)
class _Claim:
    budget: int
    further_bytes_a_pixel: int = 0
    size: int = 0
    is_lasting: bool = False


@dataclass
class _Lane:
    share: float  #: Of the budget.
    claims: set[_Claim] = field(default_factory=set)

    def fits(self, claim: _Claim) -> bool:
        return sum(each.size for each in (*self.claims, claim)) <= self.share * claim.budget


class Budget:
    """Pictures enter the main lane in turn, and one that could never fit has it to itself.

    The rest of the budget is a passing lane for any picture that fits in it. So small pictures do
    not wait for large ones, and yet cannot keep a large one from its turn.
    """

    def __init__(self, most_in_a_lane: int) -> None:
        self._most_in_a_lane = most_in_a_lane
        self._main, self._passing = _Lane(1 - _PASSING_SHARE), _Lane(_PASSING_SHARE)
        self._waiting: deque[_Claim] = deque()
        self._changed = threading.Condition()

    def take(self, claim: _Claim) -> None:
        with self._changed:
            self._waiting.append(claim)
            try:
                while (lane := self._lane_for(claim)) is None:
                    self._changed.wait()
                lane.claims.add(claim)
            finally:
                self._waiting.remove(claim)
                self._changed.notify_all()

    def give_back(self, claim: _Claim) -> None:
        with self._changed:
            self._main.claims.discard(claim)
            self._passing.claims.discard(claim)
            self._changed.notify_all()

    def _lane_for(self, claim: _Claim) -> _Lane | None:
        main, passing = self._main, self._passing
        may_enter = claim is self._waiting[0] and (not main.claims or main.fits(claim))
        if may_enter and len(main.claims) < self._most_in_a_lane:
            return main
        if passing.fits(claim) and len(passing.claims) < self._most_in_a_lane:
            return passing
        return None


_BUDGET = Budget(min(usable_cores(), 16))
# A picture that is cut into tiles is held for minutes, in which others must still be decoded.
_LASTING_BUDGET = Budget(8)
_CLAIM: ContextVar[_Claim | None] = ContextVar("claim on the decoding budget", default=None)


@contextmanager
def decoding(
    budget: int, further_bytes_a_pixel: int = 0, *, lasting: bool = False
) -> Iterator[None]:
    """Count what this block decodes against the process's `budget` of bytes, until it ends.

    `further_bytes_a_pixel` is for what the block then does to the full-size picture. Let go of that
    picture inside the block, so that its memory can be given back. Blocks that are `lasting` share
    a second budget of the same size.
    """
    if _CLAIM.get() is not None:
        yield
        return
    token = _CLAIM.set(claim := _Claim(budget, further_bytes_a_pixel, is_lasting=lasting))
    try:
        yield
    finally:
        _CLAIM.reset(token)
        if claim.size >= _TRIM_AFTER_BYTES:
            trim_heap()
        _budget_of(claim).give_back(claim)


def reserve(pixels: int, bytes_a_pixel: int) -> None:
    """Wait until a picture fits. Outside a `decoding` block, nothing is counted."""
    if (claim := _CLAIM.get()) is None:
        return
    # Only a block's first picture waits. Two blocks that each waited for more would never end.
    is_first = not claim.size
    claim.size += pixels * (bytes_a_pixel + claim.further_bytes_a_pixel)
    if is_first:
        _budget_of(claim).take(claim)


def _budget_of(claim: _Claim) -> Budget:
    return _LASTING_BUDGET if claim.is_lasting else _BUDGET
