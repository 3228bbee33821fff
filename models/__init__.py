"""Image models from the Hub, folders, checkpoints and manifests, with their preprocessing."""

from typing import TYPE_CHECKING

from gradsight.explain.lazy import lazy_exports

if TYPE_CHECKING:
    from gradsight.models.exports import *  # noqa: F403
else:
    __getattr__, __dir__ = lazy_exports(__name__)
