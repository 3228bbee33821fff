"""The catalog says which methods and benchmarks a model refuses, as its requests then do."""

import json

from torch import nn

from gradsight.models import InputSpec, Model
from support.service import photo
from support.tasks import regressor, seeded


class TwoBranches(nn.Module):
    """It has no ReLU, and no one layer with a grid that carries all of the gradient."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Conv2d(3, 2, 3), nn.Conv2d(3, 2, 3)

    def forward(self, images):
        return self.left(images).tanh().mean((2, 3)) + self.right(images).tanh().mean((2, 3))


def small(build, name):
    return Model(seeded(build), ["a", "b"], name=name, input=InputSpec((8, 8), mean=0, std=1))


def refusals(client, kind, **query):
    listed = client.get(f"/v1/{kind}", params=query).raise_for_status().json()[kind]
    return {each["name"]: each["refusal"] for each in listed if each["refusal"]}


def test_a_method_is_refused_unless_it_works_or_only_needs_a_layer(serve):
    flat = small(lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), "flat")
    client = serve(flat, small(TwoBranches, "branches"))

    def explained(**fields):
        return client.post("/v1/saliency", params=fields, content=photo())

    need_relus = {"deconvolution", "guided_backprop", "guided_gradcam"}
    cams = {"gradcam", "gradcam_plus_plus", "hirescam", "layercam", "scorecam"}
    refused = refusals(client, "methods", model="flat")
    assert set(refused) == need_relus | cams
    for method, reason in refused.items():
        assert reason[1:] in explained(model="flat", method=method).json()["detail"]

    assert set(refusals(client, "methods", model="branches")) == need_relus
    assert "set layer to" in explained(model="branches", method="gradcam").json()["detail"]
    layer = json.dumps({"layer": "left"})
    assert explained(model="branches", method="gradcam", params=layer).status_code == 200
    assert refusals(client, "methods") == {}


def test_a_regression_refuses_the_benchmarks_that_compare_classes(serve):
    client = serve(model := regressor())
    assert set(refusals(client, "benchmarks", model=model.name)) == {"class_sensitivity", "focus"}
    assert client.get("/v1/benchmarks", params={"model": "other"}).status_code == 404
