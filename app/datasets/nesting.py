"""Says so when a JSON file fails as a table because it is an annotation tool's nested export."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from gradsight.app.datasets.names import quoted
from gradsight.app.errors import UserError
from gradsight.models.tables import SAMPLE_ROWS


@contextmanager
def naming_nesting(content: object, title: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        records = islice(_records(content), SAMPLE_ROWS)
        nested = (key for record in records for key, value in record.items() if _is_nested(value))
        if (key := next(nested, None)) is None:
            raise
        raise type(error)(
            f"The {title} is nested JSON, with more structure under {quoted(key)}. Only COCO's, "
            "FiftyOne's and Label Studio's full JSON are read so; export it as COCO, Pascal VOC, "
            f"YOLO or CSV. It is no flat table either: {error}"
        ) from None


def _records(content: object) -> Iterator[dict[str, Any]]:
    """Yield what a table's rows would be: the objects in a list, or under the outermost keys."""
    for part in content.values() if isinstance(content, dict) else [content]:
        members = part if isinstance(part, list) else [part]
        yield from (each for each in members if isinstance(each, dict))


def _is_nested(value: object) -> bool:
    if isinstance(value, list):
        return any(isinstance(each, dict | list) for each in value)
    return isinstance(value, dict) and bool(value)
