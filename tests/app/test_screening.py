"""The screen's findings reach every answer, and cost nothing on a later start."""

import pytest
import torch.nn.functional as F

from gradsight import app
from gradsight.app.cli import main
from gradsight.app.service import screening
from support.jobs import finished, photos, submit, write_all
from support.quirks import Quirky, ending_in
from support.service import photo, tiny_manifest, tiny_model

DROPOUT = """
def dropping():
    net = build()
    net[7].register_forward_hook(lambda m, x, y: nn.functional.dropout(y, 0.5, training={}))
    return net
"""


def has(warnings, words):
    return sum(words in warning for warning in warnings) == 1


def test_a_finding_is_in_the_card_the_answers_and_an_evaluation_once_each(serve):
    client = serve(tiny_model(ending_in(lambda z: F.dropout(z, 0.5))))
    answers = [
        client.get("/v1/models/tiny").json(),
        client.post("/v1/predict", content=photo()).json(),
        client.post("/v1/robustness", files={"images": ("a.png", photo())}).json(),
        client.post("/v1/saliency?format=json", content=photo()).json(),
        finished(client, submit(client, photos(2))),
    ]
    assert all(has(answer["warnings"], "different answers") for answer in answers)
    assert (
        "different answers"
        in client.post("/v1/saliency?format=png", content=photo()).headers["Gradsight-Warnings"]
    )


def test_a_report_shows_a_finding_and_occlusion_is_spared_a_cut(tmp_path):
    model = tiny_model(ending_in(lambda z: 0.8 * z + 0.2 * z.detach()))
    assert has(app.explain(photo(), model).warnings, "gradient misses part")
    assert not app.explain(photo(), model, method="occlusion").warnings
    write_all(tmp_path / "photos", photos(8))
    app.audit(tmp_path / "photos", model, methods=["gradient"], benchmarks=[], out=tmp_path / "out")
    assert "gradient misses part" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_a_batch_dependent_model_gets_one_image_a_pass(tmp_path):
    sizes = []
    model = tiny_model(Quirky(lambda net, x: sizes.append(len(x)) or net.logits(x - x.mean())))
    assert has(app.explain(photo(), model).warnings, "other images in its batch")
    sizes.clear()
    write_all(tmp_path / "photos", photos(3))
    app.evaluate(
        tmp_path / "photos", model, methods=["smoothgrad"], params={"smoothgrad": {"samples": 3}}
    )
    assert set(sizes) == {1}


@pytest.fixture
def screens(monkeypatch):
    calls, real = [], screening.screen
    monkeypatch.setattr(screening, "screen", lambda *args: calls.append(1) or real(*args))
    return calls


def test_a_later_start_reads_the_findings_until_the_code_changes(
    tmp_path, screens, capsys, monkeypatch
):
    monkeypatch.setenv("GRADSIGHT_CACHE_DIR", str(tmp_path / "cache"))
    manifest = tiny_manifest(tmp_path)
    manifest.write_text(manifest.read_text().replace(":build", ":dropping"))
    code = (tmp_path / "net.py").read_text()

    def check(training):
        (tmp_path / "net.py").write_text(f"{code}\nON = {training}\n{DROPOUT.format('ON')}")
        assert main(["check", str(manifest)]) == 0
        return "different answers" in " ".join(capsys.readouterr().out.split())

    assert check(True)
    assert check(True)
    assert len(screens) == 1
    (file,) = (tmp_path / "cache").glob("screen-*.json")
    file.write_bytes(file.read_bytes()[:20])
    assert check(True)
    assert len(screens) == 2
    assert not check(False)
    assert len(screens) == 3
