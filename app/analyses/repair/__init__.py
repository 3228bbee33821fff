"""Repair: training a model on the pairs of images that prove a finding, until it ignores that."""

from gradsight.app.analyses.repair.analysis import RepairAnalysis
from gradsight.app.analyses.repair.result import Repair

__all__ = ["Repair", "RepairAnalysis"]
