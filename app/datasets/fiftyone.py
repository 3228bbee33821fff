"""FiftyOne's `labels.json`: an optional list of classes, and each image's labels by its stem.

A label is a name, a place in that list, or an object that has either under "label". A detection
also has a "bounding_box": left, top, width and height, in fractions of the image.
"""

from typing import Any

from gradsight.app.datasets.names import quoted
from gradsight.app.errors import UserError

_BOX = ("left", "top", "width", "height")


def is_fiftyone(data: object) -> bool:
    """Tell by the keys. "labels" may also be a column that pandas wrote, beside other columns."""
    if not isinstance(data, dict) or not isinstance(data.get("labels"), dict):
        return False
    return isinstance(data.get("classes"), list) or data.keys() <= {"classes", "labels"}


def as_records(data: Any, title: str) -> list[dict[str, object]]:
    """Turn the file into a table's records: one for each image, or for each detection."""
    classes = data.get("classes")

    def name_of(label: object) -> object:
        target = label.get("label") if isinstance(label, dict) else label
        if not isinstance(classes, list) or not isinstance(target, int):
            return target
        if not 0 <= target < len(classes):
            raise UserError(f"The {title} has a label {target}, which is not among its classes.")
        return classes[target]

    images: list[dict[str, object]] = []
    detections: list[dict[str, object]] = []
    for stem, given in data["labels"].items():
        labels = given if isinstance(given, list) else [given]
        boxed = [each for each in labels if isinstance(each, dict) and "bounding_box" in each]
        for each in boxed:
            if not isinstance(box := each["bounding_box"], list) or len(box) != len(_BOX):
                raise UserError(f"In the {title}, a box of {quoted(stem)} is not four numbers.")
            edges = dict(zip(_BOX, box, strict=True))
            detections.append({"file": stem, "label": name_of(each), **edges})
        names = (str(name) for name in map(name_of, labels) if name is not None)
        images.append({"file": stem, "label": "|".join(dict.fromkeys(names))})
    return detections or images
