"""Whether `auto` finds the tile that a text names, in mosaics of four photos.

The folder has a labels.csv with the columns file and label, and one photo for each label.

The text is "a photo of a" and a tile's label. A case is right if that tile has the largest share of
the map. One tile of each mosaic also gets its relevance gain, beside that of the controls.
"""

import argparse
import csv
import random
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers
from maps import explainer, shown
from PIL import Image, ImageOps

from gradsight.app.service.questions import resolved
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import read_settings
from gradsight.explain import BENCHMARKS, Batch, ExplainedBatch, Explainer
from gradsight.explain.benchmarks.statistics import bootstrap, paired
from gradsight.explain.geometry import Frame
from gradsight.explain.methods.controls import CONTROLS
from gradsight.models import load_model

TILE, TILES = 224, 4
GAIN = {"patch": 16, "steps": 4}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--mosaics", type=int, default=10)
    parser.add_argument(
        "--probabilities", action="store_true", help="only compare prompts with transformers"
    )
    options = parser.parse_args()
    with (options.folder / "labels.csv").open(newline="") as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), TILES * options.mosaics)
    if options.probabilities:
        files = [options.folder / row["file"] for row in rows[:TILES]]
        compare_probabilities(options.model, files, [text_of(row) for row in rows[:TILES]])
        return
    served = ServedModel(load_model(options.model), read_settings(precision="exact"))
    explainers = {name: explainer(served, name) for name in ("auto", *CONTROLS)}

    shares, gains = [], defaultdict(list)
    for number in range(options.mosaics):
        four = rows[TILES * number :][:TILES]
        image, _ = served.model.preprocess(mosaic([options.folder / row["file"] for row in four]))
        for tile, row in enumerate(four):
            # The gain costs many passes, so each mosaic has it for one tile, in turns.
            has_gain = tile == number % TILES
            rivals = explainers if has_gain else {"auto": explainers["auto"]}
            values, scores = ask(served, image, text_of(row), rivals, has_gain=has_gain)
            shares.append(np.roll(tile_shares(values), -tile))
            for name, score in scores.items():
                gains[name].append(score)
        print(f"{number + 1} mosaics, {time.process_time():.0f} s", file=sys.stderr, flush=True)

    picked = sum(each.argmax() == 0 for each in shares)
    print(f"{served.name}: auto has {explainers['auto'].settings}")
    print(f"The named tile has the most of the map in {picked} of {len(shares)} cases.")
    print(f"Its mean share is {np.mean([each[0] for each in shares]):.2f}.\n")
    print("| Method | Gain | Lead of `auto` |\n|---|---|---|")
    for name, own in gains.items():
        lead = "" if name == "auto" else shown(paired(np.array(gains["auto"]), np.array(own)))
        print(f"| `{name}` | {shown(bootstrap(np.array(own)))} | {lead} |")


def text_of(row: dict[str, str]) -> str:
    return f"a photo of a {row['label'].replace('_', ' ')}"


def compare_probabilities(name: str, files: list[Path], prompts: list[str]) -> None:
    photos = [Image.open(file).convert("RGB") for file in files]
    pipeline = transformers.pipeline("zero-shot-image-classification", name, device="cpu")
    own = pipeline(photos, candidate_labels=prompts, hypothesis_template="{}")
    model, differences = load_model(name, prompts=prompts), []
    for photo, wanted in zip(photos, own, strict=True):
        with torch.no_grad():
            [found] = model.task_handler.activate(model.network(model.preprocess(photo)[0][None]))
        differences += [abs(found[prompts.index(e["label"])] - e["score"]) for e in wanted]
    print(f"{len(differences)} probabilities are within {max(differences):.1g} of transformers'.")


def mosaic(files: list[Path]) -> Image.Image:
    whole = Image.new("RGB", (2 * TILE, 2 * TILE))
    for place, file in enumerate(files):
        with Image.open(file) as photo:
            tile = ImageOps.fit(photo.convert("RGB"), (TILE, TILE))
        whole.paste(tile, (place % 2 * TILE, place // 2 * TILE))
    return whole


def ask(
    served: ServedModel,
    image: torch.Tensor,
    text: str,
    explainers: dict[str, Explainer],
    *,
    has_gain: bool,
) -> tuple[torch.Tensor, dict[str, float]]:
    """Give `auto`'s map, and each explainer's relevance gain. An unusable map earns 0."""
    question, _ = resolved(served, {"text": text})
    subject = served.model.task_handler.subject(question, Frame.plain(*image.shape[1:]))
    batch = Batch(subject.runner(served.runner), image[None])
    maps = {name: ExplainedBatch.run(e, batch, [subject.target]) for name, e in explainers.items()}
    gains = {}
    if has_gain:
        scale = subject.scale(batch, None)
        gain = BENCHMARKS["relevance_gain"].create(GAIN, num_labels=1, activation_fn=scale)
        for name, [score] in zip(maps, gain.scores([*maps.values()]), strict=True):
            gains[name] = 0 if score.reason else score.value
    return maps["auto"].maps[0, 0], gains


def tile_shares(values: torch.Tensor) -> np.ndarray:
    """Give each tile's share of the map's positive mass, row by row."""
    height, width = values.shape
    sums = values.clamp(min=0).reshape(2, height // 2, 2, width // 2).sum((1, 3)).flatten()
    return (sums / sums.sum()).numpy()


if __name__ == "__main__":
    main()
