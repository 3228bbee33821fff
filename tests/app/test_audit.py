"""A network that has learnt a watermark, audited with explainers whose worth is known."""

import html.parser
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from gradsight import app
from gradsight import explain as gs
from gradsight.app.analyses.audit.record import AuditRecord
from support.jobs import photos, write_all
from support.networks import fingerprint, tiny_cnn
from support.service import photo, tiny_manifest, tiny_model

HOSTILE = "<img src=x onerror=alert(1)>{{7*7}}&\"'"
MARK = np.s_[2:8, 22:28]
CHEAP = {"methods": ["gradient"], "benchmarks": []}


def pictures(count, seed):
    """Gray noise, of which every other has a red square near a corner."""
    pixels = np.random.default_rng(seed).normal(128, 20, (count, 32, 32, 3))
    pixels[1::2, *MARK] += (120, -60, -60)
    return pixels.clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def model():
    network = tiny_cnn(classes=2).train()
    network[6] = nn.AdaptiveMaxPool2d(1)
    inputs = torch.from_numpy(pictures(32, 0)).permute(0, 3, 1, 2) / 255 * 4 - 2
    optimiser = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(60):
        optimiser.zero_grad()
        F.cross_entropy(network(inputs), torch.arange(32) % 2).backward()
        optimiser.step()
    return tiny_model(network.eval(), ["plain", HOSTILE], crop_fraction=1)


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """Twenty marked pictures, one of them labelled otherwise, a copy and a broken file."""
    folder = tmp_path_factory.mktemp("marked")
    for number, pixels in enumerate(pictures(40, 1)[1::2]):
        Image.fromarray(pixels).save(folder / f"{number:02}.png")
    shutil.copy(folder / "00.png", folder / "copy.png")
    (folder / "<b>broken.png").write_text("not a picture")
    (folder / "labels.csv").write_text("file,class_index\n00.png,0\n01.png,1\n")
    (folder / "boxes.csv").write_text("file,xmin,ymin,xmax,ymax\n00.png,22,2,28,8\n")
    return folder


def planted(network):
    mask, generator = torch.zeros(32, 32), torch.Generator().manual_seed(0)
    mask[MARK] = 1

    def oracle(x, classes):
        """Where the watermark is, if this network's answer really rests on it."""
        drops = network(x).softmax(1) - network(x * (1 - mask)).softmax(1)
        return (drops.gather(1, classes[:, None]) > 0.5)[..., None] * mask

    functions = {
        "oracle": oracle,
        "constant": lambda x, _: torch.ones_like(x),
        "empty": lambda x, _: torch.zeros_like(x),
        "noise": lambda x, _: torch.rand(x.shape, generator=generator),
        "blind": lambda x, _: mask.expand_as(x),
        "backwards": lambda x, classes: -oracle(x, classes),
    }
    return {name: gs.CustomExplainer(network, fn) for name, fn in functions.items()}


@pytest.fixture(scope="module")
def audit(model, marked):
    before = fingerprint(model.network)
    found = app.audit(
        marked,
        model,
        methods=["input_x_gradient"],
        custom=planted(model.network),
        labels=marked / "labels.csv",
        boxes=marked / "boxes.csv",
    )
    assert fingerprint(model.network) == before
    return found


def test_the_oracle_passes(audit):
    oracle = audit.verdicts["oracle"]
    assert oracle.verdict == "pass", oracle.reasons
    assert oracle.scores["localization"].mean == 1
    assert oracle.curves["most_first"][1] < 0.5 < oracle.curves["least_first"][-2]


@pytest.mark.parametrize(
    ("name", "gate"),
    [
        ("constant", "usable_maps"),
        ("empty", "usable_maps"),
        ("noise", "beats_controls"),
        ("blind", "depends_on_model"),
        ("backwards", "beats_controls"),
        ("control_random", "depends_on_model"),
        ("control_centre", "depends_on_model"),
        ("control_edge", "depends_on_model"),
    ],
)
def test_planted_explainers_and_controls_fail_for_the_right_reason(audit, name, gate):
    finding = audit.verdicts[name]
    assert finding.verdict == "fail"
    assert finding.gates[gate].verdict == "fail"
    assert finding.rank is None
    assert finding.gates[gate].reason in finding.reasons


def test_one_number_would_have_misled(audit):
    constant, blind, oracle = (audit.verdicts[n].scores for n in ("constant", "blind", "oracle"))
    assert constant["robustness"].mean == 1
    assert blind["relevance_gain"] == oracle["relevance_gain"]


def test_the_classs_mean_map_shows_the_watermark(audit):
    (mean,) = (each for each in audit.exhibits.class_means if each.label == HOSTILE)
    assert mean.count == 20
    assert mean.agreement > 0.5
    for method in ("oracle", "input_x_gradient"):
        assert mean.maps[method][MARK].mean() > 10 * mean.maps[method].mean()


def test_copies_and_broken_files_are_excluded(audit):
    excluded = {image.name: image.excluded for image in audit.record.images if image.excluded}
    assert excluded.pop("copy.png") == "The file is a copy of 00.png."
    assert list(excluded) == ["<b>broken.png"]
    assert audit.verdicts["oracle"].scores["relevance_gain"].count == 20


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_report_is_whole_offline_and_keeps_text_as_text(audit):
    page = Page(audit.html)
    sections = "verdicts controls beside curves randomisation gallery classes mistakes exclusions"
    ids = [attributes["id"] for tag, attributes in page.tags if tag == "section"]
    assert ids == [*sections.split(), "limits", "record"]
    for tag, attributes in page.tags:
        assert tag not in ("script", "link")
        assert attributes.get("src", "data:").startswith("data:")
        assert attributes.get("href", "#").startswith("#")
    for text in (HOSTILE, "<b>broken.png", audit.record.summary, "wrong on 1 of 2 labelled"):
        assert text in page.text
    (mistake,) = audit.exhibits.mistakes
    assert mistake.name == "00.png"
    assert mistake.predicted == HOSTILE
    assert mistake.truth == "plain"
    assert Page(audit._repr_html_()).tags[0][1]["srcdoc"] == audit.html


def test_the_record_is_strict_json_and_reads_back(audit, tmp_path):
    audit.save(tmp_path / "new")
    text = (tmp_path / "new/audit.json").read_text(encoding="utf-8")
    assert json.loads(text, parse_constant=pytest.fail)["verdicts"]["oracle"]["verdict"] == "pass"
    assert AuditRecord.parse(text) == audit.record


def test_the_first_formats_file_still_opens():
    record = AuditRecord.parse((Path(__file__).with_name("audit_format_1.json")).read_bytes())
    assert record.format_version == 1
    assert record.verdicts["gradient"].verdict == "inconclusive"


@pytest.mark.parametrize("readable", [0, 1])
def test_too_few_images_give_a_report_without_verdicts(tmp_path, readable):
    (tmp_path / "a.png").write_bytes(photo() if readable else b"")
    found = app.audit(tmp_path, tiny_model(), **CHEAP)
    assert {finding.verdict for finding in found.verdicts.values()} == {"inconclusive"}
    assert f"this one has {readable}" in found.html


def test_a_default_method_that_does_not_apply_is_left_out(tmp_path):
    (tmp_path / "a.png").write_bytes(photo())
    model = tiny_model(
        tiny_cnn(classes=1, channels=1, activation=nn.GELU),
        ["ill"],
        activation="sigmoid",
        channels=1,
    )
    record = app.audit(tmp_path, model, benchmarks=[]).record
    assert "gradcam" in record.verdicts
    assert "guided_backprop" not in record.verdicts
    assert any(w.startswith("guided_backprop was left out") for w in record.warnings)
    with pytest.raises(gs.NotApplicableError, match="no ReLU"):
        app.audit(tmp_path, model, methods=["guided_backprop"])


def test_the_record_has_the_weights_as_they_are_now(tmp_path):
    (tmp_path / "a.png").write_bytes(photo())
    model = tiny_model()
    stale = model.sha256
    nn.init.zeros_(model.network[8].bias)
    assert app.audit(tmp_path, model, **CHEAP).record.model.sha256 != stale


@pytest.mark.parametrize("name", ["gradient", "control_mine", "robustness", "mine"])
def test_a_custom_explainer_needs_its_own_name_and_this_network(marked, model, name):
    network = tiny_cnn() if name == "mine" else model.network
    with pytest.raises(app.UserError, match="own network" if name == "mine" else "choose another"):
        app.audit(marked, model, custom={name: gs.Gradient(network)}, **CHEAP)


def test_empty_maps_have_no_class_sensitivity_and_their_zero_gain_is_explained(audit):
    empty = audit.verdicts["empty"]
    assert empty.unusable == 20
    assert empty.scores["relevance_gain"].mean == 0
    assert empty.scores["class_sensitivity"].mean is None
    assert audit.verdicts["constant"].scores["class_sensitivity"].mean is None
    assert any(
        w.startswith("20 of empty's maps") and "gain of 0" in w for w in audit.record.warnings
    )
    assert "20 of empty\N{RIGHT SINGLE QUOTATION MARK}s" in Page(audit.html).text


def test_a_methods_settings_details_and_warnings_reach_the_rows_and_the_report(marked, model):
    asked = {
        "methods": ["integrated_gradients", "gradcam"],
        "params": {"integrated_gradients": {"steps": 1}},
    }
    rows = app.evaluate(marked, model, benchmarks=["sparseness"], **asked).rows
    gaps = [row.details["completeness_gap"] for row in rows[::2] if row.name[0] in "01"]
    alone = app.explain(
        marked / "00.png", model, method="integrated_gradients", params={"steps": 1}
    )
    assert gaps[0] == pytest.approx(alone.details["completeness_gap"], rel=1e-3)
    assert rows[0].warnings == alone.warnings != []

    found = app.audit(marked, model, benchmarks=[], **asked)
    finding, text = found.verdicts["integrated_gradients"], Page(found.html).text
    assert finding.params == {"steps": 1, "baseline": "zero"}
    assert finding.details["completeness_gap"].mean == pytest.approx(np.mean(gaps), rel=1e-3)
    assert found.verdicts["gradcam"].details == {"layer": rows[1].details["layer"]}
    (warning,) = (w for w in found.record.warnings if "use more than 1 steps" in w)
    assert warning.startswith(
        f"integrated_gradients warned on {sum(g > 0.05 for g in gaps)} images"
    )
    for words in (warning, "With steps 1, baseline zero", "Completeness gap"):
        assert words in text


def test_routine_notes_are_not_warnings_but_doubts_about_the_model_are(tmp_path):
    write_all(tmp_path / "photos", photos(16))
    manifest = tiny_manifest(tmp_path)
    found = app.audit(tmp_path / "photos", manifest, **CHEAP)
    assert found.record.warnings == []
    assert found.record.notes[0][:15] == "Read weights.pt"
    assert "before relying on these verdicts" not in found.html

    (warning,) = app.audit(tmp_path / "photos", tiny_model(guessed=True), **CHEAP).record.warnings
    assert "preprocessing is a guess" in warning


def test_a_certain_but_tiny_gain_does_not_pass(tmp_path):
    """The network is untrained, so removing patches hardly moves its output."""
    write_all(tmp_path, photos(16))
    asked = {"methods": ["gradcam"], "benchmarks": []}
    usual = app.audit(tmp_path, tiny_model(), **asked).verdicts["gradcam"]
    lenient = app.audit(tmp_path, tiny_model(), params={"verdicts": {"min_lead": 0}}, **asked)
    assert 0 < usual.scores["relevance_gain"].mean < 0.01
    assert usual.verdict == "fail"
    assert lenient.verdicts["gradcam"].verdict == "pass"
    assert lenient.record.rules.min_lead == 0


def test_no_interval_leaves_its_scores_range(tmp_path):
    """Student's interval for shares of about 1 and 0 would run from -6 to 7."""
    write_all(tmp_path, photos(2))
    boxes = tmp_path / "boxes.csv"
    boxes.write_text("file,xmin,ymin,xmax,ymax\n0000.png,0,0,60,40\n0001.png,28,18,30,20\n")
    asked = {"methods": ["gradient"], "benchmarks": ["relevance_mass"], "boxes": boxes}
    (summary,) = app.evaluate(tmp_path, tiny_model(), **asked).summary
    finding = app.audit(tmp_path, tiny_model(), **asked).verdicts["gradient"]
    assert summary.ci95 == finding.scores["relevance_mass"].ci95 == (0, 1)


@pytest.mark.parametrize("blank", ["", " "])
def test_a_blank_target_is_left_out(tmp_path, blank):
    write_all(tmp_path, photos(1))
    (row,) = app.evaluate(tmp_path, tiny_model(), target=blank).rows
    assert row.target == row.predicted != 0
    assert app.audit(tmp_path, tiny_model(), target=blank, **CHEAP).record.plan.target is None
