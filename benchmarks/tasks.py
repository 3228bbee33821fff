"""Whether a pretrained detector's and embedding's maps are on the right thing, and their cost.

- `detections` compares DETR's with those of transformers' pipeline.
- `neighbours` takes two detections of one class, in one photo, in two photos side by side, or in
  one photo twice. A case is right if a detection's map is denser on its own box than on the other.
- `gain` sets the relevance gain of the less likely of the two beside that of the controls.
- `mosaics` makes each tile of a 2 by 2 mosaic DINOv2's reference. A case is right if that tile has
  the largest share of the map.
- `cost` is a whole `explain` call's CPU time, as a multiple of a hand-written pass's.
"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
import transformers
from maps import shown
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.ops import box_iou

from gradsight import app
from gradsight.app.datasets import list_folder
from gradsight.app.service.answers import Prediction
from gradsight.explain import BENCHMARKS, Auto, Batch, ExplainedBatch, Target
from gradsight.explain.benchmarks.statistics import bootstrap, paired
from gradsight.explain.methods.controls import CONTROLS
from gradsight.models import InputSpec, Model, load_model

DETR, DINO = "facebook/detr-resnet-50", "facebook/dinov2-small"
SURE = 0.9  # Objects are chosen among the detections that are at least this likely.
SMALL = 320  # The shorter side at which objects are chosen, and relevance gain is measured.


def main() -> None:
    studies = {each.__name__: each for each in (detections, neighbours, gain, mosaics, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of photos")
    parser.add_argument("studies", nargs="*", default=list(studies), help=", ".join(studies))
    options = parser.parse_args()
    photos = [Image.open(item.file).convert("RGB") for item in list_folder(options.folder).images]
    for photo in photos:
        photo.info.clear()  # transformers ignores colour profiles.
    for name in options.studies:
        studies[name](photos)


def detections(photos: list[Image.Image]) -> None:
    """Against transformers' pipeline, which neither sorts its boxes nor clips them."""
    model, pipeline = load_model(DETR), transformers.pipeline("object-detection", DETR)
    count, scores, edges, chosen = 0, 0.0, 0.0, photos[::8]
    for photo in chosen:
        theirs = sorted(pipeline(photo), key=lambda each: -each["score"])
        for ours, wanted in zip(app.predict(photo, model), theirs, strict=True):
            assert ours.label == wanted["label"]
            box = np.clip(list(wanted["box"].values()), 0, photo.size * 2)
            count += 1
            scores = max(scores, abs(ours.probability - wanted["score"]))
            edges = max(edges, np.abs(box - ours.box).max())
    print(
        f"All {count} detections of {len(chosen)} photos are the pipeline's. Probabilities differ "
        f"by up to {scores:.1e}, and edges, which it cuts to whole pixels, by {edges:.2f} px."
    )


def neighbours(photos: list[Image.Image]) -> None:
    """Whether a detection's map is denser on its own box than on another of its class."""
    model, ratios = load_model(DETR), defaultdict(list)
    for kind, picture in two_of_a_class(photos, 8):
        found = app.predict(picture, model)
        for own, other in both_ways(found):
            values = app.explain(picture, model, method="auto", detection=own).aligned
            boxes = (map(round, found[place].box) for place in (own, other))
            on_own, on_other = (values[t:b, left:r].mean() for left, t, r, b in boxes)
            ratios[kind].append(on_own / on_other)
            print(kind, found[own].label, ratios[kind][-1], file=sys.stderr, flush=True)
    print("| Two objects in | Cases | Denser on its own box | Median ratio |\n|---|---|---|---|")
    for kind, each in ratios.items():
        print(f"| {kind} | {len(each)} | {sum(r > 1 for r in each)} | {np.median(each):.1f} |")


def gain(photos: list[Image.Image]) -> None:
    model, scores = small_detr(), defaultdict(list)
    for _, picture in two_of_a_class(photos, 6):
        image = model.preprocess(picture)[0][None]
        for own, _ in both_ways(app.predict(picture, model))[1:]:  # The less likely of the two.
            asked = model.ask(image, detection=own)
            explainers = {"auto": Auto(asked.network)} | {
                name: CONTROLS[name].create(network=asked.network) for name in CONTROLS
            }
            batch = Batch(explainers["auto"].runner, image)
            explained = [ExplainedBatch.run(e, batch, [Target(0)]) for e in explainers.values()]
            benchmark = BENCHMARKS["relevance_gain"].create(
                {"patch": 16, "steps": 4}, num_labels=1, activation_fn=asked.activation_fn
            )
            for name, (score,) in zip(explainers, benchmark.scores(explained), strict=True):
                scores[name].append(0 if score.reason else score.value)
            print({name: each[-1] for name, each in scores.items()}, file=sys.stderr, flush=True)
    ours = np.array(scores["auto"])
    print(f"| Method | Gain, {len(ours)} cases | Lead of `auto` |\n|---|---|---|")
    for name, each in scores.items():
        lead = "" if name == "auto" else shown(paired(ours, np.array(each)))
        print(f"| `{name}` | {shown(bootstrap(np.array(each)))} | {lead} |")


def small_detr() -> Model:
    model = load_model(DETR)
    spec = replace(model.input, size=(SMALL, 2 * SMALL))
    return Model(model.network.wrapped, list(model.labels), input=spec, task="detection")


def two_of_a_class(photos: list[Image.Image], most: int) -> Iterator[tuple[str, Image.Image]]:
    """Photos that have two, and pictures that are made of photos which have one; `most` of each."""
    model, natural, singles = small_detr(), [], defaultdict(list)
    for photo in photos:
        sure = [each for each in app.predict(photo, model) if each.probability >= SURE]
        if both_ways(sure):
            natural.append(photo)
        elif len(sure) == 1:
            singles[sure[0].label].append(photo)
    # The classes take turns, so that the commonest does not fill the study.
    turns = sorted((n, label) for label, some in singles.items() for n in range(len(some)))
    twice = [singles[label][n] for n, label in turns]
    pairs = [singles[label][n - 1 : n + 1] for n, label in turns if n % 2]
    yield from (("One photo", photo) for photo in natural[:most])
    yield from (("Two photos", beside(*pair)) for pair in pairs[:most])
    yield from (("One photo twice", beside(photo, photo)) for photo in twice[:most])


def both_ways(found: list[Prediction]) -> list[tuple[int, int]]:
    """The places of the best two detections of one class whose boxes hardly overlap."""
    for (first, one), (second, other) in combinations(enumerate(found), 2):
        overlap = box_iou(torch.tensor([one.box]), torch.tensor([other.box]))
        if one.index == other.index and overlap < 0.2:
            return [(first, second), (second, first)]
    return []


def beside(*photos: Image.Image) -> Image.Image:
    return Image.fromarray(np.hstack([ImageOps.pad(photo, (400, 400)) for photo in photos]))


def mosaics(photos: list[Image.Image]) -> None:
    """Each photo is once the reference, and a tile of a mosaic with three others."""
    model, shares = load_model(DINO), []
    tiles = np.random.default_rng(0).permutation([ImageOps.fit(p, (256, 256)) for p in photos])
    for _ in range(len(tiles) // 4):
        four, tiles = tiles[:4], tiles[4:]
        mosaic = np.vstack([np.hstack(four[:2]), np.hstack(four[2:])])
        for place, tile in enumerate(four):
            values = app.explain(mosaic, model, method="auto", reference=tile).aligned
            sums = np.nansum(values.reshape(2, 256, 2, 256), (1, 3)).flatten()
            shares.append((sums.argmax() == place, sums[place] / sums.sum()))
    picked, share = np.array(shares).T
    print(
        f"The map picks the reference's tile in {int(picked.sum())} of {len(picked)} cases, and "
        f"has {share.mean():.0%} of its sum there."
    )


def cost(photos: list[Image.Image], rounds: int = 5) -> None:
    """A whole `explain` call on a tensor, in CPU time, against autograd with frozen weights."""
    detr = small_detr()
    photo = next(each for each in photos if app.predict(each, detr))
    direction = F.normalize(torch.randn(384), dim=0)
    resnet = load_model("timm/resnet50.a1_in1k").network
    resnet.reset_classifier(4)
    deeplab = torchvision.models.get_model("deeplabv3_resnet50", weights_backbone=None).eval()
    cases = {
        "Regression, ResNet-50": (
            Model(resnet, task="regression"), {"target": 3}, lambda out: out[0, 3],
        ),
        "Embedding, DINOv2-small": (
            load_model(DINO), {"reference": direction},
            lambda out: F.normalize(out.pooler_output, dim=1)[0] @ direction,
        ),
        "Segmentation, DeepLabV3": (
            Model(deeplab, input=InputSpec((256, 256)), task="segmentation"),
            {"target": 3, "box": [32, 32, 128, 128]},
            lambda out: out["out"][0, 3, 32:128, 32:128].mean(),
        ),
        "Detection, DETR": (
            detr, {}, lambda out: out.logits[0].softmax(1)[:, :-1].max(),
        ),
    }  # fmt: skip
    print("| Task | By hand, ms | `gradient` | `auto` |\n|---|---|---|---|")
    for name, (model, question, number) in cases.items():
        image, network = model.preprocess(photo)[0], model.network.wrapped.requires_grad_(False)
        times = defaultdict(list)
        for way in ["hand", "gradient", "auto"] * (rounds + 1):
            start = time.process_time()
            if way == "hand":
                leaf: Tensor = image[None].clone().requires_grad_()
                torch.autograd.grad(number(network(leaf)), leaf)
            else:
                app.explain(image, model, method=way, **question)
            times[way].append(time.process_time() - start)
        hand, *ours = (statistics.median(each[1:]) for each in times.values())
        print(f"| {name} | {1000 * hand:.0f} | {ours[0] / hand:.2f}x | {ours[1] / hand:.2f}x |")


if __name__ == "__main__":
    main()
