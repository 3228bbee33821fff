"""Draws the pictures of docs/tasks.md, by running the commands that it shows."""

import os
import re
import runpy
import shlex
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from gradsight.app.cli import main as gradsight
from gradsight.app.samples import SAMPLES

DOCS, HEIGHT = Path(__file__).resolve().parent, 260


def main() -> None:
    shutil.copy(DOCS / "tasks/shapes.py", ".")
    runpy.run_path("shapes.py", run_name="__main__")
    for photo in SAMPLES.values():
        shutil.copy(photo, ".")

    text = (DOCS / "tasks.md").read_text()
    for commands, name in re.findall(r"```sh\n([^`]*)```\n\n!\[.*\]\((.*)\)", text):
        pictures = []
        for place, command in enumerate(commands.splitlines()):
            arguments, out = shlex.split(command)[1:], Path(f"{name}-{place}")
            assert gradsight([*arguments, "--out", str(out)]) == 0
            pictures += [Path(arguments[1])] * (place == 0) + list(out.glob("*.png"))
        fitted = [ImageOps.contain(Image.open(p).convert("RGB"), (999, HEIGHT)) for p in pictures]
        sheet = np.hstack([ImageOps.expand(each, 3, "white") for each in fitted])
        Image.fromarray(sheet).save(DOCS / name, quality=88, subsampling=0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
