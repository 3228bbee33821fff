"""The `compare` analysis: two models on the same images, and a gate on the new one."""

from gradsight.app.analyses.compare.analysis import Compare
from gradsight.app.analyses.compare.result import Comparison, compare_within

__all__ = ["Compare", "Comparison", "compare_within"]
