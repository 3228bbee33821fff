"""Made-up measurements of two models, for the gate and its documents."""

import numpy as np

from gradsight.app.analyses.compare.conclusion import conclude
from gradsight.app.analyses.compare.measured import FindingTrials, Measurements, ModelTrials
from gradsight.app.analyses.compare.record import (
    ComparedImage,
    ComparedModels,
    ComparePlan,
    ModelAnswer,
)
from gradsight.app.analyses.findings.changes import Paste
from gradsight.app.analyses.findings.observation import Observation
from gradsight.app.analyses.provenance import Environment, ModelRecord


def image(name, truth, old, new, sha256=None, **fields):
    old, new = (a if isinstance(a, ModelAnswer) else ModelAnswer(predicted=a) for a in (old, new))
    truths = [] if truth is None else [truth]
    return ComparedImage(
        name=name, sha256=sha256 or name, truths=truths, old=old, new=new, **fields
    )


def answers(label, kept, broken=0, fixed=0, wrong=0):
    other = "b" if label == "a" else "a"
    kinds = [(label, label)] * kept + [(label, other)] * broken
    kinds += [(other, label)] * fixed + [(other, other)] * wrong
    return [image(f"{label}/{n}.png", label, *kind) for n, kind in enumerate(kinds)]


def compared(images, scores=(), findings=(), plan=None, task="classification", name="net", **pair):
    def model(sha256):
        kind = {"classes": 2, "activation": "softmax", "preprocessing": {}, "task": task}
        return ModelRecord(name=name, source=name, arch=None, sha256=sha256, **kind)

    models = ComparedModels(old=model("0" * 64), new=model("1" * 64), **{"identical": False} | pair)
    ran = Environment(versions={}, device="cpu", hardware="x", precision="exact", plan="plain")
    return conclude(Measurements(models, ran, ComparePlan(**plan or {}), images, scores, findings))


def mark_trials(obeys, scale=1, images=60, seed=0, margin=5, control=0):
    """A mark of "a" is pasted on images of "b", and moves their `margin` by `obeys`."""
    draws = np.random.default_rng(seed)
    observations = []
    for number in range(images):
        before = -margin + draws.normal()
        arms = (
            before,
            before + control + 0.2 * draws.normal(),
            before + obeys + 0.2 * draws.normal(),
        )
        logits = ([scale * arm, 0] for arm in arms)
        observations.append(Observation(f"b/{number}.png", *logits, truths=(1,), toward=0))
    return ModelTrials(observations, ["a", "b"])


def mark(old, new, name="c0-1", **fields):
    return FindingTrials(name, Paste.model_construct(patches=[], favours="a"), old, new, **fields)
