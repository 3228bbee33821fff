"""Reading labels and boxes for images that need not exist."""

import io
import json
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from gradsight.app.datasets import AnnotationFile, Annotations, Item, Listing, annotate
from gradsight.app.datasets.roles import parse_columns
from gradsight.app.imaging.sources import FileSource
from gradsight.models.labels import Labels

ANIMALS = Labels(["cat", "dog", "bird", "fish", "horse"])


class Annotated(NamedTuple):
    items: list[Item]
    warnings: str
    notes: str

    @property
    def truths(self):
        return [item.truth for item in self.items]

    @property
    def columns(self):
        """The column map in the notes, as a shell would pass it on."""
        [columns] = shlex.split(re.search(r"\(columns (.*)\): ", self.notes)[1])
        return columns


def annotated(names, *, labels=None, boxes=None, sidecars=None, columns=None, classes=ANIMALS):
    """A file is text or bytes, and several are a dict by name."""

    def files(given):
        named = given if isinstance(given, dict) else {} if given is None else {"given": given}
        return [
            AnnotationFile(name, data.encode() if isinstance(data, str) else data)
            for name, data in named.items()
        ]

    listing = Listing([Item(name, FileSource(Path())) for name in names], files(sidecars))
    given = Annotations(files(labels), files(boxes), parse_columns(columns))
    items, remarks = annotate(listing, given, classes)
    notes = [remark for remark in remarks if remark.level == "note"]
    return Annotated(items, " ".join(r for r in remarks if r not in notes), " ".join(notes))


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def as_png(image):
    image.save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def voc(name, size, objects):
    """VOC's first pixel is 1, and its boxes include their last pixel."""
    boxes = "".join(
        f"<object><name>{label}</name><bndbox><xmin>{left + 1}</xmin><ymin>{top + 1}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for label, (left, top, right, bottom) in objects
    )
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{name}</filename>{sides}{boxes}</annotation>"


def every_box_format(boxes, size):
    """Each format's files, for images of one size that each have one cat in the given box."""
    width, height = size
    files = {"table": {"boxes.csv": "file,xmin,ymin,xmax,ymax\n"}, "voc": {}, "png": {}}
    files["yolo"] = {"classes.txt": "dog\ncat\n"}
    images, plain, outlined = [], [], []
    for number, (name, box) in enumerate(boxes.items()):
        stem, (left, top, right, bottom) = name.partition(".")[0], box
        files["table"]["boxes.csv"] += f"{name},{left},{top},{right},{bottom}\n"
        files["voc"][f"Annotations/{stem}.xml"] = voc(name, size, [("cat", box)])
        centred = np.array([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top])
        fractions = " ".join(f"{value:.6f}" for value in centred / [*size, *size])
        files["yolo"][f"labels/{stem}.txt"] = f"1 {fractions}\n"
        mask = Image.new("L", size)
        mask.paste(255, box)
        files["png"][f"masks/{stem}.png"] = as_png(mask)
        images.append({"id": number, "file_name": name, "width": width, "height": height})
        plain.append({"image_id": number, "bbox": [left, top, right - left, bottom - top]})
        polygon = [left, top, right, top, right, bottom, left, bottom]
        outlined.append(plain[-1] | {"segmentation": [polygon]})
    for kind, annotations in ("coco", plain), ("coco polygons", outlined):
        document = {"images": images, "annotations": annotations}
        files[kind] = {"annotations/instances.json": json.dumps(document)}
    return files
