"""A gate's checks, and its decision."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, Field


class Check(BaseModel):
    """One thing that a gate has to show."""

    name: str
    passed: bool
    reason: str
    images_needed: int | None = Field(
        default=None, description="About how many would do, if it failed for too few images."
    )


class GateResult(BaseModel):
    passed: bool
    reasons: list[str] = Field(description="Why it failed, or else what it passed on.")

    @classmethod
    def of(cls, checks: Sequence[Check]) -> Self:
        passed = all(check.passed for check in checks)
        return cls(passed=passed, reasons=[c.reason for c in checks if c.passed == passed])
