"""Draws the pictures of docs/inputs.md, by running the commands that it shows."""

import os
import runpy
import tempfile

from sheets import DOCS, HEIGHT, examples, overlays, save_sheet

from gradsight.app.imaging.reader import ImageReader
from gradsight.models import load_model

SHEET_HEIGHT, NO_LIMIT = 520, 10**9


def main() -> None:
    runpy.run_path(str(DOCS / "inputs/drawn.py"), run_name="__main__")
    for name, commands in examples("inputs.md"):
        [(_, image, _, model, *_)] = commands
        spec, pictures = load_model(model).input, list(overlays(name, commands))
        if not spec.is_volume:  # A sheet of slices shows the image well enough.
            pictures.insert(0, ImageReader(spec, NO_LIMIT, NO_LIMIT).picture(image).image)
        save_sheet(name, pictures, (640, SHEET_HEIGHT if spec.is_volume else HEIGHT))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
