import csv
import socket
from importlib.metadata import version

import numpy as np
import pytest
from PIL import Image

from gradsight import app
from gradsight.app.cli import main
from support.service import photo, tiny_manifest, tiny_model


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Runs a command in a folder with `tiny.toml` and two classes of photos."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    tiny_manifest(tmp_path)
    for seed, name in enumerate(["cat/a.png", "dog/a.png", "dog/[bold]b.png"]):
        path = tmp_path / "photos" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(photo(seed))
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_explain_gives_what_the_notebook_call_gives(run, tmp_path):
    code, out, _ = run("explain photos --model tiny.toml --target dog --out o --npy")
    assert code == 0
    assert "[bold]b.png" in out
    expected = app.explain(photo(1), tiny_model(), target="dog")
    np.testing.assert_allclose(np.load(tmp_path / "o/a.auto-2.npy"), expected.map, atol=1e-8)
    with Image.open(tmp_path / "o/a.auto-2.png") as overlay:
        assert np.abs(np.asarray(overlay, int) - np.asarray(expected.overlay)).max() <= 3


def test_explain_does_not_read_its_own_overlays(run, tmp_path):
    for _ in range(2):
        assert run("explain photos/cat --model tiny.toml --out photos/cat/maps")[0] == 0
    written = {path.name for path in (tmp_path / "photos/cat/maps").iterdir()}
    assert written == {".gradsight", "a.auto.png", "index.csv"}


def test_version(run):
    assert run("--version")[:2] == (0, f"{version('gradsight')}\n")


def test_a_notebook_call_names_an_unknown_keyword():
    with pytest.raises(app.UserError, match=r"Unknown option steps; use .*method, params"):
        app.explain(photo(), tiny_model(), steps=3)


def test_a_bad_image_fails_the_command_but_not_the_others(run, tmp_path):
    code, out, err = run("explain labels.txt photos/cat/a.png --model tiny.toml")
    assert code == 1
    assert err.count("\n") == 1
    assert "labels.txt: The file is not a known kind of image" in err
    assert "gradsight-out/a.auto.png" in out


def test_evaluate_writes_a_row_for_each_image_method_and_benchmark(run, tmp_path):
    (tmp_path / "boxes.csv").write_text(
        "file,xmin,ymin,xmax,ymax\ncat/a.png,0,0,60,40\ndog/a.png,0,0,10,40\n"
    )
    line = "evaluate photos --model tiny.toml --methods gradient,layercam"
    line += " --benchmarks deletion,relevance_mass"
    code, out, err = run(f"{line} --boxes boxes.csv --target index:3 --out o")
    assert code == 0, err
    assert "layercam" in out, err
    with (tmp_path / "o/results.csv").open(encoding="utf-8-sig") as file:
        rows = {(r["name"], r["method"], r["benchmark"]): r for r in csv.DictReader(file)}
    assert len(rows) == 12
    assert float(rows["cat/a.png", "gradient", "relevance_mass"]["score"]) == pytest.approx(1)
    assert "no part of the object" in rows["dog/a.png", "gradient", "relevance_mass"]["error"]
    assert rows["cat/a.png", "gradient", "deletion"]["target_label"] == "'=sum(1)"

    result = app.evaluate(
        "photos", tiny_model(), methods=["gradient"], benchmarks=["deletion"], target="index:3"
    )
    written = [float(rows[row.name, "gradient", "deletion"]["score"]) for row in result.rows]
    assert written == pytest.approx([row.score for row in result.rows], abs=1e-5)
    assert result.summary[0].mean == pytest.approx(np.mean(written))
    assert result.summary[0].worst[0].score == pytest.approx(min(written))


def test_evaluate_fails_when_nothing_could_be_scored(run, tmp_path):
    (tmp_path / "photos/cat/a.png").write_bytes(b"")
    code, _, err = run("evaluate photos/cat --model tiny.toml")
    assert code == 1
    assert "No image could be scored" in err


def test_check_reports_the_model(run):
    code, out, _ = run("check tiny.toml photos")
    predicted = [app.predict(photo(seed), tiny_model())[0].label for seed in range(3)]
    right = sum(a == b for a, b in zip(predicted, ["cat", "dog", "dog"], strict=True))
    assert code == 0
    for words in (
        "as the model states: 3 x 32 x 32",
        "agrees with finite",
        f"top-1 {right}/3",
        "guided_backprop",
    ):
        assert words in out


def test_check_catches_a_wrong_gradient(run, tmp_path):
    with (tmp_path / "net.py").open("a") as file:
        file.write(
            "\ndef leaky():\n    net = build()\n    net[2] = net[5] = nn.Tanh()\n"
            "    net[3].register_forward_hook(lambda m, x, y: 0.9 * y + 0.1 * y.detach())\n"
            "    return net\n"
        )
    stated = "--input size=32,mean=0.5,std=0.25,resize=squash"
    code, out, err = run(f"check weights.pt --arch net.py:leaky {stated}")
    assert code == 1
    assert "no ReLU" in out
    assert "input gradient is wrong" in err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("explain missing.jpg", "missing.jpg"),
        ("explain photos --model missing.pt", "missing.pt"),
        ("explain photos --method lemon", "unknown method"),
        ("explain photos --params {", "--params must be JSON"),
        ("explain photos --sign up", "--sign"),
        ("explain photos --model tiny.toml --target bird", "no class 'bird'"),
        ("explain photos --model tiny.toml --device cuda:99", "not available"),
        ("explain photos --model tiny.toml --out labels.txt", "labels.txt"),
        ("explain photos --precision low", "GRADSIGHT_PRECISION"),
        ("evaluate photos --model tiny.toml --benchmarks localization", "needs boxes"),
        ("evaluate photos --model tiny.toml --labels no.csv", "no.csv"),
        ("serve tiny.toml tiny.toml --port 0", "Two models are named tiny"),
        ("serve --colour", "--colour"),
    ],
)
def test_an_error_is_one_line(run, line, words):
    code, _, err = run(line)
    assert code != 0, err
    assert err.strip().count("\n") == 0, err
    assert words in err, err


def test_a_port_in_use(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, err = run(f"serve tiny.toml --port {taken.getsockname()[1]}")
    assert code == 1
    assert "Cannot listen" in err
