"""The analyses by name. Importing `gradsight.app.analyses` registers those that are built in."""

from typing import TYPE_CHECKING

from gradsight.explain.registry import Registry

if TYPE_CHECKING:
    from gradsight.app.runs.analysis import Analysis

ANALYSES: Registry["Analysis"] = Registry("analysis")
