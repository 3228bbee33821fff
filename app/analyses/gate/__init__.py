"""Whether a result lets a build go on. The rules see figures and names alone."""

from gradsight.app.analyses.gate.result import Check, GateResult

__all__ = ["Check", "GateResult"]
