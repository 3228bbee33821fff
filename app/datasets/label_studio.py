"""Label Studio's JSON export: a list of tasks, each with its image and its annotations' results.

A result is a choice of classes, or a rectangle in percent of the image's sides.
"""

from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from gradsight.app.datasets.names import quoted
from gradsight.app.errors import UserError

_EXPORT_AS_COCO = "export the project as COCO"


class _Value(BaseModel):
    choices: list[str] = []
    rectanglelabels: list[str] = []
    x: float = 0
    y: float = 0
    width: float = 0
    height: float = 0
    rotation: float = 0


class _Result(BaseModel):
    type: str
    from_name: str = ""
    value: _Value = _Value()


class _Annotation(BaseModel):
    result: list[_Result] = []
    was_cancelled: bool = False


class _Task(BaseModel):
    data: dict[str, Any]
    annotations: list[_Annotation]


def is_label_studio(data: object) -> bool:
    first = data[0] if isinstance(data, list) and data else None
    return (
        isinstance(first, dict) and "annotations" in first and isinstance(first.get("data"), dict)
    )


def label_studio_records(data: object, title: str) -> list[dict[str, object]]:
    """Turn the file into a table's records: one for each rectangle, or else for each image."""
    try:
        tasks = TypeAdapter(list[_Task]).validate_python(data)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(
            f"The {title} is Label Studio's, but not at {quoted(place)}; export it again."
        ) from None
    images: list[dict[str, object]] = []
    boxes: list[dict[str, object]] = []
    questions = set()
    for task in tasks:
        file, chosen = _image_of(task, title), []
        for result in _results(task, file, title):
            if result.type == "choices":
                chosen += result.value.choices
                questions.add(result.from_name)
            elif result.type == "rectanglelabels" and not result.value.rotation:
                boxes.append({"file": file, **_box(result.value)})
            elif result.type.endswith("labels"):
                kind = "rotated rectangles" if result.value.rotation else quoted(result.type)
                raise UserError(f"The {title} has Label Studio's {kind}; {_EXPORT_AS_COCO}.")
        images.append({"file": file, "label": "|".join(chosen)})
    if questions and boxes:
        raise UserError(
            f"The {title} has both choices and rectangles; export the project as CSV for the "
            "choices, and as COCO for the rectangles."
        )
    if len(questions) > 1:
        raise UserError(
            f"The {title} has the answers to several questions, such as {quoted(min(questions))}; "
            "export the project as CSV, which has a column for each."
        )
    return boxes or images


def _image_of(task: _Task, title: str) -> str:
    texts = {key: value for key, value in task.data.items() if isinstance(value, str)}
    if "image" not in texts and len(texts) != 1:
        raise UserError(f"In the {title}, a task has no data called 'image'; {_EXPORT_AS_COCO}.")
    return texts.get("image") or next(iter(texts.values()))


def _results(task: _Task, file: str, title: str) -> list[_Result]:
    given = [each.result for each in task.annotations if not each.was_cancelled]
    if any(other != given[0] for other in given):
        raise UserError(
            f"In the {title}, {quoted(file)} has {len(given)} annotations that differ; keep one."
        )
    return given[0] if given else []


def _box(value: _Value) -> dict[str, object]:
    percents = {"left": value.x, "top": value.y, "width": value.width, "height": value.height}
    edges = {f"{name} (%)": round(percent, 6) for name, percent in percents.items()}
    return {"label": "|".join(value.rectanglelabels), **edges}
