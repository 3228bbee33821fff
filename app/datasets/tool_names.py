"""What annotation tools do to an image's name, and how that is undone."""

import re
from urllib.parse import unquote

# Label Studio puts 8 hexadecimal digits before an upload's name. Outside its own folder they have
# to include a letter, since 8 digits alone are more often a date. A UUID is a name of its own.
_UPLOAD = re.compile(r"(^|/)upload/(?:\d+/)?[0-9a-f]{8}-(?=[^/]+$)")
_PREFIX = re.compile(
    r"(^|/)(?:images/(?:\d+/)?)?(?!\d{8})[0-9a-f]{8}(?:-|__)(?![0-9a-f]{4}-[0-9a-f]{4}-)(?=[^/]+$)"
)
# Roboflow exports `cat.png` as `cat_png.rf.HASH.jpg`.
_ROBOFLOW = re.compile(r"_([a-z]{3,4})\.rf\.[0-9a-z]{20,32}(?:\.[a-z]{3,4})?$")
_LOCAL_FILE = re.compile(r"/data/local-files/?\?d=([^&]*)")
_URL = re.compile(r"(?:[a-z][a-z0-9-]*://[^/]*|(?=/data/upload/))(/[^?#]*)")
_NOT_KEPT = re.compile(r"[^-\w./]")


def without_url(name: str) -> str:
    """Give the path that a URL stands for, and any other name as it is."""
    found = _LOCAL_FILE.search(name) or _URL.match(name)
    return unquote(found[1]) if found else name


def without_marks(path: str) -> str:
    """Take a tool's prefix or suffix off a path in lower case."""
    if upload := _UPLOAD.search(path):
        return path[upload.end() :]
    return _PREFIX.sub(r"\1", _ROBOFLOW.sub(r".\1", path))


def as_uploaded(path: str) -> str:
    """Give the name that Label Studio keeps: spaces become underscores, and most marks go."""
    return _NOT_KEPT.sub("", path.replace(" ", "_"))
