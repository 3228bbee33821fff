"""No name can steer the terminal, in whatever message it is printed."""

import logging

import pytest

from gradsight.app.cli import main
from gradsight.app.logs import terminal_log
from support.jobs import photos, write_all
from support.service import tiny_manifest

STEERING = ["\x1b[2J", "\x9b2J", "\x1b]0;title\x07", "\u202e"]


@pytest.mark.parametrize(
    "line",
    [
        ["explain", "photos/0000.png"],
        ["explain", "photos/0000.png", "--target", "a\x1b[2Jb"],
        ["evaluate", "photos", "--benchmarks", "sparseness", "--labels", "no\x1b[2Jfile.csv"],
    ],
)
def test_a_command_spells_out_control_characters(tmp_path, monkeypatch, capsys, line):
    monkeypatch.chdir(tmp_path)
    manifest = tiny_manifest(tmp_path / "model")
    names = [f"кошка{code}{n}" for n, code in enumerate(STEERING)]
    (tmp_path / "model/labels.txt").write_text("\n".join(names), "utf-8")
    write_all(tmp_path / "photos", photos(1))
    main([*line, "--model", str(manifest)])
    printed = "".join(capsys.readouterr())
    assert any(word in printed for word in ("кошка", "[2J"))
    assert [code for code in STEERING if code in printed] == []


def test_the_log_spells_them_out(capsys):
    with terminal_log(tracebacks=False):
        logging.getLogger("gradsight").warning("%s has no images", "می\u200cشود\x1b[2J")
    assert capsys.readouterr().err == "warning: می\u200cشود\\x1b[2J has no images\n"
