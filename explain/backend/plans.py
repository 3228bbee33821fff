"""What a plan is."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["auto", "exact", "fast"]


@dataclass(frozen=True)
class Plan:
    """How an accelerated network runs. `precision` is what was asked for."""

    name: str
    precision: Precision
    error: float | None
