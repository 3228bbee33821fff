"""What can be done with a batch of images. Importing an analysis's module registers it."""

from gradsight.app.analyses import accuracy, audit, compare, discover, maps, repair, scores, whatif
from gradsight.app.runs.registry import ANALYSES

__all__ = [
    "ANALYSES",
    "accuracy",
    "audit",
    "compare",
    "discover",
    "maps",
    "repair",
    "scores",
    "whatif",
]
