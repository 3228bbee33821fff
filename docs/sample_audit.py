"""Writes the pictures of the sample report: `python docs/sample_audit.py FOLDER`.

They are crops of the pictures in app/samples, each labelled with its picture's subject.
"""

import sys
from pathlib import Path

from PIL import Image

from gradsight.app.samples import SAMPLES

CLASSES = {"cat": 281, "coffee": 967, "camera": 872, "rocket": 657}
# A crop's side, as a share of the picture's shorter one, and how far right and down it lies.
CROPS = [(1, 0.5, 0.5), (0.9, 0.1, 0.2), (0.85, 0.9, 0.9), (0.7, 0.5, 0.4), (0.75, 0.3, 1)]


def write(folder: Path) -> None:
    folder.mkdir(parents=True)
    lines = ["file,class_index"]
    for name, index in CLASSES.items():
        with Image.open(SAMPLES[name]) as picture:
            for number, (share, x, y) in enumerate(CROPS, 1):
                side = round(share * min(picture.size))
                left, top = round(x * (picture.width - side)), round(y * (picture.height - side))
                crop = picture.crop((left, top, left + side, top + side))
                crop.save(folder / f"{name}-{number}.png")
                lines.append(f"{name}-{number}.png,{index}")
    (folder / "labels.csv").write_text("\n".join(lines))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
