"""A gate's checks, and its decision."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, Field

from gradsight.models.errors import some


class Check(BaseModel):
    """One thing that a gate has to show."""

    name: str
    passed: bool
    reason: str
    claim: str = Field(default="", description="A failure in one clause, for a headline.")
    images_needed: int | None = Field(
        default=None, description="About how many would do, if it failed for too few images."
    )

    @classmethod
    def failure(cls, name: str, claim: str, figures: str = "") -> Self:
        reason = f"{claim}: {figures}" if figures else f"{claim}."
        return cls(name=name, passed=False, reason=reason, claim=claim)

    @classmethod
    def too_few(cls, name: str, doubt: str, figures: str, needed: int) -> Self:
        claim = f"There are too few images {doubt}"
        reason = f"{claim}: {figures} About {needed:,} would do."
        return cls(name=name, passed=False, reason=reason, claim=claim, images_needed=needed)

    @classmethod
    def of_forbidden(cls, finding_id: str, *, gone: bool, relied_on: bool, why: str) -> Self:
        name = f"forbid {finding_id}"
        if gone:
            reason = f"The model does not rely on the forbidden {finding_id}. {why}"
            return cls(name=name, passed=True, reason=reason)
        state = "is still relied on" if relied_on else "is not shown to be gone"
        claim = f"{finding_id} is forbidden, but {state}"
        return cls(name=name, passed=False, reason=f"{claim}. {why}", claim=claim)

    @classmethod
    def of_failed_images(cls, names: Sequence[str]) -> Self:
        """Fail for the images that the earlier model answered, and the new one cannot."""
        figures = f"{some(names)}. Their rows say why."
        return cls.failure("images", "Some images could not be measured", figures)


class GateResult(BaseModel):
    passed: bool
    reasons: list[str] = Field(description="Why it failed, or else what it passed on.")

    @classmethod
    def of(cls, checks: Sequence[Check]) -> Self:
        passed = all(check.passed for check in checks)
        return cls(passed=passed, reasons=[c.reason for c in checks if c.passed == passed])
