"""Follows a page of the manual as a reader would, in the current folder."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from gradsight.app.cli import main
from support import ROOT
from support.jobs import ROUTE, finished
from support.postgres import find_postgres, running_postgres
from support.s3 import S3Server
from support.service import GRADSIGHT, running_server, wait_for
from support.stored_images import hub_parquet, labelled_shard

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
#: FiftyOne needs older web libraries than ours, so `make recipes` gives it an environment.
RECIPES = ROOT / ".venv/recipes"
RECIPE = re.compile("^import (mlflow|fiftyone)", re.M)
#: This one runs as the file that the next command loads.
PLUGIN = re.compile("^@METHODS", re.M)


def blocks(page, languages="sh|python"):
    return re.findall(rf"(?ms)^```({languages})\n(.*?)^```$", page.read_text())


class Reader(ExitStack):
    """Runs examples in this process where it can, since a new one takes seconds to import torch.

    Only addresses are changed: those of the server, the store, the database and the repository.
    """

    def __init__(self, capsys):
        super().__init__()
        self.capsys, self.server, self.store, self.names = capsys, None, None, {}
        self.patch = self.enter_context(pytest.MonkeyPatch.context())
        self.enter_context(torch.random.fork_rng())

    def follow(self, page):
        for language, code in blocks(page):
            if language == "sh":
                for line in code.replace("\\\n", " ").splitlines():
                    self.run_line(line)
            elif not RECIPE.search(code) and not PLUGIN.search(code):
                exec(self.addressed(code), self.names)

    def run_line(self, line):
        program, *arguments = shlex.split(os.path.expandvars(self.addressed(line)), comments=True)
        getattr(self, Path(program).name)(*arguments)

    def addressed(self, text):
        if "s3://bucket" in text:
            self.store = self.store or self._filled_store()
            text = text.replace("s3://bucket", self.store.url)
        if "localhost:8000" not in text:
            return text
        if re.search(r"\bID\b", text):
            newest = self.server.get(ROUTE).json()["evaluations"][0]["id"]
            finished(self.server, f"{ROUTE}/{newest}")
            text = re.sub(r"\bID\b", newest, text)
        return text.replace("localhost:8000", self.server.base_url.netloc.decode())

    def _filled_store(self):
        """The demo project in S3, with four of its photos also as Parquet and as shards."""
        store = S3Server()
        self.callback(store.stop)
        for name, value in store.environment.items():
            self.patch.setenv(name, value)
        for name in ("first.toml", "first.pt", "pets.py", "coffee.jpg"):
            store.put(name, Path(name).read_bytes())
        for part, folder in enumerate(sorted(Path("photos").iterdir())):
            images = {path.name: path.read_bytes() for path in sorted(folder.iterdir())[:2]}
            for name, content in images.items():
                store.put(f"photos/{folder.name}/{name}", content)
            store.put(f"test-{part}.parquet", hub_parquet(images, [part] * 2, ["cat", "coffee"]))
            store.put(f"val-00{part}.tar", labelled_shard(images, [part] * 2))
        return store

    def export(self, assignment):
        name, _, value = assignment.partition("=")
        if name == "GRADSIGHT_DATABASE_URL":
            if not find_postgres() and "GRADSIGHT_TEST_POSTGRES" not in os.environ:
                pytest.skip("Postgres is not installed")
            value = self.enter_context(running_postgres()).new_database()
        self.patch.setenv(name, value)

    def gradsight(self, command, *arguments):
        if command == "serve":
            self._serve(*arguments)
        elif command == "worker":
            self._work(*arguments)
        else:
            code = main([command, *arguments])
            assert code == 0, (command, arguments, self.capsys.readouterr())

    def _serve(self, *arguments):
        arguments = [part.replace("0.0.0.0", "127.0.0.1") for part in arguments]
        shared = {"GRADSIGHT_DATA_DIR": os.environ["GRADSIGHT_DATA_DIR"]}
        variables = shared if "GRADSIGHT_DATABASE_URL" in os.environ else {}
        self.server = self.enter_context(running_server(*arguments, **variables))

    def _work(self, *arguments):
        log = Path("worker.log")
        worker = subprocess.Popen(
            [*GRADSIGHT, "worker", *arguments], stderr=self.enter_context(log.open("w"))
        )
        self.callback(worker.wait)
        self.callback(worker.kill)
        wait_for(lambda: worker.poll() is not None or "Taking work" in log.read_text())
        assert worker.poll() is None, log.read_text()

    def python(self, script, *arguments):
        if script == "-m":
            run(sys.executable, script, *arguments)
            return
        self.patch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(script, run_name="__main__")

    def curl(self, *arguments):
        run("curl", "-sS", "--fail-with-body", *arguments)

    def pip(self, command, requirement):
        """Builds the project's metadata from that place, and installs nothing."""
        requirement = requirement.replace("REPOSITORY_URL", f"file://localhost{ROOT}")
        if "git+" in requirement and not (ROOT / ".git").exists():
            return
        alone = ["--dry-run", "--no-deps", "--no-build-isolation", "--ignore-installed"]
        said = run(sys.executable, "-m", "pip", command, *alone, requirement, cwd=ROOT)
        assert f"Would install gradsight-{PROJECT['version']}" in said

    def make(self, *arguments):
        """The suite cannot run itself, so only `make serve` does more than find its recipe."""
        run("make", "--dry-run", *arguments, cwd=ROOT)
        if arguments == ("serve",):
            self._serve()

    def helm(self, command, *arguments):
        """Renders the chart with these values. `make check-chart` installs it."""
        assert command == "install"
        if not (helm := shutil.which("helm", path=ROOT / ".venv/linters/bin")):
            pytest.skip("`make lint-container` installs helm")
        run(helm, "template", *arguments, cwd=ROOT)

    def docker(self, *arguments):
        """No engine runs where the tests do. tests/test_container.py checks what it can."""


def run(*line, **options):
    done = subprocess.run(line, capture_output=True, **options)
    said = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode == 0, (line, said[-2000:])
    return said
