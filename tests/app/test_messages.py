"""A message that the page or an HTTP client may show names options, and no command's flags."""

import ast
import re
from pathlib import Path

APP = Path(__file__).parents[2] / "app"
SHARED = ("analyses", "datasets", "gallery", "maps", "options", "runs", "api/routes")
#: These write whole commands, or have options that only the commands and Python take.
OF_COMMANDS = (
    "analyses/audit/gate.py",
    "analyses/audit/replay.py",
    "analyses/discover/report/render.py",
    "analyses/discover/summary.py",
    "runs/output.py",
    "runs/stored_output.py",
)
FLAG = re.compile(r"(?<![\w-])--([a-z]|$)")


def texts_in(file):
    """Each string with its line, but for docstrings and the bodies of functions of commands."""
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    skipped = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and node.name.endswith("_command"):
            skipped.update(ast.walk(node))
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in skipped:
            yield node.lineno, node.value


def test_no_message_of_an_analysis_names_a_flag():
    files = {file for folder in SHARED for file in (APP / folder).rglob("*.py")}
    files -= {APP / name for name in OF_COMMANDS}
    found = [
        f"{file.relative_to(APP)}:{line}"
        for file in sorted(files)
        for line, text in texts_in(file)
        if FLAG.search(text) and "tar -h" not in text
    ]
    assert found == []
