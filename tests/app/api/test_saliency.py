import base64
import io
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from gradsight.explain import METHODS
from gradsight.models import Model
from support.networks import Function, linear, tiny_cnn
from support.service import encoded, photo, tiny_model


def ask(client, image=None, route="saliency", **fields):
    data = {k: json.dumps(v) if isinstance(v, dict) else str(v) for k, v in fields.items()}
    return client.post(
        f"/v1/{route}", files={"image": ("a.png", photo() if image is None else image)}, data=data
    )


def array(client, image=None, format="npy", **fields):  # noqa: A002
    response = ask(client, image, format=format, **{"method": "gradient"} | fields)
    assert response.status_code == 200, response.text
    return np.load(io.BytesIO(response.content))


def picture(response):
    return Image.open(io.BytesIO(response.content))


def assert_problem(response, status, words):
    assert response.status_code == status, response.text
    assert response.json()["status"] == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert words in response.json()["detail"]


def test_the_answer_is_what_plain_torch_gives(client):
    model = tiny_model()
    x = model.preprocess(Image.open(io.BytesIO(photo())))[0][None].requires_grad_()
    logits = model.network(x)[0]
    (gradient,) = torch.autograd.grad(logits.max(), x)

    answer = ask(client, method="gradient").json()
    assert [p["index"] for p in answer["predictions"]] == logits.argsort(descending=True).tolist()
    assert answer["target"]["probability"] == pytest.approx(logits.softmax(0).max().item())
    assert answer["image"] == {"width": 60, "height": 40}
    assert answer["region"] == {"left": 14, "top": 4, "width": 32, "height": 32}
    assert (
        base64.b64decode(answer["overlay_png"])
        == ask(client, method="gradient", format="png").content
    )
    assert ask(client, route="predict").json()["predictions"][0] == pytest.approx(answer["target"])
    assert array(client).dtype == np.float32
    np.testing.assert_allclose(array(client), gradient[0].abs().amax(0), atol=1e-8)
    np.testing.assert_allclose(array(client, format="npy_channels"), gradient[0], atol=1e-8)


def test_a_raw_body_takes_its_options_from_the_query(client):
    response = client.post("/v1/saliency?format=npy&target=dog", content=photo())
    assert response.content == ask(client, format="npy", target=1).content
    assert response.headers["Gradsight-Target"] == "1"


def test_versus_and_weights(client):
    forward = array(client, target="cat", versus="dog")
    assert forward.min() < 0 < forward.max()
    np.testing.assert_allclose(array(client, target="dog", versus="cat"), -forward, atol=1e-9)
    np.testing.assert_allclose(array(client, weights={"cat": 2, "1": -2}), 2 * forward, atol=1e-8)
    np.testing.assert_allclose(array(client, target=0, versus=1, sign="positive"), forward.clip(0))
    assert "no sign" in ask(client, target=0, versus=1, sign="absolute").json()["warnings"][0]
    assert_problem(
        ask(client, versus=f"index:{ask(client).json()['target']['index']}"), 422, "give a target"
    )


def test_a_class_named_like_an_index(client):
    assert_problem(ask(client, target="3"), 422, "index:3 or label:3")
    assert ask(client, target="label:3").json()["target"]["index"] == 2
    assert ask(client, target="index:3").json()["target"]["label"] == "=sum(1)"


@pytest.mark.parametrize("method", [name for name in METHODS if name != "auto"])
def test_every_method_is_listed_and_served(client, method):
    listed = {entry["name"]: entry for entry in client.get("/v1/methods").json()["methods"]}[method]
    defaults = {name: schema["default"] for name, schema in listed["params"]["properties"].items()}
    params = defaults | ({"masks": 50} if method == "rise" else {})
    answer = ask(client, method=method, params=params).json()
    assert answer["method"] == method
    assert answer["params"] == params
    assert answer["sign"] == listed["default_sign"]
    assert (
        ask(client, method=method, params=params, format="npy_channels").is_success
        == listed["per_channel"]
    )


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"image": b""}, 422, "empty"),
        ({"image": b"\0\1" * 200}, 415, "not a known kind of image"),
        ({"image": photo()[:-200]}, 422, "cut short"),
        ({"image": b"cat.jpg"}, 422, "@cat.jpg"),
        ({"target": "bird"}, 422, "no class 'bird'"),
        ({"target": 4}, 422, "3"),
        ({"target": 0, "versus": "cat"}, 422, "same class"),
        ({"target": 0, "weights": {"1": 1}}, 422, "one or the other"),
        ({"weights": {}}, 422, "all zero"),
        ({"weights": {"0": 1, "cat": 2}}, 422, "twice"),
        ({"weights": '{"0": 1, "0": -1}'}, 422, "twice"),
        ({"weights": '{"0": NaN}'}, 422, "weights"),
        ({"model": "other"}, 404, "use one of tiny"),
        ({"method": "lemon"}, 422, "unknown method 'lemon'"),
        ({"params": "{steps"}, 422, "params must be JSON"),
        ({"params": "[" * 100_000}, 422, "params must be JSON"),
        ({"params": {"steps": 1}}, 422, "no parameter 'steps'"),
        ({"method": "gradcam", "params": {"layer": "8"}}, 422, "no spatial grid"),
        ({"method": "occlusion", "params": {"window": 33}}, 422, "only 32 pixels"),
        ({"method": "gradient_shap", "params": {"baseline": [1, 2]}}, 422, "3 channels"),
        ({"method": "rise", "params": {"masks": 20_000}}, 422, "GRADSIGHT_MAX_PASSES"),
        ({"method": "vargrad", "sign": "signed"}, 422, "absolute or positive"),
        ({"sign": "up"}, 422, "sign"),
        ({"seed": -1}, 422, "seed"),
        ({"format": "gif"}, 422, "format"),
        ({"url": "cat.jpg"}, 422, "Unknown field 'url'"),
    ],
)
def test_bad_input(client, fields, status, words):
    assert_problem(ask(client, **fields), status, words)


def test_bad_requests(client):
    def multipart(body, kind="multipart/form-data; boundary=b"):
        return client.post("/v1/saliency", content=body, headers={"content-type": kind})

    part = b'--b\r\nContent-Disposition: form-data; name="image"\r\n\r\n' + photo()
    assert multipart(part + b"\r\n--b--\r\n").is_success
    assert_problem(multipart(part), 422, "ends early")
    assert_problem(multipart(part + b"\r\n" + part + b"\r\n--b--\r\n"), 422, "twice")
    assert_problem(multipart(b"--b\r\n\0: x\r\n\r\n"), 422, "malformed")
    assert_problem(multipart(b"--b--\r\n"), 422, "no image")
    assert_problem(multipart(part, "multipart/form-data"), 422, "boundary")
    assert_problem(client.post("/v1/saliency?colour=red", content=photo()), 422, "Unknown field")
    assert_problem(client.post("/v1/saliency", json={"image": "x"}), 422, "send the file itself")
    assert_problem(client.get("/v1/saliency"), 405, "GET")
    assert_problem(client.get("/v1/models/other"), 404, "tiny")
    assert_problem(client.get("/nowhere"), 404, "/docs")


JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=3,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.sampled_from(["gradcam", "smoothgrad", "integrated_gradients", "occlusion"]),
    st.dictionaries(
        st.sampled_from(["layer", "method", "method_params", "baseline", "window", "noise"]),
        JSON,
        max_size=1,
    ),
    st.dictionaries(
        st.sampled_from(["target", "versus", "weights", "seed"]),
        JSON.map(json.dumps) | st.text(),
        max_size=1,
    ),
)
def test_no_option_causes_a_server_error(client, method, params, fields):
    assert ask(client, method=method, params=params, **fields).status_code in (200, 422)


def test_size_limits(serve):
    client = serve(max_image_bytes=len(photo()), max_image_pixels=60 * 40)
    assert ask(client).is_success
    assert_problem(ask(client, photo() + b"\0"), 413, "GRADSIGHT_MAX_IMAGE_BYTES")
    assert_problem(
        client.post("/v1/predict", content=iter([photo(), b"\0"])), 413, "GRADSIGHT_MAX_IMAGE_BYTES"
    )
    assert_problem(
        ask(client, encoded(Image.new("1", (61, 40)))), 413, "GRADSIGHT_MAX_IMAGE_PIXELS"
    )


@pytest.mark.parametrize(("factor", "words"), [(0, "all zero"), (float("nan"), "not finite")])
def test_a_map_that_says_nothing_is_flagged(serve, factor, words):
    client = serve(tiny_model(Function(lambda x: factor * x.flatten(1)[:, :4])))
    answer = json.loads(ask(client, method="gradient").text, parse_constant=pytest.fail)
    assert words in answer["warnings"][0]
    assert words in ask(client, format="heatmap").headers["Gradsight-Warnings"]
    scored = client.post("/v1/robustness", files={"images": ("a.png", photo())}).json()
    assert scored["results"][0]["score"] is None
    assert scored["summary"]["mean"] is None
    assert words in scored["results"][0]["error"]


class TestGeometry:
    """The model's score is the squared excess of red over green, so its map is the red marker."""

    @staticmethod
    def model(**spec):
        network = Function(lambda x: (x[:, :1] - x[:, 1:2]).square().sum((2, 3)) * torch.arange(4))
        return tiny_model(network, **{"size": (64, 64)} | spec)

    @pytest.mark.parametrize(
        "spec",
        [{}, {"size": (48, 80)}, {"resize": "squash"}, {"resize": "pad", "crop_fraction": 1}],
    )
    @pytest.mark.parametrize(
        ("size", "orientation"),
        [((900, 300), 1), ((300, 900), 1), ((600, 400), 6), ((3000, 2000), 1)],
    )
    def test_the_map_peaks_on_the_marker(self, serve, spec, size, orientation):
        short = min(size)
        x, y, half = size[0] // 2 + short // 4, size[1] // 2 - short // 8, short // 25
        upright = Image.new("RGB", size, "gray")
        upright.paste("red", (x - half, y - half, x + half, y + half))
        exif = Image.Exif()
        exif[0x0112] = orientation
        stored = upright.transpose(Image.Transpose.ROTATE_90) if orientation == 6 else upright
        file = encoded(stored, "JPEG", exif=exif, quality=95)

        client = serve(self.model(**spec))
        heat = np.asarray(picture(ask(client, file, format="heatmap")))
        scale = min(1, 1024 / max(size))
        assert heat.shape == (round(size[1] * scale), round(size[0] * scale))
        rows, columns = np.nonzero(heat > 128)
        assert (columns.mean() + 0.5) / scale == pytest.approx(x, abs=max(size) / 200)
        assert (rows.mean() + 0.5) / scale == pytest.approx(y, abs=max(size) / 200)
        overlay = np.asarray(picture(ask(client, file, format="png"))).sum(2)
        assert heat.flat[overlay.argmax()] > 200

    def test_what_was_cropped_away_is_dimmed(self, serve):
        file = encoded(Image.new("RGB", (300, 100), "white"))
        overlay = picture(ask(serve(self.model()), file, format="png")).convert("L")
        assert overlay.getpixel((105, 50)) < overlay.getpixel((115, 50)) / 2

    @pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 2)])
    def test_slivers(self, client, size):
        assert max(picture(ask(client, photo(size=size), format="png")).size) == min(
            1024, max(size)
        )


def test_several_models_of_other_shapes(serve):
    head, weights = linear(1, 16, 24, classes=1)
    client = serve(
        tiny_model(head, ["well", "ill"], "binary", size=(16, 24), channels=1),
        tiny_model(name="tags", activation="sigmoid"),
        tiny_model(tiny_cnn(activation=nn.GELU), name="smooth"),
    )
    assert client.get("/v1/models").json() == {"models": ["binary", "tags", "smooth"]}
    assert_problem(ask(client), 422, "binary, tags, smooth")
    assert_problem(ask(client, model="smooth", method="guided_backprop"), 422, "no ReLU")

    np.testing.assert_allclose(array(client, model="binary", target="ill"), weights[0, 0])
    np.testing.assert_allclose(array(client, model="binary", target="well"), -weights[0, 0])
    for name, total in [("binary", pytest.approx(1)), ("tags", pytest.approx(2, abs=0.5))]:
        predictions = ask(client, route="predict", model=name).json()["predictions"]
        assert sum(p["probability"] for p in predictions) == total
        scored = client.post(
            "/v1/robustness", files={"images": ("a", photo())}, data={"model": name}
        )
        assert 0 < scored.json()["results"][0]["score"] <= 1


def test_the_legend_tells_a_slope_from_a_contribution(serve):
    """A dark image is what raises this score: its slope is negative, its contribution positive."""
    client = serve(tiny_model(Function(lambda x: -x.mean((1, 2, 3))), ["light", "dark"]))
    dark = encoded(Image.new("RGB", (32, 32), (20, 20, 20)))
    assert array(client, dark).max() < 0 < array(client, dark, method="input_x_gradient").min()
    assert "Blue: darkening" in ask(client, dark, method="smoothgrad").json()["legend"]
    assert "Red: for the target" in ask(client, dark, method="input_x_gradient").json()["legend"]
    assert "no sign" in ask(client, dark, method="gradient", sign="absolute").json()["warnings"][0]


def test_guessed_preprocessing_is_a_warning_everywhere(serve):
    client = serve(tiny_model(guessed=True))
    batch = client.post("/v1/robustness", files={"images": ("a", photo())})
    for response in (ask(client), ask(client, route="predict"), batch):
        assert "preprocessing is a guess" in response.json()["warnings"][0]


def test_the_model_card(client):
    card = client.get("/v1/models/tiny").json()
    assert card["ready"] is True
    assert card["sha256"] == tiny_model().sha256
    assert card["input"]["size"] == [32, 32]
    assert card["layers"] == {"default": "5", "usable": list("012345")}
    assert card["precision"]["error"] < 1e-4


def test_a_class_is_found_by_the_rule_for_a_target(serve):
    model = tiny_model()
    names = ["1", "Sea_Lion", *["crane"] * (len(model.labels) - 2)]
    client = serve(Model(model.network, names, input=model.input, name="zoo"))

    def found(text):
        return client.get("/v1/models/zoo/class", params={"text": text}).json()

    for text, index in {"sea lion": 1, "label:1": 0, "index:1": 1, "2": 2}.items():
        assert found(text) == {"index": index, "refusal": None}
    for text in ("1", "crane", "seal", "index:99"):
        assert found(text) == {"index": None, "refusal": ask(client, target=text).json()["detail"]}
    assert_problem(client.get("/v1/models/other/class?text=1"), 404, "zoo")


def test_openapi_describes_forms_answers_and_problems(client):
    document = client.get("/openapi.json").json()
    route = document["paths"]["/v1/robustness"]["post"]
    fields = route["requestBody"]["content"]["multipart/form-data"]["schema"]["properties"]
    assert fields["radius"]["default"] == 0.2
    assert fields["images"]["type"] == "array"
    assert "application/problem+json" in route["responses"]["4XX"]["content"]
    assert "overlay_png" in document["components"]["schemas"]["SaliencyAnswer"]["properties"]
    text = json.dumps(document)
    assert all(
        ref.split('"')[0] in document["components"]["schemas"]
        for ref in text.split("#/components/schemas/")[1:]
    )
    assert "#/$defs" not in text
