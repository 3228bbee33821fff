"""Gradsight for photos and folders: one call each, or the whole service as an ASGI app.

The names here are the public interface. The modules behind them may change. Each is imported when
it is first used, so that `gradsight --help` needs no torch and a notebook no web server.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_MODULES = {
    "Audit": "analyses.audit",
    "Client": "calls.public",
    "Comparison": "analyses.compare",
    "Discovery": "analyses.discover",
    "Evaluation": "analyses.scores",
    "Maps": "maps.results",
    "Predictions": "service.answers",
    "RandomChanges": "analyses.repair.augmenting",
    "Repair": "analyses.repair",
    "Saliency": "service.answers",
    "SavedMap": "maps.results",
    "StoreError": "errors",
    "UserError": "errors",
    "WhatIf": "analyses.whatif",
    "audit": "calls.here",
    "compare": "calls.here",
    "create_app": "api.factory",
    "discover": "calls.here",
    "evaluate": "calls.here",
    "explain": "calls.here",
    "explain_many": "calls.here",
    "predict": "calls.here",
    "repair": "calls.here",
    "what_if": "calls.here",
}
__all__ = list(_MODULES)

if TYPE_CHECKING:
    from gradsight.app.analyses.audit import Audit as Audit
    from gradsight.app.analyses.compare import Comparison as Comparison
    from gradsight.app.analyses.discover import Discovery as Discovery
    from gradsight.app.analyses.repair import Repair as Repair
    from gradsight.app.analyses.repair.augmenting import RandomChanges as RandomChanges
    from gradsight.app.analyses.scores import Evaluation as Evaluation
    from gradsight.app.analyses.whatif import WhatIf as WhatIf
    from gradsight.app.api.factory import create_app as create_app
    from gradsight.app.calls.here import audit as audit
    from gradsight.app.calls.here import compare as compare
    from gradsight.app.calls.here import discover as discover
    from gradsight.app.calls.here import evaluate as evaluate
    from gradsight.app.calls.here import explain as explain
    from gradsight.app.calls.here import explain_many as explain_many
    from gradsight.app.calls.here import predict as predict
    from gradsight.app.calls.here import repair as repair
    from gradsight.app.calls.here import what_if as what_if
    from gradsight.app.calls.public import Client as Client
    from gradsight.app.errors import UserError as UserError
    from gradsight.app.maps.results import Maps as Maps
    from gradsight.app.maps.results import SavedMap as SavedMap
    from gradsight.app.service.answers import Predictions as Predictions
    from gradsight.app.service.answers import Saliency as Saliency
    from gradsight.models.stores import StoreError as StoreError
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
