import csv
import hashlib
import json
from pathlib import Path

import pytest

from gradsight.app.analyses.audit.record import AuditRecord
from gradsight.app.analyses.audit.replay import differences
from gradsight.app.cli import main
from support.service import photo, tiny_manifest

AUDIT = "audit photos --model tiny.toml --methods gradient --benchmarks sparseness"
REPLAY = "audit photos --replay gradsight-out/audit.json --model tiny.toml"


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    tiny_manifest(tmp_path)
    Path("photos").mkdir()
    for seed in range(3):
        Path(f"photos/{seed}.png").write_bytes(photo(seed))
    return lambda line: (main(line.split()), *capsys.readouterr())


def edit_record(change):
    path = Path("gradsight-out/audit.json")
    record = json.loads(path.read_bytes())
    change(record)
    path.write_text(json.dumps(record))


def test_it_says_how_long_and_writes_three_files(run):
    code, out, err = run(f"{AUDIT} --seed 5 --target dog --out o")
    assert code == 0, err
    assert "on 3 images will take" in err
    assert "No verdict: an audit needs 16 images" in out
    record = json.loads(Path("o/audit.json").read_bytes())
    assert record["images"][1]["sha256"] == hashlib.sha256(photo(1)).hexdigest()
    assert record["plan"]["seed"] == 5
    assert record["plan"]["target"] == "index:1"
    assert record["plan"]["params"]["randomisation"] == {"stages": 4}
    assert record["model"]["preprocessing"]["crop_fraction"] == 0.8
    assert record["environment"]["precision"] == "exact"
    assert record["model"]["sha256"] in Path("o/report.html").read_text(encoding="utf-8")
    with Path("o/results.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 3 * 4 * 4


@pytest.mark.parametrize(("verdict", "code"), [("pass", 0), ("inconclusive", 3), ("fail", 3)])
def test_require_sets_the_exit_code(run, monkeypatch, verdict, code):
    monkeypatch.setattr("gradsight.explain.benchmarks.verdicts.Judgement.verdict", verdict)
    found, _, err = run(f"{AUDIT} --require gradient")
    assert found == code
    assert (f"its verdict is {verdict}" in err) == bool(code)


@pytest.mark.parametrize(("extra", "code"), [(photo(0), 0), (b"", 3)], ids=["copy", "unreadable"])
def test_require_needs_most_images_measured(run, monkeypatch, extra, code):
    monkeypatch.setattr("gradsight.explain.benchmarks.verdicts.Judgement.verdict", "pass")
    Path("photos/extra.png").write_bytes(extra)
    found, _, err = run(f"{AUDIT} --require gradient")
    assert found == code
    assert ("1 of 4 failed, such as extra.png" in err) == bool(code)


def test_a_replay_takes_settings_and_boxes_from_the_file(run):
    Path("boxes.csv").write_text("file,xmin,ymin,xmax,ymax\n1.png,0,0,30,40\n")
    assert run(f"{AUDIT},relevance_mass --boxes boxes.csv --seed 7 --target dog")[0] == 0
    Path("photos/1.png").rename("photos/renamed.png")
    Path("photos/extra.png").write_bytes(photo(9))
    edit_record(lambda record: record["environment"]["versions"].update(torch="0.1"))
    code, out, err = run(REPLAY)
    assert code == 0, out + err
    assert "The audit is reproduced." in out, out + err
    assert "note: torch was 0.1" in out
    then, now = (json.loads(p.read_bytes()) for p in Path("gradsight-out").rglob("audit.json"))
    assert now["verdicts"] == then["verdicts"]
    assert now["images"] == then["images"]


def test_a_replay_takes_the_preprocessing_that_a_flag_stated(run):
    model = "weights.pt --arch net.py:build --input size=24,mean=0.4,std=0.3,resize=squash"
    assert run(AUDIT.replace("tiny.toml", model))[0] == 0
    code, out, err = run("audit photos --replay gradsight-out/audit.json --arch net.py:build")
    assert code == 0, out + err


def test_a_replay_reports_what_differs(run, tmp_path):
    run(AUDIT)
    tiny_manifest(tmp_path, seed=1)
    Path("photos/0.png").unlink()
    Path("photos/1.png").write_bytes(photo(9))
    edit_record(lambda record: record["verdicts"]["gradient"].update(verdict="pass"))
    code, out, _ = run(REPLAY)
    assert code == 4
    for line in (
        "input: the weights' SHA-256 was",
        "input: missing images (1): 0.png",
        "input: changed images (1): 1.png",
        "result: gradient: verdict was pass, and is inconclusive",
        "result: gradient: sparseness was",
    ):
        assert line in out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r.update(format_version=2), "upgrade Gradsight"),
        (lambda r: r.pop("format_version"), "not an audit.json"),
        (lambda r: r["plan"].pop("seed"), "damaged at plan.seed"),
        (lambda r: r["plan"].update(seed=-1), "damaged at plan.seed"),
        (lambda r: r["model"].update(source="memory"), "--model"),
        (lambda r: r["model"].update(source="weights.pt", arch="net.py:build"), "--arch"),
        (lambda r: r["model"].update(arch="timm:resnet18"), "name it yourself with --model"),
        (lambda r: r.update(images=[]), "None of the audit's images"),
    ],
)
def test_a_record_that_cannot_be_replayed_is_refused(run, change, message):
    Path("gradsight-out").mkdir()
    frozen = Path(__file__).with_name("audit_format_1.json")
    Path("gradsight-out/audit.json").write_bytes(frozen.read_bytes())
    edit_record(change)
    code, _, err = run(REPLAY.removesuffix("--model tiny.toml") if "--" in message else REPLAY)
    assert code == 1, err
    assert message in err, err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{AUDIT} --require gradcam", "not among the methods"),
        (f'{AUDIT} --params {{"randomisation":{{"stages":1}}}}', "4 or more stages"),
        ("audit photos --model tiny.toml --methods control_edge", "unknown method"),
        (f"{AUDIT} --require=", "names no method"),
        ("audit photos --replay tiny.toml", "not JSON"),
        ("audit photos --replay tiny.toml --seed 0", "leave out --seed"),
    ],
)
def test_mistakes_are_refused_before_any_work(run, line, message):
    Path("audit.json").touch()
    code, _, err = run(line)
    assert code == 1, err
    assert err.count("\n") == 1, err
    assert message in err, err
    assert not Path("gradsight-out").exists()


@pytest.mark.parametrize(("revision", "code"), [(0, 0), (1, 4)])
def test_a_result_that_was_corrected_since_is_a_note_and_no_failure(run, revision, code):
    run(f"{AUDIT},class_sensitivity")

    def as_then(record):
        record["revision"] = revision
        record["verdicts"]["gradient"]["scores"]["class_sensitivity"]["mean"] += 0.2

    edit_record(as_then)
    found, out, _ = run(REPLAY)
    assert found == code
    assert ("a later release corrected it" in out) == (not code)


@pytest.mark.parametrize(("task", "is_expected"), [("segmentation", True), ("regression", False)])
def test_a_verdict_from_before_its_tasks_correction_may_differ(run, task, is_expected):
    run(AUDIT)
    now = AuditRecord.parse(Path("gradsight-out/audit.json").read_bytes())
    now.model.task = task
    then = now.model_copy(update={"revision": 3}, deep=True)
    then.verdicts["gradient"].verdict = "fail"
    assert differences(then, now).reproduced == is_expected


def test_a_corrected_metric_or_method_explains_what_it_moves(run):
    params = '{"rise":{"masks":4},"faithfulness":{"metric":"DeletionAUC"}}'
    line = "--methods gradient,rise --benchmarks faithfulness,insertion"
    run(f"audit photos --model tiny.toml {line} --params {params}")

    def as_then(record):
        record["revision"] = 1
        gradient, rise = record["verdicts"]["gradient"], record["verdicts"]["rise"]
        gradient["rank"] = 2
        for score in (
            *map(gradient["scores"].get, ["faithfulness", "insertion"]),
            rise["scores"]["relevance_gain"],
        ):
            score["mean"] += 0.2

    edit_record(as_then)
    code, out, _ = run(REPLAY)
    assert code == 0, out
    assert " ".join(out.split()).count("a later release corrected") == 4, out


def test_a_replay_never_overwrites_the_file_that_it_reads(run):
    run(f"{AUDIT} --out kept")
    code, _, err = run(
        "audit photos --replay kept/audit.json --out kept --overwrite --model tiny.toml"
    )
    assert code == 1
    assert "would overwrite" in err
