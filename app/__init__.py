"""Gradsight for photos and folders: one call each, or the whole service as an ASGI app.

The names here are the public interface. The modules behind them may change.
"""

from gradsight.app.api.factory import create_app
from gradsight.app.errors import UserError
from gradsight.app.notebook import Evaluation, audit, evaluate, explain, predict
from gradsight.app.service.audit.conclusion import Audit
from gradsight.app.service.saliency import Saliency

__all__ = [
    "Audit",
    "Evaluation",
    "Saliency",
    "UserError",
    "audit",
    "create_app",
    "evaluate",
    "explain",
    "predict",
]
