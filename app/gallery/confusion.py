"""How many of an evaluation's images of each true class got each prediction."""

from collections import Counter

from pydantic import BaseModel, Field

from gradsight.app.gallery.index import Index, class_labels


class ClassCounts(BaseModel):
    index: int
    label: str | None
    true: int = Field(description="Images whose true class it is.")
    predicted: int = Field(description="Images whose predicted class it is.")


class Cell(BaseModel):
    truth: int
    predicted: int
    images: int


class ConfusionTable(BaseModel):
    """Of the rows so far. An image with several labels counts under the one predicted, if any."""

    images: int
    compared: int = Field(description="Images with both a true and a predicted class.")
    mistakes: int
    classes: list[ClassCounts] = Field(description="Those that occur, in the model's order.")
    cells: list[Cell] = Field(description="Those that are not empty, the fullest first.")


def confusion_table(index: Index) -> ConfusionTable:
    labels = class_labels(index)
    groups = index.execute(
        "SELECT truth, predicted, count(*) FROM images GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2"
    ).fetchall()
    true, predicted, cells = Counter[int](), Counter[int](), list[Cell]()
    for truth, prediction, images in groups:
        true[truth] += images
        predicted[prediction] += images
        if None not in (truth, prediction):
            cells.append(Cell(truth=truth, predicted=prediction, images=images))
    return ConfusionTable(
        images=true.total(),
        compared=sum(cell.images for cell in cells),
        mistakes=sum(cell.images for cell in cells if cell.truth != cell.predicted),
        classes=[
            ClassCounts(index=c, label=labels.get(c), true=true[c], predicted=predicted[c])
            for c in sorted(c for c in {*true, *predicted} if c is not None)
        ],
        cells=cells,
    )
