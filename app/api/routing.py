"""Where a request goes, for middleware, which sees it before the router has."""

from starlette.types import Scope


def own_path(scope: Scope) -> str:
    """The path that the router matches: without the prefix that a proxy serves us under."""
    path: str = scope["path"]
    root: str = scope.get("root_path", "")
    return path[len(root) :] if path.startswith(f"{root}/") else path
