"""Whether a result lets a build go on."""

from pydantic import BaseModel, Field


class GateResult(BaseModel):
    passed: bool
    reasons: list[str] = Field(description="Why it failed, or else what it passed on.")
