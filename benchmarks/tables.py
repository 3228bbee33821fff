"""Matching a label file's rows with a batch's images, as the number of both grows."""

import random
import time
from collections.abc import Callable
from pathlib import Path

from gradsight.app.datasets import AnnotationFile, Annotations, Item, Listing, annotate
from gradsight.app.imaging.sources import FileSource
from gradsight.models import Labels

SIZES = (100_000, 1_000_000)
CLASSES = Labels(f"species {number}" for number in range(21_000))

# Each table's header, and its row from the row's number, the image's and the class's.
TABLES: dict[str, tuple[str, Callable[[int, int, int], str]]] = {
    "Paths and class names": (
        "file,label",
        lambda row, image, truth: f"train/{image:07d}.jpg,{CLASSES[truth]}",
    ),
    "Row numbers, unpadded ids, indices and two more columns": (
        ",id,age,site,label",
        lambda row, image, truth: f"{row},{image},{image % 90},clinic {image % 7},{truth}",
    ),
    "Indices beside names that the model lacks": (
        "file,class_index,label",
        lambda row, image, truth: f"{image:07d},{truth},kind {truth}",
    ),
}


def seconds_to_match(table: str, count: int) -> float:
    header, row_of = TABLES[table]
    draw = random.Random(0)
    truths = [draw.randrange(len(CLASSES)) for _ in range(count)]
    shuffled = enumerate(draw.sample(range(count), count))
    text = "\n".join([header, *(row_of(row, image, truths[image]) for row, image in shuffled)])
    given = Annotations([AnnotationFile("labels.csv", text.encode())])
    listing = Listing(
        [Item(f"train/{image:07d}.jpg", FileSource(Path())) for image in range(count)]
    )

    start = time.process_time()
    items, _ = annotate(listing, given, CLASSES)
    seconds = time.process_time() - start
    if [item.truth for item in items] != truths:
        raise SystemExit(f"{table}: the labels are wrong.")
    return seconds


def main() -> None:
    print("| Table |", " | ".join(f"{count:,} rows" for count in SIZES), "| Ratio |")
    print("|---" * (len(SIZES) + 2) + "|")
    for table in TABLES:
        times = [seconds_to_match(table, count) for count in SIZES]
        cells = " | ".join(f"{seconds:.1f} s" for seconds in times)
        print(f"| {table} | {cells} | {times[-1] / times[0]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
