"""No command or call changes or removes a file that the user or another run wrote."""

import codecs
import io
import json
import os
import random
import shutil
from contextlib import nullcontext, redirect_stderr, suppress
from pathlib import Path

import pytest

from gradsight import app
from gradsight.app.calls import remote
from gradsight.app.cli import main
from gradsight.app.runs.loop import Run
from support.jobs import ROUTE, csv_rows, photos, write_all
from support.service import photo, tiny_manifest, tiny_model

EVALUATE = "evaluate photos --methods gradient --benchmarks sparseness"
AUDIT = "audit photos --methods gradient --benchmarks sparseness"
HERE, ON_SERVER = "--model tiny.toml", "--server http://testserver"
either_place = pytest.mark.parametrize("where", [HERE, ON_SERVER], ids=["here", "on a server"])


@pytest.fixture
def run(client, tmp_path, monkeypatch):
    """Runs a command, and gives its standard error. A `code` of None allows any."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    monkeypatch.setattr(remote, "connect", lambda *_: nullcontext(remote.Service(client)))
    tiny_manifest(tmp_path)
    write_all(Path("photos"), photos(2))

    def command(line, code=0):
        with redirect_stderr(io.StringIO()) as err:
            ended = main(line.split())
        assert code in (None, ended), err.getvalue()
        return err.getvalue()

    return command


def state(path):
    """What would differ if a file were written, replaced or removed."""
    found = path.lstat()
    content = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
    return found.st_ino, content


def snapshot(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_symlink() or path.is_file())
    return {path: state(path) for path in paths if ".gradsight" not in path.parts}


@either_place
def test_the_same_request_is_repeated_and_another_needs_overwrite(run, client, where):
    for _ in range(2):
        run(f"{EVALUATE} {where} --out o")
    before, evaluations = snapshot("o"), client.get(ROUTE).json()
    err = run(other := f"{EVALUATE},deletion {where} --out o", 1)
    assert "o/results.csv is the result of another run" in err
    assert snapshot("o") == before
    assert client.get(ROUTE).json() == evaluations
    run(f"{other} --overwrite")
    assert len(csv_rows(Path("o"))) == 4


@either_place
def test_other_content_under_the_same_name_and_time_is_another_request(run, where):
    Path("photos/0000.png").write_bytes(photo(0).ljust(20_000))
    run(line := f"{EVALUATE} {where} --out o")
    then = Path("photos/0000.png").stat()
    Path("photos/0000.png").write_bytes(photo(7).ljust(20_000))
    os.utime("photos/0000.png", ns=(then.st_atime_ns, then.st_mtime_ns))
    assert "another run" in run(line, 1)


@either_place
@pytest.mark.parametrize("kind", ["edited", "link", "broken link", "folder", "no record"])
def test_overwrite_takes_only_unchanged_results(run, where, kind):
    run(line := f"{EVALUATE} {where} --out o --overwrite")
    results = Path("o/results.csv")
    if kind == "edited":
        results.write_bytes(results.read_bytes() + b"my remark")
    elif kind == "no record":
        shutil.rmtree("o/.gradsight")
    else:
        kept = results.rename("kept.csv").absolute()
        results.mkdir() if kind == "folder" else results.symlink_to(kept if kind == "link" else "?")
    before = state(results)
    assert "o/results.csv is in the way" in run(line, 1)
    assert state(results) == before


def test_a_hard_link_keeps_the_overwritten_results(run):
    run(f"{EVALUATE} {HERE} --out o")
    Path("kept.csv").hardlink_to("o/results.csv")
    before = Path("kept.csv").read_bytes()
    run(f"{EVALUATE},deletion {HERE} --out o --overwrite")
    assert Path("kept.csv").read_bytes() == before


def test_a_file_that_the_run_reads_is_never_overwritten(run):
    run(f"discover photos {HERE} --out o")
    Path("baseline.json").hardlink_to("o/discovery.json")
    err = run(f"discover photos {HERE} --recheck baseline.json --out o --overwrite", 1)
    assert "o/discovery.json, which it reads" in err


def test_the_default_folder_takes_each_analysis_and_a_recheck(run):
    run(f"{AUDIT} {HERE}")
    before = snapshot("gradsight-out")
    assert "writing to gradsight-out/discover" in run(f"discover photos {HERE}")
    before |= snapshot("gradsight-out/discover")
    run(f"discover photos {HERE} --recheck gradsight-out/discover/discovery.json")
    assert "another run" in run(f"discover photos {HERE} --seed 1", 1)
    assert before.items() <= snapshot("gradsight-out").items()
    recheck = json.loads(Path("gradsight-out/discover/recheck/discovery.json").read_bytes())
    assert recheck["recheck"] == []


@either_place
def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_work(run, monkeypatch, where):
    def finish(*arguments, **keywords):
        Path("o/results.csv").write_text("epoch,loss")
        original(*arguments, **keywords)

    original = Run.finish
    monkeypatch.setattr(Run, "finish", finish)
    assert "saved in o/scores-2" in run(f"{EVALUATE} {where} --out o", 1)
    assert Path("o/results.csv").read_text() == "epoch,loss"
    assert len(csv_rows(Path("o/scores-2"))) == 2


def test_a_killed_savers_drafts_are_cleared_away(run):
    write_all(Path("o/.gradsight"), {"drafts/.1f.tmp": b"half", ".2e.tmp": b"half"})
    run(f"{EVALUATE} {HERE} --out o")
    assert not list(Path("o").rglob("*.tmp"))


@either_place
@pytest.mark.parametrize(("name", "is_marked"), [("é.png", True), ("e.png", False)])
def test_results_have_a_byte_order_mark_where_excel_needs_one(run, where, name, is_marked):
    Path("photos", name).write_bytes(photo())
    run(f"{EVALUATE} {where} --out o")
    assert Path("o/results.csv").read_bytes().startswith(codecs.BOM_UTF8) == is_marked
    assert csv_rows(Path("o"))[-1]["name"] == name


NAMES = [
    *("results.csv", "Results.CSV", "report.html", "audit.json", "discovery.json", "cues.csv"),
    *("maps.zip", "index.csv", "index-2.csv", "INDEX.csv", "scores-2", "results.jsonl"),
    *("0000.gradient.png", "0000.gradient.npy", "0000.GRADIENT-2.png", "0001.gradient-2.npy"),
    *(".submitted.json", ".index.lock", ".map.tmp", ".mine.tmp", ".unfinished-notes/a.txt"),
]


@pytest.mark.parametrize("seed", range(6))
def test_whatever_a_folder_holds_only_a_runs_own_files_change(run, seed):
    chance, out, model = random.Random(seed), Path("o"), tiny_model()
    saved_audit = app.audit("photos", model, methods=["gradient"], benchmarks=[])

    def plant(name):
        (path := out / name).parent.mkdir(parents=True, exist_ok=True)
        elsewhere = Path(f"elsewhere-{chance.random()}").absolute()
        elsewhere.write_bytes(chance.choice([b"", b"{}", b"source,files,method,path,image_sha256"]))
        make = chance.choice([os.link, os.symlink, shutil.copy])
        make(elsewhere, path)
        return {path: state(path), elsewhere: state(elsewhere)}

    def act(overwrite):
        question = {"seed": chance.randrange(2), "out": out, "overwrite": overwrite}
        target = chance.choice(["cat", "dog"])
        flags = f"{chance.choice([HERE, ON_SERVER])} --out o --seed {question['seed']}"
        flags += " --overwrite" if overwrite else ""
        explain = f"explain photos --method gradient --target {target}"
        calls, images = chance.choice([(app, ("photos", model)), (app.Client("x"), ("photos",))])
        plan = {"methods": ["gradient"], "benchmarks": ["sparseness"], **question}
        actions = [
            lambda: run(f"{chance.choice([EVALUATE, AUDIT, 'discover photos'])} {flags}", None),
            lambda: run(f"{explain} {chance.choice(['', '--npy'])} {flags}"),
            lambda: calls.explain_many(*images, method="gradient", target=target, **question),
            lambda: chance.choice([calls.evaluate, calls.audit])(*images, **plan),
            lambda: calls.discover(*images, **question),
            lambda: saved_audit.save(out, overwrite=overwrite),
        ]
        with suppress(app.UserError):
            chance.choice(actions)()

    users = snapshot("photos")
    for name in chance.sample(NAMES, 3 * seed):
        users |= plant(name)
    for _ in range(8):
        earlier = {p: found for p, found in snapshot(out).items() if p not in users}
        if earlier and chance.random() < 0.3:
            edited = chance.choice(sorted(earlier))
            edited.write_bytes(edited.read_bytes() + b"\n")
            users[edited] = earlier[edited] = state(edited)
        act(overwrite := chance.random() < 0.4)
        assert {path: state(path) for path in users} == users
        # An index gains lines, and a repeated request's report has another time in it.
        may_change = ("index", "report", "audit", "discovery")
        fixed = [path for path in earlier if not overwrite and not path.name.startswith(may_change)]
        assert [path for path in fixed if state(path) != earlier[path]] == []
    assert snapshot(out).keys() - users.keys()
