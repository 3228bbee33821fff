"""CLIP and SigLIP with text, against transformers' own forward pass."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastapi.testclient import TestClient
from PIL import Image

from gradsight import app
from gradsight.app.cli import main
from gradsight.app.errors import USER_ERRORS
from gradsight.app.settings import read_settings
from gradsight.models import ModelError, load_model
from gradsight.models.loading import Description
from support.image_text import PROMPTS, saved
from support.jobs import photos, write_all
from support.service import photo, tiny_manifest, tiny_model
from support.tasks import embedder

PHOTO = photo(3)


@pytest.fixture(scope="module", params=["CLIP", "Siglip"])
def family(request, tmp_path_factory):
    """A folder, and a function from texts to transformers' own output for the photo."""
    folder = tmp_path_factory.mktemp(request.param)
    network, words, processor = saved(folder, request.param)
    is_siglip = request.param == "Siglip"
    padding = {"padding": "max_length", "max_length": 64} if is_siglip else {"padding": True}

    def own(texts):
        pixels = processor(Image.open(io.BytesIO(PHOTO)), return_tensors="pt")["pixel_values"]
        tokens = words(texts, return_tensors="pt", **padding)
        output = network(pixel_values=pixels.requires_grad_(), **tokens)
        logits = output.logits_per_image[0]
        output.probabilities = logits.sigmoid() if is_siglip else logits.softmax(0)
        output.cosines, output.pixels = output.text_embeds @ output.image_embeds[0], pixels
        return output

    return folder, own


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("clip"))
    return folder


def saliency_of(number, pixels):
    return torch.autograd.grad(number, pixels)[0][0].abs().amax(0)


def assert_same_map(found, wanted):
    cosine = F.cosine_similarity(torch.as_tensor(found).flatten(), wanted.flatten(), dim=0)
    assert float(cosine) == pytest.approx(1, abs=1e-4)


def test_prompts_give_transformers_own_probabilities(family):
    folder, own = family
    found = {
        each.label: each.probability
        for each in app.predict(PHOTO, load_model(folder, prompts=PROMPTS))
    }
    wanted = dict(zip(PROMPTS, own(PROMPTS).probabilities.tolist(), strict=True))
    assert found == pytest.approx(wanted, abs=1e-5)


def test_a_prompts_map_is_that_of_its_logit(family):
    folder, own = family
    model, output = load_model(folder, prompts=PROMPTS), own(PROMPTS)
    found = app.explain(PHOTO, model, method="gradient", target="a red bird")
    assert_same_map(found.map, saliency_of(output.logits_per_image[0, 2], output.pixels))


def test_text_asks_for_the_cosine_with_its_words(family):
    folder, own = family
    model, output = load_model(folder), own(["a red cat"])
    cosine = pytest.approx(output.cosines.item(), abs=1e-5)
    found = app.explain(PHOTO, model, method="gradient", text="a red cat")
    assert_same_map(found.map, saliency_of(output.cosines[0], output.pixels))
    assert found.target.value == cosine
    assert app.predict(PHOTO, model, text="a red cat")[0].value == cosine
    assert model.ask(output.pixels.detach(), text="a red cat").target.value == cosine


def test_http_and_the_client_take_text(clip, tmp_path):
    wanted = app.explain(PHOTO, clip, text="a dog")
    with TestClient(app.create_app(clip, data_dir=tmp_path)) as http:
        answer = http.post("/v1/predict", files={"image": PHOTO}, data={"text": "a dog"}).json()
        refusal = http.post("/v1/saliency", files={"image": PHOTO}, data={"text": "a " * 99})
    assert answer["predictions"][0]["value"] == pytest.approx(wanted.target.value, abs=1e-5)
    assert (refusal.status_code // 100, "at most 64" in refusal.text) == (4, True)


def test_prompts_are_part_of_the_weights_digest(clip):
    first, again, other = (load_model(clip, prompts=p) for p in (PROMPTS, PROMPTS, PROMPTS[::-1]))
    assert first.sha256 == again.sha256 != other.sha256


def test_a_manifests_file_of_prompts_is_read_and_watched(clip, tmp_path):
    (tmp_path / "prompts.txt").write_text("a cat, a photo\n\na dog\n")
    (manifest := tmp_path / "pets.toml").write_text(
        f"checkpoint = '{clip}'\nprompts = 'prompts.txt'"
    )
    assert list(load_model(manifest).labels) == ["a cat, a photo", "a dog"]
    assert list(load_model(manifest, prompts=PROMPTS).labels) == PROMPTS
    assert tmp_path / "prompts.txt" in Description(manifest).files()


def test_labels_rename_the_prompts(clip):
    model = load_model(clip, prompts=PROMPTS, labels=["cat", "dog", "bird"], task="classification")
    assert (list(model.labels), list(model.prompts)) == (["cat", "dog", "bird"], PROMPTS)


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ("a cat, a dog", ["a cat", "a dog"]),
        ('["a cat, red", "a dog"]', ["a cat, red", "a dog"]),
        (["a cat, red", "a dog"], ["a cat, red", "a dog"]),
        ("mistyped.txt", Path("mistyped.txt")),
    ],
)
def test_the_setting_is_texts_or_a_file(given, read):
    assert read_settings(prompts=given).prompts == read


def test_one_prompt_is_a_binary_classifier_under_a_sigmoid(tmp_path):
    saved(tmp_path, "Siglip")
    assert list(load_model(tmp_path, prompts=["a cat"]).labels) == ["not a cat", "a cat"]


@pytest.mark.parametrize(
    ("stated", "reason"),
    [
        ({"prompts": ["a cat"]}, "two or more"),
        ({"prompts": []}, "a list of texts"),
        ({"prompts": ["a cat", " "]}, "Prompt 1"),
        ({"prompts": ["a cat", "A Cat"]}, "the same to the model's tokenizer"),
        ({"prompts": ["a cat", "кошка"]}, "knows no word"),
        ({"prompts": ["a cat", "dog " * 70]}, "72 tokens"),
        ({"prompts": "a cat"}, "Cannot read prompts"),
        ({"prompts": PROMPTS, "task": "embedding"}, "make a classifier"),
        ({"task": "classification"}, "--prompts"),
    ],
)
def test_unusable_prompts_are_refused(clip, stated, reason):
    with pytest.raises(ModelError, match=reason):
        load_model(clip, **stated)


def test_prompts_are_refused_for_another_model(tmp_path):
    with pytest.raises(ModelError, match="such as CLIP or SigLIP"):
        load_model(tiny_manifest(tmp_path), prompts=PROMPTS)


def test_a_folder_without_its_tokenizer_embeds_only_images(tmp_path):
    saved(tmp_path, with_tokenizer=False)
    assert app.predict(PHOTO, tmp_path, reference=PHOTO)[0].value == pytest.approx(1)
    with pytest.raises(USER_ERRORS, match="without its tokenizer"):
        app.explain(PHOTO, tmp_path, text="a cat")


def test_text_is_refused_where_it_means_nothing(clip):
    for model, more, reason in [
        (tiny_model(), {}, "text does not apply"),
        (embedder(), {}, "also embeds texts"),
        (clip, {"reference": PHOTO}, "one or the other"),
    ]:
        for call in (app.explain, app.predict):
            with pytest.raises(USER_ERRORS, match=reason):
                call(PHOTO, model, text="a cat", **more)


@pytest.mark.slow
@pytest.mark.parametrize("asked", [["--prompts", "a cat,a dog"], ["--text", "a cat"]])
def test_an_audit_replays_with_its_texts(clip, tmp_path, monkeypatch, asked):
    monkeypatch.chdir(tmp_path)
    write_all(Path("few"), photos(2))
    cheap = ["--methods", "gradient", "--benchmarks", "none"]
    assert not main(["audit", "few", "--model", str(clip), "--out", "first", *cheap, *asked])
    assert not main(["audit", "few", "--replay", "first/audit.json", "--out", "again"])
    first, again = (json.loads(Path(out, "audit.json").read_text()) for out in ("first", "again"))
    assert (again["model"], again["plan"]) == (first["model"], first["plan"])


def test_the_old_model_of_a_comparison_may_have_its_own_prompts(clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_all(Path("few"), photos(1))
    Path("pets.txt").write_text("cat\ndog")
    models = ["--model", str(clip), "--against", str(clip), "--classes", "pets.txt"]
    prompts = ["--prompts", "a cat,a dog", "--against-prompts", "a red cat,a red dog"]
    cheap = ["--methods", "gradient", "--benchmarks", "none"]
    assert not main(["compare", "few", *models, *prompts, *cheap, "--out", "out"])
    compared = json.loads(Path("out/compare.json").read_text())["models"]
    assert compared["new"]["prompts"] == ["a cat", "a dog"]
    assert compared["old"]["prompts"] == ["a red cat", "a red dog"]


@pytest.mark.slow
def test_a_saved_classifier_needs_no_text_side(family, tmp_path):
    model = load_model(family[0], prompts=PROMPTS)
    model.save(tmp_path)
    found, wanted = (app.predict(PHOTO, each) for each in (tmp_path, model))
    assert [each.label for each in found] == [each.label for each in wanted]
    np.testing.assert_allclose(
        *([each.probability for each in some] for some in (found, wanted)), 1e-4
    )
