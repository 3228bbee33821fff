"""The project of docs/getting-started.md, whose first model has learnt a sticker."""

import runpy
import shutil
from functools import cache

import pytest
import torch

from support import ROOT

SCRIPT = ROOT / "docs/walkthrough/pets.py"


@cache
def planted_project(parent):
    """A folder with `photos`, `first.toml` and the retrained `second.toml`."""
    (folder := parent / "pets").mkdir()
    shutil.copy(SCRIPT, folder)
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng():
        patch.chdir(folder)
        for flags in ([], ["--fixed"]):
            patch.setattr("sys.argv", [SCRIPT.name, *flags])
            runpy.run_path(SCRIPT.name, run_name="__main__")
    return folder


def held_back():
    """Each of `photos` by its name, with its sticker's box or None."""
    return runpy.run_path(str(SCRIPT))["held_back"]()
