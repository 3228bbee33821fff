"""What the scripts share that draw a page's pictures by running the commands that it shows."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from gradsight.app.cli import main as gradsight

DOCS, HEIGHT = Path(__file__).resolve().parent, 260


def examples(page: str) -> Iterator[tuple[str, list[list[str]]]]:
    """Yield the name of each picture of a page, and the arguments of each command above it."""
    text = (DOCS / page).read_text()
    for commands, name in re.findall(r"```sh\n([^`]*)```\n\n!\[.*\]\((.*)\)", text):
        yield name, [shlex.split(command)[1:] for command in commands.splitlines()]


def overlays(name: str, commands: Sequence[list[str]]) -> Iterator[Image.Image]:
    """Run a picture's commands in the working directory, and yield what they draw."""
    for place, arguments in enumerate(commands):
        out = Path(f"{name}-{place}")
        assert gradsight([*arguments, "--out", str(out)]) == 0
        yield from map(Image.open, out.glob("*.png"))


def save_sheet(name: str, pictures: Sequence[Image.Image], most: tuple[int, int]) -> None:
    """Save pictures side by side, each fitted into the width and the height `most`."""
    fitted = [ImageOps.contain(each.convert("RGB"), most) for each in pictures]
    sheet = np.hstack([ImageOps.expand(each, 3, "white") for each in fitted])
    Image.fromarray(sheet).save(DOCS / name, quality=88, subsampling=0)
