"""A served model's files change. What a plain torch network gives says whose answer each one is."""

import io
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from gradsight.app.api.routes import evaluations
from gradsight.app.service.model_files import ModelFiles
from gradsight.models.files import hub
from gradsight.models.loading import Description
from support.jobs import assert_undisturbed, finished, photos, rows, submit, until
from support.networks import tiny_cnn
from support.service import LABELS, photo, tiny_manifest, tiny_model, wait_for


@pytest.fixture(autouse=True)
def _quick_looks(monkeypatch):
    monkeypatch.setenv("GRADSIGHT_RELOAD_SECONDS", "0.05")
    monkeypatch.setattr("gradsight.app.jobs.service._ROUND_SECONDS", 0.1)


@pytest.fixture
def manifest(tmp_path):
    return tiny_manifest(tmp_path / "model")


def model(seed):
    return tiny_model(tiny_cnn(seed=seed))


def saved(seed, **changes):
    file = io.BytesIO()
    torch.save(tiny_cnn(seed=seed).state_dict() | changes, file)
    return file.getvalue()


def retrain(manifest, seed):
    manifest.with_name("weights.pt").write_bytes(saved(seed))


def card(client, condition=bool):
    return until(client, "/v1/models/tiny", condition)


def serving(client, seed):
    sha256 = model(seed).sha256
    return card(client, lambda card: card["sha256"] == sha256)


def truth(seed):
    """The probabilities for `photo()`, by class, and the gradient of class 0."""
    reference = model(seed)
    image = reference.preprocess(Image.open(io.BytesIO(photo())))[0][None].requires_grad_()
    logits = reference.network.eval()(image)[0]
    return logits.softmax(0).tolist(), torch.autograd.grad(logits[0], image)[0][0].numpy()


def probabilities(client):
    answer = client.post("/v1/predict", files={"image": photo()})
    assert answer.status_code == 200, answer.text
    return [
        p["probability"] for p in sorted(answer.json()["predictions"], key=lambda p: p["index"])
    ]


def weights_in_memory(client):
    served = client.app.state.catalog.get()
    networks = served.model.network, served.runner.original
    return [weakref.ref(next(network.parameters())) for network in networks]


def wait_until_freed(weights):
    wait_for(lambda: all(weight() is None for weight in weights), 30)


def in_place(link):
    retrain(link / "tiny.toml", 1)


def by_rename(link):
    (link / "draft").write_bytes(saved(1))
    (link / "draft").replace(link / "weights.pt")


def keeping_size_and_time(link):
    shutil.copy2(link / "weights.pt", link / "before")
    in_place(link)
    shutil.copystat(link / "before", link / "weights.pt")


def by_symlink(link):
    link.with_name("draft").symlink_to(tiny_manifest(link.with_name("second"), seed=1).parent)
    link.with_name("draft").replace(link)


def by_the_manifest(link):
    safetensors.torch.save_file(tiny_cnn(seed=1).state_dict(), link / "next.safetensors")
    text = (link / "tiny.toml").read_text().replace("weights.pt", "next.safetensors")
    (link / "tiny.toml").write_text(f'name = "renamed"\n{text}')


@pytest.mark.parametrize(
    "replace", [in_place, by_rename, keeping_size_and_time, by_symlink, by_the_manifest]
)
def test_new_weights_are_served_and_the_old_are_freed(serve, manifest, tmp_path, replace, caplog):
    caplog.set_level("INFO", "gradsight")
    (link := tmp_path / "current").symlink_to(manifest.parent)
    client = serve(link / "tiny.toml")
    before, weights = serving(client, 0), weights_in_memory(client)
    replace(link)
    after = serving(client, 1)
    assert after["loaded_at"] > before["loaded_at"]
    assert after["reload_error"] is None
    assert probabilities(client) == pytest.approx(truth(1)[0], abs=1e-5)
    wait_until_freed(weights)
    assert f"tiny: reloaded, with the weights {after['sha256'][:12]}" in caplog.text


def test_new_labels_and_code_give_the_identity_that_a_start_would(serve, manifest, tmp_path):
    client = serve(manifest)
    before = card(client)["identity"]
    manifest.with_name("labels.txt").write_text("a\nb\nc\nd")
    relabelled = card(client, lambda card: card["labels"] == list("abcd"))["identity"]
    code = manifest.with_name("net.py")
    code.write_text(code.read_text().replace("ReLU", "GELU"))
    after = card(client, lambda card: card["identity"] not in (before, relabelled))
    copy = shutil.copytree(manifest.parent, tmp_path / "copy")
    assert card(serve(copy / "tiny.toml"))["identity"] == after["identity"]


def test_under_load_no_request_fails_and_each_answer_is_one_models(serve, manifest):
    client, stop, truths = serve(manifest), threading.Event(), [truth(seed) for seed in range(4)]

    def predicted():
        found = probabilities(client)
        return [np.allclose(found, own, atol=1e-6) for own, _ in truths]

    def explained():
        fields = {"method": "gradient", "format": "npy_channels", "target": "cat", "sign": "signed"}
        answer = client.post("/v1/saliency", files={"image": photo()}, data=fields)
        assert answer.status_code == 200, answer.text
        found = np.load(io.BytesIO(answer.content))
        return [np.allclose(found, own, atol=1e-4 * abs(own).max()) for _, own in truths]

    def keep_asking(ask, seen):
        while not stop.is_set():
            fits = ask()
            assert sum(fits) == 1
            seen.append(fits.index(True))

    asks = [predicted, predicted, explained, explained]
    histories = [[] for _ in asks]
    with ThreadPoolExecutor(len(asks)) as pool:
        running = list(map(pool.submit, [keep_asking] * len(asks), asks, histories))
        try:
            for seed in range(4):
                if seed:
                    retrain(manifest, seed)
                wait_for(
                    lambda seed=seed: (
                        all(seed in seen for seen in histories) or any(f.done() for f in running)
                    )
                )
        finally:
            stop.set()
    assert [each.result() for each in running] == [None] * len(asks)
    assert all(seen == sorted(seen) for seen in histories)


def test_a_bad_file_leaves_the_old_model_serving_until_a_good_one_comes(serve, manifest, caplog):
    client, good, text = serve(manifest), saved(0), manifest.read_bytes()
    last = list(tiny_cnn().state_dict())[-2]
    half = len(good) // 2
    faults = [
        ("weights.pt", saved(1)[:half], "weights.pt is truncated or corrupt"),
        ("weights.pt", b"", "weights.pt is empty"),
        ("weights.pt", saved(1)[:half] + good[half:], "Bad CRC"),
        ("weights.pt", saved(1, **{last: torch.ones(4, 9)}), last),
        ("weights.pt", saved(1, **{last: torch.full((4, 8), torch.nan)}), f"NaN ({last})"),
        ("weights.pt", saved(1, **{last: torch.full((4, 8), torch.inf)}), "not finite"),
        ("weights.pt", None, "weights.pt is gone"),
        ("labels.txt", b"cat\ndog\n", "There are 2 labels"),
        ("tiny.toml", text[:30], "Cannot read the manifest tiny.toml"),
        ("tiny.toml", text.partition(b"[input]")[0], "does not say how its images are prepared"),
        ("net.py", b"raise SystemExit", "net.py failed on import"),
    ]
    for name, content, message in faults:
        path = manifest.with_name(name)
        before = path.read_bytes()
        path.unlink() if content is None else path.write_bytes(content)
        refused = card(client, lambda card, text=message: text in (card["reload_error"] or ""))
        assert str(manifest.parent) not in refused["reload_error"]
        assert refused["sha256"] == model(0).sha256
        assert refused["labels"] == LABELS
        assert probabilities(client) == pytest.approx(truth(0)[0], abs=1e-5)
        assert client.get("/readyz").status_code == 200
        path.write_bytes(before)
        card(client, lambda card: card["reload_error"] is None)
    assert f"{manifest.with_name('weights.pt')} is gone" in caplog.text


def test_files_are_read_only_once_they_stop_changing_and_only_once(manifest):
    files = ModelFiles(Description(manifest))
    assert not files.have_settled()
    with manifest.with_name("weights.pt").open("wb", buffering=0) as file:
        for _ in range(3):
            file.write(b"more")
            assert not files.have_settled()
    assert files.have_settled()
    files.mark_tried()
    manifest.with_name("train.log").write_text("epoch 2")
    assert not files.have_settled()
    assert not files.have_settled()


def test_a_model_whose_files_changed_during_its_load_never_serves(serve, manifest, monkeypatch):
    client, load, served = serve(manifest), Description.load_fetched, []
    catalog = client.app.state.catalog

    def overtaken(*arguments, **options):
        monkeypatch.setattr(Description, "load_fetched", load)
        loaded = load(*arguments, **options)
        retrain(manifest, 2)
        return loaded

    monkeypatch.setattr(Description, "load_fetched", overtaken)
    monkeypatch.setattr(catalog, "put", lambda new: served.append(new.model.sha256))
    retrain(manifest, 1)
    assert wait_for(lambda: served) == [model(2).sha256]


def test_a_folder_that_vanishes_is_not_sought_on_the_hub(serve, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "fetch", lambda model: pytest.fail("it asked the Hub"))
    transformers.ResNetForImageClassification(config).save_pretrained("runs/tiny")
    client = serve("runs/tiny", input="size=32,mean=0.5,std=0.5,resize=squash")
    before, first = card(client)["sha256"], client.app.state.catalog.get().model.network
    weights = {name: value.clone() for name, value in first.state_dict().items()}
    transformers.ResNetForImageClassification(config).save_pretrained("next")
    with (tmp_path / "runs/tiny/model.safetensors").open("r+b") as file:
        file.write((tmp_path / "next/model.safetensors").read_bytes())
    card(client, lambda card: card["sha256"] != before)
    torch.testing.assert_close(first.state_dict(), weights)  # They are not mapped from the file.
    (tmp_path / "runs/tiny").rename("elsewhere")
    assert "tiny is gone" in card(client, lambda card: card["reload_error"])["reload_error"]


def test_zero_seconds_turns_watching_off(serve, manifest):
    fixed, watching = serve(manifest, reload_seconds=0), serve(manifest)
    retrain(manifest, 1)
    serving(watching, 1)
    assert card(fixed)["sha256"] == model(0).sha256


def test_a_running_job_ends_on_its_own_weights_which_are_then_freed(serve, manifest, gate):
    client, images = serve(manifest), photos(24, gate_at=12)
    weights, old = weights_in_memory(client), submit(client, images)
    gate.holder()
    retrain(manifest, 1)
    serving(client, 1)
    new = submit(client, photos(3))
    assert finished(client, new)["sha256"] == model(1).sha256
    assert_undisturbed(rows(client, new), photos(3), model(1))
    assert client.get(old).json()["waiting"] is None
    gate.open()
    assert finished(client, old)["sha256"] == model(0).sha256
    assert_undisturbed(rows(client, old), images, model(0))
    wait_until_freed(weights)


def test_a_job_that_is_being_stored_during_a_reload_still_runs(serve, manifest, monkeypatch):
    client, record_for = serve(manifest), evaluations.record_for
    jobs = client.app.state.jobs

    def overtaken(*arguments, **options):
        retrain(manifest, 1)
        identity = serving(client, 1)["identity"]
        wait_for(lambda: identity in jobs.worker.models)
        jobs._follow_catalog()
        return record_for(*arguments, **options)

    monkeypatch.setattr(evaluations, "record_for", overtaken)
    url = submit(client, photos(3))
    assert finished(client, url)["sha256"] == model(0).sha256
    assert_undisturbed(rows(client, url), photos(3), model(0))


def test_the_queue_of_a_replaced_model_is_no_longer_polled(serve, manifest, gate):
    """This also pins the private list of DBOS that `follow_models` sets."""

    def polled(card):
        return any(thread.name.endswith(card["identity"]) for thread in threading.enumerate())

    client = serve(manifest)
    url = submit(client, photos(1, gate_at=0))  # On SQLite, DBOS runs only while there is work.
    gate.holder()
    retrain(manifest, 1)
    second = serving(client, 1)
    wait_for(lambda: polled(second), 30)
    retrain(manifest, 2)
    wait_for(lambda: not polled(second), 30)
    gate.open()
    finished(client, url)


def test_a_worker_keeps_old_weights_while_a_server_offers_them(workers, serve, manifest, query):
    def held():
        found = query("SELECT models FROM gradsight_members WHERE models <> '{}'")
        return set(found[0][0])

    workers(1)
    own = tiny_manifest(manifest.parent.with_name("the server's"))
    client = serve(own, embedded_worker=False)
    first = card(client)["identity"]
    wait_for(lambda: query("SELECT id FROM gradsight_members WHERE offered <> '{}'"))
    retrain(manifest, 1)
    wait_for(lambda: len(held()) == 2)
    old = submit(client, photos(3))
    retrain(own, 1)
    second = serving(client, 1)["identity"]
    new = submit(client, photos(3))
    for seed, url in enumerate([old, new]):
        finished(client, url)
        assert_undisturbed(rows(client, url), photos(3), model(seed))
    wait_for(lambda: held() == {second})
    assert first != second
