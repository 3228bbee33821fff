"""The package as a user gets it: built, and run away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from support import ROOT
from support.service import photo, running_server, tiny_manifest


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A new environment's `bin`. It holds the built wheel, and borrows only its dependencies."""
    folder = tmp_path_factory.mktemp("packaging")
    source, environment = folder / "source", folder / "environment"
    for name in ("app", "explain", "models"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, source], check=True
    )
    shutil.rmtree(source)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    (wheel,) = folder.glob("*.whl")
    subprocess.run(
        [*pip, "--python", environment / "bin/python", "install", "--no-deps", wheel], check=True
    )
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return environment / "bin"


@pytest.fixture
def project(tmp_path):
    """A user's folder, with packages of their own that are named like ours."""
    for name in ("app", "explain", "models"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("THEIRS = True")
    (tmp_path / "a.png").write_bytes(photo())
    tiny_manifest(tmp_path)
    return tmp_path


def test_the_commands(installed, project):
    command = [installed / "gradsight"]
    subprocess.run([*command, "explain", "a.png", "--model", "tiny.toml"], cwd=project, check=True)
    with running_server("tiny.toml", command=command, cwd=project) as client:
        served = client.post("/v1/saliency?format=png", content=photo()).content
    assert served == (project / "gradsight-out/a.auto.png").read_bytes()


def test_the_library_needs_no_web_stack_and_three_lines_give_an_overlay(installed, project):
    script = """
import sys, models, gradsight.explain, gradsight.models
assert models.THEIRS and gradsight.explain.__file__.startswith(sys.prefix)
assert not {"fastapi", "starlette", "uvicorn", "dbos", "gradsight.app"} & set(sys.modules)
from gradsight.app import explain
explain("a.png", "tiny.toml").overlay.save("overlay.png")
"""
    subprocess.run([installed / "python", "-c", script], cwd=project, check=True)
    assert (project / "overlay.png").read_bytes().startswith(b"\x89PNG")
