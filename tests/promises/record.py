"""Record what a release promises: `python record.py CHECKOUT FOLDER`, with that release installed.

CHECKOUT is the release's own, whose docs and test helpers are used.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

checkout, folder = (Path(argument).absolute() for argument in sys.argv[1:])
sys.path.insert(0, str(checkout / "tests"))

from support.jobs import finished, photos, rows, submit, until  # noqa: E402
from support.rigged import RIGGED  # noqa: E402
from support.service import GRADSIGHT, running_server  # noqa: E402
from support.surface import surface  # noqa: E402

PAGES = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
USER_PAGES = [page for page in PAGES if page.name != "architecture.md"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def record_programs():
    """Each page's shell and Python examples, word for word."""
    sections = []
    for page in USER_PAGES:
        blocks = [m[0] for m in BLOCK.finditer(page.read_text()) if m[1] in ("sh", "python")]
        if blocks:
            sections.append("\n\n".join([f"@ {page.name}", *blocks]))
    (folder / "programs.txt").write_text("\n\n".join(sections) + "\n")


def is_shown(line, words, called):
    """Whether the docs show a line's Python names. Flags, variables and routes all count."""
    kind, path, *rest = line.split()
    if not path.startswith("gradsight."):
        return True
    if kind == "import" or (kind == "base" and rest[0] not in words):
        return False
    names = re.sub(r"^gradsight\.\w+\.(settings\.|samples\.)?|:$", "", path).split(".")
    if not all(name in words or name.startswith("_") for name in names):
        return False
    if not path.endswith(":"):
        return True
    # A parameter counts if the docs show its name, and show that users make this call.
    is_method = path.startswith("gradsight.explain.") and len(names) == 1
    return rest[0] in words and (is_method or names[-1] in called or names[-1] == "__call__")


def record_surface(lines):
    text = "\n".join(page.read_text() for page in USER_PAGES)
    spans = re.findall("`([^`\n]+)`", BLOCK.sub("", text))
    code = " ".join([*(block[2] for block in BLOCK.finditer(text)), *spans])
    words, called = set(re.findall(r"\w+", code)), set(re.findall(r"(\w+)\(", code))
    shown = [line for line in lines if is_shown(line, words, called)]
    (folder / "surface.txt").write_text("\n".join(shown) + "\n")


def record_stored():
    """The walkthrough's project, and what the commands and a killed server stored for it."""
    shutil.copy(checkout / "docs/walkthrough/pets.py", ".")
    for line in (
        [sys.executable, "-B", "pets.py"],
        [sys.executable, "-B", "pets.py", "--fixed"],
        [*GRADSIGHT, "discover", "photos", "--model", "first.toml", "--out", "first"],
    ):
        subprocess.run(line, check=True)
    pets = {f"{p.parent.name}/{p.name}": p.read_bytes() for p in sorted(Path().glob("photos/*/*"))}
    few = dict(list(pets.items())[::30]) | {"bad.png": bytes(300)}
    gate = Path("gate")
    variables = {"GRADSIGHT_DATA_DIR": "data", "GRADSIGHT_TEST_GATE": str(gate.absolute())}
    with running_server("first.toml", command=RIGGED, **variables) as client:
        urls = {
            "scores": submit(client, few, benchmarks="robustness,sparseness"),
            "maps": submit(client, few, analysis="maps"),
            "audit": submit(
                client, few, audit="true", methods="gradient,gradcam", benchmarks="none"
            ),
            "quick": submit(client, few, audit="true", quick="true", methods="gradient"),
            "discovery": submit(client, pets, analysis="discover"),
            "uncut": submit(client, photos(24)),
        }
        answers = {"urls": urls, "ended": {}}
        for name, url in urls.items():
            answers["ended"][name] = {
                "status": finished(client, url),
                "rows": rows(client, url),
                "results.csv": client.get(f"{url}/results.csv").text,
                "images": client.get(f"{url}/images").json(),
            }
        gate.touch()
        urls["cut"] = submit(client, photos(24, gate_at=23))
        until(client, urls["cut"], lambda status: status["progress"]["done"])
    Path("answers.json").write_text(json.dumps(answers))
    for unwanted in [*Path().glob("gate*"), *Path().glob("first/*.html")]:
        unwanted.unlink()
    with tarfile.open(folder / "stored.tar.xz", "w:xz") as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path, filter=lambda entry: None if "__pycache__" in entry.name else entry)


if __name__ == "__main__":
    record_programs()
    record_surface(surface())
    os.environ |= {"GRADSIGHT_PRECISION": "exact", "GRADSIGHT_CHUNK_SECONDS": "0.01"}
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        record_stored()
