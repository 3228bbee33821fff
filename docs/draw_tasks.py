"""Draws the pictures of docs/tasks.md, by running the commands that it shows."""

import os
import runpy
import shutil
import tempfile

from PIL import Image
from sheets import DOCS, HEIGHT, examples, overlays, save_sheet

from gradsight.app.samples import SAMPLES


def main() -> None:
    shutil.copy(DOCS / "tasks/shapes.py", ".")
    runpy.run_path("shapes.py", run_name="__main__")
    for photo in SAMPLES.values():
        shutil.copy(photo, ".")

    for name, commands in examples("tasks.md"):
        _, image, *_ = commands[0]
        save_sheet(name, [Image.open(image), *overlays(name, commands)], (999, HEIGHT))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
