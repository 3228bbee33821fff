"""Draws the pictures of docs/inputs.md, by running the commands that it shows."""

import os
import re
import runpy
import shlex
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from gradsight.app.cli import main as gradsight
from gradsight.app.imaging.reader import ImageReader
from gradsight.models import load_model

DOCS, HEIGHT, SHEET_HEIGHT, NO_LIMIT = Path(__file__).resolve().parent, 260, 520, 10**9


def main() -> None:
    runpy.run_path(str(DOCS / "inputs/drawn.py"), run_name="__main__")
    text = (DOCS / "inputs.md").read_text()
    for command, name in re.findall(r"```sh\n(.*)\n```\n\n!\[.*\]\((.*)\)", text):
        arguments = shlex.split(command)[1:]
        _, image, _, model, *_ = arguments
        assert gradsight([*arguments, "--out", name]) == 0
        spec = load_model(model).input
        pictures = [Image.open(path) for path in Path(name).glob("*.png")]
        if not spec.is_volume:  # A sheet of slices shows the image well enough.
            pictures.insert(0, ImageReader(spec, NO_LIMIT, NO_LIMIT).picture(image).image)
        most = (640, SHEET_HEIGHT if spec.is_volume else HEIGHT)
        fitted = [ImageOps.contain(each.convert("RGB"), most) for each in pictures]
        sheet = np.hstack([ImageOps.expand(each, 3, "white") for each in fitted])
        Image.fromarray(sheet).save(DOCS / name, quality=88, subsampling=0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
